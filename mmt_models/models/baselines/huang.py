"""Huang et al. 2016, the parallel variant: the picture and its objects are read as words.

With pi_0 the vector of the whole picture, and pi_1..pi_K those of its objects:

    w_k = W pi_k + b
    h^k = Encoder(w_k, x_1, ..., x_S)       one pass for each k, with the same weights
    s_0 = tanh(W_0 mean_k mean_i h^k_i)

The decoder attends to the states of all the passes. A missing object has no pass, and a sentence
without a picture has one pass over its words. With pooled features K is 0, which is the paper's
global variant. Unlike the paper, we standardise pi, and have the GRUs of `nmt` in place of LSTMs.
"""

from collections.abc import Mapping

import torch
from torch import nn

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Settings


class ParallelPasses(mmt.RecurrentModel):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        (spec,) = data.features.values()
        self.to_word = mmt.StandardizedLinear(spec.width, self.settings.embedding_size)
        nn.init.zeros_(self.to_word.weight)  # A random word would upset a trained encoder.
        nn.init.zeros_(self.to_word.bias)

    def calibrate(self, features: Mapping[str, mmt.Features]) -> None:
        ((_, pi, mask, _),) = features.values()
        self.to_word.calibrate(pi.flatten(0, 1) if mask is None else pi[mask])

    def encode(self, batch: Batch) -> EncoderOut:
        ((rows, pi, present, _),) = batch.features.values()
        if present is None:
            present = pi.new_ones(pi.shape[:2], dtype=torch.bool)
        words = self.source_embeddings(batch.source)
        has_item = present.new_zeros(len(words), pi.shape[1]).index_copy(0, rows, present)
        w = words.new_zeros(*has_item.shape, words.shape[-1])
        found = (
            self.to_word(pi.to(w.dtype).masked_fill(~present[..., None], 0)) * present[..., None]
        )
        w[rows] = found.to(w.dtype)
        has_pass = has_item.clone()
        has_pass[:, 0] |= ~has_item.any(1)

        # The passes of all the sentences make one batch for the encoder.
        sentence = has_pass.nonzero()[:, 0]
        x = torch.cat([w[has_pass][:, None], words[sentence]], dim=1)
        is_real = torch.cat([has_item[has_pass][:, None], batch.source_mask[sentence]], dim=1)
        passes = self.encoder(self.dropout(x), is_real)
        h, mask = (y.new_zeros(*has_pass.shape, *y.shape[1:]) for y in (passes, is_real))
        h[has_pass], mask[has_pass] = passes, is_real
        h, mask = h.flatten(1, 2), mask.flatten(1)
        extras, h = {"mean": mmt.masked_mean(h, mask)}, self.dropout(h)
        return EncoderOut(h, mask, [self.decoder.U_a(h)], extras)
