"""fusion-conv (Caglayan et al. 2017): the decoder attends to the grid as it does to the source.

With t_j the state of the decoder's first GRU, and c_j its source context:

    a_l = W_v grid_l + b_v
    d_j = sum_l softmax_l(v . tanh(W t_j + U a_l + b)) a_l
    f_j = W_f [c_j; d_j] + b_f      which takes the place of c_j in the second GRU and the readout

Without a picture, d_j = 0. Unlike the paper, we standardise the grid, and keep the readout of
`nmt`, which has a matrix for the last word's embedding.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Settings


class FusionConv(mmt.RecurrentModel):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        H = self.settings.hidden_size
        self.picture = mmt.PictureReader(settings, data, 2 * H, mmt.AdditiveAttentionReader)
        self.W, self.W_f = nn.Linear(H, 2 * H, bias=False), nn.Linear(4 * H, 2 * H)
        nn.init.eye_(self.W_f.weight)  # f_j starts as c_j, so a trained `nmt` is left as it is.
        nn.init.zeros_(self.W_f.bias)

    def calibrate(self, features: Mapping[str, mmt.Features]) -> None:
        self.picture.calibrate(features)

    def encode(self, batch: Batch) -> EncoderOut:
        encoded = super().encode(batch)
        encoded.extras["picture"] = self.picture.look(batch, self.source_embeddings.weight)
        return encoded

    def at_context(self, c: Tensor, t: Tensor, s: Tensor, encoded: EncoderOut) -> Tensor:
        d = self.picture(self.W(t), encoded.extras["picture"])
        return self.W_f(torch.cat([c, d], dim=-1))

    def trace(self, batch: Batch) -> Any:
        return self.picture.trace_during(lambda: self(batch))
