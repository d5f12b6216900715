"""Folding the weights. With U the capsules and w = alpha c + beta rho, no vote need be formed:

    s = w U        gate = (W_v W_j) s + gate_bias        agreement = U (gamma W_j^T W_j s)

Folding makes the two products in brackets. For few rows it costs more than it saves, and then
the weights are applied in turn: v = W_j s, gate = W_v v + gate_bias and z = gamma W_j^T v.
"""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from capsroute.context.call import Call
from capsroute.runtime.products import product
from capsroute.runtime.tensors import needs_gradient
from capsroute.runtime.tracing import without_autocast

# For each module that has prepared capsules: what it was folded from, and the two products.
_kept: "WeakKeyDictionary[nn.Module, tuple[tuple, Tensor, tuple[Tensor, Tensor]]]"
_kept = WeakKeyDictionary()


def folded(call: Call, is_eager: bool = True, owner: nn.Module | None = None) -> Call:
    """`is_eager` takes fewer launches, but suits no tracer. An `owner` keeps the products."""
    W, W_v = call.vote_weight, call.gate_weight
    gamma = call.gamma if call.iterations > 1 else 0.0  # One iteration measures no agreement.
    with without_autocast(W):
        if not is_eager:
            (J, _, Du), A = W.shape, torch.bmm(W_v.expand(W.shape[0], -1, -1), W)
            G = W.transpose(1, 2).bmm(W * gamma) if gamma else W.new_zeros(J, Du, Du)
        elif needs_gradient(W, W_v):
            A, G = _Fold.apply(W, W_v, gamma, owner)
        else:
            A, G = _folded_once(W, W_v, gamma, owner)
    return call._replace(gate_weight=A, vote_weight=G)


def _folded_once(W: Tensor, W_v: Tensor, gamma: float, owner: Any) -> tuple[Tensor, Tensor]:
    """A version counter misses a write through `.data`, so the weights themselves are compared.

    As in Freivalds' test, each matrix is known by its product with a random vector. A change that
    this misses is smaller than the rounding of a product.
    """
    if owner is None:
        return _folded(W, W_v, gamma)
    key = gamma, W.shape, W_v.shape, torch.is_inference_mode_enabled()
    marks = torch.cat([product(_random_vector(x.shape[1]), x) for x in (W.flatten(0, 1), W_v)])
    kept = _kept.get(owner)
    if kept is None or kept[0] != key or not torch.equal(kept[1], marks):
        kept = _kept[owner] = key, marks, _folded(W.float(), W_v.float(), gamma)
    A, G = kept[2]
    return A.detach(), G.detach()


@cache
def _random_vector(size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
    return x + x.sign()  # No column counts for little.


def _folded(W: Tensor, W_v: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    J, _, Du = W.shape
    G = W.new_empty(J, Du, Du)
    G = G.baddbmm_(W.mT, W, beta=0, alpha=gamma) if gamma else G.zero_()
    return torch.bmm(W_v.expand(J, -1, -1), W), G


class _Fold(torch.autograd.Function):
    """A_j = W_v W_j and G_j = gamma W_j^T W_j. Backward takes four launches, and autograd seven."""

    @staticmethod
    def forward(
        ctx: Any, W: Tensor, W_v: Tensor, gamma: float, owner: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(W, W_v)
        ctx.gamma = gamma
        return _folded_once(W, W_v, gamma, owner)

    @staticmethod
    def backward(ctx: Any, d_A: Tensor, d_G: Tensor) -> tuple[Tensor | None, ...]:
        (W, W_v), d_W, d_W_v = ctx.saved_tensors, None, None
        J = W.shape[0]
        with without_autocast(W):
            if ctx.needs_input_grad[0]:
                d_W = torch.bmm(W_v.T.expand(J, -1, -1), d_A)
                if ctx.gamma:
                    d_W.baddbmm_(W, d_G + d_G.mT, alpha=ctx.gamma)
            if ctx.needs_input_grad[1]:
                d_W_v = torch.bmm(d_A, W.mT)
                d_W_v = d_W_v.sum(0) if J > 1 else d_W_v[0]
        return d_W, d_W_v, None, None
