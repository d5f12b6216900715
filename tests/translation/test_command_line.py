"""Flags, standard output, and rarer inputs that must end in one message."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.programs import ROOT, python
from tests.translation.conftest import edit_json, put

COMMANDS = "demo list prepare features import train test translate score evaluate probe show"
COMMANDS += " contrast reproduce"
REPEATABLE = {"--set", "--features", "--plugin", "--hyp", "--system", "--baseline", "--ref"}


@pytest.mark.parametrize("command", COMMANDS.split())
def test_a_flag_given_twice(mmt, command):
    flags = re.findall(r"(?m)^  (--[\w-]+)(?: (\S+))?", mmt(command, "--help").out)
    repeatable = REPEATABLE - {"--hyp"} if command == "score" else REPEATABLE
    for flag, value in flags:
        if flag not in repeatable and (flag != "--split" or command == "show"):
            given = [flag, *([value[1:-1].split(",")[0] if "{" in value else 64] if value else [])]
            assert mmt(command, *given, *given).is_refusal(flag, "twice")
    assert flags


def test_a_setting_a_format_or_a_system_given_twice(project):
    assert project.train("run", "--set=seed=1", seed=2).is_refusal("seed twice")
    assert project("evaluate --ref a --json --format latex").is_refusal("twice")
    assert project("evaluate --ref a --system x b --system x c").is_refusal("called x")


def test_the_version(mmt):
    assert mmt("--version")[:2] == (0, f"mmt {version('capsroute')}\n")


def test_a_redirected_log_has_lines_and_no_bars(project):
    err = project.train(validate_every=1).err
    assert "\r" not in err and re.findall(r"Step (\d) of 2: train_nll", err) == ["1", "2"]


def test_a_plugin_imports_a_file_beside_it(project, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    put("code/beside_it.py", ["import mmt_models", "class Idle(mmt_models.Reader): pass"])
    put("code/plugin.py", ["from beside_it import Idle", "raise ValueError(Idle.__name__)"])
    assert project.train("run", "--plugin=code/plugin.py").is_refusal("line 2", "ValueError: Idle")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_folders_whose_names_are_not_utf_8(project):
    corpus = shutil.copytree("corpus", os.fsdecode(b"donn\xe9es"))
    run = os.fsdecode(b"mod\xe8le")
    assert project.train(run, "--corpus", corpus).status == 0 and "BLEU" in project("test", run).out


def test_a_null_among_a_runs_paths(project):
    assert project.train().status == 0
    edit_json("run/run.json", feature_paths=[None])
    assert project("test run").is_refusal("damaged", "feature_paths")


def test_a_model_that_no_memory_can_hold(project):
    assert project.train(gated_ones=10**14).is_refusal("Out of memory")
    assert not Path("run").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_that_is_closed_or_full(tmp_path):
    put(reference := tmp_path / "ref", ["ein hund rennt ."])
    command = sys.executable, "-m", "mmt_models", "evaluate", "--ref", reference, "--hyp", reference
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    read, write = os.pipe()
    os.close(read)
    found = []
    with os.fdopen(write, "w") as closed, Path("/dev/full").open("w") as full:
        for stdout in (closed, full):
            done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=env, cwd=ROOT)
            found.append((done.returncode, done.stderr.decode()))
    assert found == [(141, ""), (1, "mmt: error: [Errno 28] No space left on device\n")]


@pytest.mark.slow
def test_processes_wait_for_a_validation_beyond_their_groups_timeout(project):
    put("slow.py", ["""
import time, datetime, torch, mmt_models
class Slow(mmt_models.Reader):
    def forward(self, states, seen, mask):
        time.sleep(0 if self.training or len(states) == 1 else 25)
        return states
mmt_models.add_reader("slow", Slow, ["grid"])
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
mmt_models.train("corpus", "slow", "demo", "run", ["grid"], {"max_steps": 1}, device="cpu")
"""])  # fmt: skip
    loopback = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback
    interface = "lo" if sys.platform == "linux" else "lo0"
    python(*launcher, "slow.py", cwd=".", PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME=interface)
    assert Path("run/model.safetensors").exists()
