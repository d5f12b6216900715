"""Routing by agreement. One program takes a sample through all iterations, a pass for each.

The logits are never stored, since with a_j the sum of the earlier v_j,

    b_ij = initial_ij + vote_ij . a_j

A tile of votes is [INPUTS, OUTPUTS, WIDTH], and what has no `i` is [OUTPUTS, WIDTH].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import LOWEST, is_present, load_tile, rounded, store_tile

UNSPECIALISED = ["logit_stride", "count", "J", "iterations"]


@triton.jit
def load_votes(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor, sample: tensor,
    i: tensor, j: tensor, d: tensor, logit_stride: tensor, sample_stride: tensor,
    input_stride: tensor, output_stride: tensor, count: tensor, J: tensor, D: tensor,
) -> tuple[tensor, ...]:  # fmt: skip
    """The votes, 0 where there are none; their initial logits, -inf there; and the inputs' weights.

    An absent output comes as initial logits of -inf.
    """
    present = is_present(mask, sample, i, count)
    live = present[:, None] & (j < J)[None, :]
    starts = i[:, None] * input_stride + j.to(tl.int64)[None, :] * output_stride
    inside = live[:, :, None] & (d < D)[None, None, :]
    votes += sample * sample_stride
    tile = tl.load(votes + starts[:, :, None] + d[None, None, :], mask=inside, other=0.0)
    tile, weights = tile.to(tl.float32), 1.0
    if initial is None:
        logits = tl.where(live, 0.0, float("-inf"))
    else:
        pairs = sample * logit_stride + i[:, None] * J + j[None, :]
        logits = tl.load(initial + pairs, mask=live, other=float("-inf"))
        tile = tl.where((logits == float("-inf"))[:, :, None], 0.0, tile)
    if input_weights is not None:
        weights = tl.load(input_weights + sample * count + i, mask=present, other=0.0)[:, None]
    return tile, logits, weights


@triton.jit
def coupling(b: tensor, top: tensor, total: tensor, OVER_OUTPUTS: constexpr) -> tensor:
    """c = softmax(b): over outputs, or over inputs given each output's top and sum."""
    if OVER_OUTPUTS:
        powers = tl.exp(b - tl.maximum(tl.max(b, 1), LOWEST)[:, None])
        c = powers / tl.maximum(tl.sum(powers, 1), 1.0)[:, None]
    else:
        c = tl.exp(b - top[None, :]) / tl.maximum(total, 1.0)[None, :]
    return c


@triton.jit
def squash(s: tensor, k: tensor) -> tensor:
    squares = tl.sum(s * s, 1)
    return s * (tl.sqrt(squares) / (k + squares))[:, None]


@triton.jit
def squash_backward(s: tensor, d_v: tensor, k: tensor) -> tensor:
    squares = tl.sum(s * s, 1)
    length, inverse = tl.sqrt(squares), 1 / (k + squares)
    along_s = tl.sum(s * d_v, 1) / tl.where(length > 0, length, 1.0) * inverse
    return (length * inverse)[:, None] * d_v + (along_s * (k - squares) * inverse)[:, None] * s


@triton.jit
def load_step(
    pooled: tensor, probes: tensor, normalisers: tensor, rows: tensor, live: tensor, d: tensor,
    D: tensor,
) -> tuple[tensor, ...]:  # fmt: skip
    """One iteration's s, a, top and sum."""
    s, a = load_tile(pooled, rows * D, live, d, D), load_tile(probes, rows * D, live, d, D)
    top = tl.load(normalisers + 2 * rows, mask=live, other=0.0)
    return s, a, top, tl.load(normalisers + 2 * rows + 1, mask=live, other=0.0)


