"""What the trainer and the search ask of a model, and the table of systems."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from torch import Tensor, nn

from mmt_models.data.batches import Batch
from mmt_models.data.store import FeatureSpec
from mmt_models.errors import UserError
from mmt_models.settings import Settings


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
    @abstractmethod
    def forward(self, batch: Batch) -> Losses: ...

    @abstractmethod
    def start(self, batch: Batch, beams: int) -> tuple[Memory, State]: ...

    @abstractmethod
    def step(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """From the last tokens [B, beams], the next one's log-probabilities [B, beams, V]."""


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
    sections: tuple[type, ...]  # of settings
    reads: tuple[str, ...] = ()  # kinds of feature


SYSTEMS: dict[str, System] = {}


def register(system: System) -> None:
    SYSTEMS[system.name] = system


def find_system(name: str) -> System:
    if name not in SYSTEMS:
        raise UserError(f"There is no model {name}. The models: {', '.join(SYSTEMS)}.")
    return SYSTEMS[name]
