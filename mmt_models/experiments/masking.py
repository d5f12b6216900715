"""A table of what the picture is worth: for BLEU, for hidden words, and for ambiguous sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mmt_models.analysis.contrast import Pair, accuracy, marks, read_pairs, whole_pairs
from mmt_models.analysis.effect import wrong_pictures
from mmt_models.analysis.hidden import measure_hidden
from mmt_models.analysis.metrics import Measured, Metric, ratio
from mmt_models.analysis.significance import compare, describe, holm, holm_note, stars, summarize
from mmt_models.analysis.splits import translate_once
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.common.settings import TrainingSettings, section
from mmt_models.data.corpus import (
    IMAGES,
    REFERENCES,
    TRAIN,
    VALIDATION,
    Columns,
    Corpus,
    write_corpus,
)
from mmt_models.data.masking import GAP
from mmt_models.data.names import picture_key
from mmt_models.engine.inputs import Inputs
from mmt_models.engine.translator import Translator, load
from mmt_models.experiments.study import Study
from mmt_models.preprocess.hiding import find_words, hide_words

HIDDEN_WORDS = "colours", "nouns"
CONTRAST = "contrast"
UNPRINTED = "log-probability"  # of the references, which tells settings apart on few sentences
Scores = dict[str, Measured]  # by column


class MaskingStudy(Study):
    """A row that others start from is trained once, for all their seeds, and is not scored."""

    def announcement(self) -> str:
        corpus, rows = self.corpus, self.table.rows
        if corpus.hidden or corpus.source_language != "en":
            raise UserError(
                f"This table hides English words itself. {corpus.folder} must be a corpus from "
                "English, prepared without --hide."
            )
        self.splits = self.splits or tuple(corpus.test_splits or [VALIDATION])
        self.arms = self.table.scored_rows
        self.parents = [row for row in rows if row not in self.arms]
        self.pairs = self.contrast_pairs()
        lines = [
            f"{self.table.title}: {len(self.parents) + len(self.arms) * len(self.seeds)} runs of "
            f"the recipe {self.recipe_name}, in {self.out}."
        ]
        settings = {x.label: section(TrainingSettings, self.settings_of(x)) for x in self.arms}
        if unmasked := [label for label, own in settings.items() if not own.masks_words]:
            lines += [f"Without mask_rate, these never train on a gap: {', '.join(unmasked)}."]
        self.features.check_coverage(TRAIN, corpus.column(TRAIN, IMAGES))
        if not self.pictured(TRAIN):
            raise UserError(f"The features hold no picture of {TRAIN}.")
        for split in self.splits:
            self.features.check_listed(split, names := corpus.column(split, IMAGES))
            if len({picture_key(name) for name in names if name in self.features}) < 2:
                raise UserError(f"The features hold fewer than two pictures of {split}.")
            lines += [
                f"{split}: {len(self.pictured(split)):,} sentences with a picture are scored."
            ]
        return "\n".join(lines)

    def contrast_pairs(self) -> list[Pair]:
        if not self.contrast:
            return []
        pairs = read_pairs(self.contrast, self.corpus.source_language, self.corpus.target_language)
        return whole_pairs(pairs, self.features, "the features")

    def pictured(self, split: str) -> list[int]:
        return [n for n, x in enumerate(self.corpus.column(split, IMAGES)) if x in self.features]

    def used_features(self) -> set[Path]:
        """Even where no row reads them, they say which sentences are scored."""
        return super().used_features() or {x.folder for x in self.features.stores.values()}

    def folder_of(self, label: str, seed: int) -> Path:
        is_parent = any(row.label == label for row in self.parents)
        return super().folder_of(label, 1 if is_parent else seed)

    def run(self) -> None:
        self.versions = {"": self.corpus} | {words: self.hiding(words) for words in HIDDEN_WORDS}
        for row in self.parents:
            self.train_row(row, 1, self.corpus)
        corpus = self.photographed() if self.table.photographed_only else self.corpus
        self.by_seed: dict[tuple[str, str], dict[str, list[Measured]]] = {}
        for seed in self.seeds:
            for row in self.arms:
                translator = load(self.train_row(row, seed, corpus), device=self.device)
                for pictures, column, measured in self.measure(translator):
                    columns = self.by_seed.setdefault((row.label, pictures), defaultdict(list))
                    columns[column].append(measured)

    def columns(self, splits: Iterable[str]) -> dict[str, Columns]:
        corpus = self.corpus
        suffixes = corpus.source_language, corpus.target_language, IMAGES, REFERENCES
        return {name: {x: corpus.column(name, x) for x in suffixes} for name in splits}

    def photographed(self) -> Corpus:
        """The corpus without the training sentences that have no picture."""
        corpus, splits, lines = self.corpus, self.columns(self.corpus.sizes), self.pictured(TRAIN)
        splits[TRAIN] = {x: [column[n] for n in lines] for x, column in splits[TRAIN].items()}
        languages, folder = (corpus.source_language, corpus.target_language), "corpus-photographed"
        return write_corpus(self.out / folder, *languages, splits, None, corpus.manifest.tokenizer)

    def hiding(self, words: str) -> Corpus:
        """The corpus as `mmt prepare --hide` would make it."""
        corpus, splits = self.corpus, self.columns((TRAIN, VALIDATION, *self.corpus.test_splits))
        languages = corpus.source_language, corpus.target_language
        forms = hide_words(splits, *languages, find_words(words, "en"), corpus.is_raw)
        folder = self.out / f"hidden-{words}"
        return write_corpus(folder, *languages, splits, forms, corpus.manifest.tokenizer)

    def measure(self, translator: Translator) -> Iterator[tuple[str, str, Measured]]:
        """Which pictures, which column, and this run's score."""
        choices = ["right", "wrong"] if translator.run.translates_with_pictures else ["right"]
        for split, pictures, words in product(self.splits, choices, self.versions):
            for column, measured in self.scores(translator, split, pictures, words).items():
                yield pictures, column, measured
        if self.pairs:
            yield "right", CONTRAST, accuracy([marks(translator, self.pairs, {})])

    def scores(self, translator: Translator, split: str, pictures: str, words: str) -> Scores:
        """Of the sentences that have a picture and, if `words` are hidden, a gap."""
        corpus, pictured = self.versions[words], self.pictured(split)
        whole = Inputs(corpus.read(split), translator.features)
        if not (lines := [n for n in pictured if not words or GAP in whole.text.source[n]]):
            return {}
        if pictures == "wrong":
            names = whole.text.pictures
            wrong = dict(zip(pictured, wrong_pictures([names[n] for n in pictured]), strict=True))
            whole = whole.with_pictures([wrong.get(n, "") for n in range(len(names))])
        inputs, name = whole.only(lines), [split, words] if words else [split]
        output = translate_once(translator, corpus, ".".join([*name, pictures]), inputs)
        if words:
            measured = measure_hidden(corpus, split, [output], lines)["hidden_relaxed"]
        else:
            measured = Metric("BLEU", inputs.text.target, raw=corpus.is_raw).measure([output])
        scores = {f"{split} {words or 'BLEU'}": measured}
        if split == VALIDATION:
            totals, tokens = zip(*translator.likelihoods(inputs), strict=True)
            scores[" ".join([*name, UNPRINTED])] = ratio(totals, tokens)
        return scores

    def results(self) -> tuple[list[dict[str, Any]], list[Table]]:
        scores = {
            key: {column: _joined(runs) for column, runs in columns.items()}
            for key, columns in self.by_seed.items()
        }
        figures = []
        for row in self.arms:
            right, wrong = scores[row.label, "right"], scores.get((row.label, "wrong"), {})
            others = {x: scores.get((x, "right")) for x in self.table.baselines if x != row.label}
            others["wrong pictures"] = wrong
            differences = {
                name: {k: compare(theirs[k], right[k], same_runs=theirs is wrong) for k in theirs}
                for name, theirs in others.items()
                if theirs
            }
            summaries = {"right": _summaries(right), "wrong": _summaries(wrong)}
            figures.append({"name": row.label, **summaries, "differences": differences})
        title = f"{self.table.title}; {self.recipe_name}, the mean of {len(self.seeds)} run(s)"
        return figures, _tables(figures, title)


def _joined(runs: list[Measured]) -> Measured:
    return runs[0]._replace(statistics=np.concatenate([run.statistics for run in runs]))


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
    notes = [title, "colours, nouns: the % of those hidden in the source that the output names"]
    notes += ["In brackets: 95% intervals, over sentences"]
    legend = "* p < 0.05, ** p < 0.01, by paired randomisation over sentences and any seeds"
    legend += holm_note(len(corrected))
    return [
        Table(["system", *columns], scores, notes),
        Table(["difference", *columns], differences, [legend]),
    ]
