"""Trains and translates the rows of a table. Whatever is done already is not done again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mmt_experiments.table import Row, TableSpec
from mmt_models.engine.batches import FeatureSet
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.metrics import Meteor
from mmt_models.engine.record import RUN
from mmt_models.engine.run import TEXT_STAGE, Run
from mmt_models.engine.systems import check_used, find_system, usable_keys
from mmt_models.engine.train import started_otherwise
from mmt_models.models.errors import UserError
from mmt_models.models.settings import Settings
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.api import train


@dataclass
class Study(ABC):
    """The arguments of `mmt reproduce`. A subclass says what the work will be, and does it."""

    table: TableSpec
    corpus: Corpus
    out: Path
    stores: Sequence[Path]
    overrides: Settings
    given_recipe: str | None
    given_seeds: int | None
    allow_missing_pictures: bool
    device: str | None
    meteor: Meteor | None
    contrast: Path | None

    def __post_init__(self) -> None:
        table, recipe, overrides = self.table, self.given_recipe, self.overrides
        self.recipe, self.splits = recipe or table.recipe, table.splits
        self.recipe_name = Path(self.recipe).name
        self.seeds = range(1, (self.given_seeds or table.seeds) + 1)
        begun = (RUN.read(path.parent) for path in self.out.glob(f"*/seed-*/{RUN.manifest}"))
        was_allowed = any(run.get("allow_missing_pictures") for run in begun)
        self.features = FeatureSet.open(self.stores, self.allow_missing_pictures or was_allowed)
        self.left_out = [row for row in table.rows if row.optional and self.kinds_of(row) is None]
        table = self.table = replace(table, rows=[x for x in table.rows if x not in self.left_out])
        if recipe and recipe not in map(self.recipe_of, table.rows):
            find_system(table.rows[0].model).recipe(recipe)  # It says why no row can take it.
        for row in table.rows:
            check_used(find_system(row.model), row.settings, self.overrides_of(row))
        if fixed := {"seed", *(key for row in table.rows for key in row.settings)} & set(overrides):
            raise UserError(f"The table itself varies {min(fixed)}. Leave it out of --set.")
        if unused := set(self.stores) - self.used_features():
            raise UserError(f"No system of this table reads {min(unused)}. Leave it out.")
        if idle := set(overrides).difference(*map(self.overrides_of, table.rows)):
            raise UserError(f"The setting {min(idle)} has no effect on this table. Leave it out.")

    @abstractmethod
    def announcement(self) -> str:
        """What the work will be. It first refuses whatever would stop that work at its end."""

    @abstractmethod
    def run(self) -> tuple[list[dict[str, Any]], list[Table]]:
        """Trains and scores the rows. Returns the figures for --json, and the tables."""

    def recipe_of(self, row: Row) -> str:
        """`--recipe` overrules the row's own, unless it does not fit the row's system."""
        if row.recipe and self.given_recipe:
            with suppress(UserError):
                find_system(row.model).recipe(self.recipe)
                return self.recipe
        return row.recipe or self.recipe

    def settings_of(self, row: Row) -> dict[str, Any]:
        """All that have an effect on the row, without those that its parent would hand on."""
        system = find_system(row.model)
        values = system.recipe(self.recipe_of(row)).values(row.model, bool(row.parent))
        return system.resolve({**values, **system.preset, **self.overrides, **row.settings})

    def overrides_of(self, row: Row) -> dict[str, Any]:
        used = usable_keys(self.settings_of(row), bool(row.parent))
        return {k: v for k, v in {**self.overrides, **row.settings}.items() if k in used}

    def kinds_of(self, row: Row) -> Sequence[str] | None:
        """Its first choice among the given features."""
        system = find_system(row.model)
        choices = [row.features] if row.features else [system.reads, *system.also_reads]
        return next((kinds for kinds in choices if set(kinds) <= set(self.features.stores)), None)

    def features_of(self, row: Row) -> list[Path]:
        if (kinds := self.kinds_of(row)) is None:
            wanted = " and ".join(row.features or find_system(row.model).reads)
            raise UserError(f"{row.label} reads {wanted} features. Give them with --features.")
        return [self.features.stores[kind].folder for kind in kinds]

    def used_features(self) -> set[Path]:
        return {folder for row in self.table.rows for folder in self.features_of(row)}

    def folder_of(self, label: str, seed: int) -> Path:
        return self.out / label / f"seed-{seed}"

    @property
    def title(self) -> str:
        runs = f"the mean of {len(self.seeds)} run(s)"
        return f"{self.table.title}; ours with {self.recipe_name}, {runs}"

    def train_row(self, row: Row, seed: int, corpus: Corpus) -> Path:
        """Even for a finished run, this checks that it was made with these settings."""
        folder, steps = self.folder_of(row.label, seed), self.settings_of(row)["max_steps"]
        # Training it on would cut off the rows that started from it, and the tables that share it.
        first = folder / TEXT_STAGE if RUN.is_at(folder / TEXT_STAGE) else folder
        if RUN.is_at(first) and (before := Run.open(first).settings["max_steps"]) != steps:
            raise started_otherwise(folder, [f"max_steps ({before}, not {steps})"])
        parent = self.folder_of(row.parent, seed) if row.parent else None
        choices = self.features_of(row), self.overrides_of(row) | {"seed": seed}
        given = corpus.folder, row.model, self.recipe_of(row), folder
        allow = self.features.allow_missing
        train(*given, *choices, allow_missing_pictures=allow, device=self.device, start_from=parent)
        return folder
