"""BLEU, chrF and TER through sacrebleu, from statistics that can be resampled by sentence."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sacrebleu.metrics import BLEU, CHRF, TER


class Measured(NamedTuple):
    """One system under one metric. Its score is the mean of its runs' scores."""

    statistics: np.ndarray  # [runs, sentences, numbers], which add up over sentences
    of_sum: Callable[[Any], float]

    def scores(self, sums: np.ndarray) -> np.ndarray:
        """From sums [..., numbers] to scores [...]."""
        rows = sums.reshape(-1, sums.shape[-1]).tolist()
        return np.reshape([self.of_sum(row) for row in rows], sums.shape[:-1])

    @property
    def by_run(self) -> np.ndarray:
        return self.scores(self.statistics.sum(1))

    @property
    def score(self) -> float:
        return float(self.by_run.mean())

    def only(self, sentences: Any) -> "Measured":
        return self._replace(statistics=self.statistics[:, sentences])


class Metric:
    def __init__(self, name: str, references: Sequence[str], tokenize: str = "none") -> None:
        options = {"tokenize": tokenize, "force": True} if name == "BLEU" else {}
        kind: Any = {"BLEU": BLEU, "chrF": CHRF, "TER": TER}[name]
        self._metric = kind(references=[references], **options)
        self.signature = f"{name}|{self._metric.get_signature()}"

    def measure(self, runs: Sequence[Sequence[str]]) -> Measured:
        # sacrebleu's own significance tests are built on these two methods.
        statistics = [self._metric._extract_corpus_statistics(run, None) for run in runs]
        return Measured(
            np.array(statistics, dtype=float),
            lambda sums: self._metric._compute_score_from_stats(sums).score,
        )


def ratio(totals: ArrayLike, counts: ArrayLike, factor: float = 1) -> Measured:
    """One sum over sentences divided by another. Both are [sentences] or [runs, sentences]."""
    statistics = np.stack(np.atleast_2d(totals, counts), axis=-1).astype(float)
    return Measured(statistics, lambda sums: factor * sums[0] / max(sums[1], 1))


def bleu(output: Sequence[str], references: Sequence[str]) -> float:
    """Of tokenised text."""
    return Metric("BLEU", references).measure([output]).score
