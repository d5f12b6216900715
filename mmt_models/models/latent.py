"""The latent-variable systems of Toyama et al. 2016.

    p(z | x) = N(prior(h_f))        q(z | x, y, picture) = N(posterior(h_e))
    loss = -log p(y | x, z) + KL(q || p), with z drawn from q

h_f is the mean of the source's annotations, and each system has its own h_e. Translation takes the
prior's mean for z, so only training needs a picture.

The paper has none of these cures for a posterior that collapses onto the prior. Each is a setting:

    bag_of_words_weight         adds -sum_j log softmax(MLP([z; h_f]))[y_j]     (Zhao et al. 2017)
    picture_prediction_weight   adds the mean of (MLP(z) - standardised pi_0)^2 over the channels
    posterior_batch_norm        mu_q = mu_p + gamma BatchNorm(the posterior layer's mean)
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import batch_norm, pad

from mmt_models.models.base import Batch, DataSpec, EncoderOut, Features, Losses
from mmt_models.models.errors import UserError
from mmt_models.models.layers import Standardize, masked_mean
from mmt_models.models.recurrent import BidirectionalGRU, RecurrentModel
from mmt_models.models.settings import Count, Positive, Settings, Weight, section

ACTIVE_KL = 0.01  # A latent dimension is in use if its mean KL is above this many nats.


@dataclass(frozen=True)
class LatentSettings:
    latent_size: Positive = 256
    project_latent: bool = True
    kl_weight: Weight = 1.0
    kl_epsilon: Weight = 0.0
    kl_annealing_steps: Count = 0
    free_bits: Weight = 0.0  # nats that each dimension has at no cost
    bag_of_words_weight: Weight = 0.0
    posterior_batch_norm: Weight = 0.0  # gamma


@dataclass(frozen=True)
class PictureSettings:
    picture_size: Count = 0  # 0 is the embeddings' size, and twice that in G
    picture_prediction_weight: Weight = 0.0


@dataclass(frozen=True)
class ObjectSettings:
    blank_object: bool = False


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor


def kl_divergence(q: Gaussian, p: Gaussian, epsilon: float = 0) -> Tensor:
    """KL(q || p) in each dimension."""
    spread = q.log_variance.exp() + (q.mean - p.mean).square()
    return (p.log_variance - q.log_variance - 1) / 2 + spread / (2 * p.log_variance.exp() + epsilon)


class GaussianLayer(nn.Module):
    def __init__(self, input_size: int, Z: int) -> None:
        super().__init__()
        self.A, self.M, self.L = nn.Linear(input_size, Z), nn.Linear(Z, Z), nn.Linear(Z, Z)

    def forward(self, h: Tensor) -> Gaussian:
        k = self.A(h).tanh()
        mean, log_variance = self.M(k), self.L(k)
        dtype = torch.promote_types(mean.dtype, torch.float32)
        return Gaussian(mean.to(dtype), log_variance.to(dtype))


class BatchNorm(nn.Module):
    """Without a learnt scale or shift. Unlike PyTorch's, it also trains on a batch of one."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm(x, self.mean, self.variance, training=self.training and len(x) > 1)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


