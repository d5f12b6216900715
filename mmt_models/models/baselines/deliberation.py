"""Deliberation (Ive, Madhyastha and Specia 2019): a second decoder revises the first one's draft.

Both decoders read one encoder, and only the second sees the picture. The draft's memory is

    M_k = [the embedding of draft token k, with its position; the first decoder's state at k]

All of it is visible at every step. After its attention to the source, a layer of the second decoder
adds, each in a sub-layer of its own:

    Attention(x, M)             in the first `draft_layers` layers
    Attention(x, picture)
    loss = NLL of the second decoder + NLL of the first

The paper stores ten drafts of each training sentence, from a beam search. Ours are greedy and made
for each batch, in training with dropout on, so that they are not too good. That is why the first
decoder keeps its loss. The paper also gives M and the source one query, and draws the second
decoder anew, where both of ours start from that of the text-only parent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import pad

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Losses, Settings


@dataclass(frozen=True)
class DeliberationSettings:
    draft_layers: Annotated[int, Meta(ge=1)] = 3


class DraftAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.attention = mmt.Attention(width, heads)
        self.attention.key_value = nn.Linear(2 * width, 2 * width)

    def forward(self, x: Tensor, keys_values: Tensor, mask: Tensor) -> Tensor:
        context = self.attention.context(self.norm(x), keys_values, mask)
        return x + self.dropout(self.attention.output(context))


class Deliberation(mmt.MultimodalTransformer):
    """The model's own decoder is the second."""

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data, mmt.CrossAttentionReader, "decoder-sublayers")
        self.tokenizer, self.first = data.target, mmt.Transformer(settings, data)
        del self.first.encoder, self.first.encoder_norm, self.first.own_source_embeddings
        sizes = self.settings.width, self.settings.heads, self.settings.dropout
        layers = min(mmt.section(DeliberationSettings, settings).draft_layers, self.settings.layers)
        self.drafts: Any = nn.ModuleList(DraftAttention(*sizes) for _ in range(layers))
        for module in (*self.drafts.modules(), *self.pictures.modules()):
            if isinstance(module, mmt.Attention):  # The new sub-layers start by adding nothing.
                nn.init.zeros_(module.output.weight)
                nn.init.zeros_(module.output.bias)

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        first = {f"first.{k}": weights[k] for k in self.first.state_dict() if k in weights}
        return super().inherit({**first, **weights})

    def forward(self, batch: Batch) -> Losses:
        encoded = self.encode(batch)
        first = self.first.translation_losses(batch, self.for_first(encoded))
        return self.translation_losses(batch, encoded).add("draft", first.objective)

    def for_first(self, encoded: EncoderOut) -> EncoderOut:
        return encoded._replace(keys=self.first.source_keys(encoded.states), extras={})

    def encode(self, batch: Batch) -> EncoderOut:
        encoded, first = super().encode(batch), self.first
        source = self.for_first(encoded)
        draft, encoded.extras["draft_mask"] = self.draft(source)
        states, _ = first.decode(pad(draft[:, :-1], (1, 0), value=self.start_id), source)
        memory = torch.cat([first.embed(draft, first.target_embeddings, 0), states], dim=-1)
        for i, sublayer in enumerate(self.drafts):
            encoded.extras["draft", i] = sublayer.attention.key_value(memory)
        return encoded

    @torch.no_grad()
    def draft(self, source: EncoderOut) -> tuple[Tensor, Tensor]:
        """The first decoder's greedy translations, with their end tokens, and their mask."""
        limits, state = 2 * source.mask.sum(1) + 8, [keys[:, :0] for keys in source.keys]
        draft = limits.new_full((len(limits), int(limits.max())), self.tokenizer.pad_id)
        mask, live = torch.zeros_like(draft, dtype=torch.bool), limits.nonzero()[:, 0]
        last, length = torch.full_like(draft[:, :1], self.start_id), 0
        while len(live):
            log_p, state = self.first.step(last, source, state)
            log_p[..., list(self.tokenizer.suppressed_ids)] = -torch.inf
            last = log_p.argmax(-1)
            draft[live, length], mask[live, length] = last[:, 0], True
            length += 1
            goes_on = (last[:, 0] != self.tokenizer.end_id) & (length < limits[live])
            if not goes_on.all():
                live, last, *state = (x[goes_on] for x in (live, last, *state))
                source = source.select(goes_on)
        torch.clear_autocast_cache()  # Weights that were cast here would pass no gradient later.
        return draft[:, :length], mask[:, :length]

    def at_site(self, extras: dict[Any, Any], layer: int, site: str, states: Tensor) -> Tensor:
        if site == "sublayer" and layer < len(self.drafts):
            states = self.drafts[layer](states, extras["draft", layer], extras["draft_mask"])
        return super().at_site(extras, layer, site, states)
