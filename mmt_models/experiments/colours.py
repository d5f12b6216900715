"""Which reader names the most hidden words? Whatever is done already is not done again."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmt_models.analysis.metrics import Measured, Metric
from mmt_models.analysis.probe import measure_hidden, wrong_pictures
from mmt_models.analysis.significance import (
    approximate_randomisation,
    interval,
    interval_of_difference,
    marks,
)
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings
from mmt_models.data.batches import check_coverage
from mmt_models.data.corpus import IMAGES, TRAIN, VALIDATION, Corpus
from mmt_models.engine.run import open_stores
from mmt_models.engine.setup import train
from mmt_models.experiments.arms import ARMS, TRIALS
from mmt_models.experiments.holdout import FINAL, divide, write_part
from mmt_models.experiments.study import allowed_missing
from mmt_models.models.base import find_system
from mmt_models.models.registry import applicable, choose_settings, stage_settings
from mmt_models.splits import Exam

log = logging.getLogger(__name__)

TEXT_MODEL, PICTURE_MODEL = "transformer", "dccn-global"
TABLES = {"colours": (ARMS, FINAL, 3), "colour-trials": (TRIALS, VALIDATION, 1)}


class ColourStudy:
    """One text-only run, and from it each arm, trained on the sentences that have a picture."""

    def __init__(
        self,
        table: str,
        corpus: Path,
        out: Path,
        features: list[Path],
        recipe: str | None,
        seeds: int | None,
        overrides: Settings,
        allow_missing_pictures: bool,
        device: str | None,
    ) -> None:
        self.arms, self.split, usual_seeds = TABLES[table]
        self.corpus, self.out, self.features, self.device = Corpus(corpus), out, features, device
        self.recipe, self.overrides = recipe or "quick", overrides
        self.seeds = range(1, (seeds or usual_seeds) + 1)
        if not self.corpus.hidden:
            raise UserError(f"{corpus} hides no words. Make it with `mmt prepare --hide colours`.")
        if fixed := {"seed", *(key for arm in self.arms.values() for key in arm)} & set(overrides):
            raise UserError(f"The table itself varies {min(fixed)}. Leave it out of --set.")
        used = (self.settings_of(arm) for arm in self.arms)
        if idle := set(overrides).difference(*used):
            raise UserError(f"The setting {min(idle)} has no effect on {table}. Leave it out.")
        self.outputs: dict[str, dict[str, list[list[str]]]] = {}  # by arm, condition and seed
        self.allow_missing = allow_missing_pictures or allowed_missing(out)
        stores = open_stores(find_system(PICTURE_MODEL), features)
        check_coverage(TRAIN, self.corpus.column(TRAIN, IMAGES), stores, self.allow_missing)
        self.division = divide(self.corpus, stores)
        self.start = out / "start"
        self.whole, self.photographed = out / "corpus", out / "corpus-photographed"

    def model_of(self, arm: str) -> str:
        return PICTURE_MODEL if "grid_reader" in self.arms[arm] else TEXT_MODEL

    def settings_of(self, arm: str, has_parent: bool = True) -> dict[str, Any]:
        settings = {**self.overrides, **self.arms[arm]}
        return applicable(find_system(self.model_of(arm)), self.recipe, settings, has_parent)

    def announcement(self) -> str:
        system, settings = find_system(TEXT_MODEL), self.settings_of("text", has_parent=False)
        first = choose_settings(system, self.recipe, settings)["max_steps"]
        later = int((stage_settings(system, self.recipe) | settings).get("max_steps", first))
        training, photographed, tuning, final = map(len, self.division)
        return (
            f"Kept out of all training: {tuning:,} photographed sentences for tuning, and "
            f"{final:,} for the final comparison.\n"
            f"One text-only run of the recipe {self.recipe}: {first:,} updates on the other "
            f"{training:,} sentences.\n"
            f"From it, {len(self.arms) * len(self.seeds)} runs of {later:,} updates on the "
            f"{photographed:,} of those that have a picture, in {self.out}."
        )

    def run(self) -> None:
        self.write_corpora()
        settings = self.settings_of("text", has_parent=False)
        train(self.whole, TEXT_MODEL, self.recipe, self.start, (), settings, device=self.device)
        for seed in self.seeds:
            for arm in self.arms:
                log.info(f"\n{arm}, seed {seed}")
                self.run_arm(arm, seed)

    def write_corpora(self) -> None:
        write_part(self.corpus, self.division, self.division.training, self.whole)
        write_part(self.corpus, self.division, self.division.photographed, self.photographed)

    def run_arm(self, arm: str, seed: int) -> None:
        folder, model = self.out / arm / f"seed-{seed}", self.model_of(arm)
        features = self.features if model == PICTURE_MODEL else []
        # Even for a finished run, this checks that it was made with these settings.
        train(
            self.photographed,
            model,
            self.recipe,
            folder,
            features,
            self.settings_of(arm) | {"seed": seed},
            allow_missing_pictures=self.allow_missing,
            device=self.device,
            start_from=self.start,
        )
        exam, outputs = (
            Exam(folder, [self.split], device=self.device),
            self.outputs.setdefault(arm, {}),
        )
        outputs.setdefault("right", []).append(exam.translate_once(self.split))
        if features:
            pictures, name = (
                wrong_pictures(exam.texts[self.split].pictures),
                f"{self.split}.wrong-pictures",
            )
            outputs.setdefault("wrong", []).append(exam.translate_once(self.split, pictures, name))

    def results(self) -> tuple[list[dict[str, Any]], list[Table]]:
        corpus = Corpus(self.photographed)
        measured = {arm: self.measure(corpus, arm) for arm in self.arms}
        rows = [{"arm": arm, **_figures(arm, measured)} for arm in self.arms]
        words = int(measured["text"]["right"].statistics[0, :, 1].sum())
        title = (
            f"{self.split}: {words:,} hidden words in {corpus.sizes[self.split]:,} sentences; "
            f"{self.recipe}, the mean of {len(self.seeds)} run(s)"
        )
        return rows, _tables(rows, title)

    def measure(self, corpus: Corpus, arm: str) -> dict[str, Measured]:
        references = corpus.column(self.split, corpus.target_language)
        outputs = self.outputs[arm]
        hidden = {key: measure_hidden(corpus, self.split, runs) for key, runs in outputs.items()}
        return {condition: found["hidden_relaxed"] for condition, found in hidden.items()} | {
            "exact_form": hidden["right"]["hidden_strict"],
            "bleu": Metric("BLEU", references).measure(outputs["right"]),
        }


def _figures(arm: str, measured: Mapping[str, Mapping[str, Measured]]) -> dict[str, Any]:
    """The arm's scores. Routing also gets its lead over each other arm, and over wrong pictures."""
    ours = measured[arm]
    figures: dict[str, Any] = {
        key: {"score": value.score, "interval": interval(value), "by_run": value.by_run.tolist()}
        for key, value in ours.items()
    }
    if arm == "routing":
        pairs = {
            f"routing - {other}": (theirs["right"], ours["right"])
            for other, theirs in measured.items()
            if other != arm
        }
        pairs["routing - routing with wrong pictures"] = ours["wrong"], ours["right"]
        pairs["routing with wrong pictures - text"] = measured["text"]["right"], ours["wrong"]
        figures["differences"] = {
            name: {
                "score": system.score - baseline.score,
                "interval": interval_of_difference(baseline, system),
                "p_value": approximate_randomisation(baseline, system),
            }
            for name, (baseline, system) in pairs.items()
        }
    return figures


def _tables(rows: list[dict[str, Any]], title: str) -> list[Table]:
    def cell(entry: dict[str, Any] | None, sign: str = "") -> str:
        if entry is None:
            return ""
        score, low, high = (f"{x:{sign}.1f}" for x in (entry["score"], *entry["interval"]))
        return f"{score} ({low} to {high})"

    scores = [
        [
            row["arm"],
            cell(row["right"]),
            ", ".join(f"{x:.1f}" for x in row["right"]["by_run"]),
            cell(row.get("wrong")),
            *(f"{row[key]['score']:.1f}" for key in ("exact_form", "bleu")),
        ]
        for row in rows
    ]
    headers = ["arm", "named (%)", "by seed", "with wrong pictures", "in the exact form", "BLEU"]
    tables = [Table(headers, scores, [title, "In brackets: 95% intervals, over sentences."])]
    differences = [
        [name, cell(entry, "+"), f"{entry['p_value']:.4f}{marks(entry['p_value'])}"]
        for row in rows
        for name, entry in row.get("differences", {}).items()
    ]
    if differences:
        legend = "p: paired randomisation test, in which a sentence changes sides for all seeds."
        tables.append(Table(["difference", "points", "p"], differences, [legend]))
    return tables