@triton.jit
def coupling_backward(
    tile: tensor, logits: tensor, weights: tensor, s: tensor, a: tensor, top: tensor,
    total: tensor, d_s: tensor, OVER_OUTPUTS: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """The weighted c; d_b = c (d_c - sum(c d_c)), where over inputs that sum is s . d_s; and the
    gradient of the inputs' weights."""
    c = coupling(logits + tl.sum(tile * a[None], 2), top, total, OVER_OUTPUTS)
    d_c = tl.sum(tile * d_s[None], 2)
    d_weights = tl.sum(c * d_c, 1)
    if OVER_OUTPUTS:
        d_b = c * weights * (d_c - d_weights[:, None])
    else:
        d_b = c * (weights * d_c - tl.sum(s * d_s, 1)[None, :])
    return c * weights, d_b, d_weights


@triton.jit(do_not_specialize=UNSPECIALISED)
def agree(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalisers: tensor, out: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, k: tensor, SQUASH_OUTPUT: constexpr,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:  # fmt: skip
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    a = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    s = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    for r in range(iterations):
        top, total = tl.full((OUTPUTS,), LOWEST, tl.float32), tl.zeros((OUTPUTS,), tl.float32)
        sums = tl.zeros((INPUTS, OUTPUTS, WIDTH), tl.float32)  # Threads add them up only once.
        for start in range(0, count, INPUTS):
            tile, logits, weights = load_votes(
                votes, initial, input_weights, mask, sample,
                start + tl.arange(0, INPUTS).to(tl.int64), j, d,
                logit_stride, sample_stride, input_stride, output_stride, count, J, D,
            )  # fmt: skip
            b = logits + tl.sum(tile * a[None], 2)
            if OVER_OUTPUTS:
                sums += (coupling(b, top, total, True) * weights)[:, :, None] * tile
            else:  # a running softmax
                new_top = tl.maximum(top, tl.max(b, 0))
                shrink, powers = tl.exp(top - new_top), tl.exp(b - new_top[None, :])
                sums = sums * shrink[None, :, None] + (powers * weights)[:, :, None] * tile
                top, total = new_top, total * shrink + tl.sum(powers, 0)
        s = tl.sum(sums, 0) / tl.maximum(total, 1.0)[:, None]
        rows = (sample * iterations + r) * J + j
        store_tile(pooled, rows * D, j < J, d, D, s)
        store_tile(probes, rows * D, j < J, d, D, a)
        tl.store(normalisers + 2 * rows, top, mask=j < J)
        tl.store(normalisers + 2 * rows + 1, total, mask=j < J)
        a += squash(s, k)
    if SQUASH_OUTPUT:
        s = squash(s, k)
    store_tile(out, (sample * J + j) * D, j < J, d, D, s)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "first"])
def agree_backward(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalisers: tensor, d_out: tensor, d_pooled: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, first: tensor, k: tensor,
    SQUASH_OUTPUT: constexpr,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:  # fmt: skip
    """Each d_s, from the last iteration back to `first`."""
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    rows = (sample * iterations + iterations - 1) * J + j
    d_s = load_tile(d_out, (sample * J + j) * D, j < J, d, D).to(tl.float32)
    if SQUASH_OUTPUT:
        d_s = squash_backward(load_tile(pooled, rows * D, j < J, d, D), d_s, k)
    store_tile(d_pooled, rows * D, j < J, d, D, d_s)
    # Every later a holds an iteration's v, so d_v is the sum of the later d_a.
    d_v = tl.zeros((INPUTS, OUTPUTS, WIDTH), tl.float32)
    for _ in range(first + 1, iterations):
        s, a, top, total = load_step(pooled, probes, normalisers, rows, j < J, d, D)
        for start in range(0, count, INPUTS):
            tile, logits, weights = load_votes(
                votes, initial, input_weights, mask, sample,
                start + tl.arange(0, INPUTS).to(tl.int64), j, d,
                logit_stride, sample_stride, input_stride, output_stride, count, J, D,
            )  # fmt: skip
            d_b = coupling_backward(tile, logits, weights, s, a, top, total, d_s, OVER_OUTPUTS)[1]
            d_v += d_b[:, :, None] * tile
        rows -= J
        d_s = squash_backward(load_tile(pooled, rows * D, j < J, d, D), tl.sum(d_v, 0), k)
        store_tile(d_pooled, rows * D, j < J, d, D, d_s)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "first"])
def vote_gradient(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalisers: tensor, d_pooled: tensor,
    d_votes: tensor, d_logits: tensor, d_input_weights: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, first: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:  # fmt: skip
    """d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, for one tile."""
    tiles, j, d = tl.cdiv(count, INPUTS), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0) % tiles * INPUTS + tl.arange(0, INPUTS)).to(tl.int64)
    tile, logits, weights = load_votes(
        votes, initial, input_weights, mask, sample, i, j, d,
        logit_stride, sample_stride, input_stride, output_stride, count, J, D,
    )  # fmt: skip
    d_tile, d_initial = tl.zeros(tile.shape, tl.float32), tl.zeros(logits.shape, tl.float32)
    d_weights = tl.zeros((INPUTS,), tl.float32)
    for r in range(first, iterations):
        rows = (sample * iterations + r) * J + j
        s, a, top, total = load_step(pooled, probes, normalisers, rows, j < J, d, D)
        d_s = load_tile(d_pooled, rows * D, j < J, d, D)
        c, d_b, d_w = coupling_backward(tile, logits, weights, s, a, top, total, d_s, OVER_OUTPUTS)
        # The first iteration with a gradient has a = 0, or else its agreements are detached.
        d_tile += c[:, :, None] * d_s[None] + tl.where(r > first, d_b, 0.0)[:, :, None] * a[None]
        d_initial += d_b
        d_weights += d_w
    pairs, live = (
        (sample * count + i)[:, None] * J + j[None, :],
        (i < count)[:, None] & (j < J)[None, :],
    )
    inside = live[:, :, None] & (d < D)[None, None, :]
    d_tile = rounded(d_tile, d_votes.dtype.element_ty)
    tl.store(d_votes + pairs[:, :, None] * D + d[None, None, :], d_tile, mask=inside)
    if d_logits is not None:
        tl.store(d_logits + pairs, d_initial, mask=live)
    if d_input_weights is not None:
        tl.store(d_input_weights + sample * count + i, d_weights, mask=i < count)
