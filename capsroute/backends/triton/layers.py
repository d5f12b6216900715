"""Capsule layers that never store their votes. The loop around them is that of split_agreement.py.

With shared weights, its passes take the capsules for votes, and `through_weights` comes between:

    p_j = c_j U        s_j = W_j p_j        q_j = W_j^T a_j        b_j = initial_j + U q_j

With a matrix for each pair, a tile of SAMPLES makes one input's votes at a time, in registers, as
[SAMPLES, OUTPUTS, WIDTH]. TERMS holds a capsule's K features.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.agreement import squash, squash_backward
from capsroute.backends.triton.split_agreement import ANY_SLOT
from capsroute.backends.triton.tiles import LOWEST, add_product, load_tile, my_span, store_tile

ANY_SIZE = ["sample_stride", "B", "count", "J", "iterations"]

# fmt: off


@triton.jit
def to_votes(
    x: tensor, starts: tensor, live: tensor, W: tensor, d: tensor, D: tensor, K: tensor,
    CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """W x, for some rows of x."""
    total = tl.zeros((starts.shape[0], d.shape[0]), tl.float32)
    for first in range(0, K, CHUNK):
        k = first + tl.arange(0, CHUNK)
        columns = tl.trans(load_tile(W, d * K, d < D, k, K))
        total = add_product(total, load_tile(x, starts, live, k, K), columns, PRECISION)
    return total


@triton.jit
def to_capsules(
    y: tensor, x: tensor, starts: tensor, live: tensor, W: tensor, d: tensor, D: tensor, K: tensor,
    CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """Stores W^T y in some rows of x."""
    for first in range(0, K, CHUNK):
        k, zeros = first + tl.arange(0, CHUNK), tl.zeros((y.shape[0], CHUNK), tl.float32)
        product = add_product(zeros, y, load_tile(W, d * K, d < D, k, K), PRECISION)
        store_tile(x, starts, live, k, K, product)


@triton.jit(do_not_specialize=["B", "J", "iterations", "r"])
def through_weights(
    W: tensor, pooled: tensor, probes: tensor, sums: tensor, earlier: tensor, out: tensor,
    weight_stride: tensor, B: tensor, J: tensor, D: tensor, K: tensor, iterations: tensor,
    r: tensor, k: tensor, SQUASH_OUTPUT: constexpr,
    SAMPLES: constexpr, WIDTH: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """For one j: s = W p, and then a += squash(s) and q = W^T a, or the result."""
    sample, j = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES), tl.program_id(1)
    rows, live, d = (sample * iterations + r) * J + j, sample < B, tl.arange(0, WIDTH)
    W += j * weight_stride
    s = to_votes(pooled, rows * K, live, W, d, D, K, CHUNK, PRECISION)
    store_tile(sums, rows * D, live, d, D, s)
    store_tile(earlier, rows * D, live & (r == 0), d, D, tl.zeros_like(s))
    if r + 1 < iterations:
        a = load_tile(earlier, rows * D, live & (r > 0), d, D) + squash(s, k)
        store_tile(earlier, (rows + J) * D, live, d, D, a)
        to_capsules(a, probes, (rows + J) * K, live, W, d, D, K, CHUNK, PRECISION)
    else:
        store_tile(out, (sample * J + j) * D, live, d, D, squash(s, k) if SQUASH_OUTPUT else s)


@triton.jit(do_not_specialize=["B", "J", "iterations", "r"])
def through_weights_backward(
    W: tensor, sums: tensor, d_out: tensor, d_probes: tensor, later_d_v: tensor, d_v: tensor,
    d_sums: tensor, d_pooled: tensor,
    weight_stride: tensor, B: tensor, J: tensor, D: tensor, K: tensor, iterations: tensor,
    r: tensor, k: tensor, SQUASHED: constexpr,
    SAMPLES: constexpr, WIDTH: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """For one j: d_v is d_out, or the sum of the later d_a = W d_q. Then d_s, and d_p = W^T d_s."""
    sample, j = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES), tl.program_id(1)
    rows, live, d = (sample * iterations + r) * J + j, sample < B, tl.arange(0, WIDTH)
    pairs = sample * J + j
    W += j * weight_stride
    if d_out is None:
        total = to_votes(d_probes, pairs * K, live, W, d, D, K, CHUNK, PRECISION)
        if later_d_v is not None:
            total += load_tile(later_d_v, pairs * D, live, d, D)
        store_tile(d_v, pairs * D, live, d, D, total)
    else:
        total = load_tile(d_out, pairs * D, live, d, D).to(tl.float32)
    if SQUASHED:
        total = squash_backward(load_tile(sums, rows * D, live, d, D), total, k)
    store_tile(d_sums, rows * D, live, d, D, total)
    to_capsules(total, d_pooled, rows * K, live, W, d, D, K, CHUNK, PRECISION)


@triton.jit
def load_rows(x: tensor, rows: tensor, live: tensor, D: tensor, WIDTH: constexpr) -> tensor:
    """[SAMPLES, OUTPUTS, WIDTH], from rows [SAMPLES, OUTPUTS] of D numbers."""
    d = tl.arange(0, WIDTH)[None, None, :]
    return tl.load(x + rows[:, :, None] * D + d, mask=live[:, :, None] & (d < D), other=0.0)


@triton.jit
def matrices_of(
    i: tensor, J: tensor, D: tensor, K: tensor, OUTPUTS: constexpr, WIDTH: constexpr
) -> tuple[tensor, tensor]:
    """Where each (j, d) row of input i's matrices starts, and which of them exist."""
    places = tl.arange(0, OUTPUTS * WIDTH)
    j, d = places // WIDTH, places % WIDTH
    return ((i.to(tl.int64) * J + j) * D + d) * K, (j < J) & (d < D)


