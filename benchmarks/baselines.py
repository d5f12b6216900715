"""Routing in plain PyTorch, with the default options, and J = 1 where a context guides it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

ITERATIONS, EPS = 3, 1e-6


def centre(x: Tensor) -> tuple[Tensor, Tensor]:
    """x - mean(x) in float32, and its inverse norm."""
    x = x.float()
    centred = x - x.mean(-1, keepdim=True)
    squares = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square()
    return centred, (squares + EPS).rsqrt() * (squares > EPS)


def prepare(U: Tensor, W: Tensor, W_v: Tensor, folded: bool) -> tuple[Tensor, ...]:
    """The capsules' inverse norms, then the two matrices that `step` applies to s."""
    W, gamma = W[0], W.shape[1] ** -0.5
    inverse_norms = centre(U)[1].mT
    return (inverse_norms, W_v @ W, gamma * W.T @ W) if folded else (inverse_norms, W_v, W)


def step(
    context: Tensor,
    U: Tensor,
    W_m: Tensor,
    query_bias: Tensor,
    gate_bias: Tensor,
    prepared: tuple[Tensor, ...],
    folded: bool,
) -> Tensor:
    """The factored algorithm: no votes, no first softmax, no last update of rho and b."""
    inverse_norms, to_gate, W = prepared
    n, dtype = U.shape[1], U.dtype
    m, b, z = context.float(), None, None
    for iteration in range(ITERATIONS):
        centred, query_norm = centre(linear(m.to(dtype), W_m, query_bias))
        q = (centred * query_norm).to(dtype)
        if z is None:
            rho = (q @ U.mT * inverse_norms).tanh()
            w = (1 + rho) / n
        else:  # One pass over U gives both scores.
            score, agreement = (torch.cat([q, z], dim=1) @ U.mT).chunk(2, dim=1)
            rho = (score * inverse_norms).tanh()
            b = rho * agreement if b is None else b + rho * agreement
            w = b.softmax(-1) + rho / n
        s = w.to(dtype) @ U
        v = s if folded else linear(s, W)
        m = m * linear(v, to_gate, gate_bias)
        if iteration + 1 < ITERATIONS:
            z = linear(s, W) if folded else v @ W * W.shape[0] ** -0.5
    return m.to(dtype)[:, :, None]


def factored(folded: bool) -> Callable[..., Tensor]:
    """The baseline, with the weights folded or applied in turn. Nothing is kept between calls."""

    def route(context: Tensor, U: Tensor, *weights: Tensor) -> Tensor:
        W, W_m, W_v, query_bias, gate_bias = weights
        return step(context, U, W_m, query_bias, gate_bias, prepare(U, W, W_v, folded), folded)

    return route


def few_capsules(context: Tensor, U: Tensor, *weights: Tensor) -> Tensor:
    """The weights are applied to each capsule once, and an N x N matrix gives the agreements."""
    W, W_m, W_v, query_bias, gate_bias = weights
    (inverse_norms, to_gate, gram), n, dtype = prepare(U, W, W_v, True), U.shape[1], U.dtype
    gates, pairs = linear(U, to_gate), linear(U, gram) @ U.mT
    m, b, w = context.float(), 0, None
    for _ in range(ITERATIONS):
        centred, query_norm = centre(linear(m.to(dtype), W_m, query_bias))
        rho = ((centred * query_norm).to(dtype) @ U.mT * inverse_norms).tanh()
        if w is None:
            w = ((1 + rho) / n).to(dtype)
        else:
            b = b + rho * (w @ pairs)
            w = (b.softmax(-1) + rho / n).to(dtype)
        m = m * torch.baddbmm(gate_bias, w, gates)
    return m.to(dtype)[:, :, None]


def broadcast(context: Tensor, U: Tensor, *weights: Tensor) -> Tensor:
    """The usual form, with [B, T, N, D] temporaries."""
    W, W_m, W_v, query_bias, gate_bias = weights
    votes, unit_capsules = linear(U, W[0])[:, None], torch.mul(*centre(U)).to(U.dtype)[:, None]

    def correlation(m: Tensor) -> Tensor:
        q = torch.mul(*centre(linear(m, W_m, query_bias))).to(U.dtype)
        return (unit_capsules * q[:, :, None]).sum(-1).tanh()

    m, rho = context, correlation(context)
    b = torch.zeros_like(rho)
    for _ in range(ITERATIONS):
        v = ((b.softmax(-1) + rho / U.shape[1])[..., None] * votes).sum(2)
        m = m * linear(v, W_v, gate_bias)
        rho = correlation(m)
        b = b + rho * (votes * v[:, :, None]).sum(-1) * W.shape[1] ** -0.5
    return m[:, :, None]