class VNMT(RecurrentModel):
    """Variational NMT: a `RecurrentModel` with a Gaussian latent z for each sentence.

    Its posterior reads h_e = [h_f; h_g], the means of the source's and the target's annotations.
    """

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        own = self.latent = section(LatentSettings, settings)
        H, Z = self.settings.hidden_size, own.latent_size
        D = 4 * H + self.add_picture_layers(settings, data)
        self.posterior_embeddings = nn.Embedding(len(data.target), self.settings.embedding_size)
        self.prior, self.posterior = GaussianLayer(2 * H, Z), GaussianLayer(D, Z)
        self.W_g = nn.Linear(Z, D) if own.project_latent else None
        self.V = nn.Linear(D if own.project_latent else Z, 3 * H, bias=False)
        self.bag = mlp(Z + 2 * H, H, len(data.target)) if own.bag_of_words_weight else None
        self.batch_norm = BatchNorm(Z) if own.posterior_batch_norm else None
        gaussians = (x.weight for g in (self.prior, self.posterior) for x in (g.A, g.M, g.L))
        self.init_weights([self.V.weight.detach()[: 2 * H], *gaussians])
        if self.settings.init == "scaled":  # A large V would upset a trained decoder.
            nn.init.normal_(self.V.weight, 0, 0.01)

    def add_picture_layers(self, settings: Settings, data: DataSpec) -> int:
        """Returns how much wider they make h_e."""
        return 0

    def forward(self, batch: Batch) -> Losses:
        if not self.training:
            return super().forward(batch)
        encoded, own = super().encode(batch), self.latent
        q, kl = self.infer(batch, encoded)
        z = q.mean + (q.log_variance / 2).exp() * self.noise(q.mean)
        objective, terms, tokens = self.translation_losses(batch, self.given(z, encoded))
        share = min(1, self.num_updates / own.kl_annealing_steps) if own.kl_annealing_steps else 1
        charged = kl.clamp(min=own.free_bits) if own.free_bits else kl
        cost = own.kl_weight * share * charged.sum(-1)
        losses = Losses(objective + cost, terms | {"kl": kl.sum(-1)}, tokens)
        return self.add_predictions(losses, batch, z, encoded.extras["mean"])

    def add_predictions(self, losses: Losses, batch: Batch, z: Tensor, h_f: Tensor) -> Losses:
        """The terms that give z a job of its own."""
        if self.bag is None:
            return losses
        log_p = self.bag(torch.cat([z, h_f], dim=-1)).float().log_softmax(-1)
        nll = -(log_p.gather(1, batch.target) * batch.target_mask).sum(1)
        return losses.add("bag_of_words", nll, self.latent.bag_of_words_weight)

    def encode(self, batch: Batch) -> EncoderOut:
        encoded = super().encode(batch)
        return self.given(self.prior(encoded.extras["mean"]).mean, encoded)

    def given(self, z: Tensor, encoded: EncoderOut) -> EncoderOut:
        bias = self.V(self.W_g(z).tanh() if self.W_g else z)
        return encoded._replace(extras=encoded.extras | {"bias": bias[:, None]})

    def infer(self, batch: Batch, encoded: EncoderOut) -> tuple[Gaussian, Tensor]:
        """The posterior, and its KL from the prior in each dimension."""
        q, p = self.gaussians(batch, encoded.extras["mean"])
        return q, kl_divergence(q, p, self.latent.kl_epsilon)

    def gaussians(self, batch: Batch, h_f: Tensor) -> tuple[Gaussian, Gaussian]:
        q, p = self.posterior(torch.cat(self.evidence(batch, h_f), dim=-1)), self.prior(h_f)
        if self.batch_norm:  # A learnt prior could follow a mean that was only normalised.
            q = q._replace(mean=p.mean + self.latent.posterior_batch_norm * self.batch_norm(q.mean))
        return q, p

    def latent_distributions(self, batch: Batch) -> tuple[Normal, Normal]:
        both = self.gaussians(batch, super().encode(batch).extras["mean"])
        q, p = (Normal(mean, (log_variance / 2).exp()) for mean, log_variance in both)
        return q, p

    def losses_given(self, batch: Batch, z: Tensor) -> Losses:
        return self.translation_losses(batch, self.given(z, super().encode(batch)))

    def evidence(self, batch: Batch, h_f: Tensor) -> list[Tensor]:
        """The parts of h_e."""
        return [h_f, self.summary(self.posterior_embeddings(batch.target), batch.target_mask)]

    def summary(self, x: Tensor, mask: Tensor) -> Tensor:
        return masked_mean(self.encoder(x, mask), mask)

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def validation_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        kl = torch.cat([self.infer(batch, self.encode(batch))[1] for batch in batches])
        active = int((kl.mean(0) > ACTIVE_KL).sum())
        return {"val_kl": kl.sum(1).mean().item(), "active_dimensions": active}