@triton.jit
def has_input(mask: tensor, sample: tensor, i: tensor, B: tensor, count: tensor) -> tensor:
    present = sample < B
    if mask is not None:
        present = present & (tl.load(mask + sample * count + i, mask=present, other=0) != 0)
    return present


@triton.jit(do_not_specialize=[*ANY_SIZE, "logit_stride", "r"], **ANY_SLOT)
def pass_over_pairs(
    U: tensor, initial: tensor, input_weights: tensor, mask: tensor, W: tensor,
    pooled: tensor, probes: tensor, normalisers: tensor,
    d_pooled: tensor, couplings: tensor, d_logits: tensor, d_input_weights: tensor,
    shares: tensor, span_scalars: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor,
    B: tensor, count: tensor, J: tensor, D: constexpr, K: constexpr, iterations: tensor, r: tensor,
    SAMPLES: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, TERMS: constexpr,
    OVER_OUTPUTS: constexpr, PRECISION: constexpr,
) -> None:
    """As `pass_over_votes`. It stores c and d_b as [I, B, J]."""
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    j, k = tl.arange(0, OUTPUTS)[None, :], tl.arange(0, TERMS)
    rows, live = (sample[:, None] * iterations + r) * J + j, (sample < B)[:, None] & (j < J)
    a = load_rows(probes, rows, live & (r > 0), D, WIDTH)
    if d_pooled is None:
        top, total = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
    else:
        top = tl.load(normalisers + 2 * rows, mask=live, other=0.0)
        total = tl.load(normalisers + 2 * rows + 1, mask=live, other=0.0)
        d_s = load_rows(d_pooled, rows, live, D, WIDTH)
        s_dot_d_s = tl.sum(load_rows(pooled, rows, live, D, WIDTH) * d_s, 2)

    begin, end = my_span(count, 1)
    sums = tl.zeros((SAMPLES, OUTPUTS, WIDTH), tl.float32)
    for step in range(begin, end):
        # vote_ij = W_ij u_i, and b_ij = initial_ij + vote_ij . a_j
        i = step + tl.zeros((), tl.int64)
        present = has_input(mask, sample, i, B, count)
        u = load_tile(U, sample * sample_stride + i * input_stride, present, k, K)
        starts, exists = matrices_of(i, J, D, K, OUTPUTS, WIDTH)
        matrices = tl.trans(load_tile(W, starts, exists, k, K))
        zeros = tl.zeros((SAMPLES, OUTPUTS * WIDTH), tl.float32)
        votes = add_product(zeros, u, matrices, PRECISION)
        votes, takes_part = tl.reshape(votes, sums.shape), present[:, None] & (j < J)
        b = tl.where(takes_part, tl.sum(votes * a, 2), float("-inf"))
        if initial is not None:
            b += tl.load(initial + sample[:, None] * logit_stride + i * J + j, takes_part, 0.0)
        weights = 1.0
        if input_weights is not None:
            weights = tl.load(input_weights + sample * count + i, mask=present, other=0.0)[:, None]

        if OVER_OUTPUTS:
            powers = tl.exp(b - tl.maximum(tl.max(b, 1), LOWEST)[:, None])
            c = powers / tl.maximum(tl.sum(powers, 1), 1.0)[:, None]
        elif d_pooled is None:  # a running softmax
            new_top = tl.maximum(top, b)
            shrink, c = tl.exp(top - new_top), tl.exp(b - new_top)
            top, total, sums = new_top, total * shrink + c, sums * shrink[:, :, None]
        else:
            c = tl.exp(b - top) / tl.maximum(total, 1.0)
        factors = c * weights

        if d_pooled is not None:  # d_b = c (d_c - sum(c d_c))
            d_c, pairs = tl.sum(votes * d_s, 2), (i * B + sample) * J
            d_weights = tl.sum(c * d_c, 1)
            store_tile(couplings, pairs, sample < B, tl.arange(0, OUTPUTS), J, factors)
            if OVER_OUTPUTS:
                factors *= d_c - d_weights[:, None]
            else:
                factors = c * (weights * d_c - s_dot_d_s)
            store_tile(d_logits, pairs, sample < B, tl.arange(0, OUTPUTS), J, factors)
            if d_input_weights is not None:
                tl.store(d_input_weights + sample * count + i, d_weights, mask=sample < B)
        sums += factors[:, :, None] * votes

    mine = (sample[:, None] * J + j) * tl.num_programs(1) + tl.program_id(1)
    d = tl.arange(0, WIDTH)[None, None, :]
    tl.store(shares + mine[:, :, None] * D + d, sums, mask=live[:, :, None] & (d < D))
    if span_scalars is not None:
        tl.store(span_scalars + 2 * mine, top, mask=live)
        tl.store(span_scalars + 2 * mine + 1, total, mask=live)


