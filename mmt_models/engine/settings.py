"""The settings of training, and recipes, which are named sets of settings in TOML."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from mmt_models.engine.files import check_exists
from mmt_models.models.errors import UserError
from mmt_models.models.settings import Count, Positive, Probability, Weight, keys_of

RUN_TIME_KEYS = ("backend",)  # A run does not record these.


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
    text_stage: bool = False  # A run from nothing first trains its text-only model.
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

    @property
    def needs_bleu(self) -> bool:
        return self.validate_bleu or self.keep_by == "bleu"


@dataclass(frozen=True)
class PictureDropoutSettings:
    picture_dropout: Probability = 0.0


@dataclass(frozen=True)
class MaskingSettings:
    mask_rate: Probability = 0.0
    mask_list: str = ""  # words, or names of our lists, that are masked at a rate of their own
    mask_list_rate: Annotated[float, Meta(ge=0, le=1)] = 0.5
    restore_captions: bool = False

    def __post_init__(self) -> None:
        if self.restore_captions and not self.masks_words:
            raise UserError("restore_captions needs words to restore. Set mask_rate, say to 0.25.")

    @property
    def masks_words(self) -> bool:
        return bool(self.mask_rate or (self.mask_list and self.mask_list_rate))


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

    def second_stage_steps(self, first: int) -> int:
        """Those of `[fine_tuning]`, so that a longer run does not learn its pictures by heart."""
        own = {"max_steps": first}
        for layer in self.layers:
            own |= layer.fine_tuning
        steps = keys_of(TrainingSettings)["max_steps"].parse(own["max_steps"])
        return min(steps, 5 * first)  # A trial of a few updates stays short.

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