class AveragedObjects(VNMT):
    """G+O-AVG: h_e gains the mean of w_k = W_pi pi_k, over the picture and its objects."""

    embeddings_wide = 1  # the default picture_size, in embeddings
    most_items: int | None = None

    def add_picture_layers(self, settings: Settings, data: DataSpec) -> int:
        (spec,) = data.features.values()
        own = section(PictureSettings, settings)
        size = own.picture_size or self.embeddings_wide * self.settings.embedding_size
        self.W_pi = nn.Linear(spec.width, size)
        self.blank_object = section(ObjectSettings, settings).blank_object
        self.prediction_weight = own.picture_prediction_weight
        if self.prediction_weight:
            self.picture_decoder = mlp(self.latent.latent_size, size, spec.width)
            self.standardize = Standardize(spec.width)
        return size

    def calibrate(self, features: Mapping[str, Features]) -> None:
        if self.prediction_weight:
            ((_, values, _, _),) = features.values()
            self.standardize.calibrate(values[:, 0])

    def add_predictions(self, losses: Losses, batch: Batch, z: Tensor, h_f: Tensor) -> Losses:
        losses = super().add_predictions(losses, batch, z, h_f)
        if not self.prediction_weight:
            return losses
        ((rows, values, present, _),) = batch.features.values()
        if present is not None:
            rows, values = rows[present[:, 0]], values[present[:, 0]]
        pi = self.standardize(values[:, 0].float())
        error = (self.picture_decoder(z[rows]) - pi).square().mean(-1)
        by_sentence = error.new_zeros(len(z)).index_copy(0, rows, error)
        return losses.add("picture", by_sentence, self.prediction_weight)

    def evidence(self, batch: Batch, h_f: Tensor) -> list[Tensor]:
        return [*super().evidence(batch, h_f), masked_mean(*self.embed_picture(batch))]

    def embed_picture(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """w_0..w_K and their mask. Without a picture, pi_0 is zero and there are no objects."""
        ((rows, values, present, _),) = batch.features.values()
        items = self.most_items or values.shape[1]
        pi = self.W_pi.weight.new_zeros(len(batch.source), items, values.shape[2])
        mask = pi.new_zeros(pi.shape[:2], dtype=torch.bool)
        pi[rows] = values[:, :items].to(pi.dtype)
        mask[rows] = True if present is None else present[:, :items]
        pi = pi.masked_fill(~mask[..., None], 0)
        mask[:, 0] = True
        if self.blank_object:
            pi, mask = pad(pi, (0, 0, 0, 1)), pad(mask, (0, 1), value=True)
        return self.W_pi(pi), mask

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        """From VNMT, the posterior's first layer is drawn anew, and W_g z may grow."""
        own, weights = self.state_dict(), dict(weights)
        if "W_pi.weight" not in weights and "V.weight" in weights:
            del weights["posterior.A.weight"], weights["posterior.A.bias"]
            added = own["V.weight"].shape[1] - weights["V.weight"].shape[1]
            W_g = weights.get("W_g.weight")
            if added > 0 and self.W_g and W_g is not None and W_g.shape[1] == self.W_g.in_features:
                weights["W_g.weight"] = torch.cat([W_g, own["W_g.weight"][-added:].cpu()])
                for name in ("W_g.bias", "V.weight"):
                    weights[name] = pad(weights[name], (0, added))
        return super().inherit(weights)


class WholePicture(AveragedObjects):
    """G: h_e gains w_0 alone."""

    embeddings_wide, most_items = 2, 1


class RecurrentObjects(AveragedObjects):
    """G+O-RNN: a bidirectional GRU reads the w_k before their mean is taken."""

    def add_picture_layers(self, settings: Settings, data: DataSpec) -> int:
        if (size := super().add_picture_layers(settings, data)) % 2:
            raise UserError(f"In g+o-rnn, picture_size must be even, not {size}.")
        self.picture_encoder = BidirectionalGRU(size, size // 2)
        return size

    def embed_picture(self, batch: Batch) -> tuple[Tensor, Tensor]:
        w, mask = super().embed_picture(batch)
        return self.picture_encoder(w, mask), mask


class ObjectsAsWords(AveragedObjects):
    """G+O-TXT: the w_k stand before the words of the source and of the target."""

    def add_picture_layers(self, settings: Settings, data: DataSpec) -> int:
        size, E = super().add_picture_layers(settings, data), self.settings.embedding_size
        if size != E:
            raise UserError(
                f"In g+o-txt, picture_size must be the embedding_size, {E}, not {size}."
            )
        return 0

    def evidence(self, batch: Batch, h_f: Tensor) -> list[Tensor]:
        w, present = self.embed_picture(batch)
        source = self.source_embeddings(batch.source), batch.source_mask
        target = self.posterior_embeddings(batch.target), batch.target_mask
        return [
            self.summary(torch.cat([w, x], 1), torch.cat([present, mask], 1))
            for x, mask in (source, target)
        ]
