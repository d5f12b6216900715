"""A table's file: its rows, its setting, and any published figures."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from mmt_models.common.errors import UserError
from mmt_models.models.recipes import read_toml

TABLES = {path.stem: path for path in sorted(Path(__file__).with_name("tables").glob("*.toml"))}


@dataclass(frozen=True)
class Row:
    model: str
    name: str = ""  # if it is not the model's
    settings: dict[str, Any] = field(default_factory=dict)
    parent: str | None = None  # the row whose run it starts from
    bleu: tuple[float, ...] = ()  # as published, for each of the table's splits
    meteor: tuple[float, ...] = ()

    @property
    def label(self) -> str:
        return self.name or self.model


@dataclass(frozen=True)
class TableSpec:
    title: str
    recipe: str
    seeds: int
    rows: list[Row]
    splits: tuple[str, ...]
    kind: Literal["published", "colours"] = "published"
    baselines: tuple[str, ...] = ()
    languages: str = ""  # This and the rest describe the paper's setting.
    training_pairs: int = 0
    features: dict[str, str] = field(default_factory=dict)
    departures: tuple[str, ...] = ()  # that no option removes


def read_table(name: str) -> TableSpec:
    """A file that `extends` another takes from it the keys that it lacks."""
    if name not in TABLES:
        raise UserError(f"There is no table {name}. The tables: {', '.join(TABLES)}.")
    content = read_toml(TABLES[name])
    base = read_toml(TABLES[content["extends"]]) if "extends" in content else {}
    return msgspec.convert(base | content, TableSpec)
