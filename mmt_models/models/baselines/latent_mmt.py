"""Latent variable MMT (Calixto, Rios and Aziz 2019): z generates the translation and the picture.

N(u) is a Gaussian whose mean is MLP(u) and whose deviation is softplus(MLP'(u)). h_f and h_g are
the means of the source's and the target's annotations, and pi is the picture's vector.

    fixed prior:        p = N(0, I)     q = N(stop_gradient(h_f))
    conditional prior:  p = N(h_f)      q = N([stop_gradient(h_f); h_g; pi])
    pi_hat = MLP(z * sigmoid(w . z + b))
    loss = NLL + picture_weight |pi - pi_hat|^2 / 2 + kl_weight max(KL(q || p), kl_floor)

Training draws z from q, and the floor is on the batch's mean KL. Translation takes the mean of
whichever Gaussian sees the source alone. Unlike the paper, we standardise pi, and have the GRUs of
`nmt` in place of LSTMs; z enters the second of the decoder's. Without a picture, pi is 0 and its
term is left out.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Losses, Settings


@dataclass(frozen=True)
class LatentMMTSettings:
    latent_size: Annotated[int, Meta(ge=1)] = 256
    prior: Literal["fixed", "conditional"] = "fixed"
    picture_weight: Annotated[float, Meta(ge=0)] = 1.0
    kl_weight: Annotated[float, Meta(ge=0)] = 1.0
    kl_floor: Annotated[float, Meta(ge=0)] = 0.0


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class NormalLayer(nn.Module):
    def __init__(self, inputs: int, Z: int) -> None:
        super().__init__()
        self.mean, self.deviation = mlp(inputs, Z, Z), mlp(inputs, Z, Z)

    def forward(self, u: Tensor) -> Normal:
        deviation = softplus(self.deviation(u).float())
        return Normal(self.mean(u).float(), deviation, validate_args=False)


class LatentMMT(mmt.RecurrentModel):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        own = self.latent = mmt.section(LatentMMTSettings, settings)
        E, H, Z = self.settings.embedding_size, self.settings.hidden_size, own.latent_size
        F, is_fixed = data.features["pooled"].width, own.prior == "fixed"
        self.p = None if is_fixed else NormalLayer(2 * H, Z)
        self.q = NormalLayer(2 * H if is_fixed else 4 * H + F, Z)
        self.target_encoder = None if is_fixed else mmt.BidirectionalGRU(E, H)
        self.z_gate, self.imagine = nn.Linear(Z, 1), mlp(Z, Z, F)
        self.standardize = mmt.Standardize(F)
        self.V_z = nn.Linear(Z, 3 * H, bias=False)
        nn.init.zeros_(self.V_z.weight)  # A trained `nmt` is left as it is.

    def calibrate(self, features: Mapping[str, mmt.Features]) -> None:
        self.standardize.calibrate(features["pooled"].values[:, 0])

    def forward(self, batch: Batch) -> Losses:
        if not self.training:
            return super().forward(batch)
        encoded, own = super().encode(batch), self.latent
        q, p = self.infer(batch, encoded)
        z, kl = q.rsample(), kl_divergence(q, p).sum(-1)
        objective, terms, tokens = self.translation_losses(batch, self.given(z, encoded))
        objective = objective + own.kl_weight * torch.where(
            kl.mean() > own.kl_floor, kl, own.kl_floor
        )
        pi, has_picture = self.picture(batch)
        error = (pi - self.imagine(z * self.z_gate(z).sigmoid())).square().sum(-1) / 2
        losses = Losses(objective, terms | {"kl": kl}, tokens)
        return losses.add("picture", error * has_picture, own.picture_weight)

    def encode(self, batch: Batch) -> EncoderOut:
        encoded = super().encode(batch)
        return self.given((self.p or self.q)(encoded.extras["mean"]).mean, encoded)

    def given(self, z: Tensor, encoded: EncoderOut) -> EncoderOut:
        return encoded._replace(extras=encoded.extras | {"bias": self.V_z(z)[:, None]})

    def picture(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each sentence's pi, and whether it has one."""
        rows, values, _, _ = batch.features["pooled"]
        pi, B = self.standardize(values[:, 0].float()), len(batch.source)
        has_picture = pi.new_zeros(B).index_fill(0, rows, 1)
        return pi.new_zeros(B, pi.shape[1]).index_copy(0, rows, pi), has_picture

    def infer(self, batch: Batch, encoded: EncoderOut) -> tuple[Normal, Normal]:
        h_f, mask = encoded.extras["mean"], batch.target_mask
        if self.p is None or self.target_encoder is None:
            q = self.q(h_f.detach())
            return q, Normal(torch.zeros_like(q.mean), torch.ones_like(q.mean))
        h_g = mmt.masked_mean(self.target_encoder(self.target_embeddings(batch.target), mask), mask)
        return self.q(torch.cat([h_f.detach(), h_g, self.picture(batch)[0]], -1)), self.p(h_f)

    def latent_distributions(self, batch: Batch) -> tuple[Normal, Normal]:
        return self.infer(batch, super().encode(batch))

    def losses_given(self, batch: Batch, z: Tensor) -> Losses:
        return self.translation_losses(batch, self.given(z, super().encode(batch)))

    def validation_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        kl = torch.cat([kl_divergence(*self.latent_distributions(batch)) for batch in batches])
        active = int((kl.mean(0) > 0.01).sum())  # as in `vnmt`
        return {"val_kl": kl.sum(1).mean().item(), "active_dimensions": active}
