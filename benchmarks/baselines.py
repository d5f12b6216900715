"""Routing in plain PyTorch, with the default options. R is the number of iterations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv2d, linear, scaled_dot_product_attention

ITERATIONS, EPS = 3, 1e-6


def centre(x: Tensor) -> tuple[Tensor, Tensor]:
    """x - mean(x) in float32, and its inverse norm."""
    x = x.float()
    centred = x - x.mean(-1, keepdim=True)
    squares = torch.linalg.vector_norm(centred, dim=-1, keepdim=True).square()
    return centred, (squares + EPS).rsqrt() * (squares > EPS)


def matrices(W: Tensor, W_v: Tensor, folded: bool, R: int = ITERATIONS) -> tuple[Tensor, Tensor]:
    """The two that `step` applies to s."""
    if not folded:
        return W_v, W
    W = W if len(W) > 1 else W[0]
    return W_v @ W, W.shape[-2] ** -0.5 * W.mT @ W if R > 1 else W


def prepare(
    U: Tensor, W: Tensor, W_v: Tensor, folded: bool, R: int = ITERATIONS
) -> tuple[Tensor, ...]:
    """The capsules' inverse norms, then the matrices."""
    return centre(U)[1].mT, *matrices(W, W_v, folded, R)


def each_output(x: Tensor, W: Tensor, T: int) -> Tensor:
    """W_j x, as [B, T J, .], for J rows of each token or for one that its outputs share."""
    if W.dim() == 2 or len(W) == 1:
        return linear(x, W.squeeze(0) if W.dim() == 3 else W)
    if x.shape[1] == T:
        return linear(x, W.flatten(0, 1)).view(len(x), -1, W.shape[1])
    return torch.einsum("btju,jvu->btjv", x.unflatten(1, (T, -1)), W).flatten(1, 2)


def gated(m: Tensor, gate: Tensor) -> Tensor:
    """The context is repeated for the J outputs only now."""
    if m.shape == gate.shape:
        return m * gate
    return (m[:, :, None] * gate.unflatten(1, (m.shape[1], -1))).flatten(1, 2)


def step(
    context: Tensor, U: Tensor, W_m: Tensor, query_bias: Tensor, gate_bias: Tensor,
    prepared: tuple[Tensor, ...], folded: bool, R: int = ITERATIONS,
) -> Tensor:  # fmt: skip
    """The factored algorithm: no votes, no first softmax, no last update of rho and b."""
    inverse_norms, to_gate, W = prepared
    n, T, dtype = U.shape[1], context.shape[1], U.dtype
    m, b, z = context.float(), None, None
    for iteration in range(R):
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
        v = s if folded else each_output(s, W, T)
        is_one = to_gate.dim() == 2
        m = gated(
            m, linear(v, to_gate, gate_bias) if is_one else each_output(v, to_gate, T) + gate_bias
        )
        if iteration + 1 < R:
            z = each_output(s, W, T) if folded else each_output(v, W.mT, T) * W.shape[1] ** -0.5
    return m.to(dtype).unflatten(1, (T, -1))


def factored(folded: bool) -> Callable[..., Tensor]:
    """The baseline, with the weights folded or applied in turn. Nothing is kept between calls."""

    def route(context: Tensor, U: Tensor, *weights: Tensor, R: int = ITERATIONS) -> Tensor:
        W, W_m, W_v, query_bias, gate_bias = weights
        prepared = prepare(U, W, W_v, folded, R)
        return step(context, U, W_m, query_bias, gate_bias, prepared, folded, R)

    return route


def project(U: Tensor, to_gate: Tensor, gram: Tensor, R: int) -> tuple[Tensor, ...]:
    """For J = 1: the inverse norms, each capsule's gate, and an N x N matrix for the agreements."""
    return centre(U)[1].mT, linear(U, to_gate), linear(U, gram) @ U.mT if R > 1 else U


def step_over_few(
    context: Tensor, U: Tensor, W_m: Tensor, query_bias: Tensor, gate_bias: Tensor,
    projected: tuple[Tensor, ...], R: int,
) -> Tensor:  # fmt: skip
    (inverse_norms, gates, pairs), n, dtype = projected, U.shape[1], U.dtype
    m, b, w = context.float(), 0, None
    for _ in range(R):
        centred, query_norm = centre(linear(m.to(dtype), W_m, query_bias))
        rho = ((centred * query_norm).to(dtype) @ U.mT * inverse_norms).tanh()
        if w is None:
            w = ((1 + rho) / n).to(dtype)
        else:
            b = b + rho * (w @ pairs)
            w = (b.softmax(-1) + rho / n).to(dtype)
        m = m * torch.baddbmm(gate_bias, w, gates)
    return m.to(dtype)[:, :, None]


def few_capsules(context: Tensor, U: Tensor, *weights: Tensor, R: int = ITERATIONS) -> Tensor:
    """The weights are applied to each capsule once."""
    W, W_m, W_v, query_bias, gate_bias = weights
    projected = project(U, *matrices(W, W_v, True, R), R)
    return step_over_few(context, U, W_m, query_bias, gate_bias, projected, R)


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


