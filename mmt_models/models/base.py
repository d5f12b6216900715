"""The interface of a model, and what it gets and returns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from mmt_models.models.errors import UserError
from mmt_models.models.tokenizer import Tokenizer, Vocabulary

if TYPE_CHECKING:
    from mmt_models.models.search import BeamSearch, Hypothesis

KINDS = ("grid", "pooled", "regions", "crops")
State = list[Tensor]  # Each has a row for every (sentence, beam), which the search reorders.


@dataclass(frozen=True)
class FeatureSpec:
    """The shape of each picture's features: `items` cells or regions of `width` numbers."""

    kind: str  # "grid", "pooled", "regions" or "crops"
    items: int
    width: int
    class_names: list[str] = field(default_factory=list)  # if each item is a distribution
    origin: dict[str, Any] = field(default_factory=dict)  # how the features were made


class Features(NamedTuple):
    """The features of those sentences in a batch that have a picture."""

    rows: Tensor  # [P], the sentences' places in the batch
    values: Tensor  # [P, items, width]
    mask: Tensor | None = None  # [P, items], True where the item is present
    boxes: Tensor | None = None  # [P, items, 4], corners as fractions of the picture

    @classmethod
    def empty(cls, spec: FeatureSpec) -> "Features":
        rows = torch.zeros(0, dtype=torch.long)
        return cls(rows, torch.zeros(0, spec.items, spec.width))

    def to(self, device: torch.device) -> "Features":
        return Features._make(None if part is None else part.to(device) for part in self)


@dataclass(frozen=True)
class Batch:
    """Sentence pairs as token ids, with the features of their pictures."""

    source: Tensor  # [B, S], each sentence with its end token, and then padded
    source_mask: Tensor  # [B, S], False at padding
    target: Tensor  # [B, T], likewise
    target_mask: Tensor
    features: dict[str, Features]  # of each kind that the model reads


@dataclass(frozen=True)
class DataSpec:
    """What a model needs to know of its data."""

    source: Tokenizer | Vocabulary
    target: Tokenizer | Vocabulary
    features: Mapping[str, FeatureSpec] = field(default_factory=dict)
    class_tokens: list[list[int]] = field(default_factory=list)  # of each region class's name


class Losses(NamedTuple):
    """One number for each sentence."""

    objective: Tensor  # what training minimises
    terms: dict[str, Tensor]  # logged and plotted; "nll" is the negative log-likelihood
    tokens: Tensor

    def add(self, name: str, values: Tensor, weight: float = 1.0) -> "Losses":
        """With one more term, which joins the objective at that weight."""
        return Losses(self.objective + weight * values, self.terms | {name: values}, self.tokens)


class EncoderOut(NamedTuple):
    """What the decoder needs of each sentence. All the beams of a sentence share it."""

    states: Tensor  # [B, S, width]
    mask: Tensor  # [B, S], False at padding
    keys: list[Tensor]  # the states as each attention of the decoder has projected them
    extras: dict[Any, Any]  # anything else that has a row for each sentence

    def select(self, sentences: Tensor) -> "EncoderOut":
        """Those where the bool tensor is True."""
        keys = [x[sentences] for x in self.keys]
        extras = {name: x[sentences] for name, x in self.extras.items()}
        return EncoderOut(self.states[sentences], self.mask[sentences], keys, extras)


class RoutingTrace(NamedTuple):
    """What a reader did at each token of a batch in which every sentence has a picture.

    Attention has the weights alone, with one iteration, and its heads as J.
    """

    maps: dict[str, dict[str, Tensor]]  # by kind: weights, c and rho, [iterations, B, T, J, items]
    gate: Tensor | None  # [B, T, width], the share of the first of two kinds
    side: str = "target"  # whose tokens those are


class Model(nn.Module, ABC):
    """What the trainer and the search ask of a translation model."""

    num_updates = 0  # the number of the update being made, which the trainer sets
    max_subwords: int | None = None  # on either side of a pair, if its positions run out
    rare_tokens: Collection[int] = ()  # of the target, which a short training may never draw

    @abstractmethod
    def forward(self, batch: Batch) -> Losses:
        """The losses of the batch's targets."""

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, State]:
        """Begins a search. A model with its own `generate` may do without this and `step`."""
        raise NotImplementedError

    def step(self, tokens: Tensor, encoded: EncoderOut, state: State) -> tuple[Tensor, State]:
        """From the last tokens [B, beams], the next one's log-probabilities [B, beams, V]."""
        raise NotImplementedError

    def generate(self, batch: Batch, search: "BeamSearch") -> list[list["Hypothesis"]]:
        """Each sentence's `search.n_best` translations, the best first."""
        return search(self, batch)

    def calibrate(self, features: Mapping[str, Features]) -> None:
        """Sees some training pictures' features, on the CPU, before any weights are loaded."""

    def learn_rare_tokens(self, batches: Iterable[Batch]) -> None:
        """Sees training pairs with each of its `rare_tokens`, before the first update."""

    def learn_from_pictures(self, batches: Iterable[Batch]) -> None:
        """Sees the training pairs that have a picture, on the CPU, before the first update."""

    def validation_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        """More figures for the log, from the validation set."""
        return {}

    def trace(self, batch: Batch) -> RoutingTrace | None:
        """For `mmt show`, if the model weighs a picture's items."""
        return None

    def latent_distributions(self, batch: Batch) -> tuple[Normal, Normal]:
        """For `mmt probe`, if the model has a latent z [B, Z]: its posterior and its prior."""
        raise NotImplementedError

    def losses_given(self, batch: Batch, z: Tensor) -> Losses:
        """For `mmt probe`: the losses when the decoder gets this z."""
        raise NotImplementedError

    def saved_state(self) -> dict[str, Tensor]:
        """What a run stores. Leave out the weights that building the model brings back."""
        return self.state_dict()

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Starts from another run's weights. Returns the parameters that stay newly drawn."""
        own = self.saved_state()
        for name in own.keys() & weights.keys():
            if own[name].shape != weights[name].shape:
                raise UserError(
                    f"The run to start from has {name} of shape {list(weights[name].shape)}, where "
                    f"this model has {list(own[name].shape)}. Use its sizes and feature width."
                )
        self.load_state_dict(weights, strict=False)
        return [name for name in own if name not in weights]
