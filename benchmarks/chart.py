"""Draws the README's chart from a result: python -m benchmarks.chart cpu.csv speed.png"""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.shapes import TRAINING

LABELS = {
    "grid": "context-guided,\nResNet grid",
    "regions": "context-guided,\n10 regions",
    "base": "context-guided,\nwidth 768",
    "video": "context-guided,\nvideo",
    "capsnet-layer": "CapsNet's\nlast layer",
    "mind-layer": "MIND's\ninterests",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with args.results.open(encoding="utf-8", newline="") as file:
        rows = {(r["shape"], r["mode"]): r for r in csv.DictReader(file) if r["contender"] == "cpu"}
    figure = Figure(figsize=(8, 2.7), layout="constrained")
    axes = figure.subplots()
    for offset, mode in zip((-0.2, 0.2), TRAINING, strict=True):
        found = [rows[shape, mode] for shape in LABELS]
        ratios = [float(r["baseline_seconds"]) / float(r["seconds"]) for r in found]
        bars = axes.bar([i + offset for i in range(len(ratios))], ratios, 0.38, label=mode)
        axes.bar_label(bars, fmt="%.1fx")
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="the best PyTorch")
    axes.set_xticks(range(len(LABELS)), LABELS.values())
    axes.set_ylabel("speed, two CPU cores")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
