"""Sets photographed training sentences aside, where the official sets hold too few of them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmt_models.analysis.significance import SEED
from mmt_models.common.errors import UserError
from mmt_models.data.corpus import IMAGES, SUFFIXES, TRAIN, VALIDATION, Corpus, write_corpus
from mmt_models.data.feature_set import FeatureSet
from mmt_models.data.names import picture_key

FINAL = "final"
TUNING_PICTURES, FINAL_PICTURES = 1_000, 2_000
FEWEST_PICTURES = 12  # Then two are for tuning, so that each has a wrong one.


class Division(NamedTuple):
    """Lines of the training set. All the sentences of a picture fall on one side."""

    training: list[int]
    photographed: list[int]  # those of `training` that have a picture
    tuning: list[int]
    final: list[int]


def divide(corpus: Corpus, features: FeatureSet) -> Division:
    """Depends on the pictures' names alone. At most half of the pictures are set aside."""
    names = corpus.column(TRAIN, IMAGES)
    keys = {line: picture_key(n) for line, n in enumerate(names) if n in features}
    pictures = np.random.default_rng(SEED).permutation(sorted(set(keys.values()))).tolist()
    if len(pictures) < FEWEST_PICTURES:
        raise UserError(
            f"The features hold {len(pictures)} of the training pictures of {corpus.folder}, and "
            f"this experiment needs at least {FEWEST_PICTURES}. Check its picture list."
        )
    first = min(TUNING_PICTURES, len(pictures) // 6)
    second = first + min(FINAL_PICTURES, len(pictures) // 3)
    tuning, final, photographed = (
        [line for line, key in keys.items() if key in part]
        for part in map(set, (pictures[:first], pictures[first:second], pictures[second:]))
    )
    training = sorted(set(range(len(names))) - {*tuning, *final})
    return Division(training, photographed, tuning, final)


def write_part(corpus: Corpus, division: Division, training: list[int], out: Path) -> Corpus:
    """A corpus that trains on these lines, and has the tuning sentences as its validation set."""
    languages = corpus.source_language, corpus.target_language
    whole = {s: corpus.column(TRAIN, s) for s in (*languages, *SUFFIXES)}
    parts = {TRAIN: training, VALIDATION: division.tuning, FINAL: division.final}
    splits = {k: {s: [whole[s][n] for n in lines] for s in whole} for k, lines in parts.items()}
    return write_corpus(out, *languages, splits, corpus.hidden, corpus.manifest.tokenizer)