@triton.jit(do_not_specialize=[*ANY_SIZE, "first"])
def pair_gradients(
    U: tensor, mask: tensor, W: tensor, probes: tensor, d_pooled: tensor, couplings: tensor,
    d_logits: tensor, d_U: tensor, d_W: tensor, sample_stride: tensor, input_stride: tensor,
    B: tensor, count: tensor, J: tensor, D: constexpr, K: constexpr, iterations: tensor,
    first: tensor, SAMPLES: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, TERMS: constexpr,
    PRECISION: constexpr,
) -> None:
    """For one input: d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, and from that
    d_u_i = sum_j W_ij^T d_vote_ij, and d_W_ij = the sum over samples of d_vote_ij u_i^T."""
    i, j, k = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS)[None, :], tl.arange(0, TERMS)
    starts, exists = matrices_of(i, J, D, K, OUTPUTS, WIDTH)
    matrices = load_tile(W, starts, exists, k, K)
    d_matrices = tl.zeros((OUTPUTS * WIDTH, TERMS), tl.float32)
    for start in range(0, B, SAMPLES):
        sample = start + tl.arange(0, SAMPLES).to(tl.int64)
        present = has_input(mask, sample, i, B, count)
        live, d_votes = present[:, None] & (j < J), tl.zeros((SAMPLES, OUTPUTS, WIDTH), tl.float32)
        for r in range(first, iterations):
            rows = (sample[:, None] * iterations + r) * J + j
            pairs = ((i + (r - first) * count.to(tl.int64)) * B + sample[:, None]) * J + j
            c = tl.load(couplings + pairs, mask=live, other=0.0).to(tl.float32)
            d_votes += c[:, :, None] * load_rows(d_pooled, rows, live, D, WIDTH)
            if r > first:  # Before that, a is 0, or else the agreements are detached.
                d_b = tl.load(d_logits + pairs, mask=live, other=0.0).to(tl.float32)
                d_votes += d_b[:, :, None] * load_rows(probes, rows, live, D, WIDTH)
        flat = tl.reshape(d_votes, (SAMPLES, OUTPUTS * WIDTH))
        d_u = add_product(tl.zeros((SAMPLES, TERMS), tl.float32), flat, matrices, PRECISION)
        store_tile(d_U, (sample * count + i) * K, sample < B, k, K, d_u)
        u = load_tile(U, sample * sample_stride + i * input_stride, present, k, K)
        d_matrices = add_product(d_matrices, tl.trans(flat), u, PRECISION)
    store_tile(d_W, starts, exists, k, K, d_matrices)
