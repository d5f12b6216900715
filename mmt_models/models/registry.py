"""The table of systems, and the settings that a run of one gets."""

import difflib
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath
from mmt_models.common.settings import (
    RUN_TIME_KEYS,
    SearchSettings,
    Settings,
    TrainingSettings,
    keys_of,
    resolve,
    section,
)
from mmt_models.data.store import KINDS
from mmt_models.data.tokenizer import SentencePiece, Tokenizer
from mmt_models.models.base import DataSpec, Model
from mmt_models.models.recipes import Recipe, make_recipe, read_toml

Part = tuple[type, ...]  # the sections of one part of a model, which `--from` hands on together
Parts = Callable[[Settings, Sequence[str]], Iterable[Part]]  # from the settings and `reads`


@dataclass(frozen=True)
class System:
    """One value of `--model`. `add_system` describes the fields."""

    name: str
    build: Callable[[Settings, DataSpec], Model]
    family: str  # the system at the root of its bases; it can start from any run of that family
    settings: tuple[type, ...] = ()
    parts: Parts = lambda settings, reads: ()
    preset: Settings = field(default_factory=dict)
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    reads: tuple[str, ...] = ()
    also_reads: Sequence[Sequence[str]] = ()
    translates_with_pictures: bool = True
    tokenizer: type[Tokenizer] = SentencePiece
    starts_from: str | None = None
    plugin: str | None = None  # the name of the user's file that added it

    def model_parts(self, values: Settings) -> list[Part]:
        fixed = self.tokenizer.settings_class, *self.settings
        return [*((kind,) for kind in fixed), *self.parts(values, self.reads)]

    def sections(self, values: Settings) -> list[type]:
        return [TrainingSettings, SearchSettings, *chain(*self.model_parts(values))]

    def resolve(self, values: Settings) -> dict[str, Any]:
        """Every setting that has an effect, with its value there or else its default."""
        settings = resolve(self.sections(values), values)
        if settings["optimizer"] != "adamw":
            del settings["beta2"]
        if not self.reads:
            del settings["picture_dropout"]
        if not (self.reads and self.translates_with_pictures):
            del settings["guidance"]
        if not ("guidance" in settings and self.has_text_only_base):
            del settings["text_stage"]
        return settings

    @property
    def has_text_only_base(self) -> bool:
        base = SYSTEMS.get(self.family, self)
        return not base.reads and base.tokenizer is self.tokenizer

    def accepts(self, kinds: Iterable[str]) -> bool:
        return sorted(kinds) in map(sorted, (self.reads, *self.also_reads))

    def check_kinds(
        self, given: Collection[str], trained_on: Collection[str] | None = None
    ) -> None:
        """Refuses other kinds of feature than it reads, or than a run of it was trained on."""
        if self.accepts(given) if trained_on is None else set(given) == set(trained_on):
            return
        wanted, found = (" and ".join(kinds) or "no" for kinds in (trained_on or self.reads, given))
        family = [system for system in SYSTEMS.values() if system.family == self.family]
        fitting = [system.name for system in family if set(system.reads) == set(given)]
        raise UserError(
            f"{self.name} reads {wanted} features, but --features gives {found} features. Change "
            "--features" + (f", or train the model {fitting[0]}." if fitting else ".")
        )

    def recipe(self, name: StrPath) -> Recipe:
        """One of its own, or a TOML file."""
        if (path := Path(name)).suffix.lower() == ".toml":
            recipe = make_recipe(path.name, read_toml(path), self.recipes)
        elif str(name) in self.recipes:
            recipe = self.recipes[str(name)]
        else:
            raise UserError(
                f"{self.name} has no recipe {name}. Give a .toml file or one of its recipes: "
                f"{', '.join(self.recipes)}."
            )
        ours = keys_of(*self.sections(recipe.values(self.name, is_fine_tuning=False)))
        for layer in recipe.layers:
            keys = chain(layer.settings, layer.fine_tuning, *layer.models.values())
            check_known((key for key in keys if key not in ours), f" in the recipe {name}")
            for model in layer.models:
                find_system(model)
        return recipe


SYSTEMS: dict[str, System] = {}


