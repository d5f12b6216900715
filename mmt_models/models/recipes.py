"""Recipes: named sets of settings, as TOML. docs/mmt/training.md describes the file."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists


@dataclass(frozen=True)
class Layer:
    """The content of one file."""

    settings: dict[str, Any]
    extends: str | None = None
    fine_tuning: dict[str, Any] = field(default_factory=dict)  # for a run that starts from another
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # for one system only


class Recipe(NamedTuple):
    name: str
    layers: tuple[Layer, ...] = ()  # A later one overrules those before it.

    def values(self, model: str, is_fine_tuning: bool) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for layer in self.layers:
            values |= layer.settings | (layer.fine_tuning if is_fine_tuning else {})
            values |= layer.models.get(model, {})
        return values

    @property
    def fine_tuning_steps(self) -> Any:
        """The max_steps that it gives expressly to a run that starts from another, or None."""
        given = [x.fine_tuning["max_steps"] for x in self.layers if "max_steps" in x.fine_tuning]
        return given[-1] if given else None

    def keys_for(self, model: str, is_fine_tuning: bool = False) -> set[str]:
        """Those that it sets for this system or this stage alone, which no parent overrules."""
        stage = {key for layer in self.layers for key in layer.fine_tuning if is_fine_tuning}
        return stage | {key for layer in self.layers for key in layer.models.get(model, {})}


def read_toml(path: Path) -> dict[str, Any]:
    check_exists(path)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} nests its lists or tables too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{path} is not TOML: {error}. Write key = 1.5 or key = "text".') from None


def built_in_recipes(family: str) -> dict[str, dict[str, Any]]:
    """In the order of their names, so that paper comes before paper-stable, which extends it."""
    paths = (Path(__file__).parents[1] / "recipes" / family).glob("*.toml")
    return {path.stem: read_toml(path) for path in sorted(paths, key=lambda path: path.stem)}


def make_recipe(name: str, content: Mapping[str, Any], known: Mapping[str, Recipe]) -> Recipe:
    """It extends the recipe that it names, or else the known one of its own name, if any."""
    if not (settings := dict(content)):
        raise UserError(f'The recipe {name} is empty. Begin it with a line like extends = "quick".')
    tables = {k: settings.pop(k) for k in ("extends", "fine_tuning", "models") if k in content}
    try:
        layer = msgspec.convert({"settings": settings, **tables}, Layer)
    except msgspec.ValidationError as error:
        raise UserError(f"The recipe {name} is not valid: {error}.") from None
    if layer.extends is not None and layer.extends not in known:
        raise UserError(f"{name} extends {layer.extends}, which is not one of {', '.join(known)}.")
    return Recipe(name, (*known.get(layer.extends or name, Recipe(name)).layers, layer))
