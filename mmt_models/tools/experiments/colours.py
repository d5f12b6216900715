"""The colour experiment. The official sets hold too few colours, so it sets sentences aside."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmt_models.engine.batches import FeatureSet
from mmt_models.engine.corpus import IMAGES, SUFFIXES, TRAIN, VALIDATION, Corpus, write_corpus
from mmt_models.engine.store import picture_key
from mmt_models.models.errors import UserError
from mmt_models.tools.analysis.significance import SEED
from mmt_models.tools.experiments.masking import MaskingStudy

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


class ColourStudy(MaskingStudy):
    """A masking table on a corpus that has its gaps already, scored on held-out sentences."""

    def announcement(self) -> str:
        corpus, arms = self.corpus, self.arms
        if not corpus.hidden:
            raise UserError(f"{corpus.folder} hides no words. Use `mmt prepare --hide colours`.")
        self.features.check_coverage(TRAIN, corpus.column(TRAIN, IMAGES))
        first, later = (self.settings_of(row)["max_steps"] for row in (*self.parents, arms[0]))
        training, photographed, tuning, final = map(len, divide(corpus, self.features))
        return (
            f"Kept out of all training: {tuning:,} photographed sentences for tuning, and "
            f"{final:,} for the final comparison.\n"
            f"One text-only run of the recipe {self.recipe_name}: {first:,} updates on the other "
            f"{training:,} sentences.\n"
            f"From it, {len(arms) * len(self.seeds)} runs of {later:,} updates on the "
            f"{photographed:,} of those that have a picture, in {self.out}."
        )

    def folder_of(self, label: str, seed: int) -> Path:
        return self.out / label if label == "start" else super().folder_of(label, seed)

    def write_corpora(self) -> tuple[Corpus, Corpus, dict[str, Corpus]]:
        corpus, parts = self.corpus, divide(self.corpus, self.features)
        whole = write_part(corpus, parts, parts.training, self.out / "corpus")
        pictured = write_part(corpus, parts, parts.photographed, self.out / "corpus-photographed")
        return whole, pictured, {"": pictured}
