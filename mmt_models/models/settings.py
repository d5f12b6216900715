"""Typed settings. A section is a dataclass whose fields are `--set` keys, with their defaults."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.inspect import type_info

from mmt_models.models.errors import UserError

Section = TypeVar("Section")
Settings = Mapping[str, Any]
Part = tuple[type, ...]  # the sections of one part of a model, which `--from` hands on together

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Repeats = Annotated[int, Meta(ge=1, le=256)]  # of a layer or a loop, so that each run has an end
Size = Annotated[int, Meta(ge=1, le=65_536)]
Weight = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, lt=1)]
TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class Key(NamedTuple):
    name: str
    annotation: Any
    default: Any

    @property
    def value_type(self) -> Any:
        """bool, int, float or str, without its bounds or choices."""
        first, *_ = get_args(self.annotation) or [self.annotation]
        return first if isinstance(first, type) else type(first)

    def describe(self) -> str:
        info = type_info(self.annotation)
        if choices := getattr(info, "values", None):
            return f"one of {', '.join(map(str, choices))}"
        limits = {words: getattr(info, bound, None) for bound, words in BOUNDS.items()}
        bounds = (f"{words} {limit}" for words, limit in limits.items() if limit is not None)
        return ", ".join([TYPES[self.value_type], *bounds])

    def parse(self, value: Any) -> Any:
        is_text = self.value_type is str
        if isinstance(value, list | tuple | set | dict | None) or (
            is_text and isinstance(value, bool)
        ):
            found = "nothing" if value is None else f"a {type(value).__name__}"
            hint = ' Write several words as "one, two".' if self.annotation is str else ""
            raise UserError(
                f"The setting {self.name} must be {self.describe()}, not {found}.{hint}"
            )
        text = str(value).strip()
        with suppress(ValueError, msgspec.ValidationError):
            # msgspec reads numbers as JSON does, which refuses .5 and 1_000.
            read: Any = self.value_type(text) if self.value_type in (int, float) else text
            if self.value_type is not float or math.isfinite(read):
                return msgspec.convert(read, self.annotation, strict=False)
        raise UserError(f"The setting {self.name} must be {self.describe()}, not {text!r}.")


@cache
def _keys(kind: Any) -> dict[str, Key]:
    if is_dataclass(kind):
        hints = get_type_hints(kind, include_extras=True)
        keys = {key.name: Key(key.name, hints[key.name], key.default) for key in fields(kind)}
        if all(key.default is not MISSING and key.value_type in TYPES for key in keys.values()):
            return keys
    raise UserError(f"{kind!r} must be a dataclass of bool, int, float or str with defaults.")


def keys_of(*sections: type) -> dict[str, Key]:
    return {name: key for kind in sections for name, key in _keys(kind).items()}


def section(kind: type[Section], settings: Settings) -> Section:
    """The dataclass `kind`, filled with its keys of `settings`. An absent key has its default."""
    return kind(**{name: settings[name] for name in keys_of(kind) if name in settings})


def resolve(sections: Iterable[type], values: Settings) -> dict[str, Any]:
    """Each key of the sections, with its checked value or else its default."""
    keys = keys_of(*sections).items()
    return {name: key.parse(values[name]) if name in values else key.default for name, key in keys}
