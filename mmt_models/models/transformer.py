"""The text-only Transformer, with named sites at which a subclass can change its states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad

from mmt_models.models.base import Batch, DataSpec, EncoderOut, Losses, Model, State
from mmt_models.models.errors import UserError
from mmt_models.models.layers import Attention, Residual, positions, sentence_losses
from mmt_models.models.settings import Positive, Probability, Repeats, Settings, Size, section

WORD_BIAS = "word bias"  # among the extras: what is added to the logits, [B, vocabulary]


@dataclass(frozen=True)
class TransformerSettings:
    layers: Repeats = 4
    width: Size = 128
    feedforward: Size = 256
    heads: Positive = 4
    prenorm: bool = True
    tie_embeddings: bool = True  # The source's too, if the vocabulary is joint.
    dropout: Probability = 0.1
    label_smoothing: Probability = 0.1

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width < 2:
            raise UserError(
                f"width ({self.width}) must be 2 or more, and a multiple of heads ({self.heads})."
            )

    def residual(self) -> Residual:
        return Residual(self.width, self.dropout, self.prenorm)

    def feedforward_network(self) -> nn.Module:
        width, inner = self.width, self.feedforward
        return nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width))


class EncoderLayer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.self_attention = Attention(settings.width, settings.heads)
        self.around_self = settings.residual()
        self.feedforward = settings.feedforward_network()
        self.around_feedforward = settings.residual()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.around_self.before(x)
        context = self.self_attention.context(y, self.self_attention.key_value(y), mask)
        x = self.around_self.after(x, self.self_attention.output(context))
        return self.around_feedforward.after(x, self.feedforward(self.around_feedforward.before(x)))


class DecoderLayer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.self_attention = Attention(settings.width, settings.heads)
        self.around_self = settings.residual()
        self.source_attention = Attention(settings.width, settings.heads)
        self.around_source = settings.residual()
        self.feedforward = settings.feedforward_network()
        self.around_feedforward = settings.residual()

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor,
        past: Tensor | None,
        at_site: Callable[[str, Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """x is [B, T, width] in training, and [B beams, 1, width] after the keys in `past`."""
        y = self.around_self.before(x)
        keys_values = self.self_attention.key_value(y)
        if past is not None:
            keys_values = torch.cat([past, keys_values], dim=1)
        context = self.self_attention.context(y, keys_values, causal=past is None)
        x = self.around_self.after(x, self.self_attention.output(context))

        # A sentence's beams go on the T axis, so its source and picture are never repeated.
        shape, x = x.shape, x.view(len(source), -1, x.shape[-1])
        context = self.source_attention.context(self.around_source.before(x), source, mask)
        change = at_site("output", self.source_attention.output(at_site("context", context)))
        x = at_site("sublayer", self.around_source.after(x, change))
        x = self.around_feedforward.after(x, self.feedforward(self.around_feedforward.before(x)))
        return x.view(shape), keys_values


class Transformer(Model):
    """The text-only Transformer. A subclass can change its states in `at_site`."""

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__()
        own = self.settings = section(TransformerSettings, settings)
        self.start_id = data.target.start_id

        def table(size: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(size, own.width) * own.width**-0.5)

        is_shared = own.tie_embeddings and settings.get("joint_vocabulary", False)
        self.target_embeddings = table(len(data.target))
        self.own_source_embeddings = None if is_shared else table(len(data.source))
        self.own_output_embeddings = None if own.tie_embeddings else table(len(data.target))
        self.dropout = nn.Dropout(own.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(own) for _ in range(own.layers))
        self.decoder: Any = nn.ModuleList(DecoderLayer(own) for _ in range(own.layers))
        self.encoder_norm = nn.LayerNorm(own.width) if own.prenorm else nn.Identity()
        self.decoder_norm = nn.LayerNorm(own.width) if own.prenorm else nn.Identity()

    def extras(self, batch: Batch) -> dict[Any, Any]:
        """What `at_site` needs of each sentence. It runs once for a batch."""
        return {}

    def at_site(self, extras: dict[Any, Any], layer: int, site: str, states: Tensor) -> Tensor:
        """Changes the states [B, T, width] at a site. While translating, T holds beams.

        "encoder" has the encoder's final states. In each decoder layer, "context" and "output" are
        before and after the source attention's projection, and "sublayer" follows its residual sum.
        """
        return states

    def forward(self, batch: Batch) -> Losses:
        return self.translation_losses(batch, self.encode(batch))

    def translation_losses(self, batch: Batch, encoded: EncoderOut) -> Losses:
        states, _ = self.decode(pad(batch.target[:, :-1], (1, 0), value=self.start_id), encoded)
        vocabulary, smoothing = len(self.target_embeddings), self.settings.label_smoothing
        bias = encoded.extras.get(WORD_BIAS)
        return sentence_losses(self.logits, states, batch, vocabulary, smoothing, bias)

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, State]:
        encoded, shape = self.encode(batch), (len(batch.source) * beams, 0, 2 * self.settings.width)
        return encoded, [layer.new_empty(shape) for layer in encoded.keys]

    def step(self, tokens: Tensor, encoded: EncoderOut, state: State) -> tuple[Tensor, State]:
        states, state = self.decode(tokens.reshape(-1, 1), encoded, state)
        logits = self.logits(states).float().view(*tokens.shape, -1)
        if WORD_BIAS in encoded.extras:
            logits += encoded.extras[WORD_BIAS][:, None]
        return logits.log_softmax(-1), state

    def encode(self, batch: Batch) -> EncoderOut:
        x = self.embed(batch.source, self.source_embeddings, first_position=0)
        for layer in self.encoder:
            x = layer(x, batch.source_mask)
        extras = self.extras(batch)
        x = self.at_site(extras, len(self.encoder) - 1, "encoder", self.encoder_norm(x))
        return EncoderOut(x, batch.source_mask, self.source_keys(x), extras)

    def source_keys(self, states: Tensor) -> list[Tensor]:
        return [layer.source_attention.key_value(states) for layer in self.decoder]

    def decode(
        self, tokens: Tensor, encoded: EncoderOut, state: State | None = None
    ) -> tuple[Tensor, State]:
        """The final states, and each layer's keys and values up to these tokens."""
        x = self.embed(tokens, self.target_embeddings, state[0].shape[1] if state else 0)
        new_state = []
        for i, layer in enumerate(self.decoder):
            past, at_site = state[i] if state else None, partial(self.at_site, encoded.extras, i)
            x, keys_values = layer(x, encoded.keys[i], encoded.mask, past, at_site)
            new_state.append(keys_values)
        return self.decoder_norm(x), new_state

    @property
    def source_embeddings(self) -> Tensor:
        own = self.own_source_embeddings
        return self.target_embeddings if own is None else own

    def embed(self, tokens: Tensor, table: Tensor, first_position: int) -> Tensor:
        x = embedding(tokens, table) * self.settings.width**0.5
        return self.dropout(x + positions(first_position, tokens.shape[1], x))

    def logits(self, states: Tensor) -> Tensor:
        own = self.own_output_embeddings
        return linear(states, self.target_embeddings if own is None else own)
