"""`mmt probe`: does a model translate better with the right picture than with a wrong one?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmt_models.analysis.metrics import Measured, Metric, ratio
from mmt_models.analysis.significance import SEED, approximate_randomisation, interval, marks
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.data.batches import has_picture
from mmt_models.data.corpus import HIDDEN, Corpus, Split
from mmt_models.data.names import picture_key
from mmt_models.data.store import Features, FeatureStore
from mmt_models.decoding import Engine
from mmt_models.preprocess.hiding import mark
from mmt_models.splits import Exam

LEVEL = 0.05
TITLES = {
    "bleu": "BLEU",
    "log_probability": "log-probability per token",
    "hidden_relaxed": "hidden words, any form (%)",
    "hidden_strict": "hidden words, exact form (%)",
}
VERDICTS = {
    "uses": "The model uses the picture: it translates better with the right one than a wrong one.",
    "notices": "The model notices the picture, but its translations are not shown to gain by it.",
    "ignores": "There is no sign that the picture helps this model.",
    "blind": "This model translates without pictures.",
    "no pictures": "Too few of these sentences have a picture to tell.",
}


class BlankStore(FeatureStore):
    """Every picture is all zeros, and every item of it is present."""

    def lookup(self, names: Sequence[str]) -> Features:
        rows, values, _, _ = super().lookup(names)
        return Features(rows, values.zero_(), None, None)


def wrong_pictures(pictures: Sequence[str]) -> list[str]:
    """Each distinct picture takes the place of the next in a shuffled ring, so none stays."""
    distinct = {picture_key(picture): picture for picture in pictures}
    ring = np.random.default_rng(SEED).permutation(list(distinct.values())).tolist()
    following = dict(zip(map(picture_key, ring), ring[1:] + ring[:1], strict=True))
    return [following[picture_key(picture)] for picture in pictures]


def probe(exam: Exam, split: str) -> dict[str, Any]:
    """Scores under each condition, for all sentences and for those that have a picture."""
    engine, text = exam.engine, exam.texts[split]
    if not engine.stores and not exam.corpus.hidden:
        raise UserError(
            f"{exam.run.why_no_pictures}, so no picture can change its translations. To count the "
            "hidden words that it guesses, train it on a corpus from `mmt prepare --hide`."
        )
    pictured = [i for i, name in enumerate(text.pictures) if has_picture(name, engine.stores)]
    right = [text.pictures[i] for i in pictured]
    conditions = {}
    if len(set(map(picture_key, right))) > 1:
        blank = {kind: BlankStore(store.folder) for kind, store in engine.stores.items()}
        conditions = {
            "right": (engine, right),
            "wrong": (engine, wrong_pictures(right)),
            "blank": (replace(engine, stores=blank), right),
        }
    without = _attempt(engine, text, range(len(text.source)), [""] * len(text.source))
    measured = {
        name: _measure(exam, split, without | _attempt(its_engine, text, pictured, pictures))
        for name, (its_engine, pictures) in conditions.items()
    } | {"none": _measure(exam, split, without)}

    report: dict[str, Any] = {
        "split": split,
        "sentences": len(text.source),
        "pictured": len(pictured),
    }
    report["all"] = _figures(measured, slice(None), is_tested=False)
    if not conditions:
        return report | {"verdict": "no pictures" if engine.stores else "blind"}
    figures = report["with_picture"] = _figures(measured, pictured, is_tested=True)

    def is_better(key: str) -> bool:
        ours, wrong = figures["right"][key], figures["wrong"][key]
        return ours["score"] > wrong["score"] and wrong["p_value"] < LEVEL

    # One measure decides, chosen beforehand: two would have two chances to pass by luck.
    if is_better("hidden_relaxed" if exam.corpus.hidden else "bleu"):
        return report | {"verdict": "uses"}
    return report | {"verdict": "notices" if is_better("log_probability") else "ignores"}


Attempts = dict[int, tuple[str, float, int]]  # by line: output; the reference's log p and tokens


def _attempt(engine: Engine, text: Split, lines: Sequence[int], pictures: list[str]) -> Attempts:
    source, target = ([column[i] for i in lines] for column in (text.source, text.target))
    found = zip(
        engine.translate(source, pictures), engine.score(source, target, pictures), strict=True
    )
    return {line: (output, *score) for line, (output, score) in zip(lines, found, strict=True)}


def _measure(exam: Exam, split: str, attempts: Attempts) -> dict[str, Measured]:
    references = exam.texts[split].target
    output, log_p, tokens = zip(*attempts.values(), strict=True)
    measured = {
        "bleu": Metric("BLEU", references).measure([output]),
        "log_probability": ratio(log_p, tokens),
    }
    return measured | (measure_hidden(exam.corpus, split, [output]) if exam.corpus.hidden else {})


def measure_hidden(
    corpus: Corpus, split: str, runs: Sequence[Sequence[str]]
) -> dict[str, Measured]:
    """The percentage of the hidden words that each run's output names."""
    keys = corpus.column(split, HIDDEN), corpus.column(split, corpus.target_language)
    answers = [
        [mark(*line, corpus.hidden) for line in zip(*keys, output, strict=True)] for output in runs
    ]
    asked, strict, relaxed = np.moveaxis(np.array(answers), -1, 0)
    return {
        "hidden_relaxed": ratio(relaxed, asked, 100),
        "hidden_strict": ratio(strict, asked, 100),
    }


def _figures(
    measured: dict[str, dict[str, Measured]], sentences: Any, is_tested: bool
) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for condition, measures in measured.items():
        figures[condition] = {}
        for key, whole in measures.items():
            part = whole.only(sentences)
            entry: dict[str, Any] = {"score": part.score, "interval": interval(part)}
            if key.startswith("hidden"):
                entry["words"] = int(part.statistics[..., 1].sum())
            if is_tested and condition != "right":
                right = measured["right"][key].only(sentences)
                entry["p_value"] = approximate_randomisation(right, part)
            figures[condition][key] = entry
    return figures


def probe_tables(report: dict[str, Any]) -> list[Table]:
    def cell(key: str, entry: dict[str, Any]) -> str:
        digits = 3 if key == "log_probability" else 1
        score, low, high = (f"{x:.{digits}f}" for x in (entry["score"], *entry["interval"]))
        p_value = entry.get("p_value")
        test = "" if p_value is None else f" p={p_value:.4f}{marks(p_value)}"
        return f"{score} ({low} to {high}){test}"

    tables = []
    groups = {"all": f"all {report['sentences']:,} sentences"}
    if "with_picture" in report:
        whole = {} if report["pictured"] == report["sentences"] else groups
        groups = whole | {"with_picture": f"the {report['pictured']:,} sentences with a picture"}
    for group, title in groups.items():
        figures = report[group]
        rows = [[name, *(cell(*item) for item in entry.items())] for name, entry in figures.items()]
        hidden = figures["none"].get("hidden_relaxed")
        note = f"{report['split']}, {title}" + (
            f", {hidden['words']:,} hidden words" if hidden else ""
        )
        tables.append(Table(["picture", *(TITLES[key] for key in figures["none"])], rows, [note]))
    legend = "In brackets: 95% intervals. p: paired randomisation test against the right picture."
    verdict = f"Verdict: {VERDICTS[report['verdict']]}"
    return [*tables[:-1], tables[-1]._replace(notes=[*tables[-1].notes, legend, verdict])]
