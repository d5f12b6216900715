"""Intervals and paired tests, by resampling sentences and seeds. Ties count against a finding."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from mmt_models.engine.metrics import Measured

SEED = 12_345  # sacrebleu's
RESAMPLES, SHUFFLES = 1_000, 10_000
ROUNDING = 1e-9  # Differences this close are ties.
CHOICES_AT_ONCE = 1 << 22
Key = TypeVar("Key")


def interval(system: Measured) -> tuple[float, float]:
    """The middle 95% of the scores on resampled test sets."""
    low, high = np.percentile(_resampled(system), [2.5, 97.5])
    return float(low), float(high)


def summarize(system: Measured) -> dict[str, Any]:
    return {"score": system.score, "interval": interval(system)}


def compare(baseline: Measured, system: Measured, same_runs: bool = False) -> dict[str, Any]:
    """The system's lead. `same_runs` is for one system's runs under two conditions."""
    leads = _resampled(system) - _resampled(baseline)
    leads += _luck_of_seeds(baseline, system, RESAMPLES, same_runs)
    bounds = np.percentile(leads, [2.5, 97.5]).tolist()
    p_value = approximate_randomisation(baseline, system, same_runs)
    return {"score": system.score - baseline.score, "interval": bounds, "p_value": p_value}


def describe(summary: dict[str, Any], style: str = ".1f") -> str:
    score, low, high = (format(x, style) for x in (summary["score"], *summary["interval"]))
    return f"{score} ({low} to {high})"


def paired_bootstrap(baseline: Measured, system: Measured) -> float:
    """Koehn's (2004) test, for single runs in sacrebleu's form."""
    leads, observed = _resampled(system) - _resampled(baseline), abs(system.score - baseline.score)
    if len(baseline.by_run) == len(system.by_run) == 1:
        return _p_value(abs(leads) - abs(leads).mean(), observed)
    luck = _luck_of_seeds(baseline, system, RESAMPLES)
    return _p_value(abs(leads - leads.mean() + luck), observed)


def approximate_randomisation(
    baseline: Measured, system: Measured, same_runs: bool = False
) -> float:
    """A sentence's outputs change sides for all runs at once, since runs of a system err alike."""
    random, gap = np.random.default_rng(SEED), system.statistics - baseline.statistics
    sentences, differences = gap.shape[1], []
    for trials in _portions(SHUFFLES, sentences):
        moved = random.integers(2, size=(trials, sentences)).astype(float) @ gap
        ours = system.scores(system.statistics.sum(1, keepdims=True) - moved)
        theirs = baseline.scores(baseline.statistics.sum(1, keepdims=True) + moved)
        differences.append((ours - theirs).mean(0))
    by_chance = np.concatenate(differences) + _luck_of_seeds(baseline, system, SHUFFLES, same_runs)
    return _p_value(abs(by_chance), abs(system.score - baseline.score))


TESTS = {"bootstrap": paired_bootstrap, "randomisation": approximate_randomisation}


def holm(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Holm's (1979) correction: the level then holds for all of these tests together."""
    corrected, highest = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        corrected[key] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[key]))
    return corrected


def holm_note(tests: int) -> str:
    return f", with Holm's correction for {tests} tests" if tests > 1 else ""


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


def _luck_of_seeds(
    baseline: Measured, system: Measured, trials: int, same_runs: bool = False
) -> np.ndarray:
    """By how much the system's lead would differ, in each trial, with new seeds.

    Drawing three runs again from themselves would find a difference far too often. So the error
    of their mean is drawn from Student's t, with Welch's degrees of freedom.
    """
    groups = [system.by_run - baseline.by_run] if same_runs else [baseline.by_run, system.by_run]
    several = [scores for scores in groups if len(scores) > 1]
    if not any(np.ptp(scores) > ROUNDING for scores in several):
        return np.zeros(trials)
    if len(several) < len(groups):  # A single run is taken to vary as the other system's runs do.
        (scores,) = several
        variance, freedom = scores.var(ddof=1) * (1 + 1 / len(scores)), len(scores) - 1.0
    else:
        parts = [(scores.var(ddof=1) / len(scores), len(scores) - 1) for scores in groups]
        variance = sum(part for part, _ in parts)
        freedom = variance**2 / sum(part**2 / count for part, count in parts)
    return variance**0.5 * np.random.default_rng([SEED, 1]).standard_t(freedom, trials)


def _portions(trials: int, choices_each: int) -> Iterator[int]:
    step = max(1, CHOICES_AT_ONCE // choices_each)
    return (min(step, trials - done) for done in range(0, trials, step))


def _p_value(by_chance: np.ndarray, observed: float) -> float:
    if observed <= ROUNDING:
        return 1.0
    return float(((by_chance >= observed - ROUNDING).sum() + 1) / (len(by_chance) + 1))
