"""`attend` in one pass over the capsules, with a running softmax, and one more pass backward.

Scores are [CAPSULES, ROWS]: the capsules lie along each product's long axis, so that 8 or 16 rows
use Hopper's wgmma unpadded. A row's q and z are neighbouring columns, which one thread holds.
Backward recomputes the scores. WIDTH holds all features, and GROUP is 0 for a softmax over inputs.
picture_stride counts capsules, so that the compiler sees that every row is aligned as Du is.

Few tiles would leave the card idle, so then each program takes one span of the capsules.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
    LOWEST,
    add_product,
    load_statistics,
    load_tile,
    my_rows,
    my_span,
    negative_power,
    padded,
    rounded,
    standardise,
    store_tile,
    tanh_of_correlation,
)

MOST_SPANS = constexpr(64)

# fmt: off


@triton.jit
def interleave(a: tensor, b: tensor) -> tensor:
    """[n, ROWS] twice, as [n, 2 ROWS]."""
    return tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def deinterleave(x: tensor) -> tuple[tensor, tensor]:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def as_columns(a: tensor, b: tensor) -> tensor:
    """[ROWS, WIDTH] twice, as the right factor [WIDTH, 2 ROWS]."""
    both = tl.permute(tl.join(a, b), (0, 2, 1))
    return tl.trans(tl.reshape(both, (2 * a.shape[0], a.shape[1])))


@triton.jit
def times(a: tensor, b: tensor) -> tensor:
    return add_product(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b)


@triton.jit
def load_capsules(
    U: tensor, mask: tensor, statistics: tensor, picture: tensor, first: tensor, N: tensor,
    Du: constexpr, CAPSULES: constexpr, WIDTH: constexpr,
) -> tuple[tensor, ...]:
    """The tile that U points to, which of it is present, and its means and inverse norms."""
    offsets = tl.arange(0, CAPSULES)  # Constant offsets from a moving base take few registers.
    exists = offsets < N - first
    present = exists
    if mask is not None:
        present = exists & (tl.load(mask + picture * N + first + offsets, exists, 0) != 0)
    u = load_tile(U, offsets * Du, present, tl.arange(0, WIDTH), Du)
    mean, inverse_norm = load_statistics(statistics, picture, first + offsets, N, exists)
    return u, present, tl.where(present, mean, 0.0), tl.where(present, inverse_norm, 0.0)


@triton.jit
def load_transposed(
    matrix: tensor, starts: tensor, live: tensor, columns: tensor, width: tensor
) -> tensor:
    inside = (columns < width)[:, None] & live[None, :]
    return tl.load(matrix + starts[None, :] + columns[:, None], mask=inside, other=0.0)


@triton.jit
def store_transposed(
    matrix: tensor, starts: tensor, live: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    if matrix is not None:
        inside = (columns < width)[:, None] & live[None, :]
        values = rounded(values, matrix.dtype.element_ty)
        tl.store(matrix + starts[None, :] + columns[:, None], values, mask=inside)


@triton.jit
def over_outputs(x: tensor, GROUP: constexpr, MAXIMUM: constexpr = False) -> tensor:
    """The sum, or the maximum, over each token's GROUP columns, given to each of them."""
    grouped = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
    if MAXIMUM:  # noqa: SIM108
        reduced = tl.max(grouped, 2, keep_dims=True)
    else:
        reduced = tl.sum(grouped, 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(reduced, grouped.shape), x.shape)


@triton.jit
def softmax_over_outputs(b: tensor, GROUP: constexpr) -> tensor:
    powers = tl.exp(b - tl.maximum(over_outputs(b, GROUP, True), LOWEST))
    return powers / tl.maximum(over_outputs(powers, GROUP), 1.0)


