"""Imagination (Elliott and Kádár 2017): a text-only model whose encoder predicts the picture.

With v the picture's vector, h_i the encoder's states, and v' each other picture of the batch:

    v_hat = tanh(W mean_i h_i)
    imagination = mean over v' of max(0, margin - cos(v_hat, v) + cos(v_hat, v'))
    loss = NLL + imagination_weight * imagination

The paper has a recurrent model, sums over v', and alternates between the two losses. Ours is the
Transformer, and adds them. The mean keeps their balance the same at every batch size.
"""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta
from torch import nn
from torch.nn.functional import normalize

import mmt_models as mmt
from mmt_models import Batch, DataSpec, Losses, Settings


@dataclass(frozen=True)
class ImaginationSettings:
    imagination_weight: Annotated[float, Meta(ge=0)] = 10.0
    margin: Annotated[float, Meta(ge=0)] = 0.1


class Imagination(mmt.Transformer):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        own = mmt.section(ImaginationSettings, settings)
        self.loss_weight, self.margin = own.imagination_weight, own.margin
        self.imagine = nn.Linear(self.settings.width, data.features["pooled"].width)

    def forward(self, batch: Batch) -> Losses:
        encoded = self.encode(batch)
        rows, values, _, _ = batch.features["pooled"]  # of the P sentences that have a picture
        v_hat = self.imagine(mmt.masked_mean(encoded.states, encoded.mask)[rows]).tanh()
        cosines = normalize(v_hat.float()) @ normalize(values[:, 0].float()).T  # [P, P]
        hinges = (self.margin - cosines.diagonal()[:, None] + cosines).relu().float()
        others = (hinges.sum(1) - hinges.diagonal()) / max(len(rows) - 1, 1)
        loss = others.new_zeros(len(batch.source)).index_copy(0, rows, others)
        return self.translation_losses(batch, encoded).add("imagination", loss, self.loss_weight)