def attention(context: Tensor, U: Tensor, *_: Tensor) -> Tensor:
    """Not routing: one head of attention at the same shape, without projections, for scale."""
    return scaled_dot_product_attention(context[:, None], U[:, None], U[:, None]).transpose(1, 2)


def squash(s: Tensor, dim: int = -1) -> Tensor:
    length = torch.linalg.vector_norm(s.float(), dim=dim, keepdim=True)
    return (s * (length / (1 + length.square()))).to(s.dtype)


def agreement_by_products(votes: Tensor) -> Tensor:
    """Routing by agreement as batched products, after one transposition. No first softmax."""
    votes = votes.transpose(1, 2).contiguous()  # [B, J, I, D]
    v, b = squash(votes.sum(2, keepdim=True) / votes.shape[1]), 0
    for _ in range(ITERATIONS - 1):
        b = b + (v @ votes.mT).float()
        v = squash(b.softmax(1).to(votes.dtype) @ votes)
    return v[:, :, 0]


def agreement_by_sums(votes: Tensor) -> Tensor:
    """The same as broadcast products and sums, which a compiler can fuse."""
    v, b = squash(votes.sum(1, keepdim=True) / votes.shape[2]), 0
    for _ in range(ITERATIONS - 1):
        b = b + (votes * v).sum(-1, keepdim=True, dtype=torch.float32)
        v = squash((b.softmax(2).to(votes.dtype) * votes).sum(1, keepdim=True))
    return v[:, 0]


def agreement_samples_last(votes: Tensor) -> Tensor:
    """The same with the samples on the last axis, which suits many narrow problems."""
    votes = votes.permute(1, 2, 3, 0).contiguous()  # [I, J, D, B]
    v, b = squash(votes.sum(0) / votes.shape[1], 1), 0
    for _ in range(ITERATIONS - 1):
        b = b + (votes * v).sum(2, keepdim=True, dtype=torch.float32)
        v = squash((b.softmax(1).to(votes.dtype) * votes).sum(0), 1)
    return v.permute(2, 0, 1)


def layer_by_votes(route: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """A capsule layer as most code has it: `einsum` makes the votes, which are then routed."""

    def layer(U: Tensor, W: Tensor) -> Tensor:
        return route(torch.einsum("ijdk,bik->bijd" if W.dim() == 4 else "jdk,bik->bijd", W, U))

    return layer


def _loop(weighted_sum: Callable, agreement: Callable, first: Tensor, b: Tensor | int) -> Tensor:
    """From the first s. Logits are [B, J, I]."""
    v = squash(first)
    for _ in range(ITERATIONS - 1):
        b = b + agreement(v).float()
        v = squash(weighted_sum(b.softmax(1).to(v.dtype)))
    return v


def layer_without_votes(U: Tensor, W: Tensor, logits: Tensor | None = None) -> Tensor:
    """s_j = W_j (c_j U) and b_j = U (W_j^T v_j), and the like for a matrix for each pair."""
    if W.dim() == 4:
        return _loop(
            lambda c: torch.einsum("bjik,ijdk->bjd", c[..., None] * U[:, None], W),
            lambda v: (torch.einsum("bjd,ijdk->bjik", v, W) * U[:, None]).sum(-1),
            torch.einsum("bik,ijdk->bjd", U, W) / W.shape[1],
            0,
        )
    if logits is None:
        return _loop(
            lambda c: torch.einsum("bjk,jdk->bjd", c @ U, W),
            lambda v: torch.einsum("bjd,jdk->bjk", v, W) @ U.mT,
            torch.einsum("bk,jdk->bjd", U.sum(1), W) / len(W),
            0,
        )
    first = linear(logits.mT.softmax(1) @ U, W[0])
    return _loop(lambda c: linear(c @ U, W[0]), lambda v: v @ W[0] @ U.mT, first, logits.mT)


def one_matrix_by_votes(U: Tensor, W: Tensor, logits: Tensor) -> Tensor:
    """MIND: one vote for each input, which all outputs share."""
    votes = linear(U, W[0])
    return _loop(
        lambda c: c @ votes, lambda v: v @ votes.mT, logits.mT.softmax(1) @ votes, logits.mT
    )
