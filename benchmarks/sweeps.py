"""How the CPU kernel scales, beside the reference: python -m benchmarks.sweeps FOLDER

Each point is the grid shape with one thing changed, forward with backward.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

import capsroute
from benchmarks.measure import Timed, peak_bytes
from benchmarks.report import write_csv
from benchmarks.shapes import SHAPES

CPU, ROUNDS, BACKENDS = torch.device("cpu"), 3, ("cpu", "reference")
SWEEPS = {
    "B": (23, 232, 2_320),
    "T": (1, 4, 16, 64, 160),
    "N": (10, 49, 196, 576, 1_960),
    "D": (64, 128, 256, 512),
    "J": (1, 2, 4, 8),
    "iterations": (1, 2, 3, 5, 8),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "J = 2 over outputs": {"J": 2, "softmax_over": "outputs"},
    "30% masked": {"masked": 0.3},
    "dropout": {"dropout_p": 0.27},
    "D = 250": {"D": 250},
}


def measure(masked: float = 0, **changes: Any) -> dict[str, float]:
    sizes = {name: changes.pop(name) for name in "BTNDJ" if name in changes}
    shape = SHAPES["grid"]._replace(**sizes)
    inputs = [x.requires_grad_() for x in shape.inputs(CPU, torch.float32)]
    mask = torch.rand(shape.B, shape.N) >= masked if masked else None
    d_out = torch.randn(shape.out_shape)

    def results(backend: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        out = capsroute.context_routing(*inputs, mask=mask, backend=backend, **changes)
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]

    for found, wanted in zip(results("cpu"), results("reference"), strict=True):
        assert (found - wanted).norm() <= 5e-3 * wanted.norm()
    calls = {backend: partial(results, backend) for backend in BACKENDS}
    rounds = [
        {name: Timed(call, 1).seconds() for name, call in calls.items()} for _ in range(ROUNDS)
    ]
    seconds = {f"{name}_seconds": median(times[name] for times in rounds) for name in BACKENDS}
    return seconds | {f"{name}_bytes": peak_bytes(call, CPU) for name, call in calls.items()}


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    panels = figure.subplots(2, len(SWEEPS), sharex="col", sharey="row")
    for row, (measured, unit, label) in enumerate(
        [("seconds", 1e-3, "ms"), ("bytes", 1e6, "peak MB")]
    ):
        panels[row, 0].set_ylabel(label)
        for panel, (axis, values) in zip(panels[row], SWEEPS.items(), strict=True):
            points = [point for point in rows if point["axis"] == axis]
            for name in BACKENDS:
                panel.loglog(
                    values, [p[f"{name}_{measured}"] / unit for p in points], "o-", label=name
                )
            panel.set_xticks(values, map(str, values))
            panel.set_xticks([], minor=True)
            panel.set_xlabel(axis if row else "")
            panel.grid(alpha=0.3)
    panels[0, 0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for sweeps.csv and sweeps.png")
    folder = parser.parse_args().folder
    points = [(axis, str(v), {axis: v}) for axis, values in SWEEPS.items() for v in values]
    points += [("option", name, changes) for name, changes in OPTIONS.items()]
    rows = [
        {"axis": axis, "value": value, **measure(**changes)}
        for axis, value, changes in tqdm(points)
    ]
    write_csv(folder / "sweeps.csv", rows)
    plot(rows, folder / "sweeps.png")


if __name__ == "__main__":
    main()
