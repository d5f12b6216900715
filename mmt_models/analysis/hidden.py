"""Counts the hidden words that a translation names."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mmt_models.analysis.metrics import Measured, ratio
from mmt_models.data.corpus import HIDDEN, Corpus
from mmt_models.preprocess.hiding import bare_words, parts


class Answers(NamedTuple):
    asked: int  # hidden words whose translation is in the reference
    strict: int  # named in the reference's form
    relaxed: int  # named in any form


def mark(hidden: str, reference: str, output: str, forms: Mapping[str, list[str]]) -> Answers:
    """One sentence's hidden words. Each word of the output counts once."""
    wanted, keys = parts(reference), []
    for word in hidden.split():
        if key := next((form for form in wanted if form in forms[word]), None):
            wanted.remove(key)
            keys.append((word, key))

    def named(choices: list[Collection[str]]) -> int:
        said = parts(output)
        before = len(said)
        for allowed in choices:
            if found := next((word for word in said if word in allowed), None):
                said.remove(found)
        return before - len(said)

    return Answers(len(keys), named([[key] for _, key in keys]), named([forms[w] for w, _ in keys]))


def measure_hidden(
    corpus: Corpus, split: str, runs: Sequence[Sequence[str]], lines: Sequence[int] | None = None
) -> dict[str, Measured]:
    """The percentage of the hidden words that each run's output names, in all or some lines."""
    hidden, references = (corpus.column(split, x) for x in (HIDDEN, corpus.target_language))
    if lines is not None:
        hidden, references = ([column[n] for n in lines] for column in (hidden, references))
    if corpus.is_raw:
        references, runs = bare_words(references), list(map(bare_words, runs))
    keys = hidden, references
    answers = [[mark(*x, corpus.hidden) for x in zip(*keys, run, strict=True)] for run in runs]
    asked, strict, relaxed = np.moveaxis(np.array(answers), -1, 0)
    return {
        "hidden_relaxed": ratio(relaxed, asked, 100),
        "hidden_strict": ratio(strict, asked, 100),
    }
