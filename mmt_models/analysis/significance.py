"""Confidence intervals and paired tests, by resampling sentences. Ties count against a finding."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmt_models.analysis.metrics import Measured

SEED = 12_345  # sacrebleu's
RESAMPLES, SHUFFLES = 1_000, 10_000
ROUNDING = 1e-9  # Differences this close are ties.
CHOICES_AT_ONCE = 1 << 22


def interval(system: Measured) -> tuple[float, float]:
    """The middle 95% of the scores on resampled test sets."""
    low, high = np.percentile(_resampled(system), [2.5, 97.5])
    return float(low), float(high)


def summarize(system: Measured) -> dict[str, Any]:
    return {"score": system.score, "interval": interval(system)}


def compare(baseline: Measured, system: Measured) -> dict[str, Any]:
    """The system's lead. Its interval comes from scoring both on the same samples."""
    bounds = np.percentile(_resampled(system) - _resampled(baseline), [2.5, 97.5]).tolist()
    p_value = approximate_randomisation(baseline, system)
    return {"score": system.score - baseline.score, "interval": bounds, "p_value": p_value}


def describe(summary: dict[str, Any], style: str = ".1f") -> str:
    score, low, high = (format(x, style) for x in (summary["score"], *summary["interval"]))
    return f"{score} ({low} to {high})"


def paired_bootstrap(baseline: Measured, system: Measured) -> float:
    """Koehn's (2004) test, in sacrebleu's form."""
    differences = abs(_resampled(system) - _resampled(baseline))
    return _p_value(differences - differences.mean(), abs(system.score - baseline.score))


def approximate_randomisation(baseline: Measured, system: Measured) -> float:
    """A sentence's outputs change sides for all runs at once, since runs of a system err alike."""
    random, gap = np.random.default_rng(SEED), system.statistics - baseline.statistics
    sentences, differences = gap.shape[1], []
    for trials in _portions(SHUFFLES, sentences):
        moved = random.integers(2, size=(trials, sentences)).astype(float) @ gap
        ours = system.scores(system.statistics.sum(1, keepdims=True) - moved)
        theirs = baseline.scores(baseline.statistics.sum(1, keepdims=True) + moved)
        differences.append(abs((ours - theirs).mean(0)))
    return _p_value(np.concatenate(differences), abs(system.score - baseline.score))


TESTS = {"bootstrap": paired_bootstrap, "randomisation": approximate_randomisation}


def marked(p_value: float | None) -> str:
    return "" if p_value is None else f"{p_value:.4f}{stars(p_value)}"


def stars(p_value: float) -> str:
    return "*" * ((p_value < 0.05) + (p_value < 0.01))


def _resampled(system: Measured) -> np.ndarray:
    """Every system of one test set gets the same samples."""
    random, sentences = np.random.default_rng(SEED), system.statistics.shape[1]
    scores = []
    for trials in _portions(RESAMPLES, sentences):
        samples = random.choice(sentences, size=(trials, sentences))
        counts = np.stack([np.bincount(sample, minlength=sentences) for sample in samples])
        scores.append(system.scores(counts @ system.statistics).mean(0))
    return np.concatenate(scores)


def _portions(trials: int, choices_each: int) -> Iterator[int]:
    step = max(1, CHOICES_AT_ONCE // choices_each)
    return (min(step, trials - done) for done in range(0, trials, step))


def _p_value(by_chance: np.ndarray, observed: float) -> float:
    if observed <= ROUNDING:
        return 1.0
    return float(((by_chance >= observed - ROUNDING).sum() + 1) / (len(by_chance) + 1))
