"""A table of what the picture is worth: for BLEU, for hidden words, and for ambiguous sentences."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmt_experiments.study import Study
from mmt_models.engine.batches import FeatureSet, Inputs
from mmt_models.engine.corpus import IMAGES, TRAIN, VALIDATION, Corpus, write_corpus
from mmt_models.engine.metrics import Measured, Metric, ratio
from mmt_models.engine.settings import MaskingSettings
from mmt_models.engine.store import picture_key
from mmt_models.models.errors import UserError
from mmt_models.models.settings import section
from mmt_models.models.tokenizer import GAP
from mmt_models.tools.analysis.contrast import accuracy, marks, read_pairs, whole_pairs
from mmt_models.tools.analysis.effect import measure_hidden, pictured_lines, with_wrong_pictures
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.analysis.significance import (
    SEED,
    compare,
    describe,
    holm,
    holm_note,
    stars,
    summarize,
)
from mmt_models.tools.analysis.splits import translate_once
from mmt_models.tools.masking import find_words, hide_words
from mmt_models.tools.translator import Translator, load

HIDDEN_WORDS = "colours", "nouns"
UNPRINTED = "log-probability"  # of the references, which tells settings apart on few sentences
Scores = dict[str, Measured]  # by column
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


class MaskingStudy(Study):
    """A row that others start from is trained once, for all their seeds, and is not scored.

    The colour table has a corpus with gaps already. The official sets hold too few colours, so it
    is scored on sentences that it sets aside.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.splits = self.splits or tuple(self.corpus.test_splits or [VALIDATION])
        self.arms = self.table.scored_rows
        self.parents = [row for row in self.table.rows if row not in self.arms]
        self.holds_out, self.pairs = self.table.kind == "colours", []
        if self.contrast:
            pairs = read_pairs(self.contrast, self.corpus.form)
            self.pairs = whole_pairs(pairs, self.features, "the features")

    def hold_out_announcement(self) -> str:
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

    def announcement(self) -> str:
        if self.holds_out:
            return self.hold_out_announcement()
        corpus = self.corpus
        if corpus.hidden or corpus.form.source != "en":
            raise UserError(
                f"This table hides English words itself. {corpus.folder} must be a corpus from "
                "English, prepared without --hide."
            )
        lines = [
            f"{self.table.title}: {len(self.parents) + len(self.arms) * len(self.seeds)} runs of "
            f"the recipe {self.recipe_name}, in {self.out}."
        ]
        settings = {x.label: section(MaskingSettings, self.settings_of(x)) for x in self.arms}
        if unmasked := [label for label, own in settings.items() if not own.masks_words]:
            lines += [f"Without mask_rate, these never train on a gap: {', '.join(unmasked)}."]
        if not self.features.check_coverage(TRAIN, corpus.column(TRAIN, IMAGES)):
            raise UserError(f"The features hold no picture of {TRAIN}.")
        for split in self.splits:
            self.features.check_listed(split, names := corpus.column(split, IMAGES))
            pictured = [name for name in names if name in self.features]
            if len(set(map(picture_key, pictured))) < 2:
                raise UserError(f"The features hold fewer than two pictures of {split}.")
            lines += [f"{split}: {len(pictured):,} sentences with a picture are scored."]
        return "\n".join(lines)

    def used_features(self) -> set[Path]:
        """Even where no row reads them, they say which sentences are scored."""
        return super().used_features() or {x.folder for x in self.features.stores.values()}

    def folder_of(self, label: str, seed: int) -> Path:
        is_parent = any(row.label == label for row in self.parents)
        folder = super().folder_of(label, 1 if is_parent else seed)
        return folder.parent if is_parent and self.holds_out else folder

    def run(self) -> tuple[list[dict[str, Any]], list[Table]]:
        whole, photographed, versions = self.write_corpora()
        for row in self.parents:
            self.train_row(row, 1, whole)
        scores: dict[tuple[str, str], Scores] = {}  # by row and pictures
        for seed, row in product(self.seeds, self.arms):
            translator = load(self.train_row(row, seed, photographed), device=self.device)
            for pictures, column, measured in self.measure(translator, versions):
                columns = scores.setdefault((row.label, pictures), {})
                if earlier := columns.get(column):
                    runs = np.concatenate([earlier.statistics, measured.statistics])
                    measured = measured._replace(statistics=runs)
                columns[column] = measured
        figures = [self.figures(row.label, scores) for row in self.arms]
        return figures, _tables(figures, self.title)

    def write_corpora(self) -> tuple[Corpus, Corpus, dict[str, Corpus]]:
        """The parents', the scored rows', and those to score on, by the words hidden here."""
        corpus, out, form = self.corpus, self.out, self.corpus.form
        if self.holds_out:
            parts = divide(corpus, self.features)
            lines = {TRAIN: parts.training, VALIDATION: parts.tuning, FINAL: parts.final}
            splits = {name: corpus.columns(TRAIN, some) for name, some in lines.items()}
            whole = write_corpus(out / "corpus", form, splits, corpus.hidden)
            splits[TRAIN] = corpus.columns(TRAIN, parts.photographed)
            pictured = write_corpus(out / "corpus-photographed", form, splits, corpus.hidden)
            return whole, pictured, {"": pictured}
        versions, pictured = {"": corpus}, corpus
        for words in HIDDEN_WORDS:  # as `mmt prepare --hide` would
            splits = {x: corpus.columns(x) for x in (TRAIN, VALIDATION, *corpus.test_splits)}
            forms = hide_words(splits, form, find_words(words, "en"))
            versions[words] = write_corpus(out / f"hidden-{words}", form, splits, forms)
        if self.table.photographed_only:
            kept = pictured_lines(Inputs(corpus.read(TRAIN), self.features))
            splits = {x: corpus.columns(x, kept if x == TRAIN else None) for x in corpus.sizes}
            pictured = write_corpus(out / "corpus-photographed", form, splits, {})
        return corpus, pictured, versions

    def measure(
        self, translator: Translator, versions: dict[str, Corpus]
    ) -> Iterator[tuple[str, str, Measured]]:
        """Which pictures, which column, and this run's score."""
        choices = ["right", "wrong"] if translator.run.translates_with_pictures else ["right"]
        for split, pictures, (words, corpus) in product(self.splits, choices, versions.items()):
            for column, measured in self.scores(translator, corpus, split, pictures, words).items():
                yield pictures, column, measured
        if self.pairs:
            yield "right", "contrast", accuracy(marks(translator, self.pairs, {}))

    def scores(
        self, translator: Translator, corpus: Corpus, split: str, pictures: str, words: str
    ) -> Scores:
        """Of the sentences that have a picture and, if `words` are hidden, a gap."""
        whole = Inputs(corpus.read(split), self.features)
        lines = [n for n in pictured_lines(whole) if not words or GAP in whole.text.source[n]]
        if not lines:
            return {}
        if pictures == "wrong":
            whole = with_wrong_pictures(whole) or whole
        inputs = replace(whole.only(lines), features=translator.features)
        name, scores = [split, words] if words else [split], {}
        output = translate_once(translator, corpus, ".".join([*name, pictures]), inputs)
        if not words:
            bleu = Metric("BLEU", inputs.text.target, raw=corpus.form.is_raw)
            scores[f"{split} BLEU"] = bleu.measure([output])
        if corpus.hidden:
            named = measure_hidden(corpus, split, [output], lines)["hidden_relaxed"]
            scores[f"{split} {words or 'hidden'}"] = named
        if split == VALIDATION:
            totals, tokens = zip(*translator.likelihoods(inputs), strict=True)
            scores[" ".join([*name, UNPRINTED])] = ratio(totals, tokens)
        return scores

    def figures(self, label: str, scores: dict[tuple[str, str], Scores]) -> dict[str, Any]:
        right, wrong = scores[label, "right"], scores.get((label, "wrong"), {})
        others = {x: scores.get((x, "right")) for x in self.table.baselines if x != label}
        others["wrong pictures"] = wrong
        differences = {
            name: {k: compare(theirs[k], right[k], same_runs=theirs is wrong) for k in theirs}
            for name, theirs in others.items()
            if theirs
        }
        summaries = {"right": _summaries(right), "wrong": _summaries(wrong)}
        return {"name": label, **summaries, "differences": differences}


