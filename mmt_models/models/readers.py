"""The interchangeable ways in which token states read one kind of feature."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from capsroute import DynamicRouting
from mmt_models.models.errors import UserError
from mmt_models.models.layers import CPU_NUMBERS_AT_ONCE, Attention, StandardizedLinear
from mmt_models.models.settings import Count, Probability, Repeats, Settings, Weight, section


@dataclass(frozen=True)
class FeatureSettings:
    feature_dropout: Probability = 0.3
    standardize: bool = False


@dataclass(frozen=True)
class AttentionSettings(FeatureSettings):
    init_gain: Weight = 1.0  # of the query's first weights, which set the softmax's sharpness
    reader_heads: Count = 0  # 0 is the model's `heads`


@dataclass(frozen=True)
class AgreementSettings(FeatureSettings):
    num_outputs: Repeats = 1
    iterations: Repeats = 3
    backend: Literal["auto", "reference", "torch", "cpu", "triton", "cuda"] = "auto"


@dataclass(frozen=True)
class RoutingSettings(AgreementSettings):
    init_gain: Weight = 1.0  # of the first W_j
    gated_ones: Count = 0
    routing_dropout: Probability = 0.27
    softmax_over: Literal["inputs", "outputs"] = "inputs"
    scale: Literal["mean", "sqrt", "none"] = "mean"
    bias: bool = True


@dataclass(frozen=True)
class ReaderSettings(AttentionSettings, RoutingSettings):
    """Those of a reader that declares none of its own."""


class Reader(nn.Module):
    """Lets token states read one kind of feature. `add_reader` makes a system of a subclass.

    It sees only the P sentences of a batch that have a picture, and P may be 0.
    """

    settings_class: ClassVar[type] = ReaderSettings  # a dataclass whose fields are `--set` keys
    casts_features: ClassVar[bool] = False  # If so, `look` gets them in the dtype of their store.

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        """`width` is the model's, and `settings` maps each `--set` key to its value."""
        super().__init__()

    def look(self, features: Tensor, mask: Tensor) -> Any:
        """What `forward` needs of [P, items, feature_width] features: a tensor of P rows.

        It runs once for a sentence. `mask` is [P, items], True where an item is present.
        """
        return features

    def forward(self, states: Tensor, seen: Any, mask: Tensor) -> Tensor:
        """New states [P, T, width]. Each token must be treated on its own: T may be beams."""
        raise NotImplementedError

    def without_picture(self, states: Tensor) -> Tensor:
        """The new states of the sentences that have no picture."""
        return states

    def calibrate_items(self, items: Tensor) -> None:
        """Sees the items [n, feature_width] of some training pictures, before training starts."""

    def for_decoding(self, seen: Any, mask: Tensor) -> Any:
        """What `forward` gets in place of `seen` at each step of a search."""
        return seen

    def trace_routing(self, states: Tensor, seen: Any, mask: Tensor) -> dict[str, Tensor]:
        """For `mmt show`: "weights", and any "c" and "rho", each [iterations, P, T, J, items]."""
        return {}


