"""Draws every call of a sweep: python -m benchmarks.chart cpu-sweep.csv speed.png"""

import argparse
import csv
import random
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

FAMILIES = {
    "context": "guided by\na context",
    "votes": "given\nvotes",
    "samples_last": "votes with the\nsamples last",
    "pair": "a matrix for\neach pair",
    "output": "a matrix for\neach output",
    "one": "one\nmatrix",
}
STYLES = {"three iterations": "oC0", "one iteration": "oC1", "compiled": "xC3"}


def kind_of(name: str) -> str:
    if name.endswith("compiled"):
        return "compiled"
    return "one iteration" if "r1" in name.split("-") else "three iterations"


def plot(ratios: dict[str, float], path: Path) -> None:
    """From each call's name, as random_shapes.py gives it, and its ratio to the baseline."""
    figure, spread = Figure(figsize=(8, 3.2), layout="constrained"), random.Random(0)
    axes = figure.subplots()
    for kind, style in STYLES.items():
        names = [name for name in ratios if kind_of(name) == kind]
        places = [list(FAMILIES).index(name.split("-")[0]) for name in names]
        places = [place + spread.uniform(-0.3, 0.3) for place in places]
        axes.semilogy(places, [ratios[name] for name in names], style, markersize=4, label=kind)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="the best PyTorch")
    axes.set_xticks(range(len(FAMILIES)), FAMILIES.values())
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_yticks([0.5, 1, 2, 4, 8, 16], minor=False)
    axes.set_yticks([], minor=True)
    axes.set_ylabel("speed")
    mean, worst = geometric_mean(ratios.values()), min(ratios.values())
    axes.set_title(f"{len(ratios)} random calls: geometric mean {mean:.2f}x, worst {worst:.2f}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    with args.results.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    plot({x["shape"]: float(x["baseline_seconds"]) / float(x["seconds"]) for x in rows}, args.out)


if __name__ == "__main__":
    main()
