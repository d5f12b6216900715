"""The recurrent translator and its latent-variable forms (Toyama et al. 2016).

Only the posterior sees the picture, so only training needs one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings, choice, number, section
from mmt_models.data.batches import Batch
from mmt_models.data.tokenizer import PAD, START
from mmt_models.models.base import DataShape, Losses, Memory, Model, Parts, State, System, register
from mmt_models.models.layers import Dropout, sentence_losses
from mmt_models.models.recurrent import Annotations, BidirectionalGRU, Decoder, masked_mean

ACTIVE_KL = 0.01  # A latent dimension is in use if its mean KL is above this many nats.


@dataclass(frozen=True)
class RecurrentSettings:
    embedding_size: int = number(256, least=1)
    hidden_size: int = number(256, least=1)
    init: str = choice("gaussian", "orthogonal", "scaled")
    dropout: float = number(0.0, least=0, below=1)
    label_smoothing: float = number(0.0, least=0, below=1)
    latent_size: int = number(256, least=1)
    project_latent: bool = True
    kl_weight: float = number(1.0, least=0)
    kl_epsilon: float = number(0.0, least=0)
    kl_annealing_steps: int = number(0, least=0)
    free_bits: float = number(0.0, least=0)  # nats that each dimension may spend at no cost
    picture_size: int = number(0, least=0)  # 0 is the embeddings' size, and twice that in G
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


class RecurrentTranslator(Model):
    def __init__(self, all_settings: Settings, data: DataShape, variant: str) -> None:
        super().__init__()
        settings = self.settings = section(RecurrentSettings, all_settings)
        self.variant, self.has_latent = variant, variant != "nmt"
        E, H, Z = settings.embedding_size, settings.hidden_size, settings.latent_size
        self.dropout = Dropout(settings.dropout)
        self.source_embeddings = nn.Embedding(data.source_vocabulary, E)
        self.encoder = BidirectionalGRU(E, H)
        self.target_embeddings = nn.Embedding(data.target_vocabulary, E)
        self.decoder = Decoder(E, H)
        self.W_o = nn.Linear(E, data.target_vocabulary)

        C, D = 2 * H, 4 * H
        for spec in data.features.values():
            P = settings.picture_size or (2 * E if variant == "g" else E)
            if (variant == "g+o-txt" and P != E) or (variant == "g+o-rnn" and P % 2):
                wanted = "even" if variant == "g+o-rnn" else f"the embedding_size, {E}"
                raise UserError(f"In {variant}, picture_size must be {wanted}, not {P}.")
            self.W_pi = nn.Linear(spec.width, P)
            if variant == "g+o-rnn":
                self.picture_encoder = BidirectionalGRU(P, P // 2)
            D += 0 if variant == "g+o-txt" else P
        if self.has_latent:
            self.posterior_embeddings = nn.Embedding(data.target_vocabulary, E)
            self.prior, self.posterior = GaussianLayer(C, Z), GaussianLayer(D, Z)
            self.W_g = nn.Linear(Z, D) if settings.project_latent else None
            self.V = nn.Linear(D if settings.project_latent else Z, 3 * H, bias=False)
        initialise(self, settings.init)

    def forward(self, batch: Batch) -> Losses:
        h, mask, h_f = self.encode(batch.source)
        z, terms, cost = None, {}, h.new_zeros(())
        if self.has_latent and self.training:
            q, kl = self.infer(batch, h_f)
            z = q.mean + (q.log_variance / 2).exp() * self.noise(q.mean)
            terms["kl"] = kl.sum(-1).detach()
            floor = self.settings.free_bits
            cost = self.kl_weight() * (kl.clamp(min=floor) if floor else kl).sum(-1)
        loss, nll, tokens = self.teacher_forced(batch.target, *self.begin(h, mask, h_f, z))
        return Losses(loss + cost, {"nll": nll, **terms}, tokens)

    def start(self, batch: Batch, beams: int) -> tuple[Memory, State]:
        source, s = self.begin(*self.encode(batch.source))
        return source, [s.expand(-1, beams, -1).flatten(0, 1)]

    def step(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        assert isinstance(memory, Annotations)
        e = self.target_embeddings(tokens) * (tokens != START)[..., None]
        s, c = self.decoder(self.decoder.first.W(e), state[0].unflatten(0, tokens.shape), memory)
        return self.W_o(self.decoder.readout(s, e, c)).float().log_softmax(-1), [s.flatten(0, 1)]

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The annotations h, their mask, and their mean h_f."""
        mask = source != PAD
        h = self.encoder(self.dropout(self.source_embeddings(source)), mask)
        return h, mask, masked_mean(h, mask)

    def begin(
        self, h: Tensor, mask: Tensor, h_f: Tensor, z: Tensor | None = None
    ) -> tuple[Annotations, Tensor]:
        """What the decoder reads, and s_0 as [B, 1, H]. Without a z, it is the prior's mean."""
        latent = h.new_zeros(len(h), 1)
        if self.has_latent:
            z = self.prior(h_f).mean if z is None else z
            latent = self.V(self.W_g(z).tanh() if self.W_g else z)
        h = self.dropout(h)
        source = Annotations(h, self.decoder.U_a(h), mask, latent[:, None])
        return source, self.decoder.W_0(h_f).tanh()[:, None]

    def teacher_forced(
        self, target: Tensor, source: Annotations, s: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        e = pad(self.dropout(self.target_embeddings(target[:, :-1])), (0, 0, 1, 0))
        states, contexts = [], []
        for word in self.decoder.first.W(e).split(1, dim=1):
            s, c = self.decoder(word, s, source)
            states.append(s)
            contexts.append(c)
        o = self.dropout(self.decoder.readout(torch.cat(states, 1), e, torch.cat(contexts, 1)))
        smoothing = self.settings.label_smoothing
        return sentence_losses(self.W_o, o, target, self.W_o.out_features, smoothing)

    def infer(self, batch: Batch, h_f: Tensor) -> tuple[Gaussian, Tensor]:
        """The posterior, and its KL from the prior in each dimension."""

        def summary(x: Tensor, mask: Tensor) -> Tensor:
            return masked_mean(self.encoder(x, mask), mask)

        y, y_mask = self.posterior_embeddings(batch.target), batch.target != PAD
        if self.variant == "vnmt":
            h_e = [h_f, summary(y, y_mask)]
        else:
            w, w_mask = self.embed_picture(batch)
            if self.variant == "g+o-txt":
                texts = (self.source_embeddings(batch.source), batch.source != PAD), (y, y_mask)
                h_e = [summary(torch.cat([w, x], 1), torch.cat([w_mask, m], 1)) for x, m in texts]
            else:
                w = self.picture_encoder(w, w_mask) if self.variant == "g+o-rnn" else w
                h_e = [h_f, summary(y, y_mask), masked_mean(w, w_mask)]
        q = self.posterior(torch.cat(h_e, dim=-1))
        return q, kl_divergence(q, self.prior(h_f), self.settings.kl_epsilon)

    def embed_picture(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """w_0..w_K and their mask. Without a picture, pi_0 is zero and there are no objects."""
        ((rows, values, present, _),) = batch.features.values()
        items = 1 if self.variant == "g" else values.shape[1]
        pi = self.W_pi.weight.new_zeros(len(batch.source), items, values.shape[2])
        mask = pi.new_zeros(pi.shape[:2], dtype=torch.bool)
        pi[rows] = values[:, :items].to(pi.dtype)
        mask[rows] = True if present is None else present[:, :items]
        pi = pi.masked_fill(~mask[..., None], 0)
        mask[:, 0] = True
        if self.settings.blank_object and self.variant != "g":
            pi, mask = pad(pi, (0, 0, 0, 1)), pad(mask, (0, 1), value=True)
        return self.W_pi(pi), mask

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def kl_weight(self) -> float:
        steps = self.settings.kl_annealing_steps
        return self.settings.kl_weight * (min(1, self.update / steps) if steps else 1)

    def diagnose(self, batches: Iterable[Batch]) -> dict[str, float]:
        if not self.has_latent:
            return {}
        kl = torch.cat([self.infer(batch, self.encode(batch.source)[2])[1] for batch in batches])
        active = int((kl.mean(0) > ACTIVE_KL).sum())
        return {"val_kl": kl.sum(1).mean().item(), "active_dimensions": active}

    def inherit(self, weights: Mapping[str, Tensor]) -> list[str]:
        """From VNMT to a picture model, A_q is drawn anew, and g may grow."""
        own, weights = self.state_dict(), dict(weights)
        if "W_pi.weight" in own and "W_pi.weight" not in weights and "V.weight" in weights:
            del weights["posterior.A.weight"], weights["posterior.A.bias"]
            added = own["V.weight"].shape[1] - weights["V.weight"].shape[1]
            W_g = weights.get("W_g.weight")
            if added > 0 and self.W_g and W_g is not None and W_g.shape[1] == self.W_g.in_features:
                weights["W_g.weight"] = torch.cat([W_g, own["W_g.weight"][-added:].cpu()])
                for name in ("W_g.bias", "V.weight"):
                    weights[name] = pad(weights[name], (0, added))
        return super().inherit(weights)


@torch.no_grad()
def initialise(model: nn.Module, scheme: str) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
        elif scheme == "scaled" and name != "V.weight":  # A large V would upset a trained decoder.
            parameter.normal_(0, 0.25 if "embeddings" in name else parameter.shape[1] ** -0.5)
        else:
            parameter.normal_(0, 0.01)
    for block in _square_blocks(model) if scheme == "orthogonal" else ():
        nn.init.orthogonal_(block)


def _square_blocks(model: nn.Module) -> list[Tensor]:
    """Those that the authors' code makes orthogonal."""
    blocks: list[Tensor] = []
    for name, weight in model.named_parameters():
        layer = name.removesuffix(".weight").rpartition(".")[2]
        if layer in ("W", "U", "R"):
            blocks += weight.chunk(3)
        elif layer in ("Q", "V"):
            blocks.append(weight[: 2 * len(weight) // 3])  # r stacked on u
        elif layer in ("U_a", "A", "M", "L"):
            blocks.append(weight)
    return [block for block in blocks if block.shape[0] == block.shape[1]]


def _parts(_: Settings, variant: str) -> Parts:
    parts = {"recurrent": ["embedding_size", "hidden_size", "init", "dropout", "label_smoothing"]}
    if variant != "nmt":
        kl = ["kl_weight", "kl_epsilon", "kl_annealing_steps", "free_bits"]
        parts["latent"] = ["latent_size", "project_latent", *kl]
    if variant.startswith("g"):
        parts["picture"] = ["picture_size"]
    if variant.startswith("g+o"):
        parts["objects"] = ["blank_object"]
    return parts


for name, reads, parent in (
    ("nmt", (), None),
    ("vnmt", (), "nmt"),
    ("g", ("pooled",), "vnmt"),
    ("g+o-avg", ("crops",), "vnmt"),
    ("g+o-rnn", ("crops",), "vnmt"),
    ("g+o-txt", ("crops",), "vnmt"),
):
    register(
        System(
            name,
            partial(RecurrentTranslator, variant=name),
            "recurrent",
            (RecurrentSettings,),
            partial(_parts, variant=name),
            reads,
            reads_instead=("crops",) if name == "g" else None,
            translates_with_pictures=False,
            parent=parent,
        )
    )
