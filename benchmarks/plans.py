"""Each plan on its own at the benchmark's shapes: compiled, checked, profiled or tuned.

These are parts of `python -m benchmarks.gpu`.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.contest import Contest, Results
from benchmarks.measure import peak_bytes
from benchmarks.shapes import FORWARD, SHAPES, WITH_BACKWARD, Layer, Shape, Votes
from capsroute import dispatch
from capsroute.backends.calls import AGREEMENT, CONTEXT, PAIRED, SHARED, Request

# No size is a multiple of a tile, and their masked capsules hold NaN.
RAGGED = {
    "ragged": Shape(3, 17, 197, 200, (WITH_BACKWARD,)),
    "ragged-votes": Votes(3, 197, 5, 20),
    "ragged-shared": Layer(19, 197, 20, 5, 24, "output"),
    "ragged-pairs": Layer(19, 197, 6, 5, 20, "pair"),
}
TINY = {
    "ragged": Shape(1, 3, 19, 20, (WITH_BACKWARD,)),
    "capsnet": Votes(1, 19, 2, 16),
    "ragged-pairs": Layer(1, 5, 6, 2, 16, "pair", (WITH_BACKWARD,)),
}


class Plans:
    def __init__(self, options: argparse.Namespace) -> None:
        self.is_rehearsal = options.rehearse
        self.device = torch.device("cpu" if options.rehearse else "cuda")
        self.shapes = TINY if options.rehearse else SHAPES | RAGGED
        if options.shapes:
            self.shapes = {name: self.shapes[name] for name in options.shapes.split(",")}

    def contests(self, leaving_out: object = ()) -> Iterator[tuple[str, Contest]]:
        for name, shape in self.shapes.items():
            for mode in shape.modes if self.is_rehearsal or name not in leaving_out else ():
                contest = Contest(shape, mode, self.device, self.is_rehearsal, torch.bfloat16)
                if name in RAGGED:
                    capsules = contest.inputs[0 if contest.by_agreement else 1]
                    mask = torch.rand(capsules.shape[:2], device=self.device) < 0.8
                    capsules[~mask] = torch.nan
                    contest.operator = partial(contest.operator, mask=mask)
                yield f"{name}, {mode}", contest

    def each_plan(self, contest: Contest) -> Iterator[tuple[str, Results]]:
        """Each plan is forced until the next is asked for."""
        D, J = contest.shape.D, contest.shape.J if contest.by_agreement else 1
        operator = AGREEMENT if contest.by_agreement else CONTEXT
        K = getattr(contest.shape, "K", D)
        if isinstance(contest.shape, Layer):
            operator = PAIRED if contest.shape.weights == "pair" else SHARED
        request = Request(operator, self.device, contest.dtype, J, D, K, 3, contest.by_agreement)
        for plan in dispatch.covering("auto", request):
            with dispatch.force_plan(plan.name):
                yield plan.name, contest.contender("auto")

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def compile(self) -> bool:
        """Fills Triton's cache. What fails here shows in `check`."""
        for title, contest in self.contests():
            for name, results in self.each_plan(contest):
                try:
                    results()
                except Exception as error:
                    print(f"{title}, {name}: {error!r:.300}")
        return True

    def check(self) -> bool:
        """Against float64, and for the same bits every time."""
        repeats, is_right = 1 if self.is_rehearsal else 20, True
        for title, contest in self.contests():
            for name, results in self.each_plan(contest):
                print(f"{title}, {name}: ", end="", flush=True)  # A fault may end the process.
                try:
                    contest.check(name, results)
                    first = results()
                    assert all(all(map(torch.equal, first, results())) for _ in range(repeats))
                    print("right, and repeatable")
                except Exception as error:
                    is_right = False
                    print(f"FAILED {error!r:.300}")
        return is_right

    def profile(self) -> bool:
        """Each kernel's time, the host's time for an eager call, and the peak of memory."""
        for title, contest in self.contests(leaving_out=RAGGED):
            for name, results in self.each_plan(contest):
                self.show_profile(f"{title}, {name}", results)
            if not isinstance(contest.operator, partial):  # No baseline takes a mask.
                name, timed = contest.baseline
                self.show_profile(f"{title}, baseline ({name})", timed.replayed or timed.run)
        return True

    def show_profile(self, title: str, results: Results) -> None:
        calls, is_on_gpu = 1 if self.is_rehearsal else 10, self.device.type == "cuda"
        memory = peak_bytes(results, self.device)
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            results()
        host = (time.perf_counter() - start) / calls
        self.wait()
        with profile(
            activities=[ProfilerActivity.CUDA if is_on_gpu else ProfilerActivity.CPU]
        ) as p:
            for _ in range(calls):
                results()
            self.wait()
        kernels = [
            ((e.self_device_time_total if is_on_gpu else e.self_cpu_time_total) / calls, e)
            for e in p.key_averages()
        ]
        total = sum(micros for micros, _ in kernels)
        print(f"{title}: kernels {total:.1f} us, host {host * 1e6:.0f} us, {memory / 1e6:.1f} MB")
        for micros, event in sorted(kernels, key=lambda pair: -pair[0])[: 3 if calls == 1 else 16]:
            if micros:
                print(
                    f"  {micros:8.1f} us {event.count / calls:4.0f} x {event.key:.100}", flush=True
                )

    def tune(self) -> bool:
        """The tuner over every plan, in both dtypes."""
        from capsroute.__main__ import main

        dtypes = ["bfloat16"] if self.is_rehearsal else ["bfloat16", "float32"]
        for dtype, (name, shape) in product(dtypes, self.shapes.items()):
            if self.is_rehearsal or name not in RAGGED:
                print(f"{name}, {dtype}")
                if not isinstance(shape, Shape):
                    sizes = f"{AGREEMENT} --capsules {shape.inputs_each} --outputs {shape.J}"
                    if isinstance(shape, Layer):
                        sizes += f" --input-dim {shape.K} --weights {shape.weights}"
                        sizes += " --initial-logits" * (shape.weights == "one")
                else:
                    sizes = f"{CONTEXT} --tokens {shape.T} --capsules {shape.N}"
                main(f"tune {sizes} --batch {shape.B} --width {shape.D} --dtype {dtype}".split())
        return True

    def once(self) -> bool:
        """One forward call of each plan, for an outside profiler."""
        for _, contest in self.contests():
            for _, results in self.each_plan(contest) if contest.mode == FORWARD else ():
                results()
        self.wait()
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["compile", "check", "profile", "tune", "once"])
    parser.add_argument("--shapes")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        import pytest

        from tests.simulated_gpu import simulate_gpu

        simulate_gpu(pytest.MonkeyPatch())
    sys.exit(not getattr(Plans(options), options.step)())


if __name__ == "__main__":
    main()
