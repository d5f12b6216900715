"""Context-guided routing, forward: `route` and `update` make one iteration.

Upper-case arguments are fixed at compilation: ROWS (token, j) pairs make a tile; scores are taken
for SCORED capsules and CHUNK features at a time, and sums over SUMMED capsules and COLUMNS
features. WIDTH holds all features. GROUP is 0 for a softmax over inputs.

Few tiles over many capsules would leave the card idle, so then each program takes one span of the
capsules. The softmax needs every span's scores, so the kernel is launched once for each half.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
    LOWEST,
    MOST_SPANS,
    add_product,
    coupling,
    dropped,
    is_present,
    load_statistics,
    load_tile,
    my_rows,
    my_span,
    negative_power,
    padded,
    rounded,
    standardise,
    store_share,
    store_tile,
    tanh_of_correlation,
)

# fmt: off


@triton.jit(do_not_specialize=["N"])
def measure_capsules(
    U: tensor, mask: tensor, statistics: tensor,
    picture_stride: tensor, capsule_stride: tensor, N: tensor, Du: tensor, eps: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """Each capsule's mean and inverse norm."""
    tiles = tl.cdiv(N, ROWS)
    picture = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    features = tl.arange(0, WIDTH)
    present = is_present(mask, picture, i, N)
    u = load_tile(U + picture * picture_stride, i * capsule_stride, present, features, Du)
    _, mean, inverse_norm = standardise(u.to(tl.float32), features, Du, eps)
    tl.store(statistics + (picture * N + i) * 2, mean, mask=i < N)
    tl.store(statistics + (picture * N + i) * 2 + 1, inverse_norm, mask=i < N)


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def route(
    U: tensor, mask: tensor, statistics: tensor, raw_query: tensor, z: tensor, old_logits: tensor,
    query: tensor, pearson: tensor, agreement: tensor, logits: tensor, row_scalars: tensor,
    pooled: tensor, span_scalars: tensor, pooled_shares: tensor,
    picture_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor, J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, eps: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, GROUP: constexpr, PRECISION: constexpr,
) -> None:
    """Correlation, softmax and aggregation. In the first iteration z and old_logits are None."""
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N)
    spans, padded_n = tl.num_programs(1), padded(N)
    U += picture * picture_stride
    vectors, scores = rows * Du, rows * padded_n
    top = tl.full((ROWS,), LOWEST, tl.float32)
    total, n = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)

    if first_half:
        # q = W_m m + query_bias, centred and of unit length. Every span stores the same.
        features = tl.arange(0, WIDTH)
        x = load_tile(raw_query, vectors, live, features, Du).to(tl.float32)
        centred, _, query_norm = standardise(x, features, Du, eps)
        q = rounded(centred * query_norm[:, None], query.dtype.element_ty)
        query_sum = tl.sum(q.to(tl.float32), 1)  # 0 but for rounding, which a large mean magnifies
        store_tile(query, vectors, live, features, Du, q)
        tl.store(row_scalars + rows * 4, query_norm, mask=live)
        tl.debug_barrier()

        # rho = tanh(pearson(u, q)), b += rho (u . z), and the softmax's running top and sum.
        counts = tl.zeros((SCORED,), tl.float32)
        for first in range(begin, end, SCORED):
            i = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            present = is_present(mask, picture, i, N)
            u_dot_q = tl.zeros((ROWS, SCORED), tl.float32)
            u_dot_z = tl.zeros((ROWS, SCORED), tl.float32)
            for start in range(0, Du, CHUNK):
                chunk = start + tl.arange(0, CHUNK)
                u = tl.trans(load_tile(U, i.to(tl.int64) * capsule_stride, present, chunk, Du))
                q_chunk = load_tile(query, vectors, live, chunk, Du)
                u_dot_q = add_product(u_dot_q, q_chunk, u, PRECISION)
                if z is not None:
                    z_chunk = load_tile(z, vectors, live, chunk, Du)
                    u_dot_z = add_product(u_dot_z, z_chunk, u, PRECISION)
            mean, inverse_norm = load_statistics(statistics, picture, i, N, present)
            correlation = (u_dot_q - query_sum[:, None] * mean[None, :]) * inverse_norm[None, :]
            b = tanh_of_correlation(correlation) * u_dot_z
            if old_logits is not None:
                b += load_tile(old_logits, scores, live, i, padded_n)
            store_tile(pearson, scores, live, i, padded_n, correlation)
            store_tile(agreement, scores, live, i, padded_n, u_dot_z)
            store_tile(logits, scores, live, i, padded_n, b)
            counts += present.to(tl.float32)
            if not GROUP:
                b = tl.where(present[None, :], b, float("-inf"))
                new_top = tl.maximum(top, tl.max(b, 1))
                total = total * tl.exp(top - new_top) + tl.sum(tl.exp(b - new_top[:, None]), 1)
                top = new_top
        n += tl.sum(counts, 0)
        if spans > 1:
            mine = span_scalars + rows * 3 * spans + tl.program_id(1)
            tl.store(mine, top, mask=live)
            tl.store(mine + spans, total, mask=live)
            tl.store(mine + 2 * spans, n, mask=live)
        tl.debug_barrier()

    if second_half:
        if spans > 1:
            each, starts = tl.arange(0, MOST_SPANS), rows * 3 * spans
            tops = load_tile(span_scalars, starts, live, each, spans)
            tops = tl.where(each[None, :] < spans, tops, LOWEST)
            totals = load_tile(span_scalars, starts + spans, live, each, spans)
            top = tl.max(tops, 1)
            total = tl.sum(totals * tl.exp(tops - top[:, None]), 1)
            n = tl.sum(load_tile(span_scalars, starts + 2 * spans, live, each, spans), 1)
        tl.store(row_scalars + rows * 4 + 1, top, mask=live)
        tl.store(row_scalars + rows * 4 + 2, total, mask=live)
        tl.store(row_scalars + rows * 4 + 3, n, mask=live)

        # s = sum_i (alpha c_i + beta rho_i) u_i
        alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
        for column in range(0, Du, COLUMNS):
            columns, s = column + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(begin, end, SUMMED):
                k = tl.multiple_of(first, SUMMED) + tl.arange(0, SUMMED)
                is_there = is_present(mask, picture, k, N)
                stored_b = load_tile(logits, scores, live, k, padded_n)
                c = coupling(stored_b, live, is_there, top, total, GROUP)
                rho = tanh_of_correlation(load_tile(pearson, scores, live, k, padded_n))
                capsules = load_tile(U, k.to(tl.int64) * capsule_stride, is_there, columns, Du)
                s = add_product(s, alpha[:, None] * c + beta[:, None] * rho, capsules, PRECISION)
            store_share(pooled, pooled_shares, rows, live, columns, Du, s)


@triton.jit(do_not_specialize=["tokens"])
def update(
    pooled: tensor, gate_weight: tensor, gate_bias: tensor, keep: tensor, m: tensor,
    gate: tensor, new_m: tensor, rounded_m: tensor,
    tokens: tensor, J: tensor, Dm: tensor, Du: tensor, keep_scale: tensor,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """m = dropout(m * (W_v W_j s + gate_bias)), in float32 and rounded to the call's dtype."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    rows, live = token * J + j, token < tokens

    g = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, Du, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        weight = load_tile(gate_weight, (j * Dm + columns) * Du, columns < Dm, chunk, Du)
        s = load_tile(pooled, rows * Du, live, chunk, Du)
        g = add_product(g, s, tl.trans(weight), PRECISION)
    g += tl.load(gate_bias + columns, mask=columns < Dm, other=0.0).to(tl.float32)[None, :]

    starts = rows * Dm
    product = load_tile(m, starts, live, columns, Dm).to(tl.float32) * g
    product = dropped(product, keep, starts, live, columns, Dm, keep_scale)
    store_tile(gate, starts, live, columns, Dm, g)
    store_tile(new_m, starts, live, columns, Dm, product)
    store_tile(rounded_m, starts, live, columns, Dm, product)
