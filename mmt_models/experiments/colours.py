"""The colour experiment: which reader names the most hidden words?"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmt_models.analysis.effect import wrong_pictures
from mmt_models.analysis.hidden import measure_hidden
from mmt_models.analysis.metrics import Measured, Metric
from mmt_models.analysis.significance import compare, describe, holm, holm_note, marked, summarize
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.data.corpus import IMAGES, TRAIN
from mmt_models.engine.inputs import Inputs
from mmt_models.experiments.holdout import FINAL, divide, write_part
from mmt_models.experiments.study import Study
from mmt_models.experiments.table import Row

START = Row("transformer", "start")
WRONG = f"{FINAL}.wrong-pictures"


class ColourStudy(Study):
    """One text-only run, and from it each arm, trained on the sentences that have a picture."""

    def announcement(self) -> str:
        corpus, rows = self.corpus, self.table.rows
        if not corpus.hidden:
            raise UserError(f"{corpus.folder} hides no words. Use `mmt prepare --hide colours`.")
        self.features.check_coverage(TRAIN, corpus.column(TRAIN, IMAGES))
        first, later = (self.settings_of(row)["max_steps"] for row in (START, rows[0]))
        training, photographed, tuning, final = map(len, divide(corpus, self.features))
        return (
            f"Kept out of all training: {tuning:,} photographed sentences for tuning, and "
            f"{final:,} for the final comparison.\n"
            f"One text-only run of the recipe {self.recipe_name}: {first:,} updates on the other "
            f"{training:,} sentences.\n"
            f"From it, {len(rows) * len(self.seeds)} runs of {later:,} updates on the "
            f"{photographed:,} of those that have a picture, in {self.out}."
        )

    def folder_of(self, label: str, seed: int) -> Path:
        return self.out / label if label == START.label else super().folder_of(label, seed)

    def test_sets(self, splits: dict[str, Inputs]) -> dict[str, Inputs]:
        right = splits[FINAL]
        wrong = right.with_pictures(wrong_pictures(right.text.pictures))
        return splits | ({WRONG: wrong} if right.features.stores else {})

    def run(self) -> None:
        parts = divide(self.corpus, self.features)
        whole = write_part(self.corpus, parts, parts.training, self.out / "corpus")
        folder = self.out / "corpus-photographed"
        self.corpus = write_part(self.corpus, parts, parts.photographed, folder)
        self.train_row(START, 1, whole)
        super().run()

    def results(self) -> tuple[list[dict[str, Any]], list[Table]]:
        measured = {row.label: self.measure(row.label) for row in self.table.rows}
        rows = [{"arm": arm, **_figures(arm, measured)} for arm in measured]
        words = int(measured["text"]["right"].statistics[0, :, 1].sum())
        title = (
            f"{FINAL}: {words:,} hidden words in {self.corpus.sizes[FINAL]:,} sentences; "
            f"{self.recipe_name}, the mean of {len(self.seeds)} run(s)"
        )
        return rows, _tables(rows, title)

    def measure(self, arm: str) -> dict[str, Measured]:
        corpus, outputs = self.corpus, self.outputs[arm, FINAL]
        right = measure_hidden(corpus, FINAL, outputs)
        measured = {"right": right["hidden_relaxed"], "exact_form": right["hidden_strict"]}
        if wrong := self.outputs.get((arm, WRONG)):
            measured["wrong"] = measure_hidden(corpus, FINAL, wrong)["hidden_relaxed"]
        bleu = Metric("BLEU", corpus.read(FINAL).target, raw=corpus.is_raw)
        return measured | {"bleu": bleu.measure(outputs)}


def _figures(arm: str, measured: Mapping[str, Mapping[str, Measured]]) -> dict[str, Any]:
    """The arm's scores. Routing also gets its lead over each other arm, and over wrong pictures."""
    ours, others = measured[arm], [other for other in measured if other != arm]
    figures = {key: summarize(x) | {"by_run": x.by_run.tolist()} for key, x in ours.items()}
    if arm == "routing":
        pairs = {f"routing - {x}": (measured[x]["right"], ours["right"]) for x in others}
        pairs["routing - routing with wrong pictures"] = ours["wrong"], ours["right"]
        pairs["routing with wrong pictures - text"] = measured["text"]["right"], ours["wrong"]
        figures["differences"] = {
            name: compare(first, second, same_runs=first is ours["wrong"])
            for name, (first, second) in pairs.items()
        }
    return figures


def _tables(rows: list[dict[str, Any]], title: str) -> list[Table]:
    scores, differences = [], []
    tests = {name: x for row in rows for name, x in row.get("differences", {}).items()}
    corrected = holm({name: entry["p_value"] for name, entry in tests.items()})
    for row in rows:
        by_seed = ", ".join(f"{x:.1f}" for x in row["right"]["by_run"])
        wrong = describe(row["wrong"]) if "wrong" in row else ""
        others = (f"{row[key]['score']:.1f}" for key in ("exact_form", "bleu"))
        scores.append([row["arm"], describe(row["right"]), by_seed, wrong, *others])
        for name, entry in row.get("differences", {}).items():
            differences.append([name, describe(entry, "+.1f"), marked(corrected[name])])
    headers = ["arm", "named (%)", "by seed", "with wrong pictures", "in the exact form", "BLEU"]
    legend = f"p: paired randomisation test over sentences and any seeds{holm_note(len(tests))}."
    return [
        Table(headers, scores, [title, "In brackets: 95% intervals, over sentences."]),
        Table(["difference", "points", "p"], differences, [legend]),
    ]
