"""Context-guided routing, backward: `undo_update` and `undo_route` make one iteration.

d_x is the gradient of the loss with respect to x. Each sum has one owner, so there are no atomics.
The upper-case arguments are those of forward.py.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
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
    over_outputs,
    padded,
    rounded,
    store_share,
    store_tile,
    tanh_of_correlation,
)

# fmt: off


@triton.jit(do_not_specialize=["count"])
def undo_update(
    d_new_m: tensor, d_next_query: tensor, query_weight: tensor, keep: tensor, m: tensor,
    gate: tensor, d_gate: tensor, d_m: tensor,
    count: tensor, Dm: tensor, Du: tensor, keep_scale: tensor,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """Through the next iteration's W_m m, and m = dropout(m * gate), where each exists."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    starts, live = rows * Dm, rows < count

    d_product = load_tile(d_new_m, starts, live, columns, Dm).to(tl.float32)
    if d_next_query is not None:
        for start in range(0, Du, CHUNK):
            chunk = start + tl.arange(0, CHUNK)
            d_query = load_tile(d_next_query, rows * Du, live, chunk, Du)
            weight = load_tile(query_weight, chunk * Dm, chunk < Du, columns, Dm)
            d_product = add_product(d_product, d_query, weight, PRECISION)
    if gate is not None:
        d_product = dropped(d_product, keep, starts, live, columns, Dm, keep_scale)
        old_m = load_tile(m, starts, live, columns, Dm).to(tl.float32)
        store_tile(d_gate, starts, live, columns, Dm, d_product * old_m)
        d_product *= load_tile(gate, starts, live, columns, Dm).to(tl.float32)
    store_tile(d_m, starts, live, columns, Dm, d_product)


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def undo_route(
    U: tensor, mask: tensor, statistics: tensor, query: tensor, pearson: tensor, agreement: tensor,
    logits: tensor, row_scalars: tensor, d_pooled: tensor, d_next_logits: tensor,
    d_weights: tensor, d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor,
    d_query: tensor, d_z: tensor, span_means: tensor, d_query_shares: tensor, d_z_shares: tensor,
    picture_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor, J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    GROUP: constexpr, PRECISION: constexpr,
) -> None:
    """Through aggregation, softmax and correlation.

    In the first iteration, whose logits are constant, d_logits, d_agreement and d_z are None.
    In the last, d_next_logits is.
    """
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    begin, end = my_span(N)
    spans, padded_n = tl.num_programs(1), padded(N)
    U += picture * picture_stride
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


@triton.jit(do_not_specialize=["B", "picture_rows", "N", "iterations"])
def capsule_gradient(
    U: tensor, mask: tensor, statistics: tensor, weights: tensor, d_pooled: tensor,
    d_scores: tensor, query: tensor, d_agreement: tensor, z: tensor, pearson: tensor, d_U: tensor,
    picture_stride: tensor, capsule_stride: tensor, B: tensor, picture_rows: tensor, N: tensor,
    Du: tensor, iterations: tensor,
    ROWS: constexpr, CAPSULES: constexpr, COLUMNS: constexpr, PRECISION: constexpr,
) -> None:
    """d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms."""
    tiles = tl.cdiv(N, CAPSULES)
    picture = (tl.program_id(0) // tiles).to(tl.int64)
    i = tl.program_id(0) % tiles * CAPSULES + tl.arange(0, CAPSULES)
    columns, padded_n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), padded(N)

    d_u = tl.zeros((CAPSULES, COLUMNS), tl.float32)
    norm_shares = tl.zeros((ROWS, CAPSULES), tl.float32)
    for first in range(0, iterations * picture_rows, ROWS):
        terms = first + tl.arange(0, ROWS)
        slot = (terms // picture_rows).to(tl.int64)
        rows = (slot * B + picture) * picture_rows + terms % picture_rows
        scores, vectors = rows * padded_n, rows * Du
        live, has_z = slot < iterations, slot < iterations - 1

        w = load_tile(weights, scores, live, i, padded_n)
        d_s = load_tile(d_pooled, vectors, live, columns, Du)
        d_u = add_product(d_u, tl.trans(w), d_s, PRECISION)
        d_score = load_tile(d_scores, scores, live, i, padded_n)
        q = load_tile(query, vectors, live, columns, Du)
        d_u = add_product(d_u, tl.trans(d_score), q, PRECISION)
        d_a = load_tile(d_agreement, scores, has_z, i, padded_n)
        d_u = add_product(d_u, tl.trans(d_a), load_tile(z, vectors, has_z, columns, Du), PRECISION)
        norm_shares += d_score.to(tl.float32) * load_tile(pearson, scores, live, i, padded_n)

    present = is_present(mask, picture, i, N)
    mean, inverse_norm = load_statistics(statistics, picture, i, N, present)
    U += picture * picture_stride
    u = load_tile(U, i.to(tl.int64) * capsule_stride, present, columns, Du)
    d_u -= (tl.sum(norm_shares, 0) * inverse_norm)[:, None] * (u.to(tl.float32) - mean[:, None])
    d_u = tl.where(present[:, None], d_u, 0.0)
    store_tile(d_U, (picture * N + i) * Du, i < N, columns, Du, d_u)
