"""Calls that are drawn from a seed, for `pytest benchmarks/ --sweep N`."""

import math
import random
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.report import Row
from benchmarks.shapes import (
    ANSWER,
    FORWARD,
    STEPS,
    TRAINING,
    AnyShape,
    Layer,
    SamplesLast,
    Shape,
    Votes,
)

FAMILIES = "context", "output", "one", "pair", "votes", "samples_last"
KINDS = "float32", "bfloat16", "r1", "r3", "prepared", "compiled", "exported"
MOST_OPERATIONS, MOST_NUMBERS = 5e8, 3e6  # which keep a call under about 50 ms


def draw(count: int, seed: int) -> dict[str, tuple[AnyShape, dict[str, Any]]]:
    """By name, a shape and the options of its `Contest`.

    The families take turns, and each size is log-uniform in its range.
    """
    generator = random.Random(seed)
    calls: dict[str, tuple[AnyShape, dict[str, Any]]] = {}

    def sizes(*ranges: tuple[int, int]) -> list[int]:
        return [round(math.exp(generator.uniform(*map(math.log, ends)))) for ends in ranges]

    while len(calls) < count:
        turn, family = len(calls) // len(FAMILIES), FAMILIES[len(calls) % len(FAMILIES)]
        tracer = {9: "compiled", 19: "exported"}.get(turn % 20, "")
        is_prepared = family == "context" and turn % 3 == 2 and not tracer
        mode = (
            ANSWER
            if is_prepared
            else FORWARD
            if tracer == "exported"
            else generator.choice(TRAINING)
        )
        shape: AnyShape
        if family == "context":
            B, T, N, D, J = drawn = sizes((1, 256), (1, 128), (4, 1_024), (32, 1_024), (1, 4))
            shape = Shape(B, T, N, D, (mode,), J)
            numbers = shape.elements_moved
        elif family in ("votes", "samples_last"):
            drawn = sizes((1, 16_384), (1, 1_152), (1, 64), (1, 64))
            shape = (Votes if family == "votes" else SamplesLast)(*drawn, (mode,))
            numbers = shape.elements_moved
        else:
            B, inputs, _, J, D = drawn = sizes((1, 1_024), (1, 1_152), (4, 512), (1, 512), (1, 128))
            shape = Layer(*drawn, family, (mode,))
            numbers = max(shape.elements_moved, B * inputs * J * D)  # A baseline makes the votes.
        operations = shape.operations * (STEPS / 4 if is_prepared else 1)
        if operations <= MOST_OPERATIONS and numbers <= MOST_NUMBERS:
            dtype, iterations = generator.choice(["float32", "bfloat16"]), generator.choice([1, 3])
            words = family, *drawn, dtype, f"r{iterations}", tracer or "prepared" * is_prepared
            how = {"dtype": getattr(torch, dtype), "iterations": iterations, "tracer": tracer}
            calls["-".join(map(str, words)).rstrip("-")] = shape, how
    return calls


def summarize(rows: list[Row]) -> list[str]:
    """The geometric mean of the ratios to the baseline, and the worst calls."""
    lines = []
    for word in (*FAMILIES, *KINDS, "all"):
        own = [row for row in rows if word in (*row.shape.split("-"), "all")]
        if ratios := sorted((row.baseline_seconds / row.seconds, row.shape) for row in own):
            mean, slower = geometric_mean(x for x, _ in ratios), sum(x < 0.95 for x, _ in ratios)
            worst = ", ".join(f"{name} {x:.2f}x" for x, name in ratios[:2])
            lines.append(f"{word}: {mean:.2f}x, {slower} of {len(own)} under 0.95x; {worst}")
    return lines
