"""`attend` in two passes over the capsules, one for the scores and one for the weighted sum.

Upper-case arguments are fixed at compilation: ROWS (token, j) pairs make a tile; scores are taken
for SCORED capsules and CHUNK features at a time, and sums over SUMMED capsules and COLUMNS
features. WIDTH holds all features. GROUP is 0 for a softmax over inputs. UNIT divides the
width and the strides.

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
    aligned,
    coupling,
    is_present,
    load_statistics,
    load_tile,
    my_rows,
    my_span,
    negative_power,
    over_outputs,
    padded,
    rounded,
    standardise,
    store_share,
    store_tile,
    tanh_of_correlation,
)

# fmt: off


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def route(
    U: tensor, mask: tensor, statistics: tensor, raw_query: tensor, z: tensor, old_logits: tensor,
    query: tensor, pearson: tensor, agreement: tensor, logits: tensor, row_scalars: tensor,
    pooled: tensor, span_scalars: tensor, pooled_shares: tensor,
    picture_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor, J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, eps: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, GROUP: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """Correlation, softmax and aggregation. In the first iteration z and old_logits are None."""
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N)
    spans, padded_n = tl.num_programs(1), padded(N)
    U += picture * aligned(picture_stride, UNIT)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)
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


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def route_backward(
    U: tensor, mask: tensor, statistics: tensor, query: tensor, pearson: tensor, agreement: tensor,
    logits: tensor, row_scalars: tensor, d_pooled: tensor, d_next_logits: tensor,
    d_weights: tensor, d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor,
    d_query: tensor, d_z: tensor, span_means: tensor, d_query_shares: tensor, d_z_shares: tensor,
    picture_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor, J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    GROUP: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """Through aggregation, softmax and correlation.

    In the first iteration, whose logits are constant, d_logits, d_agreement and d_z are None.
    In the last, d_next_logits is.
    """
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N)
    spans, padded_n = tl.num_programs(1), padded(N)
    U += picture * aligned(picture_stride, UNIT)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)
    vectors, scores = rows * Du, rows * padded_n
    query_norm = tl.load(row_scalars + rows * 4, mask=live, other=0.0)
    top = tl.load(row_scalars + rows * 4 + 1, mask=live, other=0.0)
    total = tl.load(row_scalars + rows * 4 + 2, mask=live, other=0.0)
    n = tl.load(row_scalars + rows * 4 + 3, mask=live, other=0.0)[:, None]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
    mean_d_w = tl.zeros((ROWS,), tl.float32)

    # d_w = U d_s, and its mean under c, which a softmax over inputs needs before it can begin.
    if first_half:
        for first in range(begin, end, SCORED):
            i = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            present = is_present(mask, picture, i, N)
            u_dot_d_s = tl.zeros((ROWS, SCORED), tl.float32)
            for start in range(0, Du, CHUNK):
                chunk = start + tl.arange(0, CHUNK)
                u = tl.trans(load_tile(U, i.to(tl.int64) * capsule_stride, present, chunk, Du))
                d_s = load_tile(d_pooled, vectors, live, chunk, Du)
                u_dot_d_s = add_product(u_dot_d_s, d_s, u, PRECISION)
            store_tile(d_weights, scores, live, i, padded_n, u_dot_d_s)
            if d_z is not None and not GROUP:
                b = load_tile(logits, scores, live, i, padded_n)
                mean_d_w += tl.sum(coupling(b, live, present, top, total, GROUP) * u_dot_d_s, 1)
        if spans > 1:
            tl.store(span_means + rows * spans + tl.program_id(1), mean_d_w, mask=live)
        tl.debug_barrier()

    if second_half:
        if spans > 1:
            each = tl.arange(0, MOST_SPANS)
            mean_d_w = tl.sum(load_tile(span_means, rows * spans, live, each, spans), 1)

        # Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
        # As d_q = d_score U, its mean and its part along q follow from the scores.
        mean_d_q, along_q = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(begin, end, SCORED):
            k = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            is_there = is_present(mask, picture, k, N)
            stored_b = load_tile(logits, scores, live, k, padded_n)
            c = coupling(stored_b, live, is_there, top, total, GROUP)
            correlation = load_tile(pearson, scores, live, k, padded_n)
            rho = tanh_of_correlation(correlation)
            d_w = load_tile(d_weights, scores, live, k, padded_n)
            mean, inverse_norm = load_statistics(statistics, picture, k, N, is_there)
            d_rho = beta * d_w
            if d_z is not None:
                expected = over_outputs(c * d_w, GROUP) if GROUP else mean_d_w[:, None]
                d_b = alpha * c * (d_w - expected)
                if d_next_logits is not None:
                    d_b += load_tile(d_next_logits, scores, live, k, padded_n)
                d_rho += d_b * load_tile(agreement, scores, live, k, padded_n)
                store_tile(d_logits, scores, live, k, padded_n, d_b)
                store_tile(d_agreement, scores, live, k, padded_n, d_b * rho)
            d_pearson = d_rho * (1 - rho * rho)
            d_score = rounded(d_pearson * inverse_norm[None, :], d_scores.dtype.element_ty)
            store_tile(weights, scores, live, k, padded_n, alpha * c + beta * rho)
            store_tile(d_scores, scores, live, k, padded_n, d_score)
            mean_d_q += tl.sum(d_score.to(tl.float32) * mean[None, :], 1)
            along_q += tl.sum(d_pearson * correlation, 1)
        tl.debug_barrier()

        # Through u . q and u . z, and q = (x - mean(x)) / |x - mean(x)|.
        for column in range(0, Du, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            d_q = tl.zeros((ROWS, COLUMNS), tl.float32)
            d_probe = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(begin, end, SUMMED):
                some = tl.multiple_of(first, SUMMED) + tl.arange(0, SUMMED)
                are_there = is_present(mask, picture, some, N)
                capsules = load_tile(U, some.to(tl.int64) * capsule_stride, are_there, columns, Du)
                d_dots = load_tile(d_scores, scores, live, some, padded_n)
                d_q = add_product(d_q, d_dots, capsules, PRECISION)
                if d_z is not None:
                    d_dots = load_tile(d_agreement, scores, live, some, padded_n)
                    d_probe = add_product(d_probe, d_dots, capsules, PRECISION)
            if d_z is not None:
                store_share(d_z, d_z_shares, rows, live, columns, Du, d_probe)
            q = load_tile(query, vectors, live, columns, Du).to(tl.float32)
            d_x = (d_q - mean_d_q[:, None] - q * along_q[:, None]) * query_norm[:, None]
            store_share(d_query, d_query_shares, rows, live, columns, Du, d_x)
