"""Small parts of the models."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from mmt_models.models.base import Batch, Losses

CPU_NUMBERS_AT_ONCE = 1 << 21  # So that they stay in the cache.


def positions(first: int, count: int, like: Tensor) -> Tensor:
    """Sinusoidal position signals [count, width] for embeddings `like`."""
    width = like.shape[-1]
    rates = torch.exp(torch.arange(0, width, 2, device=like.device) * (-math.log(10_000) / width))
    angles = torch.arange(first, first + count, device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width].to(like.dtype)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean of x [B, S, width] over the places where `mask` [B, S] is True."""
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Attention(nn.Module):
    """Multi-head attention in three steps: `key_value`, `context` and `output`.

    So keys and values [B, S, 2 width] can be cached, and the context can be routed.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def context(
        self, x: Tensor, keys_values: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """The joined heads [B, T, width], before the output projection. `mask` is [B, S]."""
        # On a CPU, PyTorch's half-precision attention is several times slower at these lengths.
        dtype = keys_values.dtype if x.is_cuda else torch.promote_types(x.dtype, torch.float32)
        query, key, value = (
            part.to(dtype).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(x), *keys_values.chunk(2, dim=-1))
        )
        allowed = None if mask is None else mask[:, None, None]
        with torch.autocast("cpu", enabled=False):
            heads = scaled_dot_product_attention(query, key, value, allowed, is_causal=causal)
        return heads.transpose(1, 2).flatten(2).to(keys_values.dtype)


class Residual(nn.Module):
    """The normalisation and dropout around one sub-layer."""

    def __init__(self, width: int, dropout: float, prenorm: bool) -> None:
        super().__init__()
        self.norm, self.dropout, self.prenorm = nn.LayerNorm(width), nn.Dropout(dropout), prenorm

    def before(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.prenorm else x

    def after(self, x: Tensor, change: Tensor) -> Tensor:
        x = x + self.dropout(change)
        return x if self.prenorm else self.norm(x)


class Standardize(nn.Module):
    """(x - mean) / deviation, with a mean for each channel and one deviation for all.

    A network's features share a large positive part. Along it, a few updates can push a channel
    below 0 for every item, where a ReLU keeps it, or drown what tells the items apart.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(()))

    def calibrate(self, items: Tensor) -> None:
        """From [items, channels]. Training reports one that is not finite, with its picture."""
        items = items[items.isfinite().all(1)].float()
        if len(items):
            variance, mean = torch.var_mean(items, dim=0, correction=0)
            self.mean.copy_(mean)
            self.deviation.fill_(variance.mean().sqrt().item() or 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class StandardizedLinear(Standardize):
    """W (x - mean) / deviation + b."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs)
        self.weight, self.bias = nn.Linear(inputs, outputs).parameters()

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight / self.deviation  # The features are far larger than the weights.
        return linear(x, weight, self.bias - weight @ self.mean)


def sentence_losses(
    logits_of: Callable[[Tensor], Tensor],
    states: Tensor,
    batch: Batch,
    vocabulary: int,
    smoothing: float,
    bias: Tensor | None = None,
) -> Losses:
    """The label-smoothed cross-entropy of the target, from the decoder's states [B, T, width].

    `bias` [B, vocabulary] is added to the logits of each sentence's tokens.
    """
    is_real = batch.target_mask
    states, target = states[is_real], batch.target[is_real]
    rows = len(states) if states.is_cuda else -(-CPU_NUMBERS_AT_ONCE // vocabulary)
    logits: Iterable[Tensor] = map(logits_of, states.split(rows))
    if bias is not None:
        sentences = is_real.nonzero()[:, 0].split(rows)
        logits = (some + bias[own] for some, own in zip(logits, sentences, strict=True))
    parts = [
        SmoothedLoss.apply(some, wanted, smoothing)
        for some, wanted in zip(logits, target.split(rows), strict=True)
    ]
    loss, nll = (
        values.new_zeros(is_real.shape).masked_scatter(is_real, values).sum(1)
        for values in map(torch.cat, zip(*parts, strict=True))
    )
    return Losses(loss, {"nll": nll}, is_real.sum(1))


class SmoothedLoss(torch.autograd.Function):
    """Each token's label-smoothed loss and its plain negative log-likelihood, from logits.

    It equals `cross_entropy`, whose backward takes several more passes over the [tokens, V] logits.
    benchmarks/loss.py times both.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        nll = -log_p.gather(1, target[:, None])[:, 0]
        ctx.save_for_backward(log_p, target)
        ctx.smoothing = smoothing
        return (1 - smoothing) * nll - smoothing * log_p.mean(-1), nll

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, d_nll: Tensor) -> tuple[Tensor, None, None]:
        (log_p, target), d_uniform = ctx.saved_tensors, ctx.smoothing * d_loss
        d_logits = log_p.exp().mul_((d_loss + d_nll)[:, None])
        d_logits -= d_uniform[:, None] / log_p.shape[1]
        rows = torch.arange(len(target), device=target.device)
        d_logits[rows, target] -= d_loss + d_nll - d_uniform
        return d_logits, None, None