def _summaries(scores: Scores) -> dict[str, Any]:
    return {key: summarize(x) | {"by_run": x.by_run.tolist()} for key, x in scores.items()}


def _tables(figures: list[dict[str, Any]], title: str) -> list[Table]:
    columns = [key for key in figures[0]["right"] if UNPRINTED not in key]
    scores, differences = [], []
    corrected = holm(  # Two baselines that meet make one test.
        {
            (frozenset((entry["name"], name)), key): found[key]["p_value"]
            for entry in figures
            for name, found in entry["differences"].items()
            for key in found.keys() & columns
        }
    )
    for entry in figures:
        for pictures, label in (("right", ""), ("wrong", ", wrong pictures")):
            if found := entry[pictures]:
                cells = (describe(found[key]) if key in found else "" for key in columns)
                scores.append([entry["name"] + label, *cells])
        for name, found in entry["differences"].items():
            pair = frozenset((entry["name"], name))
            cells = (
                f"{describe(x, '+.1f')} {stars(corrected[pair, key])}".strip() if x else ""
                for key, x in zip(columns, map(found.get, columns), strict=True)
            )
            differences.append([f"{entry['name']} - {name}", *cells])
    notes = [title, "colours, nouns, hidden: the % of such hidden words that the output names"]
    notes += ["In brackets: 95% intervals, over sentences"]
    legend = "* p < 0.05, ** p < 0.01, by paired randomisation over sentences and any seeds"
    legend += holm_note(len(corrected))
    return [
        Table(["system", *columns], scores, notes),
        Table(["difference", *columns], differences, [legend]),
    ]
