"""The interchangeable ways in which token states read one kind of feature."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from capsroute import ContextRouting, DynamicRouting
from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings, choice, number, section
from mmt_models.models.layers import CPU_NUMBERS_AT_ONCE, Attention, Dropout

READER_NAMES = ("routing", "attention", "agreement", "mean")


@dataclass(frozen=True)
class ReaderSettings:
    grid_reader: str = choice(*READER_NAMES)
    regions_reader: str = choice(*READER_NAMES)
    # Before or after the source attention's output projection, or in the encoder's final states.
    placement: str = choice("context", "output", "encoder")
    reading_layers: int = number(1, least=1)  # the decoder's last, each with readers of its own
    feature_dropout: float = number(0.3, least=0, below=1)
    standardize: bool = False
    init_gain: float = number(1.0, least=0)  # of W_j, or of attention's query: the sharpness
    reader_heads: int = number(0, least=0)  # of attention to a picture; 0 is the model's `heads`
    gated_ones: int = number(0, least=0)  # see RoutingReader
    num_outputs: int = number(1, least=1)
    iterations: int = number(3, least=1)
    routing_dropout: float = number(0.27, least=0, below=1)
    softmax_over: str = choice("inputs", "outputs")
    scale: str = choice("mean", "sqrt", "none")
    bias: bool = True
    backend: str = choice("auto", "reference", "cpu", "triton", "cuda")


_INPUT_KEYS = ("feature_dropout", "standardize")
_AGREEMENT_KEYS = (*_INPUT_KEYS, "num_outputs", "iterations", "backend")
READER_KEYS = {  # the settings that each reader uses
    "routing": (
        *_AGREEMENT_KEYS,
        *("init_gain", "gated_ones", "routing_dropout", "softmax_over", "scale", "bias"),
    ),
    "attention": (*_INPUT_KEYS, "init_gain", "reader_heads"),
    "agreement": _AGREEMENT_KEYS,
    "mean": _INPUT_KEYS,
}


class Reader(nn.Module):
    """Lets token states read one kind of feature. `add_reader` makes a system of a subclass.

    It sees only the P sentences of a batch that have a picture, and P may be 0.
    """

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


class StandardizedLinear(nn.Linear):
    """W (x - mean) / deviation + b, with a mean for each channel and one deviation for all.

    A network's features share a large positive part. Along it, a few updates can push a channel
    below 0 for every item, where the ReLU keeps it, or drown what tells the items apart.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("deviation", torch.ones(()))

    def calibrate(self, items: Tensor) -> None:
        """From [items, channels]. Training reports one that is not finite, with its picture."""
        items = items[items.isfinite().all(1)].float()
        if len(items):
            variance, mean = torch.var_mean(items, dim=0, correction=0)
            self.mean.copy_(mean)
            self.deviation.fill_(variance.mean().sqrt().item() or 1)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight / self.deviation  # The features are far larger than the weights.
        return linear(x, weight, self.bias - weight @ self.mean)


class CapsuleReader(Reader):
    """Ours take features in through dropout, a linear map to the model's width and a ReLU."""

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        self.settings = section(ReaderSettings, settings)
        kind = StandardizedLinear if self.settings.standardize else nn.Linear
        self.to_capsules = nn.Sequential(
            Dropout(self.settings.feature_dropout), kind(feature_width, width), nn.ReLU()
        )

    def capsules(self, features: Tensor) -> Tensor:
        """From features in the dtype of their store."""
        dtype = next(self.to_capsules.parameters()).dtype
        if features.is_cuda:
            return self.to_capsules(features.to(dtype))
        pictures = max(1, CPU_NUMBERS_AT_ONCE // 2 // (features.shape[1] * features.shape[2]))
        return torch.cat([self.to_capsules(some.to(dtype)) for some in features.split(pictures)])

    def without_picture(self, states: Tensor) -> Tensor:
        return states


class RoutingReader(CapsuleReader):
    """Routing multiplies its context, so the same find changes each context in another way.

    With `gated_ones`, that many ones are routed beside the context. What the gates make of them
    depends on the find alone, and a linear map of it is added to the states.
    """

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        ones = self.settings.gated_ones
        self.routing = ContextRouting(
            width + ones,
            width,
            self.settings.num_outputs,
            bias=self.settings.bias,
            iterations=self.settings.iterations,
            softmax_over=self.settings.softmax_over,
            scale=self.settings.scale,
            dropout=self.settings.routing_dropout,
            backend=self.settings.backend,
        )
        self.routing.vote_weight.detach().mul_(self.settings.init_gain)
        if ones:
            self.routing.query_weight.detach()[:, width:] = 0
            self.routing.add_module("fuse", nn.Identity())
            self.output = nn.Linear(self.settings.num_outputs * ones, width, bias=False)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.capsules(features)

    def forward(self, states: Tensor, seen: Any, mask: Tensor) -> Tensor:
        read = self.route(states, seen, mask if isinstance(seen, Tensor) else None)
        return read.where(mask.any(1)[:, None, None], states) if self.needs_items else read

    def without_picture(self, states: Tensor) -> Tensor:
        return states if self.needs_items else self.route(states, states[:, :0])

    @property
    def needs_items(self) -> bool:
        """Without a bias, the gates of no items are 0, which would erase the text."""
        return not (self.settings.bias or self.settings.gated_ones)

    def route(self, states: Tensor, capsules: Any, mask: Tensor | None = None) -> Tensor:
        m = self.routing(self.context_of(states), capsules, mask)
        if not (ones := self.settings.gated_ones):
            return m
        gates = m.unflatten(2, (self.settings.num_outputs, -1))[..., -ones:]
        return states + self.output(gates.flatten(2) - 1)

    def context_of(self, states: Tensor) -> Tensor:
        ones = self.settings.gated_ones
        return pad(states, (0, ones), value=1) if ones else states


class AttentionSublayerReader(CapsuleReader):
    """Multi-head attention over the items, for a sub-layer that adds it to the states."""

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        heads = self.settings.reader_heads or settings["heads"]
        if width % heads:
            raise UserError(f"width ({width}) must be a multiple of reader_heads ({heads}).")
        self.attention = Attention(width, heads)
        self.attention.query.weight.detach().mul_(self.settings.init_gain)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.attention.remember(self.capsules(features))

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        is_empty = ~mask.any(1, keepdim=True)  # as where the detector found nothing
        context = self.attention.context(states, seen, mask | is_empty)
        return self.attention.output(context).masked_fill(is_empty[..., None], 0)

    def without_picture(self, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


class AttentionReader(AttentionSublayerReader):
    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        return states + super().forward(states, seen, mask)

    def without_picture(self, states: Tensor) -> Tensor:
        return states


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
        return self.output(self.routing(self.capsules(features), mask).flatten(1))


READERS = dict(
    zip(READER_NAMES, (RoutingReader, AttentionReader, AgreementReader, MeanReader), strict=True)
)
