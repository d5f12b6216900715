"""The CPU kernels beside those of another checkout: python -m benchmarks.versus CHECKOUT OUT.csv

Build the other checkout's kernels first. Each side has a process, and they take turns.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import Timed
from benchmarks.shapes import PREPARED, SHAPES, WITH_BACKWARD, Shape

ROUNDS, CPU = 9, torch.device("cpu")


@lru_cache(maxsize=1)
def timed(name: str, mode: str, dtype: torch.dtype) -> Timed:
    import capsroute  # Only now is this side's checkout on the path.

    shape = SHAPES[name]
    operator = capsroute.context_routing if isinstance(shape, Shape) else capsroute.dynamic_routing
    inputs = [x.requires_grad_(mode == WITH_BACKWARD) for x in shape.inputs(CPU, dtype)]
    if mode == PREPARED:
        module = capsroute.ContextRouting(shape.D, shape.D, bias=False).requires_grad_(False)
        prepared = module.prepare(inputs[1])
        return Timed.of(lambda: module(inputs[0], prepared), CPU)
    if mode == WITH_BACKWARD:
        d_out = torch.randn(shape.out_shape, dtype=dtype)
        return Timed.of(lambda: torch.autograd.grad(operator(*inputs), inputs, d_out), CPU)
    return Timed.of(lambda: operator(*inputs), CPU)


def seconds(*case: object) -> float:
    time.sleep(0.03)  # The other side's threads are still spinning.
    return timed(*case).seconds()


def use(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))


def main() -> None:
    from benchmarks.report import write_csv

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shapes", default="grid,regions,beam,one,vqa,large,video,capsnet,text")
    args = parser.parse_args()
    sides = [
        ProcessPoolExecutor(1, get_context("spawn"), use, (checkout.resolve(),))
        for checkout in (args.checkout, Path(__file__).parents[1])
    ]
    rows = []
    for name in args.shapes.split(","):
        for dtype in [torch.float32, *[torch.bfloat16] * (name == "grid")]:
            for mode in SHAPES[name].modes:
                rounds = [
                    [side.submit(seconds, name, mode, dtype).result() for side in sides]
                    for _ in range(ROUNDS)
                ]
                theirs, ours = map(median, zip(*rounds, strict=True))
                case = {"shape": name, "mode": mode, "dtype": str(dtype).removeprefix("torch.")}
                rows.append(case | {"their_seconds": theirs, "seconds": ours})
                print(*case.values(), f"{ours * 1e3:.3f} ms, {ours / theirs:.2f} of their time")
    write_csv(args.out, rows)


if __name__ == "__main__":
    main()