def agreement_by_products(votes: Tensor, R: int = ITERATIONS) -> Tensor:
    """Routing by agreement as batched products, after one transposition. No first softmax."""
    votes = votes.transpose(1, 2)  # [B, J, I, D]
    votes = votes.contiguous() if R > 1 else votes
    v, b = squash(votes.sum(2, keepdim=True) / votes.shape[1]), 0
    for _ in range(R - 1):
        b = b + (v @ votes.mT).float()
        v = squash(b.softmax(1).to(votes.dtype) @ votes)
    return v[:, :, 0]


def agreement_by_sums(votes: Tensor, R: int = ITERATIONS) -> Tensor:
    """The same as broadcast products and sums, which a compiler can fuse."""
    v, b = squash(votes.sum(1, keepdim=True) / votes.shape[2]), 0
    for _ in range(R - 1):
        b = b + (votes * v).sum(-1, keepdim=True, dtype=torch.float32)
        v = squash((b.softmax(2).to(votes.dtype) * votes).sum(1, keepdim=True))
    return v[:, 0]


def agreement_samples_last(votes: Tensor, R: int = ITERATIONS) -> Tensor:
    """The same with the samples on the last axis, which suits many narrow problems."""
    return agreement_places_last(votes.permute(1, 2, 3, 0).contiguous()[None], R)[0].permute(
        2, 0, 1
    )


def agreement_places_last(votes: Tensor, R: int = ITERATIONS) -> Tensor:
    """From [B, I, J, D, places] to [B, J, D, places]."""

    def squashed(s: Tensor) -> Tensor:  # A norm over an inner axis is many times slower.
        squares = s.float().square().sum(3, keepdim=True)
        return (s * (squares.sqrt() / (1 + squares))).to(s.dtype)

    v, b = squashed(votes.sum(1, keepdim=True) / votes.shape[2]), 0
    for _ in range(R - 1):
        b = b + (votes * v).sum(3, keepdim=True, dtype=torch.float32)
        v = squashed((b.softmax(2).to(votes.dtype) * votes).sum(1, keepdim=True))
    return v[:, 0]


def conv_layer(J: int, route: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """With the channels last for a `route` of [samples, I, J, D], and else with them first."""

    def layer(U: Tensor, W: Tensor, R: int = ITERATIONS) -> Tensor:
        (B, count, _, *places), x = U.shape, U.flatten(0, 1)
        layout = torch.channels_last if route else torch.contiguous_format
        votes = conv2d(x.contiguous(memory_format=layout), W, padding=W.shape[-1] // 2)
        votes = votes.view(B, count, J, len(W) // J, -1)
        if route is None:
            return agreement_places_last(votes, R).unflatten(3, places)
        v = route(votes.movedim(4, 1).flatten(0, 1), R)
        return v.unflatten(0, (B, *places)).movedim((3, 4), (1, 2))

    return layer


def layer_by_votes(route: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A capsule layer as most code has it: `einsum` makes the votes, which are then routed."""

    def layer(U: Tensor, W: Tensor, R: int = ITERATIONS) -> Tensor:
        return route(torch.einsum("ijdk,bik->bijd" if W.dim() == 4 else "jdk,bik->bijd", W, U), R)

    return layer


def _loop(
    weighted_sum: Callable, agreement: Callable, first: Tensor, b: Tensor | int, R: int
) -> Tensor:
    """From the first s. Logits are [B, J, I]."""
    v = squash(first)
    for _ in range(R - 1):
        b = b + agreement(v).float()
        v = squash(weighted_sum(b.softmax(1).to(v.dtype)))
    return v


def layer_without_votes(
    U: Tensor, W: Tensor, logits: Tensor | None = None, R: int = ITERATIONS
) -> Tensor:
    """s_j = W_j (c_j U) and b_j = U (W_j^T v_j), and the like for a matrix for each pair."""
    if W.dim() == 4:
        return _loop(
            lambda c: torch.einsum("bjik,ijdk->bjd", c[..., None] * U[:, None], W),
            lambda v: (torch.einsum("bjd,ijdk->bjik", v, W) * U[:, None]).sum(-1),
            torch.einsum("bik,ijdk->bjd", U, W) / W.shape[1],
            0,
            R,
        )
    if logits is None:
        return _loop(
            lambda c: torch.einsum("bjk,jdk->bjd", c @ U, W),
            lambda v: torch.einsum("bjd,jdk->bjk", v, W) @ U.mT,
            torch.einsum("bk,jdk->bjd", U.sum(1), W) / len(W),
            0,
            R,
        )
    first = linear(logits.mT.softmax(1) @ U, W[0])
    return _loop(lambda c: linear(c @ U, W[0]), lambda v: v @ W[0] @ U.mT, first, logits.mT, R)


def one_matrix_by_votes(U: Tensor, W: Tensor, logits: Tensor, R: int = ITERATIONS) -> Tensor:
    """MIND: one vote for each input, which all outputs share."""
    votes = linear(U, W[0])
    return _loop(
        lambda c: c @ votes, lambda v: v @ votes.mT, logits.mT.softmax(1) @ votes, logits.mT, R
    )
