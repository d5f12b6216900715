"""BLEU, chrF and TER through sacrebleu, from statistics that can be resampled by sentence."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sacrebleu.metrics import BLEU, CHRF, TER

from mmt_models.common.errors import UserError
from mmt_models.data.moses import bleu_tokenizer, unescape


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
    def __init__(
        self,
        name: str,
        *references: Sequence[str],
        tokenize: str | None = None,
        lowercase: bool = False,
        raw: bool = False,
    ) -> None:
        """Unless the text is `raw`, Moses' escapes are undone, or chrF would count `&apos;`."""
        needed, self._raw = bleu_tokenizer(references[0], raw), raw
        self._split: Callable[[str], str] = str
        if name == "TER" and needed not in ("none", "13a"):  # Its own would see one word a line.
            self._split = BLEU(tokenize=needed).tokenizer
        options: Any = {"references": list(map(self._prepare, references))}
        if name != "TER":  # TER always ignores case.
            options["lowercase"] = lowercase
        if name == "BLEU":
            options |= {"tokenize": tokenize or needed, "force": True}
        kind: Any = {"BLEU": BLEU, "chrF": CHRF, "TER": TER}[name]
        try:
            self._metric = kind(**options)
        except RuntimeError as error:  # A tokeniser lacks its packages.
            raise UserError(" ".join(str(error).split())) from None
        self.signature = f"{name}|{self._metric.get_signature()}"
        if self._split is not str:
            self.signature = self.signature.replace("tok:", f"tok:{needed}+")

    def _prepare(self, lines: Sequence[str]) -> list[str]:
        return [self._split(line if self._raw else unescape(line)) for line in lines]

    def measure(self, runs: Sequence[Sequence[str]]) -> Measured:
        # sacrebleu's own significance tests are built on these two methods.
        extract = self._metric._extract_corpus_statistics
        statistics = np.array([extract(self._prepare(run), None) for run in runs], dtype=float)
        return Measured(statistics, lambda x: self._metric._compute_score_from_stats(x).score)


def ratio(totals: ArrayLike, counts: ArrayLike, factor: float = 1) -> Measured:
    """One sum over sentences divided by another. Both are [sentences] or [runs, sentences]."""
    statistics = np.stack(np.atleast_2d(totals, counts), axis=-1).astype(float)
    return Measured(statistics, lambda sums: factor * sums[0] / max(sums[1], 1))
