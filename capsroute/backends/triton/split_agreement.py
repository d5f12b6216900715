"""Routing by agreement with a sample's inputs shared among programs: two launches an iteration.

`pass_over_votes` sums one span of the inputs, and a `combine` kernel adds the spans in order.
Backward stores c and d_b, each 1 / D of the votes, so the votes' gradient is an outer product
that reads no votes. The tape and the shapes of the tiles are those of agreement.py.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.agreement import (
    coupling,
    coupling_backward,
    load_step,
    load_votes,
    squash,
    squash_backward,
)
from capsroute.backends.triton.tiles import LOWEST, is_present, load_tile, my_span, store_tile

MOST_SPANS = constexpr(32)
# Where these start depends on B and I, which must not cost a compilation.
ANY_SLOT = {"do_not_specialize_on_alignment": ["couplings", "d_logits", "d_input_weights"]}

# fmt: off


@triton.jit(do_not_specialize=["logit_stride", "count", "J", "iterations", "r"], **ANY_SLOT)
def pass_over_votes(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalisers: tensor,
    d_pooled: tensor, couplings: tensor, d_logits: tensor, d_input_weights: tensor,
    shares: tensor, span_scalars: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:
    """A span's sum of c_ij vote_ij. Given d_pooled: of d_b_ij vote_ij, and it stores c and d_b."""
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    rows, live = (sample * iterations + r) * J + j, j < J
    if d_pooled is None:
        a = load_tile(probes, rows * D, live & (r > 0), d, D)
        top, total = tl.full((OUTPUTS,), LOWEST, tl.float32), tl.zeros((OUTPUTS,), tl.float32)
    else:
        s, a, top, total = load_step(pooled, probes, normalisers, rows, live, d, D)
        d_s = load_tile(d_pooled, rows * D, live, d, D)
    begin, end = my_span(count, INPUTS)
    sums = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    for start in range(begin, end, INPUTS):
        i = start + tl.arange(0, INPUTS).to(tl.int64)
        tile, logits, weights = load_votes(
            votes, initial, input_weights, mask, sample, i, j, d,
            logit_stride, sample_stride, input_stride, output_stride, count, J, D,
        )
        if d_pooled is not None:
            c, factors, d_weights = coupling_backward(
                tile, logits, weights, s, a, top, total, d_s, OVER_OUTPUTS
            )
            store_tile(couplings, (sample * J + j) * count, live, i, count, tl.trans(c))
            store_tile(d_logits, (sample * J + j) * count, live, i, count, tl.trans(factors))
            if d_input_weights is not None:
                tl.store(d_input_weights + sample * count + i, d_weights, mask=i < count)
        elif OVER_OUTPUTS:
            factors = coupling(logits + tl.sum(tile * a[None], 2), top, total, True) * weights
        else:  # a running softmax
            b = logits + tl.sum(tile * a[None], 2)
            new_top = tl.maximum(top, tl.max(b, 0))
            shrink, powers = tl.exp(top - new_top), tl.exp(b - new_top[None, :])
            top, total, sums = new_top, total * shrink + tl.sum(powers, 0), sums * shrink[:, None]
            factors = powers * weights
        sums += tl.sum(factors[:, :, None] * tile, 0)
    mine = (sample * J + j) * tl.num_programs(1) + tl.program_id(1)
    store_tile(shares, mine * D, live, d, D, sums)
    if span_scalars is not None:
        tl.store(span_scalars + 2 * mine, top, mask=live)
        tl.store(span_scalars + 2 * mine + 1, total, mask=live)