class CapsuleReader(Reader):
    """Ours take features in through dropout, a linear map to the model's width and a ReLU."""

    settings_class: ClassVar[type] = FeatureSettings
    casts_features = True  # a few pictures at a time

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        self.settings: Any = section(self.settings_class, settings)
        kind: Any = StandardizedLinear if self.settings.standardize else nn.Linear
        layers = nn.Dropout(self.settings.feature_dropout), kind(feature_width, width), nn.ReLU()
        self.to_capsules: Any = nn.Sequential(*layers)

    def calibrate_items(self, items: Tensor) -> None:
        if self.settings.standardize:
            self.to_capsules[1].calibrate(items)

    def capsules(self, features: Tensor) -> Tensor:
        """From features in the dtype of their store."""
        dtype = next(self.to_capsules.parameters()).dtype
        if features.is_cuda:
            return self.to_capsules(features.to(dtype))
        pictures = max(1, CPU_NUMBERS_AT_ONCE // 2 // (features.shape[1] * features.shape[2]))
        return torch.cat([self.to_capsules(some.to(dtype)) for some in features.split(pictures)])


class CrossAttentionReader(CapsuleReader):
    """Multi-head attention over the items, for a sub-layer that adds it to the states."""

    settings_class = AttentionSettings

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        heads = self.settings.reader_heads or settings.get("heads", 1)
        if width % heads:
            raise UserError(f"width ({width}) must be a multiple of reader_heads ({heads}).")
        self.attention = Attention(width, heads)
        self.attention.query.weight.detach().mul_(self.settings.init_gain)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.attention.key_value(self.capsules(features))

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        is_empty = ~mask.any(1, keepdim=True)  # as where the detector found nothing
        context = self.attention.context(states, seen, mask | is_empty)
        return self.attention.output(context).masked_fill(is_empty[..., None], 0)

    def trace_routing(self, states: Tensor, seen: Tensor, mask: Tensor) -> dict[str, Tensor]:
        parts = self.attention.query(states), seen.chunk(2, dim=-1)[0]
        query, key = (x.float().unflatten(-1, (self.attention.heads, -1)) for x in parts)
        scores = torch.einsum("pthd,pihd->pthi", query, key).float() / query.shape[-1] ** 0.5
        present = mask[:, None, None]
        weights = scores.masked_fill(~present, torch.finfo().min).softmax(-1)
        return {"weights": (weights * present)[None]}


class AttentionReader(CrossAttentionReader):
    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        return states + super().forward(states, seen, mask)


class AdditiveAttentionReader(Reader):
    """From a query q to sum_l softmax_l(v . tanh(q + U a_l + b)) a_l, or to 0 without a picture.

    a_l is a linear map of the standardised item l.
    """

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        self.W_v = StandardizedLinear(feature_width, width)
        self.U, self.v = nn.Linear(width, width), nn.Linear(width, 1, bias=False)

    def calibrate_items(self, items: Tensor) -> None:
        self.W_v.calibrate(items)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        """[P, 2, items, width]: the a_l, and their keys."""
        a = self.W_v(features)
        return torch.stack([a * mask[..., None], self.U(a)], dim=1)

    def log_weights(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        scores = self.v((states[:, :, None] + seen[:, 1, None]).tanh_())[..., 0].float()
        return scores.masked_fill(~mask[:, None], torch.finfo().min).log_softmax(-1)

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        return self.log_weights(states, seen, mask).exp().to(seen.dtype) @ seen[:, 0]

    def trace_routing(self, states: Tensor, seen: Tensor, mask: Tensor) -> dict[str, Tensor]:
        weights = self.log_weights(states, seen, mask).exp() * mask[:, None]
        return {"weights": weights[None, :, :, None]}

    def without_picture(self, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


class MeanReader(CapsuleReader):
    """Adds one summary of the picture to every token: here, the mean of its items."""

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        self.output = nn.Linear(width, width, bias=False)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        total = (self.capsules(features) * mask[..., None]).sum(1)
        return self.output(total / mask.sum(1, keepdim=True).clamp(min=1))

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        return states + seen[:, None]


class AgreementReader(MeanReader):
    """The summary comes from routing by agreement, which the context does not guide."""

    settings_class = AgreementSettings

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        outputs = self.settings.num_outputs
        self.routing = DynamicRouting(
            width,
            width,
            outputs,
            iterations=self.settings.iterations,
            softmax_over="inputs",  # With one output capsule, the other axis would do nothing.
            backend=self.settings.backend,
        )
        self.output = nn.Linear(outputs * width, width, bias=False)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.capsules(features)

    def for_decoding(self, seen: Tensor, mask: Tensor) -> Tensor:
        """The summary [P, width]."""
        return self.output(self.routing(seen, mask).flatten(1))

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        summary = seen if seen.ndim == 2 else self.for_decoding(seen, mask)
        return super().forward(states, summary, mask)

    def trace_routing(self, states: Tensor, seen: Tensor, mask: Tensor) -> dict[str, Tensor]:
        _, c = self.routing(seen, mask, return_couplings=True)
        return {"weights": c.mT[None, :, None].expand(-1, -1, states.shape[1], -1, -1)}


class View(NamedTuple):
    """One kind of feature, for the P of B sentences that have a picture."""

    has_picture: Tensor  # [B] bool
    seen: Any  # what the reader's `look` gave: P rows
    mask: Tensor  # [P, items]


@dataclass(frozen=True)
class PictureCache:
    views: dict[str, View]

    def __getitem__(self, sentences: Tensor) -> "PictureCache":
        kept = {}
        for kind, (has_picture, seen, mask) in self.views.items():
            pictures = sentences[has_picture].nonzero()[:, 0]
            kept[kind] = View(has_picture[sentences], seen[pictures], mask[pictures])
        return PictureCache(kept)
