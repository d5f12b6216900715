"""Runs commands side by side up to a deadline. None outlives this process, however it ends."""

import shlex
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

# Only this process holds the pipe. When it closes, the reader kills the command's process group.
WATCHED = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'


class Job(NamedTuple):
    part: str
    command: list[str]
    seconds: float = float("inf")  # after which it counts as hanging
    environment: dict[str, str] | None = None  # beside this process's
    then: Callable[[], None] = lambda: None


def note(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        print(text, file=file)


def run(jobs: Iterable[Job], workers: int, deadline: float, log: Path) -> list[str]:
    """Says what became of each job that did not pass. `deadline` is by time.monotonic."""
    waiting, running, problems = list(jobs), [], []

    def report(job: Job, fate: str) -> None:
        problems.append(f"{fate}: {shlex.join(job.command)}")
        note(log, problems[-1])

    while running or (waiting and time.monotonic() < deadline):
        while waiting and len(running) < workers and time.monotonic() < deadline:
            job = waiting.pop(0)
            running.append((job, _start(job, log), min(deadline, time.monotonic() + job.seconds)))
        time.sleep(0.05)
        for entry in list(running):
            job, process, end = entry
            if (status := process.poll()) is None and time.monotonic() < end:
                continue
            process.communicate()  # It closes the pipe.
            running.remove(entry)
            if status != 0:
                report(job, "Stopped at its limit" if status is None else f"Failed ({status})")
            job.then()
    for job in waiting:
        report(job, "Left out for lack of time")
    return problems


def _start(job: Job, log: Path) -> subprocess.Popen:
    variables = [f"{name}={value}" for name, value in (job.environment or {}).items()]
    note(log, f"$ {shlex.join([*variables, *job.command])}")
    command = ["sh", "-c", WATCHED, "sh", "env", "PYTHONUNBUFFERED=1", *variables, *job.command]
    with log.open("ab") as file:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, stderr=file, process_group=0
        )
