"""Kills, full disks, damaged folders and several processes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmt_models.engine.files import read_lines
from tests.programs import ROOT, python
from tests.translation.conftest import PLAIN_STEPS, SMALL, changed_corpus, metrics

pytestmark = pytest.mark.trains

NOISY = {"dropout": 0.1, "routing_dropout": 0.1, "max_steps": 60, "validate_every": 2, "average": 2}
# It forks once for each line in, so that a new trainer need not import PyTorch again.
SERVER = """
import os, signal, sys, matplotlib.figure, torch._dynamo, mmt_models.tools.api
from mmt_models.tools.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        os._exit(main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def arguments(data, out, model, *features, corpus=None, **settings):
    sets = [f"--set={key}={value}" for key, value in (SMALL | settings).items()]
    inputs = f"--corpus={corpus or data / 'corpus'}", *(f"--features={data / f}" for f in features)
    return [
        "train",
        *inputs,
        f"--model={model}",
        "--recipe=demo",
        f"--out={out}",
        "--device=cpu",
        *sets,
    ]


def assert_same_run(found, wanted):
    weights = (load_file(run / "model.safetensors") for run in (found, wanted))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    ours, theirs = ([entry | {"seconds": 0} for entry in metrics(run)] for run in (found, wanted))
    assert ours == theirs


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.long
def test_a_run_killed_at_several_moments(data, run, tmp_path):
    command = sys.executable, "-c", SERVER, *arguments(data, run, "dccn-global", "grid", **NOISY)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen(command, **pipes, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:

        def start():
            print(file=server.stdin, flush=True)
            return int(server.stdout.readline())

        def stamp():
            path = run / "checkpoint.safetensors"
            return path.exists() and path.stat().st_mtime_ns

        start()
        assert int(server.stdout.readline()) == 0
        straight, delays, steps = run.rename(tmp_path / "straight"), [0.1, 1.3, 0.5, 0.9, 0.0], []
        interval = min(entry["seconds"] for entry in metrics(straight))
        for kill in (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
            before, child, deadline = stamp(), start(), time.monotonic() + 60
            # The first dies as it makes the folder, and the others after a checkpoint of their own.
            while (
                stamp() == before if steps else not run.exists()
            ) and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(delays[len(steps)] * (interval if steps else 0.02))
            os.kill(child, kill)
            assert int(server.stdout.readline()) != 0
            steps.append(len(metrics(run)) if (run / "metrics.jsonl").exists() else 0)
        assert steps == sorted(steps) and steps[-1] > 0
        start()
        assert int(server.stdout.readline()) == 0
    assert_same_run(run, straight)


@pytest.mark.usefixtures("with_curve")
def test_a_disk_that_is_full_at_each_write_in_turn(mmt, data, tmp_path, monkeypatch):
    def train(name):
        settings = {"dropout": 0.1, "max_steps": 4, "validate_every": 2, "average": 2}
        return mmt(*arguments(data, tmp_path / name, "transformer", **settings))

    assert train("straight").status == 0
    for fatal in range(1, 11):  # four files at the start, then three for each checkpoint
        calls = count(1)

        def fsync(descriptor, fatal=fatal, calls=calls):
            if next(calls) == fatal:
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert train(str(fatal)).is_refusal("No space left on device", "run the command again")
        assert not list((tmp_path / str(fatal)).glob("*.partial")) and train(str(fatal)).status == 0
        assert_same_run(tmp_path / str(fatal), tmp_path / "straight")


@pytest.fixture
def copies(mmt, dccn_run, data, tmp_path):
    """Tests with copies of the `run`, `corpus` and `grid`, which may have been damaged."""
    for source, name in ((dccn_run, "run"), (data / "corpus", "corpus"), (data / "grid", "grid")):
        shutil.copytree(source, tmp_path / name)
    stores = "--features", tmp_path / "grid", "--features", data / "regions"
    return lambda: mmt("test", tmp_path / "run", "--corpus", tmp_path / "corpus", *stores)


MANIFESTS = ["run/run.json", "corpus/corpus.json", "grid/store.json"]


@pytest.mark.parametrize("size", [0, 100])
@pytest.mark.parametrize(
    "name",
    [
        *MANIFESTS,
        "run/model.safetensors",
        "run/source.subwords",
        "corpus/test.de",
        "grid/00002.values.npy",
    ],
)
def test_a_file_that_is_cut_short(copies, tmp_path, name, size):
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[: min(size, path.stat().st_size // 2)])
    assert copies().is_refusal("damaged", str(path.parent))


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_that_is_newer_or_has_a_wrong_entry(copies, tmp_path, name):
    path = tmp_path / name
    content = json.loads(path.read_text())
    for key in content.keys() - {"format"}:
        path.write_text(json.dumps(content | {key: 7.5}))
        assert copies().is_refusal("damaged", key)
    path.write_text(json.dumps({"format": 99}))
    assert copies().is_refusal("format 99", "Upgrade")


def test_a_damaged_checkpoint(command, run):
    assert command("transformer").status == 0
    save_file({"model": torch.zeros(1)}, run / "checkpoint.safetensors")
    assert command("transformer").is_refusal("checkpoint.safetensors", "another run")


def torchrun(*train, check=True):
    loopback = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    interface = "lo" if sys.platform == "linux" else "lo0"
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, "-m", "mmt_models"
    return python(*launcher, *train, check=check, GLOO_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("dccn", {"accumulate": 2}),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in ("doubly-attention", "dccn-unguided")
        ),
    ],
)
@pytest.mark.long
def test_two_processes_make_the_updates_of_one(mmt, data, tmp_path, model, settings):
    """In corpus order the second process gets every other sentence, and those have no picture.
    The last batch of an epoch has one sentence, so there it gets none at all."""
    names = read_lines(data / "corpus/train.images")
    names = [name * (i % 133 % 2 == 0) for i, name in enumerate(names)]
    corpus = changed_corpus(data, tmp_path / "corpus", train_images=names)
    batches = {"shuffle": False, "batch_unit": "sentences", "batch_size": 133}
    common = PLAIN_STEPS | batches | {"corpus": corpus, "max_steps": 6, "validate_every": 3}
    assert mmt(*arguments(data, tmp_path / "one", model, "grid", "regions", **common)).status == 0
    err = torchrun(
        *arguments(data, tmp_path / "two", model, "grid", "regions", **common, **settings)
    ).stderr
    assert err.count("parameters") == 1
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "model.safetensors") for n in ("two", "one"))
    )
    for ours, theirs in zip(metrics(tmp_path / "two"), metrics(tmp_path / "one"), strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-4)


@pytest.mark.slow
def test_two_processes_resume_with_their_own_dropout(data, tmp_path):
    (tmp_path / "die.py").write_text("""
import os, mmt_models
from mmt_models.engine.trainer import Trainer
update = Trainer.update
Trainer.update = lambda self, batch, step: os._exit(9) if step == 6 else update(self, batch, step)
mmt_models.add_reader("unused", mmt_models.Reader, ["grid"])
""")
    settings = NOISY | {"max_steps": 8}
    straight, resumed = (
        arguments(data, tmp_path / name, "dccn-global", "grid", **settings) for name in "ab"
    )
    torchrun(*straight)
    assert torchrun(*resumed, "--plugin", tmp_path / "die.py", check=False).returncode
    assert "has done 4 of 8" in torchrun(*resumed).stderr
    assert_same_run(tmp_path / "b", tmp_path / "a")
