"""The factored algorithm in plain PyTorch, for any device. Axes are as in definition.py."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute import tracing
from capsroute.definition import alpha_and_beta, softmax_over_present
from capsroute.dtypes import at_least_float32, cast
from capsroute.folding import FoldedWeights, UnfoldedWeights, has_few_capsules
from capsroute.options import Options


class Iteration(NamedTuple):
    """Each is [B, T, J, N], and 0 at masked capsules."""

    c: Tensor
    rho: Tensor
    w: Tensor  # alpha c + beta rho


def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """x - mean(x), the mean, and the inverse norm of definition.py, with fewer temporaries."""
    origin = x[..., :1].detach()
    centred = x - origin
    offset = centred.mean(-1, keepdim=True)
    centred -= offset
    squares = torch.linalg.vector_norm(centred.detach(), dim=-1, keepdim=True).square()
    if centred.requires_grad or tracing.is_traced() or tracing.is_transformed(centred):
        # The value stays the norm's, but not the derivatives, of which the second is NaN at 0.
        smooth = centred.square().sum(-1, keepdim=True)
        squares = squares + (smooth - smooth.detach())
    is_constant = squares <= eps
    inverse_norm = (squares.masked_fill(is_constant, 1) + eps).rsqrt().masked_fill(is_constant, 0)
    return centred, origin + offset, inverse_norm


def capsule_statistics(capsules: Tensor, eps: float) -> Tensor:
    """[B, N, 2]: each capsule's mean and the inverse norm of its centred features."""
    return torch.cat(moments(cast(capsules, at_least_float32(capsules.dtype)), eps)[1:], dim=-1)


def project(
    s: Tensor, weights: FoldedWeights | UnfoldedWeights, options: Options, with_z: bool
) -> tuple[Tensor, ...]:
    """W_v W_j s, and perhaps z = gamma W_j^T W_j s, for [B, rows, J, Du] vectors."""
    if isinstance(weights, FoldedWeights):
        matrices = weights.gate_weight, weights.gram_weight
        return tuple(torch.einsum("btju,jmu->btjm", s, W) for W in matrices[: 1 + with_z])
    W = weights.vote_weight
    v = torch.einsum("btju,jvu->btjv", s, W)
    gate = linear(v, weights.gate_weight)
    if not with_z:
        return (gate,)
    return gate, torch.einsum("btjv,jvu->btju", v * options.gamma(W.shape[1]), W)


def route(
    context: Tensor,
    U: Tensor,
    weights: FoldedWeights | UnfoldedWeights,
    mask: Tensor | None,
    statistics: Tensor,
    keep: Tensor | None,
    options: Options,
    record: list[Iteration] | None = None,
) -> Tensor:
    """Returns m as [B, T, J, Dm], and fills any `record`. The masked capsules in U are 0."""
    J, (_, N, Du), (_, T, Dm) = weights[-1].shape[0], U.shape, context.shape
    present = U.new_ones((1, N), dtype=torch.bool) if mask is None else mask
    present = present[:, None, None]
    alpha, beta = alpha_and_beta(present, options, U.dtype)
    mean, inverse_norm = statistics[:, None, None].unbind(-1)

    projected = None
    if not tracing.is_traced() and has_few_capsules(T, N, Dm, Du, options.iterations):
        each = U[:, :, None].expand(-1, -1, J, -1)
        projected = project(each, weights, options, with_z=True)

    m = context[:, :, None].expand(-1, -1, J, -1)
    b = U.new_zeros(1, 1, J, N)
    z: list[Tensor] = []
    for iteration in range(options.iterations):
        centred, _, query_norm = moments(linear(m, *weights[:2]), options.eps)
        q = centred * query_norm
        probes = torch.stack([q, *z], dim=1) if z else q[:, None]  # One pass over U serves both.
        score, *agreement = torch.einsum("bptju,biu->bptji", probes, U).unbind(1)
        # q sums to 0 but for rounding, which capsules of a large mean would magnify.
        rho = (torch.addcmul(score, mean, -q.sum(-1, keepdim=True)) * inverse_norm).tanh()
        if agreement:
            b = torch.addcmul(b, rho, *agreement)
        if mask is None:
            c = b.softmax(-2 if options.softmax_over == "outputs" else -1)
        else:
            c = softmax_over_present(b, present, options.softmax_over)
        w = torch.addcmul(alpha * c if options.alpha_power else c, beta, rho)
        if record is not None:
            record.append(Iteration(c.expand_as(rho), rho, w))

        with_z = iteration + 1 < options.iterations
        if projected is None:
            gate, *z = project(torch.einsum("btji,biu->btju", w, U), weights, options, with_z)
        else:
            gate, *z = [torch.einsum("btji,bijm->btjm", w, x) for x in projected[: 1 + with_z]]
        m = m * (gate + weights.gate_bias)
        if keep is not None:
            m = m * keep[iteration] * options.keep_scale
    return m.contiguous()
