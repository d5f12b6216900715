"""A table's file: its rows, its setting, and any published figures."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mmt_models.engine.settings import read_toml
from mmt_models.engine.systems import find_system
from mmt_models.models.errors import UserError
from mmt_models.models.settings import Positive

TABLES = {path.stem: path for path in sorted(Path(__file__).with_name("tables").glob("*.toml"))}
FOLDER_NAME = r'(?![. ])[^/\\:*?"<>|\x00-\x1f]{1,60}(?<![. ])'  # on any system


class Row(Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    name: str = ""  # if it is not the model's
    settings: dict[str, Any] = {}
    parent: str | None = None  # the row whose run it starts from
    baseline: str | None = None  # the row that its marks refer to, if not the table's first
    recipe: str | None = None  # if it is not the table's
    features: tuple[str, ...] = ()  # the kinds that it reads, if the system has a choice
    optional: bool = False  # It is left out if its features are not given.
    bleu: tuple[float, ...] = ()  # as published, for each of the table's splits; nan for none
    meteor: tuple[float, ...] = ()

    @property
    def label(self) -> str:
        return self.name or self.model


class TableSpec(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    rows: Annotated[list[Row], Meta(min_length=1)]
    recipe: str = "quick"
    seeds: Positive = 3
    splits: tuple[str, ...] = ()  # by default the corpus's test sets
    kind: Literal["published", "masking", "colours"] = "published"
    baselines: tuple[str, ...] = ()  # by default the first row that is scored
    photographed_only: bool = False  # The scored rows train on the sentences with a picture.
    languages: str = ""  # This and the rest describe a paper's setting.
    training_pairs: int = 0
    features: dict[str, str] = {}
    departures: tuple[str, ...] = ()  # that no option removes

    @property
    def scored_rows(self) -> list[Row]:
        parents = {row.parent for row in self.rows if self.kind != "published"}
        return [row for row in self.rows if row.label not in parents]


def read_table(name: str) -> TableSpec:
    """One of ours, or a TOML file. If it `extends` one of ours, that gives the keys it lacks."""
    content = {"title": Path(name).stem} | _content(name)
    try:
        table = msgspec.convert(content, TableSpec)
        if table.kind == "colours" and name not in TABLES:
            raise UserError("The colour experiment cannot be changed by a file.")
        first = (table.scored_rows or table.rows)[0].label
        table = msgspec.structs.replace(table, baselines=table.baselines or (first,))
        _check_rows(table)
    except msgspec.ValidationError as error:
        raise UserError(f"The table {name} is not valid: {error}.") from None
    except UserError as error:
        raise UserError(f"The table {name} is not valid. {error}") from None

    return table


def _is_file(name: str) -> bool:
    return Path(name).suffix.lower() == ".toml"


def _content(name: str) -> dict[str, Any]:
    if name not in TABLES and not _is_file(name):
        raise UserError(
            f"There is no table {name}. Give a .toml file or one of {', '.join(TABLES)}."
        )
    content = read_toml(path := TABLES.get(name, Path(name)))
    rows = content.get("rows")
    for entry in (content, *(rows if isinstance(rows, list) else ())):
        if isinstance(entry, dict) and _is_file(str(entry.get("recipe"))):
            entry["recipe"] = str(path.parent / entry["recipe"])
    if (base := content.pop("extends", None)) is None:
        return content
    if base not in list(TABLES):
        raise UserError(f"{name} extends {base}, which is not one of {', '.join(TABLES)}.")
    return _content(base) | content


def _check_rows(table: TableSpec) -> None:
    if len(set(table.splits)) < len(table.splits):
        raise UserError("It lists a split twice.")
    earlier: dict[str, Row] = {}
    for row in table.rows:
        system, label = find_system(row.model), row.label
        if not re.fullmatch(FOLDER_NAME, label):
            raise UserError(
                f"The name {label!r} cannot be that of the row's folder. Use up to 60 characters, "
                'without /\\:*?"<>|, and without a dot or a space at either end.'
            )
        if label.casefold() in map(str.casefold, earlier):
            raise UserError(f"Two rows are called {label}. Give each a name of its own.")
        if row.parent is not None:
            if (parent := earlier.get(row.parent)) is None or parent.optional:
                raise UserError(f"The parent of {label} must be an earlier row, and not optional.")
            if find_system(parent.model).family != system.family:
                raise UserError(f"{label} shares no weights with its parent, {row.parent}.")
        if row.features and not system.accepts(row.features):
            raise UserError(f"{row.model} cannot read {' and '.join(row.features)} features.")
        if "seed" in row.settings:
            raise UserError(f"{label} sets a seed. Give the table a number of seeds instead.")
        if max(len(row.bleu), len(row.meteor)) > len(table.splits):
            raise UserError(f"{label} has more published scores than the table lists splits.")
        earlier[label] = row
    for name in (*table.baselines, *(row.baseline for row in table.rows if row.baseline)):
        if name not in earlier or earlier[name].optional:
            raise UserError(f"The baseline {name} must be one of the rows, and not optional.")
    if table.kind == "masking" and any(row.parent in table.baselines for row in table.rows):
        raise UserError("A row that others start from is not scored, so it cannot be a baseline.")
    if table.photographed_only and table.kind != "masking":
        raise UserError('photographed_only needs kind = "masking".')
    if table.rows[0].optional:
        raise UserError("The first row cannot be optional.")
