"""`mmt probe`: does a model translate better with the right picture than with a wrong one?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmt_models.analysis.hidden import measure_hidden
from mmt_models.analysis.latent import has_latent, latent_table, probe_latent
from mmt_models.analysis.metrics import Measured, Metric, ratio
from mmt_models.analysis.significance import SEED, TESTS, describe, marked, summarize
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.data.corpus import Corpus
from mmt_models.data.names import picture_key
from mmt_models.data.store import Features, FeatureStore
from mmt_models.engine.inputs import Inputs
from mmt_models.engine.translator import Translator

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
    "hurts": "The picture hurts this model: its BLEU is higher with none than with the right one.",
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


def probe(translator: Translator, corpus: Corpus, split: str, inputs: Inputs) -> dict[str, Any]:
    """Scores under each condition, for all sentences and for those that have a picture."""
    text, features, is_latent = inputs.text, inputs.features, has_latent(translator.model)
    if not (features.stores or corpus.hidden or is_latent):
        raise UserError(
            f"{translator.run.why_no_pictures}, so no picture can change its translations. To "
            "count the hidden words that it guesses, train it on a corpus of `mmt prepare --hide`."
        )
    pictured = [line for line, name in enumerate(text.pictures) if name in features]
    right, wrong, conditions = inputs.only(pictured), None, {}
    if len(set(map(picture_key, right.text.pictures))) > 1:
        wrong = right.with_pictures(wrong_pictures(right.text.pictures))
    if wrong and translator.run.translates_with_pictures:
        blank = {kind: BlankStore(store.folder) for kind, store in features.stores.items()}
        conditions = {
            "right": right,
            "wrong": wrong,
            "blank": replace(right, features=replace(features, stores=blank)),
        }
    lines = range(len(text.source))
    without = _results(translator, inputs.with_pictures([""] * len(lines)), lines)
    results = {k: without | _results(translator, some, pictured) for k, some in conditions.items()}
    measured = {k: _measure(corpus, split, x) for k, x in (results | {"none": without}).items()}

    report: dict[str, Any] = {"split": split, "sentences": len(lines), "pictured": len(pictured)}
    report["all"] = _figures(measured, slice(None), is_tested=False)
    if is_latent:
        report["latent"] = probe_latent(translator, inputs, pictured, wrong)
    if not conditions:
        is_blind = not translator.run.translates_with_pictures
        return report | {"verdict": "blind" if is_blind else "no pictures"}
    figures = report["with_picture"] = _figures(measured, pictured, is_tested=True)
    return report | judge(figures, "hidden_relaxed" if corpus.hidden else "bleu")


def judge(figures: dict[str, Any], key: str) -> dict[str, Any]:
    """One measure decides, chosen beforehand: two would have two chances to pass by luck."""

    def lead(condition: str, measure: str) -> float:
        """Of the right picture, or 0 if it may be chance."""
        ours, theirs = figures["right"][measure], figures[condition][measure]
        return ours["score"] - theirs["score"] if theirs["p_value"] < LEVEL else 0

    hurts = lead("none", "bleu") < 0
    if lead("wrong", key) > 0:
        return {"verdict": "uses", "hurts": hurts}
    otherwise = "notices" if lead("wrong", "log_probability") > 0 else "ignores"
    return {"verdict": "hurts" if hurts else otherwise, "hurts": hurts}


Results = dict[int, tuple[str, float, int]]  # by line: output; the reference's log p and tokens


def _results(translator: Translator, inputs: Inputs, lines: Sequence[int]) -> Results:
    found = zip(lines, translator.best(inputs), translator.likelihoods(inputs), strict=True)
    return {line: (output, *likelihood) for line, output, likelihood in found}


def _measure(corpus: Corpus, split: str, results: Results) -> dict[str, Measured]:
    output, log_p, tokens = zip(*results.values(), strict=True)
    references = corpus.column(split, corpus.target_language)
    bleu = Metric("BLEU", references, raw=corpus.is_raw).measure([output])
    hidden = measure_hidden(corpus, split, [output]) if corpus.hidden else {}
    return {"bleu": bleu, "log_probability": ratio(log_p, tokens), **hidden}


def _figures(
    measured: dict[str, dict[str, Measured]], sentences: Any, is_tested: bool
) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for condition, measures in measured.items():
        figures[condition] = {}
        for key, whole in measures.items():
            part = whole.only(sentences)
            entry = summarize(part)
            if key.startswith("hidden"):
                entry["words"] = int(part.statistics[..., 1].sum())
            if is_tested and condition != "right":
                right = measured["right"][key].only(sentences)
                entry["p_value"] = TESTS["randomisation"](right, part)
            figures[condition][key] = entry
    return figures


def probe_tables(report: dict[str, Any]) -> list[Table]:
    def cell(key: str, entry: dict[str, Any]) -> str:
        test = f" p={marked(entry['p_value'])}" if "p_value" in entry else ""
        return describe(entry, ".3f" if key == "log_probability" else ".1f") + test

    tables = []
    groups = {"all": f"all {report['sentences']:,} sentences"}
    if "with_picture" in report:
        whole = {} if report["pictured"] == report["sentences"] else groups
        groups = whole | {"with_picture": f"the {report['pictured']:,} sentences with a picture"}
    for group, title in groups.items():
        figures = report[group]
        rows = [[name, *(cell(*item) for item in entry.items())] for name, entry in figures.items()]
        hidden = figures["none"].get("hidden_relaxed")
        words = f", {hidden['words']:,} hidden words" if hidden else ""
        note = f"{report['split']}, {title}{words}"
        tables.append(Table(["picture", *(TITLES[key] for key in figures["none"])], rows, [note]))
    if "latent" in report:
        tables.append(latent_table(report["split"], report["latent"]))
    against = "the posterior's own z" if "latent" in report else "the right picture"
    legend = f"In brackets: 95% intervals. p: paired randomisation test against {against}."
    verdict = f"Verdict: {VERDICTS[report['verdict']]}"
    if report["verdict"] == "uses" and report["hurts"]:
        verdict += " Yet the picture hurts: BLEU is higher with none."
    return [*tables[:-1], tables[-1]._replace(notes=[*tables[-1].notes, legend, verdict])]
