"""Typed settings, and `--set`.

A section is a frozen dataclass whose fields are the keys. Models declare their own sections.
"""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from mmt_models.common.errors import UserError

Section = TypeVar("Section")
Settings = Mapping[str, Any]


def number(default: Any, least: float, below: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (least, below)})


def choice(*names: str) -> Any:
    """One of `names`, by default the first."""
    return field(default=names[0], metadata={"choices": names})


@dataclass(frozen=True)
class SubwordSettings:
    merges: int = number(10_000, least=0, below=1_000_000)
    joint_vocabulary: bool = True
    split_source: bool = True  # With separate vocabularies, False keeps the source's words whole.


@dataclass(frozen=True)
class TrainingSettings:
    seed: int = number(1, least=0, below=2**63)
    max_steps: int = number(8_000, least=1)
    batch_size: int = number(4_096, least=1)
    batch_unit: str = choice("tokens", "sentences")
    shuffle: bool = True
    accumulate: int = number(1, least=1)
    precision: str = choice("fp32", "bf16", "fp16")
    max_length: int = number(256, least=1)
    loss_per: str = choice("token", "sentence")
    optimizer: str = choice("adamw", "adadelta")
    learning_rate: float = number(0.001, least=0)
    inherited_rate: float = number(1.0, least=0)  # its share, for weights from another run
    schedule: str = choice("inverse-sqrt", "linear", "constant")
    warmup_steps: int = number(400, least=0)
    beta2: float = number(0.98, least=0, below=1)
    weight_decay: float = number(0.0, least=0)
    l2: float = number(0.0, least=0)
    clip_norm: float = number(0.0, least=0)
    validate_every: int = number(500, least=1)
    validate_bleu: bool = False
    keep_by: str = choice("last", "loss", "bleu")
    average: int = number(1, least=1)
    patience: int = number(0, least=0)

    @property
    def needs_bleu(self) -> bool:
        return self.validate_bleu or self.keep_by == "bleu"


@dataclass(frozen=True)
class SearchSettings:
    beam: int = number(5, least=1)
    beam_rule: str = choice("refilling", "shrinking")
    length_penalty: float = number(1.0, least=0)
    max_output_length: int = number(0, least=0)  # 0 is twice the source's, and 10
    scoring: str = choice("tokenized", "detokenized")


SHARED_SECTIONS = (SubwordSettings, TrainingSettings, SearchSettings)
RUN_TIME_KEYS = ("backend",)  # These change no result, so a run does not record them.


def section(kind: type[Section], settings: Settings) -> Section:
    """The keys that belong to `kind`. One that a saved run lacks has its default."""
    return kind(**{key.name: settings[key.name] for key in _keys(kind) if key.name in settings})


def resolve(sections: Iterable[type], recipe: Settings, overrides: Settings) -> dict[str, Any]:
    """Every key's value: the user's, or else the recipe's, or else the default."""
    keys = {key.name: key for kind in sections for key in _keys(kind)}
    for name in overrides:
        if name not in keys:
            close = difflib.get_close_matches(name, keys, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise UserError(f"There is no setting {name}. {hint}The keys: {', '.join(keys)}.")
    chosen = {**recipe, **overrides}
    return {name: _parse(key, chosen.get(name, key.default)) for name, key in keys.items()}


def keys_of(*sections: type) -> list[str]:
    return [key.name for kind in sections for key in _keys(kind)]


def _keys(kind: Any) -> tuple[Field[Any], ...]:
    return fields(kind)


def _parse(key: Field[Any], value: Any) -> Any:
    text = str(value).strip()
    kind: Any = type(key.default)
    if kind is bool:
        wanted = "true or false"
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
    elif kind is str:
        wanted = f"one of {', '.join(key.metadata['choices'])}"
        if text in key.metadata["choices"]:
            return text
    else:
        least, below = key.metadata["range"]
        wanted = f"{'a whole number' if kind is int else 'a number'} of at least {least}"
        wanted += f" and below {below}" if below < math.inf else ""
        try:
            if least <= kind(text) < below:
                return kind(text)
        except ValueError:
            pass
    raise UserError(f"The setting {key.name} must be {wanted}, not {text!r}.")
