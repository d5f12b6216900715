"""`make gpu-measure` keeps to its time, and survives what a plan may do."""

import csv
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock

from benchmarks.jobs import Job, run
from tests.programs import ROOT, python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

# Its child holds a lock for as long as it lives.
FAMILY = """
import subprocess, sys, filelock, time
if len(sys.argv) == 2:
    subprocess.run([sys.executable, __file__, sys.argv[1], "child"])
with filelock.FileLock(sys.argv[1]):
    print("holding")
    time.sleep(600)
"""


@pytest.fixture
def family(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    return [sys.executable, str(tmp_path / "family.py"), str(tmp_path / "lock")]


def test_a_crash_or_a_hang_costs_only_its_own_job(tmp_path):
    jobs = [Job("a", ["sh", "-c", "kill -9 $$"]), Job("b", ["sleep", "600"], seconds=0.2)]
    jobs += [Job("c", ["sh", "-c", "echo $WORD"], environment={"WORD": "passed"})]
    problems = run(jobs, 1, time.monotonic() + 300, tmp_path / "log")
    assert [line.partition(":")[0] for line in problems] == ["Failed (-9)", "Stopped at its limit"]
    assert (tmp_path / "log").read_text().endswith("\npassed\n")


def test_the_deadline_ends_what_runs_and_names_what_is_left(tmp_path):
    jobs = [Job("a", ["sleep", "600"]), Job("b", ["true"])]
    problems = run(jobs, 1, time.monotonic() + 2, tmp_path / "log")
    assert problems == ["Stopped at its limit: sleep 600", "Left out for lack of time: true"]


def test_no_child_outlives_a_call_that_is_killed(tmp_path, family):
    log = tmp_path / "log"
    log.touch()
    program = "import sys, pathlib; from benchmarks.jobs import Job, run; "
    program += "run([Job('a', sys.argv[2:])], 1, float('inf'), pathlib.Path(sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", program, log, *family], cwd=ROOT) as call:
        while "holding" not in log.read_text():
            assert call.poll() is None
            time.sleep(0.05)
        call.kill()
    with FileLock(tmp_path / "lock", timeout=60) as lock:
        assert lock.is_locked


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU plays the part of a GPU")
def test_the_three_calls_with_a_plan_that_crashes_and_one_that_hangs(
    require, tmp_path, monkeypatch
):
    for name in ("triton", "cuda"):
        require(name)
    # pytest-benchmark times nothing in a process that inherits this.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    options = "--rehearse --crash=cuda.paired --hang=triton.split --workers=2 --patience=150"
    one, two, three = (
        python(
            "-m",
            "benchmarks.gpu",
            f"--call={n}",
            f"--out={tmp_path}",
            *options.split(),
            check=False,
        )
        for n in (1, 2, 3)
    )
    crashed, hung = (
        [line for line in one.stdout.splitlines() if line.startswith(fate)]
        for fate in ("Failed", "Stopped")
    )
    assert len(crashed) == len(hung) == 1
    assert "outputs cuda.paired" in crashed[0] and "capsnet triton.split" in hung[0]
    assert "Failed in some row: cuda.paired (context), triton.split" in two.stdout
    assert three.returncode == 0 and "Win no row in bfloat16: " in three.stdout
    rows = list(csv.DictReader((tmp_path / "plans.csv").read_text().splitlines()))
    assert sum("graph" in row["wins"] for row in rows) == 6  # two shapes, by three directions
    assert (tmp_path / "cpu-eager.csv").exists() and (tmp_path / "tuned/cpu-eager.csv").exists()