def add_system(
    name: str,
    build: Callable[[Settings, DataSpec], Model],
    *,
    base: str | None = None,
    settings: Sequence[type] = (),
    parts: Parts | None = None,
    preset: Settings | None = None,
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
    reads: Sequence[str] | None = None,
    also_reads: Sequence[Sequence[str]] | None = None,
    translates_with_pictures: bool | None = None,
    tokenizer: type[Tokenizer] | None = None,
    starts_from: str | None = None,
) -> None:
    """Makes `name` a value of `--model`. `build(settings, data)` gives its model.

    Args:
        base: a system whose settings, recipes and other choices it takes over, and whose runs it
            can start from.
        settings: dataclasses whose fields become its `--set` keys.
        parts: gives further groups of such dataclasses, which depend on the settings.
        preset: settings that make it this system, whatever the recipe.
        recipes: by name, each as a recipe file would hold it.
        reads: the kinds of feature that it is trained on.
        also_reads: other lists of kinds that serve as well.
        translates_with_pictures: False if only training needs them.
        tokenizer: by default SentencePiece's BPE.
        starts_from: the system whose run it is meant to be given with `--from`.
    """
    if name in SYSTEMS and not SYSTEMS[name].plugin:
        raise UserError(f"The model {name} is built in. Choose another name.")
    if not set(chain(reads or (), *(also_reads or ()))) <= set(KINDS):
        raise UserError(f"reads must list some of {', '.join(KINDS)}, not {reads!r}.")
    system = find_system(base) if base else System(name, build, family=name)
    known = dict(system.recipes)
    for recipe, content in (recipes or {}).items():
        known[recipe] = make_recipe(recipe, content, known)
    given: dict[str, Any] = {"parts": parts, "also_reads": also_reads, "tokenizer": tokenizer}
    given |= {"translates_with_pictures": translates_with_pictures}
    # `add_reader` stands between this function and the file that the user wrote.
    callers = [x for x in traceback.extract_stack() if x.name not in ("add_system", "add_reader")]
    caller = Path(callers[-1].filename)
    system = replace(
        system,
        name=name,
        build=build,
        settings=(*system.settings, *settings),
        preset={**system.preset, **(preset or {})},
        recipes=known,
        reads=system.reads if reads is None else tuple(reads),
        starts_from=starts_from,
        plugin=None if caller.is_relative_to(Path(__file__).parents[1]) else caller.name,
        **{key: value for key, value in given.items() if value is not None},
    )
    check_used(system, system.preset, system.resolve(system.preset))
    SYSTEMS[name] = system


def find_system(name: str) -> System:
    if name not in SYSTEMS:
        raise UserError(f"There is no model {name}. The models: {', '.join(SYSTEMS)}.")
    return SYSTEMS[name]


def check_known(names: Iterable[str], where: str = "") -> None:
    """Refuses a key that no system has."""
    known = keys_of(*chain(*(system.sections(system.preset) for system in SYSTEMS.values())))
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise UserError(f"There is no setting {name}{where}. {hint}`mmt list` shows them all.")


def check_used(system: System, names: Iterable[str], used: Iterable[str]) -> None:
    if idle := sorted(set(names).difference(used)):
        check_known(idle)
        raise UserError(
            f"The setting {idle[0]} has no effect on {system.name} as set up here. Leave it out."
        )


def usable_keys(settings: Settings, has_parent: bool) -> set[str]:
    """Those that `--set` may change."""
    inherits = has_parent or settings.get("text_stage")
    idle = {"text_stage": has_parent, "inherited_rate": not inherits}
    return {key for key in settings if not idle.get(key)}


class Parent(NamedTuple):
    """The run that another starts from."""

    system: System
    recipe: str
    settings: Settings


def choose_settings(
    system: System, recipe: Recipe, overrides: Settings, parent: Parent | None = None
) -> dict[str, Any]:
    """The user's value, or else the system's own, the parent's, the recipe's or the default."""
    values = recipe.values(system.name, is_fine_tuning=bool(parent))
    own = {key: values[key] for key in recipe.keys_for(system.name, bool(parent))}
    own |= {**system.preset, **overrides}
    chosen = system.resolve(values | own)
    if parent:
        theirs = parent.system.model_parts(parent.settings)
        before = parent.system.recipes.get(parent.recipe, recipe)
        not_kept = {*parent.system.preset, *before.keys_for(parent.system.name), *RUN_TIME_KEYS}
        for _ in range(2):  # The first round settles which parts this model has.
            shared = keys_of(*chain(*(x for x in system.model_parts(chosen) if x in theirs)))
            kept = {key: parent.settings[key] for key in shared.keys() - not_kept}
            chosen = system.resolve(values | kept | own)
        chosen |= {"text_stage": False} if "text_stage" in chosen else {}
    check_used(system, overrides, usable_keys(chosen, bool(parent)))
    for kind in system.sections(chosen):
        section(kind, chosen)  # A section checks that its keys fit together.
    return chosen
