"""A table of what the picture is worth: for BLEU, for hidden words, and for ambiguous sentences."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import (
    IMAGES,
    REFERENCES,
    TRAIN,
    VALIDATION,
    Columns,
    Corpus,
    write_corpus,
)
from mmt_models.engine.settings import MaskingSettings
from mmt_models.engine.store import picture_key
from mmt_models.models.errors import UserError
from mmt_models.models.settings import section
from mmt_models.models.tokenizer import GAP
from mmt_models.tools.analysis.contrast import accuracy, marks, read_pairs, whole_pairs
from mmt_models.tools.analysis.effect import measure_hidden, pictured_lines, with_wrong_pictures
from mmt_models.tools.analysis.metrics import Measured, Metric, ratio
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.analysis.significance import (
    compare,
    describe,
    holm,
    holm_note,
    stars,
    summarize,
)
from mmt_models.tools.analysis.splits import translate_once
from mmt_models.tools.experiments.study import Study
from mmt_models.tools.masking import find_words, hide_words
from mmt_models.tools.translator import Translator, load

HIDDEN_WORDS = "colours", "nouns"
UNPRINTED = "log-probability"  # of the references, which tells settings apart on few sentences
Scores = dict[str, Measured]  # by column


class MaskingStudy(Study):
    """A row that others start from is trained once, for all their seeds, and is not scored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.splits = self.splits or tuple(self.corpus.test_splits or [VALIDATION])
        self.arms = self.table.scored_rows
        self.parents = [row for row in self.table.rows if row not in self.arms]
        self.pairs = []
        if self.contrast:
            languages = self.corpus.source_language, self.corpus.target_language
            pairs = read_pairs(self.contrast, *languages)
            self.pairs = whole_pairs(pairs, self.features, "the features")

    def announcement(self) -> str:
        corpus = self.corpus
        if corpus.hidden or corpus.source_language != "en":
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
        return super().folder_of(label, 1 if is_parent else seed)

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
        versions = {"": self.corpus} | {words: self.hiding(words) for words in HIDDEN_WORDS}
        corpus = self.photographed() if self.table.photographed_only else self.corpus
        return self.corpus, corpus, versions

    def columns(self, splits: Iterable[str]) -> dict[str, Columns]:
        corpus = self.corpus
        suffixes = corpus.source_language, corpus.target_language, IMAGES, REFERENCES
        return {name: {x: corpus.column(name, x) for x in suffixes} for name in splits}

    def photographed(self) -> Corpus:
        """The corpus without the training sentences that have no picture."""
        corpus, splits = self.corpus, self.columns(self.corpus.sizes)
        lines = [n for n, name in enumerate(splits[TRAIN][IMAGES]) if name in self.features]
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

    def measure(
        self, translator: Translator, versions: dict[str, Corpus]
    ) -> Iterator[tuple[str, str, Measured]]:
        """Which pictures, which column, and this run's score."""
        choices = ["right", "wrong"] if translator.run.translates_with_pictures else ["right"]
        for split, pictures, (words, corpus) in product(self.splits, choices, versions.items()):
            for column, measured in self.scores(translator, corpus, split, pictures, words).items():
                yield pictures, column, measured
        if self.pairs:
            yield "right", "contrast", accuracy([marks(translator, self.pairs, {})])

    def scores(
        self, translator: Translator, corpus: Corpus, split: str, pictures: str, words: str
    ) -> Scores:
        """Of the sentences that have a picture and, if `words` are hidden, a gap."""
        whole = Inputs(corpus.read(split), self.features)
        if not (
            lines := [n for n in pictured_lines(whole) if not words or GAP in whole.text.source[n]]
        ):
            return {}
        if pictures == "wrong":
            whole = with_wrong_pictures(whole) or whole
        inputs = replace(whole.only(lines), features=translator.features)
        name, scores = [split, words] if words else [split], {}
        output = translate_once(translator, corpus, ".".join([*name, pictures]), inputs)
        if not words:
            bleu = Metric("BLEU", inputs.text.target, raw=corpus.is_raw)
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
