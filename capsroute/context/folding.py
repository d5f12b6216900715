"""Folding the weights. With U the capsules and w = alpha c + beta rho, no vote need be formed:

    s = w U        gate = (W_v W_j) s + gate_bias        agreement = U (gamma W_j^T W_j s)

Folding makes the two products in brackets. For few rows it costs more than it saves, and then
the weights are applied in turn: v = W_j s, gate = W_v v + gate_bias and z = gamma W_j^T v.
"""

from typing import Any

import torch
from torch import Tensor

from capsroute.runtime.tracing import without_autocast


def fold(W: Tensor, W_v: Tensor, gamma: float, in_few_launches: bool) -> tuple[Tensor, Tensor]:
    """`in_few_launches` is for eager calls of the kernels: it suits no tracer or transform."""
    with without_autocast(W):
        if not in_few_launches:
            return torch.bmm(W_v.expand(W.shape[0], -1, -1), W), W.transpose(1, 2).bmm(W * gamma)
        if torch.is_grad_enabled() and (W.requires_grad or W_v.requires_grad):
            return _Fold.apply(W, W_v, gamma)
        return _folded(W, W_v, gamma)


def _folded(W: Tensor, W_v: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    J, _, Du = W.shape
    gram_weight = W.new_empty(J, Du, Du).baddbmm_(W.mT, W, beta=0, alpha=gamma)
    return torch.bmm(W_v.expand(J, -1, -1), W), gram_weight


class _Fold(torch.autograd.Function):
    """A_j = W_v W_j and G_j = gamma W_j^T W_j. Backward takes four launches, and autograd seven."""

    @staticmethod
    def forward(ctx: Any, W: Tensor, W_v: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(W, W_v)
        ctx.gamma = gamma
        return _folded(W, W_v, gamma)

    @staticmethod
    def backward(ctx: Any, d_A: Tensor, d_G: Tensor) -> tuple[Tensor | None, ...]:
        (W, W_v), d_W, d_W_v = ctx.saved_tensors, None, None
        J = W.shape[0]
        with without_autocast(W):
            if ctx.needs_input_grad[0]:
                d_W = torch.bmm(W_v.T.expand(J, -1, -1), d_A)
                d_W.baddbmm_(W, d_G + d_G.mT, alpha=ctx.gamma)
            if ctx.needs_input_grad[1]:
                d_W_v = torch.bmm(d_A, W.mT)
                d_W_v = d_W_v.sum(0) if J > 1 else d_W_v[0]
        return d_W, d_W_v, None