@triton.jit(do_not_specialize=["spans", "J", "iterations", "r"])
def combine_votes(
    shares: tensor, span_scalars: tensor, pooled: tensor, probes: tensor, normalisers: tensor,
    out: tensor, spans: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor, k: tensor,
    SQUASH_OUTPUT: constexpr, WIDTH: constexpr,
) -> None:
    """One (sample, j): s from its spans, and then a += squash(s), or the result.

    Without `out` it stops at the sum, which shared weights have yet to multiply.
    """
    pair, d = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WIDTH)
    row, live = (pair // J * iterations + r) * J + pair % J, pair >= 0
    each = tl.arange(0, MOST_SPANS)
    mine = pair * spans + each
    parts, top, total = load_tile(shares, mine * D, each < spans, d, D), 0.0, 0.0
    if span_scalars is not None:
        tops = tl.load(span_scalars + 2 * mine, mask=each < spans, other=LOWEST)
        totals = tl.load(span_scalars + 2 * mine + 1, mask=each < spans, other=0.0)
        top = tl.max(tops, 0)
        shrink = tl.exp(tops - top)
        total = tl.sum(totals * shrink, 0)
        parts *= (shrink / tl.maximum(total, 1.0))[:, None]
    s = tl.sum(parts, 0)[None, :]
    store_tile(pooled, row * D, live, d, D, s)
    tl.store(normalisers + 2 * row, top)
    tl.store(normalisers + 2 * row + 1, total)
    store_tile(probes, row * D, live & (r == 0), d, D, tl.zeros_like(s))
    if out is not None:
        a, v = load_tile(probes, row * D, live & (r > 0), d, D), squash(s, k)
        store_tile(probes, (row + J) * D, live & (r + 1 < iterations), d, D, a + v)
        store_tile(out, pair * D, live & (r + 1 == iterations), d, D, v if SQUASH_OUTPUT else s)


@triton.jit(do_not_specialize=["spans", "J", "iterations", "r"])
def combine_votes_backward(
    shares: tensor, later_d_v: tensor, d_v: tensor, pooled: tensor, d_pooled: tensor,
    spans: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor, k: tensor,
    SQUASHED: constexpr, WIDTH: constexpr,
) -> None:
    """One (sample, j): iteration r's d_s. Every later a holds its v, so d_v is the sum of d_a."""
    pair, d = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WIDTH)
    row, live = (pair // J * iterations + r) * J + pair % J, pair >= 0
    each = tl.arange(0, MOST_SPANS)
    parts = load_tile(shares, (pair * spans + each) * D, each < spans, d, D)
    total = tl.sum(parts.to(tl.float32), 0)[None, :]
    if later_d_v is not None:
        total += load_tile(later_d_v, pair * D, live, d, D)
    if d_v is not None:
        store_tile(d_v, pair * D, live, d, D, total)
    if SQUASHED:
        total = squash_backward(load_tile(pooled, row * D, live, d, D), total, k)
    store_tile(d_pooled, row * D, live, d, D, total)


@triton.jit(do_not_specialize=["B", "count", "J", "iterations", "first"])
def vote_outer_product(
    mask: tensor, probes: tensor, d_pooled: tensor, couplings: tensor, d_logits: tensor,
    d_votes: tensor, B: tensor, count: tensor, J: tensor, D: tensor, iterations: tensor,
    first: tensor, INPUTS: constexpr, WIDTH: constexpr, UNIFORM: constexpr,
) -> None:
    """d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, for some i and one j.

    The first iteration with a gradient has a = 0, or else its agreements are detached. If UNIFORM,
    its c is 1 / J and was not stored.
    """
    tiles, d = tl.cdiv(count, INPUTS), tl.arange(0, WIDTH)
    j, sample = tl.program_id(0) % J, (tl.program_id(0) // J // tiles).to(tl.int64)
    i = tl.program_id(0) // J % tiles * INPUTS + tl.arange(0, INPUTS)
    pairs, slot = (sample * J + j) * count + i, B.to(tl.int64) * count * J
    vector = ((sample * iterations + first) * J + j) * D + d
    if UNIFORM:
        c = tl.where(is_present(mask, sample, i, count), 1 / J, 0.0)
        pairs -= slot
    else:
        c = tl.load(couplings + pairs, mask=i < count, other=0.0).to(tl.float32)
    d_tile = c[:, None] * tl.load(d_pooled + vector, mask=d < D, other=0.0)[None, :]
    for _ in range(first + 1, iterations):
        pairs, vector = pairs + slot, vector + J * D
        c = tl.load(couplings + pairs, mask=i < count, other=0.0).to(tl.float32)
        d_b = tl.load(d_logits + pairs, mask=i < count, other=0.0).to(tl.float32)
        d_tile += c[:, None] * tl.load(d_pooled + vector, mask=d < D, other=0.0)[None, :]
        d_tile += d_b[:, None] * tl.load(probes + vector, mask=d < D, other=0.0)[None, :]
    store_tile(d_votes, ((sample * count + i) * J + j) * D, i < count, d, D, d_tile)
