"""Plans on their own at one shape: checked, tuned or profiled.

These are the steps of `python -m benchmarks.gpu`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.contest import Contest, Results
from benchmarks.measure import peak_bytes
from benchmarks.requests import request_at
from benchmarks.shapes import FORWARD, SHAPES, WITH_BACKWARD, Layer, Shape, Votes
from benchmarks.winners import add_rows, rows_of
from capsroute import tune
from capsroute.runtime import dispatch
from capsroute.runtime.plan import Plan, plans_for
from capsroute.runtime.workers import in_process, try_every_plan, try_plans
from capsroute.tune import AGREEMENT, CONTEXT

# No size is a multiple of a tile, and masked capsules hold NaN. They are checked in every dtype.
RAGGED = {
    "ragged": Shape(3, 17, 197, 200, (WITH_BACKWARD,)),
    "ragged-outputs": Shape(3, 23, 1_197, 100, (WITH_BACKWARD,), J=3),  # with dropout
    "ragged-votes": Votes(3, 197, 5, 20),
    "ragged-shared": Layer(19, 197, 20, 5, 24, "output"),
    "ragged-pairs": Layer(19, 197, 6, 5, 20, "pair"),
}
REHEARSED = {
    "ragged-outputs": Shape(1, 3, 19, 20, (FORWARD, WITH_BACKWARD), J=3),
    "capsnet": Votes(1, 19, 2, 16),
}
DTYPES = torch.bfloat16, torch.float16, torch.float32


def shape_named(name: str, is_rehearsal: bool) -> Shape | Votes | Layer:
    return (REHEARSED if is_rehearsal else SHAPES | RAGGED)[name]


def plans_at(name: str, is_rehearsal: bool, dtype: torch.dtype = torch.bfloat16) -> list[Plan]:
    """Those whose limits allow the shape, whether or not they have been built."""
    request = request_at(shape_named(name, is_rehearsal), torch.device("cuda"), dtype)
    plans = [plan for plan in plans_for(request) if not plan.name.startswith("cpu")]
    return [plan for plan in plans if not plan.unsupported(request)]


def with_one_seed(operator: Callable[..., Tensor], *inputs: Tensor, **options: object) -> Tensor:
    torch.manual_seed(0)
    return operator(*inputs, **options)


class Steps:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.options, self.name, self.is_rehearsal = options, name, options.rehearse
        self.device = torch.device("cpu" if options.rehearse else "cuda")
        self.shape = shape_named(self.name, self.is_rehearsal)

    def contest(self, mode: str, dtype: torch.dtype) -> Contest:
        contest = Contest(self.shape, mode, self.device, self.is_rehearsal, dtype)
        if self.name in RAGGED:
            capsules = contest.inputs[0 if contest.by_agreement else 1]
            mask = torch.rand(capsules.shape[:2], device=self.device) < 0.8
            capsules.detach()[~mask] = torch.nan
            dropout = (
                {"dropout_p": 0.1} if isinstance(self.shape, Shape) and self.shape.J > 1 else {}
            )
            contest.operator = partial(with_one_seed, contest.operator, mask=mask, **dropout)
        return contest

    def each_plan(self, *dtypes: torch.dtype) -> Iterator[tuple[str, Contest, Results]]:
        """The named plans, or else all. Each is forced until the next is asked for."""
        for dtype in dtypes or DTYPES[:1]:
            for mode in self.shape.modes:
                contest = self.contest(mode, dtype)
                for plan in plans_at(self.name, self.is_rehearsal, dtype):
                    if plan.name in self.options.plans or not self.options.plans:
                        with dispatch.force_plan(plan.name):
                            title = f"{self.name}, {mode}, {dtype}, {plan.name}"
                            yield title, contest, contest.contender(plan.backend.name)

    def check(self) -> bool:
        """Against float64, for the same bits every time, and as the tuner checks."""
        repeats, is_right = 1 if self.is_rehearsal else 20, True
        for title, contest, results in self.each_plan(*DTYPES * (self.name in RAGGED)):
            try:
                contest.check(title, results)
                first = results()
                assert all(all(map(torch.equal, first, results())) for _ in range(repeats))
                print(f"{title}: right, and repeatable")
            except Exception as error:
                is_right = False
                print(f"{title}: FAILED {error!r:.300}")
        # This also compiles the kernels of the modes that `tune` adds.
        for name in self.options.plans if self.name not in RAGGED else ():
            options = self.tune_options(f"--backend={name.partition('.')[0]}")
            kinds = tune.kinds_of_call(options, *options.batch, *options.tokens, *options.capsules)
            found = try_plans([kind._replace(plans=[name]) for kind in kinds.values()])
            for reason in [why for record in found.values() for why in record.failed.values()]:
                is_right = False
                print(f"{self.name}: FAILED {reason}")
        return is_right

    def tune_options(self, *more: str) -> argparse.Namespace:
        shape = self.shape
        if isinstance(shape, Shape):
            sizes = f"{CONTEXT} --tokens {shape.T} --capsules {shape.N}"
        else:
            sizes = f"{AGREEMENT} --capsules {shape.inputs_each} --outputs {shape.J}"
        if isinstance(shape, Layer):
            sizes += f" --input-dim {shape.K} --weights {shape.weights}"
            sizes += " --initial-logits" * (shape.weights == "one")
        parser = argparse.ArgumentParser()
        tune.add_arguments(parser)
        return parser.parse_args([*f"{sizes} --batch {shape.B} --width {shape.D}".split(), *more])

    def tune(self) -> bool:
        """As `python -m capsroute tune`, but the plans share a process until one ends it."""
        options, timeout = self.tune_options(f"--dtype={self.options.dtype}"), self.options.timeout
        sizes = *options.batch, *options.tokens, *options.capsules
        kinds = in_process(timeout, tune.kinds_of_call, options, *sizes)
        try:
            records = in_process(timeout, try_plans, list(kinds.values()))
            for key, record in records.items():
                dispatch.tuner.cache.write(key, record.passed, {})
        except ChildProcessError:
            records = try_every_plan(list(kinds.values()), timeout)
        found = {mode: (kind, records[kind.key]) for mode, kind in kinds.items()}
        for mode, (_, record) in found.items():
            tune.show(f"{self.name}, {options.dtype}, {mode}", record)
        modes = {FORWARD: "inference", WITH_BACKWARD: "training"}
        rows = [
            row
            for mode in self.shape.modes
            for row in rows_of(self.name, mode, *found[modes.get(mode, mode)])
        ]
        add_rows(self.options.times, rows, ("shape", "dtype"))
        return not any(record.failed for _, record in found.values())

    def profile(self) -> bool:
        """Each kernel's time, the host's time for an eager call, and the peak of memory."""
        for title, _, results in self.each_plan():
            self.show_profile(title, results)
        return True

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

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
                print(f"  {micros:8.1f} us {event.count / calls:4.0f} x {event.key:.100}")

    def once(self) -> bool:
        """One forward call of each plan, for an outside profiler."""
        for _, contest, results in self.each_plan():
            if contest.mode == FORWARD:
                results()
        self.wait()
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["check", "tune", "profile", "once"])
    parser.add_argument("shapes", help="with commas between them")
    parser.add_argument("plans", nargs="*")
    parser.add_argument("--dtype", default="bfloat16", help="for tune")
    parser.add_argument("--timeout", type=int, default=300, help="for tune")
    parser.add_argument("--times", type=Path, default=Path("plans.csv"), help="for tune")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--crash")
    parser.add_argument("--hang")
    options = parser.parse_args()
    if options.rehearse:
        from tests.simulated_gpu import crash, hang, simulate_gpu

        simulate_gpu(faults=[(options.crash, crash), (options.hang, hang)])
    passed = [getattr(Steps(name, options), options.step)() for name in options.shapes.split(",")]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
