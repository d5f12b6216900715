"""Small parts of the models."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from mmt_models.data.tokenizer import PAD

CPU_NUMBERS_AT_ONCE = 1 << 21  # So that they stay in the cache.


class Dropout(nn.Dropout):
    """On a CPU, where drawing a mask costs more than the layer before it, cuts each mask from a
    random place in one long pool."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0 or x.device.type != "cpu":
            return super().forward(x)
        pool = _mask_pool(self.p, 1 << max(22, (x.numel() * 5 // 4).bit_length()))
        start = int(torch.randint(len(pool) - x.numel(), ()))
        return x * pool[start : start + x.numel()].view(x.shape).to(x.dtype)


@lru_cache(maxsize=8)
def _mask_pool(rate: float, size: int) -> Tensor:
    # Its own generator makes the pool the same in a resumed run.
    return torch.rand(size, generator=torch.Generator().manual_seed(0)).ge_(rate).div_(1 - rate)


def positions(first: int, count: int, like: Tensor) -> Tensor:
    """Sinusoidal position signals [count, width] for embeddings `like`."""
    width = like.shape[-1]
    rates = torch.exp(torch.arange(0, width, 2, device=like.device) * (-math.log(10_000) / width))
    angles = torch.arange(first, first + count, device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width].to(like.dtype)


class Attention(nn.Module):
    """Multi-head attention in three parts, so that keys can be cached and the context routed."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def remember(self, x: Tensor) -> Tensor:
        """Keys and values [B, S, 2 width] of states [B, S, width]."""
        return self.key_value(x)

    def context(
        self, x: Tensor, remembered: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """The joined heads [B, T, width], before the output projection. `mask` is [B, S]."""
        # On a CPU, PyTorch's half-precision attention is several times slower at these lengths.
        dtype = remembered.dtype if x.is_cuda else torch.promote_types(x.dtype, torch.float32)
        query, key, value = (
            part.to(dtype).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(x), *remembered.chunk(2, dim=-1))
        )
        allowed = None if mask is None else mask[:, None, None]
        with torch.autocast("cpu", enabled=False):
            heads = scaled_dot_product_attention(query, key, value, allowed, is_causal=causal)
        return heads.transpose(1, 2).flatten(2).to(remembered.dtype)


class Residual(nn.Module):
    """The normalisation and dropout around one sub-layer."""

    def __init__(self, width: int, dropout: float, prenorm: bool) -> None:
        super().__init__()
        self.norm, self.dropout, self.prenorm = nn.LayerNorm(width), Dropout(dropout), prenorm

    def enter(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.prenorm else x

    def leave(self, x: Tensor, change: Tensor) -> Tensor:
        x = x + self.dropout(change)
        return x if self.prenorm else self.norm(x)


def sentence_losses(
    logits_of: Callable[[Tensor], Tensor],
    states: Tensor,
    target: Tensor,
    vocabulary: int,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sentence's smoothed loss, negative log-likelihood and number of tokens."""
    is_real = target != PAD
    states, target = states[is_real], target[is_real]
    rows = len(states) if states.is_cuda else -(-CPU_NUMBERS_AT_ONCE // vocabulary)
    parts = [
        SmoothedLoss.apply(logits_of(some), wanted, smoothing)
        for some, wanted in zip(states.split(rows), target.split(rows), strict=True)
    ]
    loss, nll = (
        values.new_zeros(is_real.shape).masked_scatter(is_real, values).sum(1)
        for values in map(torch.cat, zip(*parts, strict=True))
    )
    return loss, nll, is_real.sum(1)


class SmoothedLoss(torch.autograd.Function):
    """Each token's label-smoothed loss and its plain negative log-likelihood, from logits.

    It equals `cross_entropy`, whose backward takes several more passes over the [tokens, V] logits.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        nll = -log_p.gather(1, target[:, None])[:, 0]
        ctx.save_for_backward(log_p, target)
        ctx.smoothing = smoothing
        ctx.mark_non_differentiable(nll)
        return (1 - smoothing) * nll - smoothing * log_p.mean(-1), nll

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        log_p, target = ctx.saved_tensors
        d_logits = log_p.exp().sub_(ctx.smoothing / log_p.shape[1])
        d_logits[torch.arange(len(target), device=target.device), target] -= 1 - ctx.smoothing
        return d_logits.mul_(d_loss[:, None]), None, None
