"""trg-mul (Caglayan et al. 2017): the picture's vector pi scales the target's embeddings.

    p = tanh(W_p pi + b_p)
    e_j = Emb[y_(j-1)] * p          which the first GRU and the readout both get

Without a picture, p = 1. Unlike the paper, we standardise pi, and keep the first state of `nmt` in
place of zeros.
"""

from collections.abc import Mapping

from torch import Tensor, nn

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Settings


class TargetMultiplication(mmt.RecurrentModel):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        self.W_p = mmt.StandardizedLinear(
            data.features["pooled"].width, self.settings.embedding_size
        )
        # p starts at 0.9, so sentences with and without a picture get nearly the same embeddings.
        nn.init.zeros_(self.W_p.weight)
        nn.init.constant_(self.W_p.bias, 1.5)

    def calibrate(self, features: Mapping[str, mmt.Features]) -> None:
        self.W_p.calibrate(features["pooled"].values[:, 0])

    def encode(self, batch: Batch) -> EncoderOut:
        encoded, (rows, pi, _, _) = super().encode(batch), batch.features["pooled"]
        p = self.W_p(pi[:, :1].to(self.W_p.weight.dtype)).tanh()
        encoded.extras["p"] = p.new_ones(len(batch.source), *p.shape[1:]).index_copy(0, rows, p)
        return encoded

    def embed_target(self, tokens: Tensor, encoded: EncoderOut) -> Tensor:
        return super().embed_target(tokens, encoded) * encoded.extras["p"]
