"""Shapes that are drawn from a seed, for `pytest benchmarks/ --sweep N`."""

import math
import random
from statistics import geometric_mean

from benchmarks.report import Row
from benchmarks.shapes import FORWARD, WITH_BACKWARD, Layer, SamplesLast, Shape, Votes

FAMILIES = "context", "output", "one", "pair", "votes", "samples_last"
MOST_OPERATIONS, MOST_NUMBERS = 5e8, 3e6  # which keep a call under about 50 ms


def draw(count: int, seed: int) -> dict[str, Shape | Votes | Layer]:
    """By name. The families take turns, and each size is log-uniform in its range."""
    generator = random.Random(seed)
    shapes: dict[str, Shape | Votes | Layer] = {}

    def sizes(*ranges: tuple[int, int]) -> list[int]:
        return [round(math.exp(generator.uniform(*map(math.log, ends)))) for ends in ranges]

    while len(shapes) < count:
        family = FAMILIES[len(shapes) % len(FAMILIES)]
        modes = (generator.choice([FORWARD, WITH_BACKWARD]),)
        if family == "context":
            drawn = sizes((1, 256), (1, 128), (4, 1_024), (32, 1_024))
            shape = Shape(*drawn, modes)
            numbers = shape.elements_moved
        elif family in ("votes", "samples_last"):
            drawn = sizes((1, 16_384), (1, 1_152), (1, 64), (1, 64))
            shape = (Votes if family == "votes" else SamplesLast)(*drawn, modes)
            numbers = shape.elements_moved
        else:
            B, inputs, _, J, D = drawn = sizes((1, 1_024), (1, 1_152), (4, 512), (1, 512), (1, 128))
            shape = Layer(*drawn, family, modes)
            numbers = max(shape.elements_moved, B * inputs * J * D)  # A baseline makes the votes.
        if shape.operations <= MOST_OPERATIONS and numbers <= MOST_NUMBERS:
            shapes["-".join(map(str, [family, *drawn]))] = shape
    return shapes


def summarize(rows: list[Row]) -> list[str]:
    """The geometric mean of the ratios to the baseline, and the worst calls."""
    lines = []
    for family in (*FAMILIES, ""):
        own = [row for row in rows if row.shape.startswith(family)]
        if ratios := sorted((row.baseline_seconds / row.seconds, row.shape) for row in own):
            mean, slower = geometric_mean(x for x, _ in ratios), sum(x < 0.95 for x, _ in ratios)
            worst = ", ".join(f"{name} {x:.2f}x" for x, name in ratios[:3])
            lines.append(
                f"{family or 'all'}: {mean:.2f}x, {slower} of {len(own)} under 0.95x; {worst}"
            )
    return lines
