"""Stochastic attention (Delbrouck and Dupont 2017): one cell of the grid for each target word.

With t_j the state of the decoder's first GRU, and s_(j-1) the decoder's last state:

    al_j = softmax_l(v . tanh(W t_j + U a_l + b))       l_j ~ Categorical(al_j)
    d_j = sigmoid(w . s_(j-1) + b_w) a_(l_j)
    loss = NLL + stop_gradient(NLL - baseline) sum_j log al_j[l_j]

The second GRU and the readout get [c_j; d_j] in place of the source context c_j. The last term is
REINFORCE, with one sample. Outside training l_j is the likeliest cell, and without a picture
d_j = 0.

Unlike the paper, a_l is a linear map of the standardised cell, and the baseline is a running mean
for each token, because our batches differ in length. The optional grounding step is left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Losses, Settings


@dataclass(frozen=True)
class StochasticSettings:
    soft_attention: bool = False  # the paper's control: the mean of the cells under al_j


class CellChoice(mmt.AdditiveAttentionReader):
    """From W t_j to a_(l_j). Both have one more channel, which brings back log al_j[l_j]."""

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width - 1, settings)
        self.is_soft = mmt.section(StochasticSettings, settings).soft_attention

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        if self.is_soft:
            return pad(super().forward(states[..., :-1], seen, mask), (0, 1))
        log_al = self.log_weights(states[..., :-1], seen, mask)
        cell = self.choose(log_al.detach())[..., None]
        return torch.cat([seen[:, 0].take_along_dim(cell, 1), log_al.gather(2, cell)], dim=-1)

    def trace_routing(self, states: Tensor, seen: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return super().trace_routing(states[..., :-1], seen, mask)

    def choose(self, log_al: Tensor) -> Tensor:
        if self.training:  # With Gumbel noise, the largest is a sample.
            log_al = log_al - torch.empty_like(log_al).exponential_().log()
        return log_al.argmax(-1)


class StochasticAttention(mmt.RecurrentModel):
    baseline: Tensor

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        H = self.settings.hidden_size
        self.picture = mmt.PictureReader(settings, data, 2 * H + 1, CellChoice)
        self.W, self.gate = nn.Linear(H, 2 * H, bias=False), nn.Linear(H, 1)
        for layer in (self.decoder.Q, self.decoder.O_c):  # d_j starts without effect.
            layer.weight = nn.Parameter(pad(layer.weight.detach(), (0, 2 * H)))
            layer.in_features = 4 * H
        self.register_buffer("baseline", torch.zeros(()))

    def calibrate(self, features: Mapping[str, mmt.Features]) -> None:
        self.picture.calibrate(features)

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Another system's matrices for c_j gain zeros for d_j."""
        weights, C = dict(weights), self.W.out_features
        for name in ("decoder.Q.weight", "decoder.O_c.weight"):
            if weights[name].shape[1] == C:
                weights[name] = pad(weights[name], (0, C))
        return super().inherit(weights)

    def encode(self, batch: Batch) -> EncoderOut:
        encoded = super().encode(batch)
        encoded.extras["picture"] = self.picture.look(batch, self.source_embeddings.weight)
        return encoded

    def at_context(self, c: Tensor, t: Tensor, s: Tensor, encoded: EncoderOut) -> Tensor:
        read = self.picture(pad(self.W(t), (0, 1)), encoded.extras["picture"])
        if "log_al" in encoded.extras:
            encoded.extras["log_al"].append(read[..., -1])
        return torch.cat([c, self.gate(s).sigmoid() * read[..., :-1]], dim=-1)

    def forward(self, batch: Batch) -> Losses:
        if not self.training:
            return super().forward(batch)
        encoded = self.encode(batch)
        encoded.extras["log_al"] = []
        objective, terms, tokens = self.translation_losses(batch, encoded)
        log_al = (torch.cat(encoded.extras["log_al"], dim=1) * batch.target_mask).sum(1)
        cost = objective.detach()
        excess = cost - self.baseline * tokens
        self.baseline.lerp_((cost.sum() / tokens.sum()).to(self.baseline.dtype), 0.1)
        return Losses(objective + excess * log_al, terms, tokens)

    def trace(self, batch: Batch) -> Any:
        return self.picture.trace_during(lambda: self(batch))
