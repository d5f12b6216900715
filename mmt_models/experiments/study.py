"""Trains, translates and scores one table. Whatever is done already is not done again."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mmt_models.analysis.evaluation import Evaluation
from mmt_models.analysis.meteor import Meteor
from mmt_models.analysis.significance import marks
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings
from mmt_models.data.batches import check_listed, has_picture, training_batches
from mmt_models.data.corpus import TRAIN, VALIDATION, Corpus
from mmt_models.data.store import FeatureStore
from mmt_models.decoding import check_lengths
from mmt_models.engine.distributed import Team
from mmt_models.engine.run import RUN, Run, find_device
from mmt_models.engine.setup import Plan, train
from mmt_models.experiments.tables import TABLES, TRAINING_PAIRS, Entry
from mmt_models.models.base import find_system
from mmt_models.models.registry import applicable, choose_settings, stage_settings
from mmt_models.splits import Exam, as_scored

log = logging.getLogger(__name__)

TIMED_UPDATES = 3


class Study:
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
        meteor_jar: Path | None,
    ) -> None:
        self.table, self.corpus, self.out = TABLES[table], Corpus(corpus), out
        self.recipe = recipe or self.table.paper.recipe
        self.seeds = range(1, (seeds or self.table.paper.seeds) + 1)
        self.overrides, self.device = overrides, device
        self.allow_missing = allow_missing_pictures or allowed_missing(out)
        self.meteor = Meteor(meteor_jar, self.corpus.target_language) if meteor_jar else None
        self.stores = {store.spec.kind: store for store in map(FeatureStore, features)}
        if len(self.stores) < len(features):
            raise UserError("Two of the --features are of one kind. Give one store of each.")
        varied = {"seed", *(key for entry in self.table.entries for key in entry.settings)}
        if fixed := varied & set(overrides):
            raise UserError(f"The table itself varies {fixed.pop()}. Leave it out of --set.")
        used = {path for entry in self.table.entries for path in self.features_of(entry)}
        if unused := [path for path in features if path not in used]:
            raise UserError(f"No system of {table} reads {unused[0]}. Leave it out.")
        self.splits = self.choose_splits()
        self.outputs: dict[tuple[str, int, str], list[str]] = {}  # by row, seed and split
        if idle := set(overrides).difference(*map(self.overrides_of, self.table.entries)):
            raise UserError(f"The setting {min(idle)} has no effect on {table}. Leave it out.")
        # A table takes days, so what would stop it at its end is tried first.
        if self.meteor:
            self.meteor.score(["a"], ["a"], normalised=False)
        sees = find_system(self.table.entries[0].model).translates_with_pictures
        read = {kind: store for kind, store in self.stores.items() if sees}
        for split in self.splits:
            check_listed(split, self.corpus.read(split).pictures, read, self.allow_missing)

    def overrides_of(self, entry: Entry) -> dict[str, Any]:
        settings = {**self.overrides, **entry.settings}
        return applicable(find_system(entry.model), self.recipe, settings, bool(entry.parent))

    def choose_splits(self) -> list[str]:
        """The table's own. A corpus with none of its test sets is scored on those that it has."""
        found = [split for split in self.table.splits if split in self.corpus.sizes]
        if self.table.splits != (VALIDATION,) and set(found) <= {VALIDATION}:
            found += self.corpus.test_splits
        return found or [VALIDATION]

    def features_of(self, entry: Entry) -> list[Path]:
        system = find_system(entry.model)
        for kinds in (system.reads, system.reads_instead or system.reads):
            if set(kinds) <= set(self.stores):
                return [self.stores[kind].folder for kind in kinds]
        raise UserError(
            f"{entry.model} reads {' and '.join(system.reads)} features. Give them with --features."
        )

    def folder_of(self, label: str, seed: int) -> Path:
        return self.out / label / f"seed-{seed}"

    def announcement(self) -> str:
        runs = len(self.table.entries) * len(self.seeds)
        with _only_errors():
            updates, seconds = map(sum, zip(*map(self.cost, self.table.entries), strict=True))
        hours = f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:,.0f} minutes"
        return "\n".join(
            [
                f"{self.table.title}: {runs} runs of the recipe {self.recipe}, in {self.out}.",
                f"Cost: at most {updates:,} more updates, or about {hours} on "
                f"{find_device(self.device)} at the pace of {TIMED_UPDATES} updates of each "
                "system. Validation and translation come on top.",
                "Departures from the paper:",
                *(f"- {departure}" for departure in self.departures()),
            ]
        )

    def cost(self, entry: Entry) -> tuple[int, float]:
        """The updates and seconds that the row's unfinished runs may take. It also checks them."""
        system = find_system(entry.model)
        stage = stage_settings(system, self.recipe) if entry.parent else {}
        overrides = applicable(system, self.recipe, stage | self.overrides_of(entry), False)
        steps = choose_settings(system, self.recipe, overrides)["max_steps"]
        updates = steps * sum(not self.is_trained(entry, seed) for seed in self.seeds)
        if not updates:
            return 0, 0
        stores, unwritten = self.features_of(entry), self.out / ".timing"
        plan = Plan(
            self.corpus, system, self.recipe, unwritten, stores, overrides, self.allow_missing
        )
        for split in self.splits:
            source = plan.run.source_subwords.encode(self.corpus.read(split).source)
            check_lengths(source, self.corpus.path(split, self.corpus.source_language))
        trainer, times = plan.trainer(Team(find_device(self.device))), []
        batches = training_batches(plan.examples, trainer.settings, 0)
        for step in range(1, TIMED_UPDATES + 2):
            trainer.update(next(batches), step)
            if trainer.device.type == "cuda":
                torch.cuda.synchronize(trainer.device)
            times.append(time.perf_counter())
        return updates, updates * (times[-1] - times[0]) / TIMED_UPDATES

    def departures(self) -> Iterator[str]:
        table, corpus, paper = self.table, self.corpus, self.table.paper
        changed: dict[str, None] = {}
        for entry in table.entries:
            system = find_system(entry.model)
            theirs = choose_settings(system, paper.recipe, entry.settings)
            overrides = applicable(system, self.recipe, self.overrides_of(entry), False)
            for key, value in choose_settings(system, self.recipe, overrides).items():
                if value != theirs[key]:
                    changed[f"{key} {value} (not {theirs[key]})"] = None
        if changed:
            yield f"Settings other than the recipe {paper.recipe}'s: {', '.join(changed)}."
        if len(self.seeds) != paper.seeds:
            yield f"Runs of each system: {len(self.seeds)}, not {paper.seeds}."
        if (corpus.languages, corpus.sizes[TRAIN]) != (table.languages, TRAINING_PAIRS):
            yield (
                f"The corpus is {corpus.languages} with {corpus.sizes[TRAIN]:,} training pairs, "
                f"not Multi30K's {table.languages} with {TRAINING_PAIRS:,}."
            )
        if corpus.hidden:
            yield "Words of the source are hidden."
        if tuple(self.splits) != table.splits:
            yield f"Scores are on {', '.join(self.splits)}, not on {', '.join(table.splits)}."
        for split in (TRAIN, *self.splits):
            covered = sum(has_picture(name, self.stores) for name in corpus.read(split).pictures)
            if covered < corpus.sizes[split]:
                yield f"{split}: {covered:,} of {corpus.sizes[split]:,} sentences have a picture."
        for kind, store in self.stores.items():
            spec = store.spec
            keys = "backbone", "detector", "format", "generator"
            origin = ", ".join(str(spec.origin[key]) for key in keys if key in spec.origin)
            yield (
                f"The {kind} features are {spec.items:,} x {spec.width:,}, from {origin}. The "
                f"paper's are {paper.features[kind]}."
            )
        yield "Subwords come from SentencePiece's BPE, learnt for each language where not joint."
        yield "BLEU and its tests come from sacrebleu's statistics, not from MultEval."
        if not self.meteor:
            yield "There is no METEOR without --meteor."
        yield from paper.departures

    def is_trained(self, entry: Entry, seed: int) -> bool:
        folder = self.folder_of(entry.label, seed)
        return RUN.is_at(folder) and Run.open(folder).is_finished

    def run(self) -> None:
        for seed in self.seeds:
            for entry in self.table.entries:
                log.info(f"\n{entry.label}, seed {seed}")
                folder, stores = self.folder_of(entry.label, seed), self.features_of(entry)
                # Even for a finished run, this checks that it was made with these settings.
                train(
                    self.corpus.folder,
                    entry.model,
                    self.recipe,
                    folder,
                    stores,
                    self.overrides_of(entry) | {"seed": seed},
                    allow_missing_pictures=self.allow_missing,
                    device=self.device,
                    start_from=self.folder_of(entry.parent, seed) if entry.parent else None,
                )
                exam = Exam(folder, self.splits, None, (), self.allow_missing, self.device)
                for split in self.splits:
                    self.outputs[entry.label, seed, split] = exam.translate_once(split)

    def results(self) -> tuple[list[dict[str, Any]], list[Table]]:
        figures, tables = [], []
        for split in self.splits:
            evaluation = self.evaluate(split)
            for entry, row in zip(self.table.entries, evaluation.rows, strict=True):
                for key, published in (("bleu", entry.bleu), ("meteor", entry.meteor)):
                    by_split = dict(zip(self.table.splits, published, strict=False))
                    is_comparable = self.corpus.languages == self.table.languages
                    row[f"published_{key}"] = by_split.get(split) if is_comparable else None
                figures.append({"split": split, **row})
            tables.append(self.beside_published(split, evaluation))
        return figures, tables

    def evaluate(self, split: str) -> Evaluation:
        systems = []
        for entry in self.table.entries:
            outputs = []
            for seed in self.seeds:
                run = Run.open(self.folder_of(entry.label, seed))
                tokens = self.outputs[entry.label, seed, split]
                output, references = as_scored(run, self.corpus, split, tokens)
                outputs.append(output)
            systems.append((entry.label, outputs))
        evaluation = Evaluation(systems, references)
        evaluation.add_tests(self.table.baselines, "randomisation")
        evaluation.notes.insert(0, f"Lower-cased and {run.record.settings['scoring']}")
        if self.meteor:
            evaluation.add_meteor(self.meteor)
        return evaluation

    def beside_published(self, split: str, evaluation: Evaluation) -> Table:
        columns = {"bleu": "BLEU", "published_bleu": "published"}
        if self.meteor:
            columns |= {"meteor": "METEOR", "published_meteor": "published"}
        rows = []
        for row in evaluation.rows:
            digits = {key: 1 if key.startswith("published") else 2 for key in columns}
            scores = ["" if row[key] is None else f"{row[key]:.{digits[key]}f}" for key in columns]
            p_values = [row["p_values"].get(name) for name in self.table.baselines]
            tests = ["" if p is None else f"{p:.4f}{marks(p)}" for p in p_values]
            rows.append([row["hyp"], *scores, *tests])
        headers = [split, *columns.values(), *(f"p against {b}" for b in self.table.baselines)]
        title = f"{self.table.title}; ours with {self.recipe}, the mean of {len(self.seeds)} run(s)"
        return Table(headers, rows, [title, *evaluation.notes])


def allowed_missing(out: Path) -> bool:
    """Whether the runs that a table has begun were allowed to lack pictures."""
    begun = sorted(out.glob(f"*/seed-*/{RUN.manifest}"))
    return any(RUN.read(path.parent).get("allow_missing_pictures") for path in begun)


@contextmanager
def _only_errors() -> Iterator[None]:
    """The real runs will say all that the timed ones would."""
    package = logging.getLogger("mmt_models")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
