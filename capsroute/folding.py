"""The weights as the back ends take them.

With U the capsules and w = alpha c + beta rho, the votes need never be formed:

    s = w U        gate = (W_v W_j) s + gate_bias        agreement = U (gamma W_j^T W_j s)

Folding makes the two products in brackets. For few rows it costs more than it saves, and then
the weights are applied in turn: v = W_j s, gate = W_v v + gate_bias and z = gamma W_j^T v.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.dtypes import without_autocast
from capsroute.options import Options, Weights


class FoldedWeights(NamedTuple):
    query_weight: Tensor  # [Du, Dm]     W_m
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [J, Dm, Du]  W_v W_j
    gate_bias: Tensor  # [Dm]
    gram_weight: Tensor  # [J, Du, Du]  gamma W_j^T W_j


class UnfoldedWeights(NamedTuple):
    query_weight: Tensor  # [Du, Dm]     W_m
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [Dm, Dv]     W_v
    gate_bias: Tensor  # [Dm]
    vote_weight: Tensor  # [J, Dv, Du]  W_j


def is_cheaper_unfolded(tokens: int, weights: Weights, iterations: int) -> bool:
    """Counts the multiply-adds of both orders, for one output."""
    (_, Dv, Du), Dm = weights.vote_weight.shape, weights.gate_weight.shape[0]
    folded = iterations * Dm * Du + (iterations - 1) * Du * Du
    in_turn = iterations * (Du + Dm) * Dv + (iterations - 1) * Dv * Du
    return tokens * (in_turn - folded) < Dv * Du * (Dm + Du)


def has_few_capsules(T: int, N: int, Dm: int, Du: int, iterations: int) -> bool:
    """If so, it is cheaper to apply the weights to each capsule once than to each iteration's s."""
    return iterations > 1 and N * (Dm + Du) <= T * iterations * Du


def unfolded(weights: Weights) -> UnfoldedWeights:
    W, W_m, W_v, query_bias, gate_bias = weights
    query_bias = W_m.new_zeros(W_m.shape[0]) if query_bias is None else query_bias
    gate_bias = W_v.new_zeros(W_v.shape[0]) if gate_bias is None else gate_bias
    return UnfoldedWeights(W_m, query_bias, W_v, gate_bias, W)


def fold(weights: Weights, options: Options, in_few_launches: bool = False) -> FoldedWeights:
    """`in_few_launches` is for eager calls of the kernels: it suits no tracer or transform."""
    W_m, query_bias, W_v, gate_bias, W = unfolded(weights)
    gamma = options.gamma(W.shape[1])
    if not in_few_launches:
        gate_weight = torch.bmm(W_v.expand(W.shape[0], -1, -1), W)
        gram_weight = torch.bmm(W.transpose(1, 2), W * gamma)
    elif torch.is_grad_enabled() and (W.requires_grad or W_v.requires_grad):
        gate_weight, gram_weight = _Fold.apply(W, W_v, gamma)
    else:
        gate_weight, gram_weight = _folded(W, W_v, gamma)
    return FoldedWeights(W_m, query_bias, gate_weight, gate_bias, gram_weight)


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
        with without_autocast(W.device):
            if ctx.needs_input_grad[0]:
                d_W = torch.bmm(W_v.T.expand(J, -1, -1), d_A)
                d_W.baddbmm_(W, d_G + d_G.mT, alpha=ctx.gamma)
            if ctx.needs_input_grad[1]:
                d_W_v = torch.bmm(d_A, W.mT)
                d_W_v = d_W_v.sum(0) if J > 1 else d_W_v[0]
        return d_W, d_W_v, None
