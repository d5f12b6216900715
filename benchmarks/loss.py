"""Our loss and dropout against PyTorch's, on a CPU: python -m benchmarks.loss FOLDER

Each time is of forward and backward, at the sizes of the recipe `quick`. The trainer needs the
plain negative log-likelihood beside the smoothed loss, so PyTorch's side computes both.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.measure import Timed
from benchmarks.report import write_csv
from mmt_models.engine.runtime import PooledDropout
from mmt_models.models.layers import CPU_NUMBERS_AT_ONCE, SmoothedLoss

VOCABULARY, TOKENS, WIDTH, ROUNDS = 6_000, 2_048, 128, 31


def our_loss(logits: Tensor, target: Tensor) -> None:
    torch.autograd.grad(SmoothedLoss.apply(logits, target, 0.1)[0].sum(), logits)


def pytorchs_loss(logits: Tensor, target: Tensor) -> None:
    cross_entropy(logits.detach(), target, reduction="none")
    torch.autograd.grad(cross_entropy(logits, target, label_smoothing=0.1, reduction="sum"), logits)


def drop(module: nn.Module, x: Tensor) -> None:
    torch.autograd.grad(module(x).sum(), x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for loss-cpu.csv")
    path = parser.parse_args().folder / "loss-cpu.csv"
    logits = torch.randn(CPU_NUMBERS_AT_ONCE // VOCABULARY, VOCABULARY, requires_grad=True)
    target = torch.randint(VOCABULARY, (len(logits),))
    states, rows = torch.randn(TOKENS, WIDTH, requires_grad=True), []
    for name, calls in {
        "loss": [partial(loss, logits, target) for loss in (our_loss, pytorchs_loss)],
        "dropout": [partial(drop, kind(0.2), states) for kind in (PooledDropout, nn.Dropout)],
    }.items():
        rounds = [[Timed(call, 1).seconds() * 1e3 for call in calls] for _ in range(ROUNDS)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        rows.append({"part": name, "ours_ms": ours, "pytorch_ms": theirs})
    write_csv(path, [row | {"threads": torch.get_num_threads()} for row in rows])
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
