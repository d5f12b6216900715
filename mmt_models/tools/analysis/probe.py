"""`mmt probe`: does a model translate better with the right picture than with a wrong one?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.folders import digest
from mmt_models.engine.metrics import Measured, Metric, ratio
from mmt_models.engine.prediction import Likelihood
from mmt_models.engine.store import FeatureStore
from mmt_models.models.base import Features, Model
from mmt_models.models.errors import UserError
from mmt_models.tools.analysis.effect import (
    effect_line,
    effect_of,
    measure_hidden,
    pictured_lines,
    with_wrong_pictures,
)
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.analysis.significance import SEED, TESTS, compare, describe, marked, summarize
from mmt_models.tools.analysis.splits import translate_once
from mmt_models.tools.translator import Translator

LEVEL = 0.05
# A picture that mends one sentence in a hundred mends none of 300 in one set out of twenty.
ENOUGH_SENTENCES = 300
FILE_NAMES = {"wrong": ".wrong-picture", "blank": ".blank-picture", "none": ".no-picture"}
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
    "too small": "The set is too small to tell whether the picture helps: that takes "
    f"{ENOUGH_SENTENCES} sentences with a picture.",
    "blind": "This model translates without pictures.",
    "no pictures": "Too few of these sentences have a picture to tell.",
}
LATENT_TITLES = {
    "kl": "KL of the posterior from the prior",
    "kl_wrong_picture": "KL of the posterior from that with a wrong picture",
    "nll": "NLL with z at the posterior's mean",
    "rise_wrong_picture": "its rise with z from a wrong picture",
    "rise_prior": "its rise with z from the prior",
    "rise_shuffled": "its rise with z from another sentence",
}


class BlankStore(FeatureStore):
    """Every picture is all zeros, and every item of it is present."""

    def lookup(self, names: Sequence[str]) -> Features:
        rows, values, _, _ = super().lookup(names)
        return Features(rows, values.zero_())

    def fingerprint(self, names: Sequence[str]) -> str:
        return digest(["blank", super().fingerprint(names)])


def probe(translator: Translator, corpus: Corpus, split: str, inputs: Inputs) -> dict[str, Any]:
    """Scores under each condition, for all sentences and for those that have a picture."""
    is_latent, sees = has_latent(translator.model), translator.run.translates_with_pictures
    if not (inputs.features.stores or corpus.hidden or is_latent):
        raise UserError(
            f"{translator.run.why_no_pictures}, so no picture can change its translations. To "
            "count the hidden words that it guesses, train it on a corpus of `mmt prepare --hide`."
        )
    pictured, wrong = pictured_lines(inputs), with_wrong_pictures(inputs)
    sentences, conditions = len(inputs.text.source), {}
    if wrong and sees:
        stores = {kind: BlankStore(store.folder) for kind, store in inputs.features.stores.items()}
        blank = replace(inputs, features=replace(inputs.features, stores=stores))
        conditions = {"right": inputs, "wrong": wrong, "blank": blank}
    conditions["none"] = inputs.with_pictures([""] * sentences)
    outputs, likelihoods, measured = {}, {}, {}
    for key, some in conditions.items():
        name = split + FILE_NAMES.get(key, "") if sees else split
        outputs[key] = translate_once(translator, corpus, name, some)
        likelihoods[key] = translator.likelihoods(some)
        measured[key] = _measure(corpus, split, outputs[key], likelihoods[key])

    report: dict[str, Any] = {"split": split, "sentences": sentences, "pictured": len(pictured)}
    report["all"] = _figures(measured, slice(None), is_tested=False)
    if is_latent:
        report["latent"] = probe_latent(translator, inputs)
    if "right" not in conditions:
        return report | {"verdict": "no pictures" if sees else "blind"}
    effect = effect_of(*([likelihoods[key][n] for n in pictured] for key in ("right", "wrong")))
    changed = sum(outputs["right"][n] != outputs["wrong"][n] for n in pictured)
    report["picture_effect"] = effect | {"changed": changed}
    figures = report["with_picture"] = _figures(measured, pictured, is_tested=True)
    return report | judge(figures, "hidden_relaxed" if corpus.hidden else "bleu", len(pictured))


def judge(figures: dict[str, Any], key: str, sentences: int) -> dict[str, Any]:
    """One measure decides, chosen beforehand: two would have two chances to pass by luck."""

    def lead(condition: str, measure: str) -> float:
        """Of the right picture, or 0 if it may be chance."""
        ours, theirs = figures["right"][measure], figures[condition][measure]
        return ours["score"] - theirs["score"] if theirs["p_value"] < LEVEL else 0

    hurts = lead("none", "bleu") < 0
    if lead("wrong", key) > 0:
        return {"verdict": "uses", "hurts": hurts}
    otherwise = "ignores" if sentences >= ENOUGH_SENTENCES else "too small"
    if lead("wrong", "log_probability") > 0:
        otherwise = "notices"
    return {"verdict": "hurts" if hurts else otherwise, "hurts": hurts}


def _measure(
    corpus: Corpus, split: str, output: Sequence[str], likelihoods: Sequence[Likelihood]
) -> dict[str, Measured]:
    log_p, tokens = zip(*likelihoods, strict=True)
    references = corpus.column(split, corpus.form.target)
    bleu = Metric("BLEU", references, raw=corpus.form.is_raw).measure([output])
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
    effect = report.get("picture_effect")
    notes = [legend, *([effect_line(report["split"], effect)] if effect else []), verdict]
    return [*tables[:-1], tables[-1]._replace(notes=[*tables[-1].notes, *notes])]


def has_latent(model: Model) -> bool:
    return type(model).latent_distributions is not Model.latent_distributions


@torch.no_grad()
def probe_latent(translator: Translator, inputs: Inputs) -> dict[str, Any]:
    """Does the picture reach z, and does the decoder use z? The figures are in nats a sentence."""
    q, p = _distributions(translator, inputs)
    nll = _nll(translator, inputs, q.mean)
    figures = {"kl": summarize(ratio(kl_divergence(q, p).sum(1).tolist())), "nll": summarize(nll)}
    figures["rise_prior"] = compare(nll, _nll(translator, inputs, p.mean))
    if len(q.mean) > 1:
        ring = np.random.default_rng(SEED).permutation(len(q.mean))
        others = q.mean[np.roll(ring, 1)[ring.argsort()]]  # No sentence keeps its own.
        figures["rise_shuffled"] = compare(nll, _nll(translator, inputs, others))
    # Both in the same batches, so that rounding does not pass for a move.
    if wrong := with_wrong_pictures(right := inputs.only(pictured_lines(inputs))):
        q, moved = (_distributions(translator, some)[0] for some in (right, wrong))
        figures["kl_wrong_picture"] = summarize(ratio(kl_divergence(q, moved).sum(1).tolist()))
        before, after = (_nll(translator, right, x.mean) for x in (q, moved))
        figures["rise_wrong_picture"] = compare(before, after)
    return figures


def _distributions(translator: Translator, inputs: Inputs) -> tuple[Normal, Normal]:
    """The posterior and the prior, with a row for each line."""
    rows: dict[int, Tensor] = {}
    for lines, batch in translator.batches(inputs, "infer", with_blank=True):
        q, p = translator.model.latent_distributions(batch)
        parts = torch.stack([q.mean, q.stddev, p.mean, p.stddev], dim=1)
        rows.update(zip(lines, parts, strict=True))
    table = torch.stack([rows[line] for line in sorted(rows)])
    return Normal(table[:, 0], table[:, 1]), Normal(table[:, 2], table[:, 3])


def _nll(translator: Translator, inputs: Inputs, z: Tensor) -> Measured:
    nll = z.new_zeros(len(z))
    for lines, batch in translator.batches(inputs, "score", with_blank=True):
        nll[lines] = translator.model.losses_given(batch, z[lines]).terms["nll"]
    return ratio(nll.tolist())


def latent_table(split: str, figures: dict[str, Any]) -> Table:
    rows = [
        [title, describe(figures[key], ".3f"), marked(figures[key].get("p_value"))]
        for key, title in LATENT_TITLES.items()
        if key in figures
    ]
    note = f"{split}: the rows about a wrong picture count only the sentences that have a picture"
    notes = [note] if "kl_wrong_picture" in figures else [split]
    return Table(["latent", "nats a sentence", "p"], rows, notes)
