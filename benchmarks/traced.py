"""What tracing adds to our own eager call on a CPU: python -m benchmarks.traced OUT.csv

Each tracer also gets a graph that does nothing, which shows what PyTorch itself takes for a call.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from benchmarks.contest import COMPILE, Contest
from benchmarks.measure import Timed
from benchmarks.report import write_csv
from benchmarks.shapes import FORWARD
from benchmarks.versus import CASES, CPU

ROUNDS = 41
DEFAULT_SHAPES = "least-votes", "least-layer", "one", "beam", "text-layer"


def ahead_of_time(module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable:
    with TemporaryDirectory() as folder:
        program, path = torch.export.export(module, inputs), f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        return torch._inductor.aoti_load_package(path)


TRACERS: dict[str, Callable[[nn.Module, tuple[Tensor, ...]], Callable]] = {
    "compiled": lambda module, _: COMPILE(module),
    "exported": lambda module, inputs: torch.export.export(module, inputs).module(),
    "AOTInductor": ahead_of_time,
}


class Empty(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(1)


def measure(name: str, tracer: str) -> dict[str, float]:
    """The median seconds of each way, forward. They take turns."""
    torch.compiler.reset()
    contest = Contest(CASES[name], FORWARD, CPU)
    module, inputs = contest.as_module("auto")
    traced, empty = (partial(TRACERS[tracer](x, inputs), *inputs) for x in (module, Empty()))
    contest.check(tracer, lambda: [traced()])
    calls = {"eager": partial(module, *inputs), "traced": traced, "empty": empty}
    ways = {f"{way}_seconds": Timed.of(call, CPU) for way, call in calls.items()}
    rounds = [{way: timed.seconds() for way, timed in ways.items()} for _ in range(ROUNDS)]
    return {way: median(times[way] for times in rounds) for way in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shapes", default=",".join(DEFAULT_SHAPES))
    args, rows = parser.parse_args(), []
    for name in args.shapes.split(","):
        for tracer in TRACERS:
            rows.append({"shape": name, "tracer": tracer} | (times := measure(name, tracer)))
            print(name, tracer, *[f"{way} {x:.6f}" for way, x in times.items()])
    write_csv(args.out, rows)


if __name__ == "__main__":
    main()
