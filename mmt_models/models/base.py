"""What the trainer and the search ask of a model, and the table of systems."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor, nn

from mmt_models.common.errors import UserError
from mmt_models.common.settings import SHARED_SECTIONS, Settings, keys_of
from mmt_models.data.batches import Batch
from mmt_models.data.store import Features, FeatureSpec

Parts = Mapping[str, Collection[str]]  # each part of a model, and the settings that it uses


class Losses(NamedTuple):
    """One number for each sentence."""

    objective: Tensor  # what training minimises
    terms: dict[str, Tensor]  # for the log; "nll" is the negative log-likelihood
    tokens: Tensor


class Memory(Protocol):
    """What decoding needs of each sentence. All of its beams share it."""

    def keep(self, sentences: Tensor) -> Self:
        """The memory of those sentences where the bool tensor is True."""


State = list[Tensor]  # Each has a row for every (sentence, beam), which the search reorders.


class Model(nn.Module, ABC):
    update = 0  # the number of the update being made, which the trainer sets

    @abstractmethod
    def forward(self, batch: Batch) -> Losses: ...

    @abstractmethod
    def start(self, batch: Batch, beams: int) -> tuple[Memory, State]: ...

    @abstractmethod
    def step(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """From the last tokens [B, beams], the next one's log-probabilities [B, beams, V]."""

    def calibrate(self, features: Mapping[str, Features]) -> None:
        """Sees some training pictures' features, on the CPU, before any weights are loaded."""

    def diagnose(self, batches: Iterable[Batch]) -> dict[str, float]:
        """More figures for the log, from the validation set."""
        return {}

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Starts from another run's weights. Returns the parameters that stay newly drawn."""
        own = self.state_dict()
        for name in own.keys() & weights.keys():
            if own[name].shape != weights[name].shape:
                raise UserError(
                    f"The run to start from has {name} of shape {list(weights[name].shape)}, where "
                    f"this model has {list(own[name].shape)}. Use its sizes and feature width."
                )
        return self.load_state_dict(weights, strict=False).missing_keys


@dataclass(frozen=True)
class DataShape:
    """What a model needs to know of its data."""

    source_vocabulary: int
    target_vocabulary: int
    features: Mapping[str, FeatureSpec] = field(default_factory=dict)
    class_subwords: list[list[int]] = field(default_factory=list)  # of each region class's name


@dataclass(frozen=True)
class System:
    """One value of `--model`."""

    name: str
    build: Callable[[Settings, DataShape], Model]
    family: str  # whose recipes it takes, and whose runs it can start from
    sections: tuple[type, ...]  # of settings
    parts: Callable[[Settings], Parts]
    reads: tuple[str, ...] = ()  # kinds of feature
    settings: Settings = field(default_factory=dict)  # that make it this system
    reads_instead: tuple[str, ...] | None = None  # other kinds that serve as well
    translates_with_pictures: bool = True
    parent: str | None = None  # the system whose run it is meant to start from
    plugin: str | None = None  # the name of the user's file that added it

    def used(self, settings: Settings) -> dict[str, Any]:
        """Those of all the settings that have an effect."""
        keys = set(keys_of(*SHARED_SECTIONS)).union(*self.parts(settings).values())
        if settings["optimizer"] != "adamw":
            keys.remove("beta2")
        return {key: value for key, value in settings.items() if key in keys}

    def accepts(self, kinds: Iterable[str]) -> bool:
        given = sorted(kinds)
        return given == sorted(self.reads) or tuple(given) == self.reads_instead


SYSTEMS: dict[str, System] = {}


def register(system: System) -> None:
    SYSTEMS[system.name] = system


def find_system(name: str) -> System:
    if name not in SYSTEMS:
        raise UserError(f"There is no model {name}. The models: {', '.join(SYSTEMS)}.")
    return SYSTEMS[name]