@triton.jit(do_not_specialize=["picture_stride", "T", "N"])
def attend(
    U: tensor, mask: tensor, statistics: tensor, raw_query: tensor, z: tensor, old_logits: tensor,
    query: tensor, logits: tensor, row_scalars: tensor, pooled: tensor, attended: tensor,
    span_scalars: tensor, shares: tensor,
    picture_stride: tensor, T: tensor, N: tensor, J: tensor, alpha_power: tensor,
    beta_power: tensor, eps: tensor,
    Du: constexpr, ROWS: constexpr, CAPSULES: constexpr, WIDTH: constexpr, GROUP: constexpr,
) -> None:
    """s = alpha sum_i c_i u_i + beta sum_i rho_i u_i. With spans, `combine` finishes it."""
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N, CAPSULES)
    U += (picture * picture_stride + begin) * Du
    dtype: constexpr = U.dtype.element_ty
    features, padded_n = tl.arange(0, WIDTH), padded(N)
    vectors, scores, is_first_span = rows * Du, rows * padded_n, tl.program_id(1) == 0

    # q = W_m m + query_bias, centred and of unit length.
    x = load_tile(raw_query, vectors, live, features, Du).to(tl.float32)
    centred, _, query_norm = standardise(x, features, Du, eps)
    q = rounded(centred * query_norm[:, None], dtype)
    query_sum = tl.sum(q.to(tl.float32), 1)  # 0 but for rounding, which a large mean magnifies
    store_tile(query, vectors, live & is_first_span, features, Du, q)
    tl.store(row_scalars + rows * 4, query_norm, mask=live & is_first_span)
    if z is None:  # noqa: SIM108
        probes = tl.trans(q)
    else:
        probes = as_columns(q, load_tile(z, vectors, live, features, Du))

    top = tl.full((ROWS,), 0.0 if z is None else LOWEST, tl.float32)
    totals, counts = tl.zeros((CAPSULES, ROWS), tl.float32), tl.zeros((CAPSULES,), tl.float32)
    sums = tl.zeros((WIDTH, 2 * ROWS), tl.float32)
    for first in range(begin, end, CAPSULES):
        i = tl.multiple_of(first, CAPSULES) + tl.arange(0, CAPSULES)
        u, present, mean, inverse_norm = load_capsules(
            U, mask, statistics, picture, first, N, Du, CAPSULES, WIDTH
        )
        U += CAPSULES * Du

        # rho = tanh(pearson(u, q)) and b += rho (u . z)
        if z is None:
            u_dot_q = times(u, probes)
        else:
            u_dot_q, u_dot_z = deinterleave(times(u, probes))
        pearson = (u_dot_q - mean[:, None] * query_sum[None, :]) * inverse_norm[:, None]
        rho = tanh_of_correlation(pearson)
        b = tl.zeros_like(rho) if z is None else rho * u_dot_z
        if old_logits is not None:
            b += load_transposed(old_logits, scores, live, i, padded_n)
        store_transposed(logits, scores, live, i, padded_n, b)

        # e is c, but for the sum that a softmax over inputs has yet to be divided by.
        takes_part = present[:, None] & live[None, :]
        b = tl.where(takes_part, b, float("-inf"))
        if GROUP:
            e = softmax_over_outputs(b, GROUP)
        elif z is None:
            e = takes_part.to(tl.float32)
        else:
            new_top = tl.maximum(top, tl.max(b, 0))
            e, shrink, top = tl.exp(b - new_top[None, :]), tl.exp(top - new_top)[None, :], new_top
            totals *= shrink
            sums *= interleave(shrink, tl.full((1, ROWS), 1.0, tl.float32))
        e = rounded(e, dtype)
        totals += e.to(tl.float32)  # As rounded, so that c sums to 1 and a large mean cancels.
        counts += present.to(tl.float32)
        sums = add_product(sums, tl.trans(u), interleave(e, rounded(rho, dtype)))

    by_c, by_rho = deinterleave(sums)
    total, n = tl.sum(totals, 0), tl.sum(counts, 0) + tl.zeros((ROWS,), tl.float32)
    if shares is None:
        if not GROUP:
            by_c *= (1 / tl.maximum(total, 1.0))[None, :]
        alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
        s = alpha[None, :] * by_c + beta[None, :] * by_rho
        store_transposed(pooled, vectors, live, features, Du, s)
        store_transposed(attended, vectors, live, features, Du, by_c)
        scalars = row_scalars + rows * 4 + 1
    else:
        mine = rows * tl.num_programs(1) + tl.program_id(1)
        store_transposed(shares, mine * 2 * Du, live, features, Du, by_c)
        store_transposed(shares + Du, mine * 2 * Du, live, features, Du, by_rho)
        scalars = span_scalars + mine * 3
    tl.store(scalars, top, mask=live)
    tl.store(scalars + 1, total, mask=live)
    tl.store(scalars + 2, n, mask=live)


