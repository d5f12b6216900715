"""Every measurement of the GPU back ends, in parts that each end within nine minutes.

Each command is a process of its own, so a fault ends only that one, and all that it prints is added
to measurements.txt as it goes. `--rehearse` runs the same parts at tiny sizes without a card.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.plans import RAGGED, TINY
from benchmarks.shapes import SHAPES

PART_SECONDS = 540
Command = list[str]


def parts(out: Path, workers: int, rehearse: bool) -> dict[str, list[list[Command]]]:
    """Each part's stages. The commands of a stage run side by side."""
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "--backends=reference,torch,triton,cuda"]
    shapes = ["capsnet"] if rehearse else list(SHAPES)

    def plans(step: str, *options: str) -> Command:
        return [python, "-m", "benchmarks.plans", step, *options, *["--rehearse"] * rehearse]

    def benchmarks(names: list[str], *options: str) -> Command:
        on_cpu = ["--device=cpu", "--eager", "--benchmark-disable", "-k", "forward"] * rehearse
        command = [*pytest[:4], "benchmarks", "--shapes", ",".join(names), f"--results={out}"]
        return [*command, "-k", "auto", *options, *on_cpu]

    def compile_baselines(*options: str) -> Command:
        return benchmarks(shapes, "--benchmark-disable", f"-n{workers}", *options)

    every_shape = TINY if rehearse else SHAPES | RAGGED
    counters = "lts__t_bytes.sum,dram__bytes.sum,gpu__time_duration.sum"
    ncu = ["ncu", "--clock-control", "none", "--metrics", counters, "-k", "regex:route|attend"]
    sanitizer = [*pytest, "tests/builds/test_compute_sanitizer.py", f"-n{workers}"]
    return {
        "build": [
            [[python, "setup.py", "--quiet", "build_ext", "--inplace"]],
            [[python, "-m", "capsroute"]],
            [compile_baselines(), *(plans("compile", "--shapes", name) for name in every_shape)],
        ],
        "check": [[plans("check", "--shapes", name)] for name in every_shape],
        "profile": [[plans("profile")]],
        "tune": [[plans("tune")]],
        "benchmarks": [[benchmarks(shapes)], [benchmarks(shapes[:4], "--eager")]],
        "float32": [
            [compile_baselines("--dtype=float32")],
            [benchmarks(shapes, "--dtype=float32")],
        ],
        "cold": [[[*pytest, "tests/routing/test_gpu_tuner.py", f"-n{workers}"]]],
        "sanitizer": [[sanitizer]],
        "counters": [
            [
                ncu * (not rehearse)
                + plans("once", "--shapes", "capsnet" if rehearse else "grid,large")
            ]
        ],
    }


def run(command: Command, log: Path, deadline: float) -> bool:
    def note(text: str) -> None:
        with log.open("a", encoding="utf-8") as file:
            print(text, file=file)

    note(f"$ {' '.join(command)}")
    if not shutil.which(command[0]):
        note(f"{command[0]} is not installed, so this was left out.")
        return True
    with log.open("ab") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # Its workers too.
        note(f"Stopped at the part's limit of {PART_SECONDS} seconds.")
        return False


def main() -> None:
    names = list(parts(Path(), 1, False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(names)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"There is no part {unknown.pop()}. The parts: {', '.join(names)}")
    options.out.mkdir(parents=True, exist_ok=True)
    log, failed = options.out / "measurements.txt", []
    os.environ["PYTHONUNBUFFERED"] = "1"
    if options.rehearse:
        os.environ["CAPSROUTE_CACHE"] = str(options.out / "cache")
    for name in options.parts or names:
        start, passed = time.monotonic(), True
        for stage in parts(options.out, options.workers, options.rehearse)[name]:
            with ThreadPoolExecutor(options.workers) as threads:
                jobs = [threads.submit(run, each, log, start + PART_SECONDS) for each in stage]
            passed &= all(job.result() for job in jobs)
        failed += [name] * (not passed)
        print(
            f"{name}: {'done' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s",
            flush=True,
        )
    print(f"Everything is in {log}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
