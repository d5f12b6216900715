"""The CPU kernels beside those of another checkout: python -m benchmarks.versus CHECKOUT OUT.csv

Build the other checkout's kernels first. Each side has a process, and they take turns. The least
time of each counts, since other work on the machine can only add to it.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.measure import Timed
from benchmarks.shapes import PREPARED, SHAPES, TRAINING, WITH_BACKWARD, Layer, Shape, Votes

ROUNDS, CPU = 11, torch.device("cpu")
# Calls with almost no work, which show what the host costs.
LEAST = Shape(1, 1, 1, 16, TRAINING)
CASES = {
    "least": LEAST,
    "least-module": LEAST,
    "least-votes": Votes(1, 1, 2, 16),
    "least-layer": Layer(1, 1, 16, 2, 16, "output"),
    **SHAPES,
}


@lru_cache(maxsize=1)
def timed(name: str, mode: str, dtype: torch.dtype) -> Timed:
    import capsroute  # Only now is this side's checkout on the path.

    shape, learns = CASES[name], mode == WITH_BACKWARD
    leaves = inputs = [x.requires_grad_(learns) for x in shape.inputs(CPU, dtype)]
    if isinstance(shape, Layer):
        U, W, *logits = inputs
        count, is_one = len(W) if shape.weights == "pair" else None, shape.weights == "one"
        layer = capsroute.DynamicRouting(shape.K, shape.D, shape.J, count, one_matrix=is_one)
        layer.load_state_dict({"vote_weight": W})
        call, leaves = (
            partial(layer.requires_grad_(learns), U, None, *logits),
            [U, layer.vote_weight],
        )
    elif mode == PREPARED:
        module = capsroute.ContextRouting(shape.D, shape.D, bias=False).requires_grad_(False)
        call = partial(module, inputs[0], module.prepare(inputs[1]))
    elif name == "least-module":
        module = capsroute.ContextRouting(shape.D, shape.D).requires_grad_(learns)
        call, leaves = partial(module, *inputs[:2]), [*inputs[:2], *module.parameters()]
    else:
        is_guided = isinstance(shape, Shape)
        call = partial(
            capsroute.context_routing if is_guided else capsroute.dynamic_routing, *inputs
        )
    d_out = torch.randn_like(call())
    return Timed.of((lambda: torch.autograd.grad(call(), leaves, d_out)) if learns else call, CPU)


def seconds(*case: object) -> float:
    time.sleep(0.03)  # The other side's threads are still spinning.
    if (own := timed(*case)).calls == 1:
        return own.seconds()
    return min(own.seconds() for _ in range(5))  # A short call would be timed in a cold cache.


def use(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))


def main() -> None:
    from benchmarks.report import write_csv

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--shapes", default=",".join(CASES))
    args = parser.parse_args()
    sides = [
        ProcessPoolExecutor(1, get_context("spawn"), use, (checkout.resolve(),))
        for checkout in (args.checkout, Path(__file__).parents[1])
    ]
    rows = []
    for name in args.shapes.split(","):
        for dtype in [torch.float32, *[torch.bfloat16] * (name == "grid")]:
            for mode in CASES[name].modes:
                rounds = [
                    [side.submit(seconds, name, mode, dtype).result() for side in sides]
                    for _ in range(ROUNDS)
                ]
                theirs, ours = map(min, zip(*rounds, strict=True))
                case = {"shape": name, "mode": mode, "dtype": str(dtype).removeprefix("torch.")}
                rows.append(case | {"their_seconds": theirs, "seconds": ours})
                print(*case.values(), f"{ours * 1e3:.3f} ms, {ours / theirs:.2f} of their time")
    write_csv(args.out, rows)


if __name__ == "__main__":
    main()
