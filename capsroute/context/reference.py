"""The factored algorithm in plain PyTorch, for any device. Axes are as in definition.py."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.context.call import Call
from capsroute.definition import center, inverse_norm, masked_softmax, power_of_count
from capsroute.runtime.plan import Order
from capsroute.runtime.tensors import at_least_float32, cast
from capsroute.runtime.tracing import mode_of


class Iteration(NamedTuple):
    """Each is [B, T, J, N], and 0 at masked capsules."""

    c: Tensor
    rho: Tensor
    w: Tensor  # alpha c + beta rho


def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """x - mean(x), the mean and the inverse norm, in float32 at least, with few temporaries."""
    centered, mean = center(cast(x, at_least_float32(x.dtype)))
    squares = torch.linalg.vector_norm(centered.detach(), dim=-1, keepdim=True).square()
    if centered.requires_grad or mode_of((centered,)) != "eager":
        # The value stays the norm's, but not the derivatives, of which the second is NaN at 0.
        smooth = centered.square().sum(-1, keepdim=True)
        squares = squares + (smooth - smooth.detach())
    return centered, mean, inverse_norm(squares, eps)


def capsule_statistics(capsules: Tensor, eps: float) -> Tensor:
    """[B, N, 2]: each capsule's mean and the inverse norm of its centered features."""
    _, mean, norm = moments(capsules, eps)
    return torch.cat([mean, norm], dim=-1)


def correlation(u_dot_q: Tensor, q: Tensor, statistics: Tensor) -> Tensor:
    """pearson(u, q). q sums to 0 but for rounding, which capsules of a large mean would magnify."""
    mean, norm = statistics[:, None, None].unbind(-1)
    return torch.addcmul(u_dot_q, mean, -q.sum(-1, keepdim=True, dtype=mean.dtype)) * norm


def each_output(x: Tensor, W: Tensor) -> Tensor:
    """W_j x_j, for [B, rows, J, .] vectors, or for [B, rows, 1, .] that all outputs share."""
    if x.shape[2] > 1:
        return torch.einsum("btju,jvu->btjv", x, W)
    return linear(x, W.flatten(0, 1)).reshape(*x.shape[:2], *W.shape[:2])


def project(s: Tensor, call: Call, with_z: bool) -> list[Tensor]:
    """W_v W_j s, and perhaps z = gamma W_j^T W_j s."""
    if call.is_folded:
        return [each_output(s, W) for W in (call.gate_weight, call.gram_weight)[: 1 + with_z]]
    v = each_output(s, call.vote_weight)
    z = [torch.einsum("btjv,jvu->btju", v * call.gamma, call.vote_weight)] if with_z else []
    return [linear(v, call.gate_weight), *z]


def route(call: Call, order: Order, record: list[Iteration] | None = None) -> Tensor:
    """Returns m as [B, T, J, Dm], and fills any `record`. The masked capsules must be 0."""
    U, J, N, mask = call.capsules, call.vote_weight.shape[0], call.capsules.shape[1], call.mask
    assert call.statistics is not None
    present = (U.new_ones((1, N), dtype=torch.bool) if mask is None else mask)[:, None, None]
    alpha, beta = (power_of_count(present, p, U.dtype) for p in (call.alpha_power, call.beta_power))
    votes = project(U[:, :, None], call, call.iterations > 1) if order.makes_votes else []

    m = call.context[:, :, None]  # Until the first gates, all outputs share m, c and rho.
    b = U.new_zeros(1, 1, J, N)
    z: list[Tensor] = []
    for iteration in range(call.iterations):
        centered, _, query_norm = moments(linear(m, call.query_weight, call.query_bias), call.eps)
        q = centered * query_norm
        probes = torch.stack([q, *z], dim=1) if z else q[:, None]  # One pass over U serves both.
        u_dot_q, *u_dot_z = torch.einsum("bptju,biu->bptji", probes, U).unbind(1)
        rho = correlation(u_dot_q, q, call.statistics).tanh()
        if u_dot_z:
            b = torch.addcmul(b, rho, *u_dot_z)
        c = masked_softmax(
            b, None if mask is None else present, 2 if call.softmax_over_outputs else 3
        )
        c = c if iteration else c[:, :, :1]
        w = torch.addcmul(alpha * c if call.alpha_power else c, beta, rho)
        if record is not None:
            record.append(Iteration(*[x.expand(*rho.shape[:2], J, N) for x in (c, rho, w)]))

        with_z = iteration + 1 < call.iterations
        if votes:
            w = w.expand(-1, -1, J, -1)
            gate, *z = [torch.einsum("btji,bijm->btjm", w, x) for x in votes[: 1 + with_z]]
        else:
            gate, *z = project(torch.einsum("btji,biu->btju", w, U), call, with_z)
        m = m * (gate + call.gate_bias)
        if call.keep is not None:
            m = m * call.keep[iteration] * call.keep_scale
    return m.contiguous()
