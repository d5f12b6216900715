"""BLEU, chrF and TER through sacrebleu, resampled by sentence, and METEOR from its official jar."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import ArrayLike
from sacrebleu.metrics import BLEU, CHRF, TER

from mmt_models.engine.files import check_exists, write_lines
from mmt_models.engine.text import unescape
from mmt_models.models.errors import UserError

METEOR_VERSION = "1.5"
NORMALISED = (  # the languages for which the jar has -norm
    *("en", "cs", "cz", "fr", "es", "de", "ru"),
    *("english", "czech", "french", "spanish", "german", "russian"),
)
STEM_WEIGHTS = {"de": 0.8, "fr": 0.2}  # the jar's own for each language
# For scripts without spaces: a run of one, the mean length above which its runs are not words,
# and sacrebleu's tokeniser.
UNSPACED = (
    (regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]+"), 3, "zh"),
    (regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]+"), 8, "char"),
)
KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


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


def bleu_tokenizer(references: Sequence[str], raw: bool = False) -> str:
    """None for tokenised text, and sacrebleu's default for raw text, if words have spaces."""
    text = " ".join(references)
    for script, longest_word, name in UNSPACED:
        runs = script.findall(text)
        size = sum(map(len, runs))
        if size > max(len(text) / 2, longest_word * len(runs)):
            # sacrebleu's `zh` leaves kana unsplit, and its `ja-mecab` needs more packages.
            return "char" if len(KANA.findall(text)) > size / 10 else name
    return "13a" if raw else "none"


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


def ratio(totals: ArrayLike, counts: ArrayLike = 1, factor: float = 1) -> Measured:
    """One sum over sentences divided by another. `totals` is [sentences] or [runs, sentences]."""
    statistics = np.stack(np.broadcast_arrays(np.atleast_2d(totals), counts), axis=-1)
    return Measured(statistics.astype(float), lambda sums: factor * sums[0] / max(sums[1], 1))


@dataclass(frozen=True)
class Meteor:
    jar: Path
    language: str
    paraphrases: bool = True

    def __post_init__(self) -> None:
        check_exists(self.jar)
        if not self.paraphrases and self.language not in STEM_WEIGHTS:
            raise UserError(f"--no-paraphrases is for de and fr, not for {self.language}.")
        if not shutil.which("java"):
            raise UserError("METEOR needs Java, and there is no `java` on the PATH. Install it.")

    @property
    def signature(self) -> str:
        without = "" if self.paraphrases else "|without paraphrases"
        return f"METEOR|version:{METEOR_VERSION}|language:{self.language}{without}"

    def score(self, output: Sequence[str], *references: Sequence[str], normalised: bool) -> float:
        """From 0 to 100."""
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "output"), Path(folder, "references")
            in_turn = [line for lines in zip(*references, strict=True) for line in lines]
            for path, lines in zip(files, (output, in_turn), strict=True):
                write_lines(path, map(unescape, lines))
            # The jar prints its numbers in Java's locale.
            java = "java", "-Xmx2G", "-Duser.language=en", "-Duser.country=US", "-jar", self.jar
            several = ["-r", str(len(references))] if len(references) > 1 else []
            options = *several, "-l", self.language, *(["-norm"] if normalised else [])
            if not self.paraphrases:
                options += "-m", "exact stem", "-w", f"1.0 {STEM_WEIGHTS[self.language]}"
            result = subprocess.run(
                [*java, *files, *options], capture_output=True, encoding="utf-8", errors="replace"
            )
        version = re.search(r"^Meteor version: *(\S+)", result.stdout, re.MULTILINE)
        score = re.search(r"^Final score:\s*(\d\S*)", result.stdout, re.MULTILINE)
        if version and version[1] != METEOR_VERSION:
            raise UserError(
                f"{self.jar} is METEOR {version[1]}. Give the jar of version {METEOR_VERSION}."
            )
        if result.returncode or not version or not score:
            cause = (result.stderr.strip() or result.stdout.strip()).partition("\n")[0]
            raise UserError(
                f"{self.jar} gave no METEOR score for the language {self.language}: {cause:.300}. "
                f"Give meteor-{METEOR_VERSION}.jar, with its data folder beside it or "
                "--no-paraphrases."
            )
        return 100 * float(score[1])
