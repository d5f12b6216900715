"""Typed settings. A section is a dataclass whose fields are `--set` keys, with their defaults."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.inspect import type_info

from mmt_models.common.errors import UserError

Section = TypeVar("Section")
Settings = Mapping[str, Any]

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Repeats = Annotated[int, Meta(ge=1, le=256)]  # of a layer or a loop, so that each run has an end
Size = Annotated[int, Meta(ge=1, le=65_536)]
Weight = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, lt=1)]

RUN_TIME_KEYS = ("backend",)  # A run does not record these.
TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True)
class TrainingSettings:
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 1
    max_steps: Count = 8_000
    batch_size: Positive = 4_096
    batch_unit: Literal["tokens", "sentences"] = "tokens"
    shuffle: bool = True
    accumulate: Positive = 1
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    fast_dropout: bool = False
    picture_dropout: Probability = 0.0
    text_stage: bool = False  # A run from nothing first trains its text-only model.
    mask_rate: Probability = 0.0
    mask_list: str = ""  # words, or names of our lists, that are masked at a rate of their own
    mask_list_rate: Annotated[float, Meta(ge=0, le=1)] = 0.5
    restore_captions: bool = False
    max_length: Positive = 256
    loss_per: Literal["token", "sentence"] = "token"
    optimizer: Literal["adamw", "adadelta"] = "adamw"
    learning_rate: Weight = 0.001
    inherited_rate: Weight = 1.0  # its share, for weights from another run
    schedule: Literal["inverse-sqrt", "linear", "constant"] = "inverse-sqrt"
    warmup_steps: Count = 400
    beta2: Probability = 0.98
    weight_decay: Weight = 0.0
    l2: Weight = 0.0
    clip_norm: Weight = 0.0
    validate_every: Positive = 500
    validate_bleu: bool = False
    keep_by: Literal["last", "loss", "bleu"] = "last"
    average: Positive = 1
    patience: Count = 0

    def __post_init__(self) -> None:
        if self.restore_captions and not self.masks_words:
            raise UserError("restore_captions needs words to restore. Set mask_rate, say to 0.25.")

    @property
    def masks_words(self) -> bool:
        return bool(self.mask_rate or (self.mask_list and self.mask_list_rate))

    @property
    def needs_bleu(self) -> bool:
        return self.validate_bleu or self.keep_by == "bleu"


@dataclass(frozen=True)
class SearchSettings:
    """A run records them as its defaults, but they are no part of its identity."""

    beam: Annotated[int, Meta(ge=1, le=10_000)] = 5
    beam_rule: Literal["refilling", "shrinking", "transformers"] = "refilling"
    length_penalty: Weight = 1.0
    max_output_length: Count = 0  # 0 is the limit of the model
    guidance: Weight = 1.0
    scoring: Literal["tokenized", "detokenized"] = "tokenized"

    def __post_init__(self) -> None:
        if self.max_output_length == 1 and self.beam_rule == "refilling":
            raise UserError("max_output_length counts the end of a sentence. Set it to 2 or more.")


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
