"""Every measurement of the GPU back ends, in three calls that each end within ten minutes.

The most valuable comes first. Each command is a process of its own, so a fault ends only that one,
and all that it prints is added to measurements.txt as it goes.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import jobs
from benchmarks.jobs import Job
from benchmarks.plans import RAGGED, REHEARSED, plans_at
from benchmarks.shapes import SHAPES
from benchmarks.winners import add_rows, read_rows, summary, winners_at

PARTS = ["build", "check", "cold", "tune", "sanitizer", "suite", "benchmarks", "profile", "tuned"]
EXTRA_PARTS = ["float32", "counters"]  # These run only if they are named.
# The shapes with published figures come first, in case time runs out.
FIRST = ["grid", "regions", "beam", "one", "vqa", "large", "video", "capsnet", "text"]
PYTEST = [sys.executable, "-m", "pytest", "-q"]
SANITIZER = "tests/builds/test_compute_sanitizer.py"


class Stage(NamedTuple):
    until: float  # seconds from the start of the call, so time that is left over is not lost
    jobs: list[Job]
    side_by_side: bool = False  # Whatever is timed has the card to itself.


class Measurement:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.out, self.scratch = options, options.out, scratch
        self.is_rehearsal = options.rehearse
        # What a later call needs of an earlier one. `out` may be another folder each time.
        self.kept = options.out / "kept" if self.is_rehearsal else Path("build/gpu-measure")
        self.first = list(REHEARSED) if self.is_rehearsal else FIRST
        self.others = [] if self.is_rehearsal else [name for name in SHAPES if name not in FIRST]
        self.shapes = self.first + self.others

    def job(self, part: str, command: list[str], cache: Path | None = None, **rest: object) -> Job:
        """With an empty cache, so that no choice made on a crowded card is ever used again."""
        cache = cache or tempfile.mkdtemp(dir=self.scratch)
        return Job(part, command, environment={"CAPSROUTE_CACHE": str(cache)}, **rest)

    def build(self) -> Job:
        """It does nothing where an earlier call's build is still there."""
        return Job("build", [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"])

    def step(self, step: str, shape: str, *options: str) -> list[str]:
        faults = [
            f"--{how}={name}" for how in ("crash", "hang") if (name := vars(self.options)[how])
        ]
        rehearsal = ["--rehearse", *faults] * self.is_rehearsal
        return [sys.executable, "-m", "benchmarks.plans", step, shape, *options, *rehearsal]

    def checks(self, *backends: str) -> list[Job]:
        shapes = self.shapes if self.is_rehearsal else [*self.first, *RAGGED, *self.others]
        return [
            self.job("check", self.step("check", shape, plan.name), seconds=self.options.patience)
            for shape in shapes
            for plan in plans_at(shape, self.is_rehearsal)
            if plan.backend.name in backends
        ]

    def tuning(self, part: str, *options: str) -> Job:
        """It starts a process for each shape. The checks have compiled the kernels."""
        rest = f"--times={self.kept / 'plans.csv'}", f"--timeout={self.options.patience // 3}"
        command = self.step("tune", ",".join(self.shapes), *rest, *options)
        return self.job(part, command, self.kept / "cache", then=self.publish_times)

    def publish_times(self) -> None:
        add_rows(self.out / "plans.csv", read_rows(self.kept / "plans.csv"), ("shape", "dtype"))

    def times(self) -> list[dict[str, str]]:
        return read_rows(self.kept / "plans.csv") or read_rows(self.out / "plans.csv")

    def tests(self, part: str, path: str, selection: str = "") -> Job:
        workers = [f"-n{self.options.workers}"] * (not self.is_rehearsal)
        options = "--backends=reference,torch,triton,cuda", "-vv", "-k", selection, *workers
        return self.job(part, [*PYTEST, path, *options])

    def pytest_benchmarks(self, shape: str, *options: str) -> list[str]:
        if self.is_rehearsal:
            shape, options = "one", (*options, "--device=cpu", "--eager", "-k", "cpu and forward")
        return [*PYTEST, "benchmarks", f"--shapes={shape}", "-k", "auto", *options]

    def baselines(self, part: str, *options: str) -> list[Job]:
        """They go into PyTorch's cache."""
        return [
            self.job(part, self.pytest_benchmarks(shape, "--benchmark-disable", *options))
            for shape in self.shapes[: 1 if self.is_rehearsal else None]
        ]

    def benchmarks(self, part: str, shapes: list[str], *options: str) -> list[Job]:
        def one(shape: str) -> Job:
            folder, is_tuned = Path(tempfile.mkdtemp(dir=self.scratch)), part == "tuned"
            return self.job(
                part,
                self.pytest_benchmarks(shape, f"--results={folder}", *options),
                self.kept / "cache" if is_tuned else None,
                seconds=self.options.patience,
                then=partial(gather, folder, self.out / "tuned" if is_tuned else self.out),
            )

        return [one(shape) for shape in shapes[: 1 if self.is_rehearsal else None]]

    def call_1(self) -> Iterator[Stage]:
        """Is every plan right? The checks compile the Triton kernels while nvcc works."""
        yield Stage(330, [self.build(), *self.checks("triton", "torch")], True)
        yield Stage(450, self.checks("cuda"), True)
        yield Stage(560, [self.tests("cold", "tests/routing/test_gpu_tuner.py")])

    def call_2(self) -> Iterator[Stage]:
        """Which plan is the fastest, and do the winners pass the harder tests?"""
        yield Stage(300, [self.build()])
        yield Stage(360, [self.tuning("tune")])
        winners = " or ".join(winners_at(self.times())) or "streamed or two_pass or per_sample"
        suite = "tests/routing/test_plans.py" if self.is_rehearsal else "tests/routing"
        tests = [
            self.tests("sanitizer", SANITIZER, f"memcheck and ({winners})"),
            self.tests("suite", suite, f"({winners})" + " and forced" * self.is_rehearsal),
        ]
        yield Stage(560, [*tests, *self.baselines("benchmarks")], True)

    def call_3(self) -> Iterator[Stage]:
        """How fast is a new user's call beside the baseline, and where does the time go?"""
        yield Stage(300, [self.build()])
        eager = self.benchmarks("benchmarks", self.first[:4], "--eager")
        yield Stage(380, self.benchmarks("benchmarks", self.first) + eager)
        times = self.times()
        steps = [self.step("profile", name, *winners_at(times, name)) for name in self.shapes]
        yield Stage(480, [self.job("profile", s, seconds=self.options.patience) for s in steps])
        tuned = self.benchmarks("tuned", self.shapes) if (self.kept / "cache").exists() else []
        yield Stage(560, tuned + self.benchmarks("benchmarks", self.others))

    def float32(self) -> Iterator[Stage]:
        yield Stage(150, self.baselines("float32", "--dtype=float32"), True)
        yield Stage(420, self.benchmarks("float32", self.shapes, "--dtype=float32"))
        yield Stage(560, [self.tuning("float32", "--dtype=float32", "--timeout=120")])

    def counters(self) -> Iterator[Stage]:
        metrics = "lts__t_bytes.sum,dram__bytes.sum,gpu__time_duration.sum"
        ncu = ["ncu", "--clock-control", "none", "--metrics", metrics, "-k", "regex:route|attend"]
        ncu, shapes = ([], self.shapes) if self.is_rehearsal else (ncu, ["grid", "large"])
        yield Stage(560, [self.job("counters", ncu + self.step("once", name)) for name in shapes])


def gather(folder: Path, out: Path) -> None:
    """Adds one shape's results to those of the others."""
    for path in folder.glob("*.csv"):
        add_rows(out / path.name, read_rows(path), ("shape",))
        shutil.copy(path.with_suffix(".json"), out)


def parse_arguments() -> argparse.Namespace:
    names = [*PARTS, *EXTRA_PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"only some of {', '.join(names)}")
    parser.add_argument("--call", type=int, choices=[1, 2, 3], help="(default: all, in turn)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--patience", type=int, default=150, help="seconds for one check")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, without a card")
    parser.add_argument("--crash", metavar="PLAN", help="in a rehearsal, this plan crashes")
    parser.add_argument("--hang", metavar="PLAN", help="in a rehearsal, this plan hangs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"There is no part {unknown.pop()}. The parts: {', '.join(names)}")
    return options


def main() -> None:
    options = parse_arguments()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. --rehearse runs the calls without one.")
    options.out.mkdir(parents=True, exist_ok=True)
    log, problems = options.out / "measurements.txt", []
    calls = [f"call_{n}" for n in ([options.call] if options.call else (1, 2, 3))]
    with tempfile.TemporaryDirectory() as scratch:
        measurement = Measurement(options, Path(scratch))
        for call in [*calls, *(part for part in EXTRA_PARTS if part in options.parts)]:
            start = time.monotonic()
            for stage in getattr(measurement, call)():
                wanted = [job for job in stage.jobs if job.part in (options.parts or PARTS)]
                workers = options.workers if stage.side_by_side else 1
                found = jobs.run(wanted, workers, start + stage.until, log)
                problems += found
                if parts := ", ".join(dict.fromkeys(job.part for job in wanted)):
                    passed, seconds = len(wanted) - len(found), time.monotonic() - start
                    print(
                        f"{parts}: {passed} of {len(wanted)} passed, at {seconds:.0f} s", flush=True
                    )
        times = measurement.times()
    verdict = "\n".join(
        summary(times) if times else ["No plan has been timed yet. Call 2 does that."]
    )
    jobs.note(log, verdict)
    print(*problems[:20], f"Everything is in {log}.", verdict, sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