@triton.jit(do_not_specialize=["spans"])
def combine(
    span_scalars: tensor, shares: tensor, row_scalars: tensor, pooled: tensor, attended: tensor,
    spans: tensor, Du: tensor, alpha_power: tensor, beta_power: tensor,
    COLUMNS: constexpr, GROUP: constexpr,
) -> None:
    """Adds up one row's spans, in a fixed order."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPANS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mine, live = row * spans + each, each < spans
    tops = tl.load(span_scalars + mine * 3, mask=live, other=LOWEST)
    top = tl.max(tops, 0)
    shrink = tl.exp(tops - top)
    total = tl.sum(tl.load(span_scalars + mine * 3 + 1, mask=live, other=0.0) * shrink, 0)
    n = tl.sum(tl.load(span_scalars + mine * 3 + 2, mask=live, other=0.0), 0)
    by_c = tl.sum(load_tile(shares, mine * 2 * Du, live, columns, Du) * shrink[:, None], 0)
    by_rho = tl.sum(load_tile(shares + Du, mine * 2 * Du, live, columns, Du), 0)
    if not GROUP:
        by_c /= tl.maximum(total, 1.0)
    s = negative_power(n, alpha_power) * by_c + negative_power(n, beta_power) * by_rho
    tl.store(pooled + row * Du + columns, rounded(s, pooled.dtype.element_ty), mask=columns < Du)
    if attended is not None:
        tl.store(attended + row * Du + columns, by_c, mask=columns < Du)
    if tl.program_id(1) == 0:
        tl.store(row_scalars + row * 4 + 1, top)
        tl.store(row_scalars + row * 4 + 2, total)
        tl.store(row_scalars + row * 4 + 3, n)


@triton.jit(
    do_not_specialize=["picture_stride", "T", "N"], do_not_specialize_on_alignment=["pulls"]
)
def attend_backward(
    U: tensor, mask: tensor, statistics: tensor, query: tensor, z: tensor, old_logits: tensor,
    row_scalars: tensor, attended: tensor, d_pooled: tensor, d_next_logits: tensor,
    d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor, pulls: tensor,
    d_query: tensor, d_z: tensor,
    picture_stride: tensor, T: tensor, N: tensor, J: tensor, alpha_power: tensor,
    beta_power: tensor,
    Du: constexpr, ROWS: constexpr, CAPSULES: constexpr, WIDTH: constexpr, GROUP: constexpr,
) -> None:
    """With spans, d_query and d_z are shares in float32, [rows, spans, Du].

    weights, d_scores, d_agreement and pulls are for the capsules' gradient, if it is wanted.
    """
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N, CAPSULES)
    U += (picture * picture_stride + begin) * Du
    dtype: constexpr = U.dtype.element_ty
    features, padded_n = tl.arange(0, WIDTH), padded(N)
    vectors, scores = rows * Du, rows * padded_n
    top = tl.load(row_scalars + rows * 4 + 1, mask=live, other=0.0)[None, :]
    share = 1 / tl.maximum(tl.load(row_scalars + rows * 4 + 2, mask=live, other=0.0), 1.0)[None, :]
    n = tl.load(row_scalars + rows * 4 + 3, mask=live, other=0.0)[None, :]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)

    q = load_tile(query, vectors, live, features, Du)
    d_s = load_tile(d_pooled, vectors, live, features, Du)
    query_sum = tl.sum(q.to(tl.float32), 1)
    if z is None:
        probes, sums = as_columns(q, d_s), tl.zeros((WIDTH, ROWS), tl.float32)
    else:
        probes = as_columns(q, load_tile(z, vectors, live, features, Du))
        sums = tl.zeros((WIDTH, 2 * ROWS), tl.float32)
        if not GROUP:  # sum_i c_i (u_i . d_s) = (sum_i c_i u_i) . d_s, which needs no pass
            by_c = load_tile(attended, vectors, live, features, Du)
            mean_d_w = tl.sum(d_s.to(tl.float32) * by_c, 1)[None, :]

    for first in range(begin, end, CAPSULES):
        i = tl.multiple_of(first, CAPSULES) + tl.arange(0, CAPSULES)
        u, present, mean, inverse_norm = load_capsules(
            U, mask, statistics, picture, first, N, Du, CAPSULES, WIDTH
        )
        U += CAPSULES * Du

        # Forward once more, and d_w = u . d_s.
        if z is None:
            u_dot_q, d_w = deinterleave(times(u, probes))
        else:
            u_dot_q, u_dot_z = deinterleave(times(u, probes))
            d_w = times(u, tl.trans(d_s))
        pearson = (u_dot_q - mean[:, None] * query_sum[None, :]) * inverse_norm[:, None]
        rho = tanh_of_correlation(pearson)
        b = tl.zeros_like(rho) if z is None else rho * u_dot_z
        if old_logits is not None:
            b += load_transposed(old_logits, scores, live, i, padded_n)
        b = tl.where(present[:, None] & live[None, :], b, float("-inf"))
        # A recomputed b may pass its top by a rounding, which is a lot if b is huge.
        c = softmax_over_outputs(b, GROUP) if GROUP else tl.exp(tl.minimum(b - top, 0.0)) * share

        # Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
        d_rho = beta * d_w
        if z is not None:
            d_b = alpha * c * (d_w - (over_outputs(c * d_w, GROUP) if GROUP else mean_d_w))
            if d_next_logits is not None:
                d_b += load_transposed(d_next_logits, scores, live, i, padded_n)
            store_transposed(d_logits, scores, live, i, padded_n, d_b)
            d_rho += d_b * u_dot_z
            d_dot_z = rounded(d_b * rho, dtype)
            store_transposed(d_agreement, scores, live, i, padded_n, d_dot_z)
        d_score = rounded(d_rho * (1 - rho * rho) * inverse_norm[:, None], dtype)
        if weights is not None:
            store_transposed(weights, scores, live, i, padded_n, alpha * c + beta * rho)
            store_transposed(d_scores, scores, live, i, padded_n, d_score)
            pull = tl.sum(d_score.to(tl.float32) * pearson, 1)
            tl.store(pulls + tl.program_id(0).to(tl.int64) * N + i, pull, mask=i < N)
        if z is None:
            sums = add_product(sums, tl.trans(u), d_score)
        else:
            sums = add_product(sums, tl.trans(u), interleave(d_score, d_dot_z))

    mine = (rows * tl.num_programs(1) + tl.program_id(1)) * Du
    if z is None:
        d_q = sums
    else:
        d_q, d_probe = deinterleave(sums)
        store_transposed(d_z, mine, live, features, Du, d_probe)
    # Through q = (x - mean(x)) / |x - mean(x)|. That is linear in d_q, so spans can be added later.
    unit = load_transposed(query, vectors, live, features, Du).to(tl.float32)
    d_q -= tl.sum(d_q, 0)[None, :] / Du
    d_q -= unit * tl.sum(d_q * unit, 0)[None, :]
    query_norm = tl.load(row_scalars + rows * 4, mask=live, other=0.0)
    store_transposed(d_query, mine, live, features, Du, d_q * query_norm[None, :])
