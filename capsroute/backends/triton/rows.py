"""The steps of `attend` between library products. plain/context.py has them in PyTorch.

A tile has ROWS (token, j) pairs and CAPSULES capsules, or all WIDTH features. GROUP is 0 for a
softmax over inputs. `dots` and `d_weights` come from the library, with rows of N numbers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
    LOWEST,
    coupling,
    is_present,
    load_statistics,
    load_tile,
    my_rows,
    negative_power,
    over_outputs,
    padded,
    rounded,
    standardise,
    store_tile,
    tanh_of_correlation,
)

# fmt: off


@triton.jit(do_not_specialize=["count", "picture_rows"])
def standardize(
    raw_query: tensor, z: tensor, query: tensor, row_scalars: tensor, query_sums: tensor,
    probes: tensor, count: tensor, picture_rows: tensor, Du: tensor, eps: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """q, centred and of unit length. Given z, `probes` gets each picture's q and then its z."""
    rows, features = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = rows < count
    x = load_tile(raw_query, rows * Du, live, features, Du).to(tl.float32)
    centred, _, query_norm = standardise(x, features, Du, eps)
    q = rounded(centred * query_norm[:, None], query.dtype.element_ty)
    store_tile(query, rows * Du, live, features, Du, q)
    tl.store(row_scalars + rows * 4, query_norm, mask=live)
    # 0 but for rounding, which capsules of a large mean would magnify
    tl.store(query_sums + rows, tl.sum(q.to(tl.float32), 1), mask=live)
    if z is not None:
        places = rows + rows // picture_rows * picture_rows
        store_tile(probes, places * Du, live, features, Du, q)
        last_z = load_tile(z, rows * Du, live, features, Du)
        store_tile(probes, (places + picture_rows) * Du, live, features, Du, last_z)


@triton.jit
def score(
    dots: tensor, old_logits: tensor, mask: tensor, statistics: tensor, query_sum: tensor,
    picture: tensor, rows: tensor, live: tensor, i: tensor, picture_rows: tensor, N: tensor,
    HAS_Z: constexpr,
) -> tuple[tensor, ...]:
    """Which capsules are present, pearson(u, q), u . z, and b += tanh(pearson) (u . z)."""
    present = is_present(mask, picture, i, N)
    mean, inverse_norm = load_statistics(statistics, picture, i, N, present)
    places = rows + picture * picture_rows if HAS_Z else rows
    u_dot_q = load_tile(dots, places * N, live, i, N)
    pearson = (u_dot_q - query_sum[:, None] * mean[None, :]) * inverse_norm[None, :]
    u_dot_z, b = tl.zeros_like(pearson), tl.zeros_like(pearson)
    if HAS_Z:
        u_dot_z = load_tile(dots, (places + picture_rows) * N, live, i, N)
        b = tanh_of_correlation(pearson) * u_dot_z
    if old_logits is not None:
        b += load_tile(old_logits, rows * padded(N), live, i, padded(N))
    return present, pearson, u_dot_z, b


@triton.jit(do_not_specialize=["T", "N"])
def couple(
    dots: tensor, old_logits: tensor, mask: tensor, statistics: tensor, query_sums: tensor,
    pearson: tensor, agreement: tensor, logits: tensor, row_scalars: tensor, weights: tensor,
    T: tensor, N: tensor, J: tensor, alpha_power: tensor, beta_power: tensor,
    HAS_Z: constexpr, ROWS: constexpr, CAPSULES: constexpr, GROUP: constexpr,
) -> None:
    """w = alpha c + beta rho. Of pearson, agreement and logits it keeps those that are given."""
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    scores, query_sum = rows * padded(N), tl.load(query_sums + rows, mask=live, other=0.0)
    top, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    counts = tl.zeros((CAPSULES,), tl.float32)
    for first in range(0, N, CAPSULES):
        present, _, _, b = score(
            dots, old_logits, mask, statistics, query_sum, picture, rows, live,
            first + tl.arange(0, CAPSULES), T * J, N, HAS_Z,
        )
        counts += present.to(tl.float32)
        if not GROUP:
            b = tl.where(present[None, :], b, float("-inf"))
            new_top = tl.maximum(top, tl.max(b, 1))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(b - new_top[:, None]), 1)
            top = new_top
    n = tl.sum(counts, 0) + tl.zeros((ROWS,), tl.float32)
    tl.store(row_scalars + rows * 4 + 1, top, mask=live)
    tl.store(row_scalars + rows * 4 + 2, total, mask=live)
    tl.store(row_scalars + rows * 4 + 3, n, mask=live)

    alpha, beta = negative_power(n, alpha_power)[:, None], negative_power(n, beta_power)[:, None]
    for first in range(0, N, CAPSULES):
        i = first + tl.arange(0, CAPSULES)
        is_there, correlation, u_dot_z, new_b = score(
            dots, old_logits, mask, statistics, query_sum, picture, rows, live, i, T * J, N, HAS_Z
        )
        c = coupling(new_b, live, is_there, top, total, GROUP)
        w = alpha * c + beta * tanh_of_correlation(correlation)
        store_tile(weights, scores, live, i, padded(N), w)
        if pearson is not None:
            store_tile(pearson, scores, live, i, padded(N), correlation)
            store_tile(agreement, scores, live, i, padded(N), u_dot_z)
        if logits is not None:
            store_tile(logits, scores, live, i, padded(N), new_b)


@triton.jit(do_not_specialize=["T", "N"])
def couple_backward(
    d_weights: tensor, d_next_logits: tensor, mask: tensor, statistics: tensor, pearson: tensor,
    agreement: tensor, logits: tensor, row_scalars: tensor,
    d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor,
    T: tensor, N: tensor, J: tensor, alpha_power: tensor, beta_power: tensor,
    ROWS: constexpr, CAPSULES: constexpr, GROUP: constexpr,
) -> None:
    """Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).

    In the first iteration, whose logits are constant, d_agreement is None.
    """
    picture, rows, live = my_rows(T, J, ROWS, GROUP)
    padded_n = padded(N)
    scores = rows * padded_n
    top = tl.load(row_scalars + rows * 4 + 1, mask=live, other=0.0)
    total = tl.load(row_scalars + rows * 4 + 2, mask=live, other=0.0)
    n = tl.load(row_scalars + rows * 4 + 3, mask=live, other=0.0)[:, None]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)

    mean_d_w = tl.zeros((ROWS,), tl.float32)  # under c, which a softmax over inputs needs first
    if d_agreement is not None and not GROUP:
        for first in range(0, N, CAPSULES):
            k = first + tl.arange(0, CAPSULES)
            b = load_tile(logits, scores, live, k, padded_n)
            share = coupling(b, live, is_present(mask, picture, k, N), top, total, GROUP)
            mean_d_w += tl.sum(share * load_tile(d_weights, rows * N, live, k, N), 1)

    for first in range(0, N, CAPSULES):
        i = first + tl.arange(0, CAPSULES)
        present = is_present(mask, picture, i, N)
        c = coupling(load_tile(logits, scores, live, i, padded_n), live, present, top, total, GROUP)
        rho = tanh_of_correlation(load_tile(pearson, scores, live, i, padded_n))
        d_w = load_tile(d_weights, rows * N, live, i, N)
        d_rho = beta * d_w
        if d_agreement is not None:
            d_b = alpha * c * (d_w - (over_outputs(c * d_w, GROUP) if GROUP else mean_d_w[:, None]))
            if d_next_logits is not None:
                d_b += load_tile(d_next_logits, scores, live, i, padded_n)
            if d_logits is not None:
                store_tile(d_logits, scores, live, i, padded_n, d_b)
            d_rho += d_b * load_tile(agreement, scores, live, i, padded_n)
            store_tile(d_agreement, scores, live, i, padded_n, d_b * rho)
        inverse_norm = load_statistics(statistics, picture, i, N, present)[1]
        d_score = d_rho * (1 - rho * rho) * inverse_norm[None, :]
        store_tile(d_scores, scores, live, i, padded_n, d_score)
        store_tile(weights, scores, live, i, padded_n, alpha * c + beta * rho)


@triton.jit(do_not_specialize=["count"])
def standardize_backward(
    d_unit: tensor, query: tensor, row_scalars: tensor, d_query: tensor, count: tensor, Du: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """Through q = (x - mean(x)) / |x - mean(x)|."""
    rows, features = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = rows < count
    d_q = load_tile(d_unit, rows * Du, live, features, Du)
    q = load_tile(query, rows * Du, live, features, Du).to(tl.float32)
    d_q -= tl.sum(d_q, 1)[:, None] / Du
    d_q -= q * tl.sum(d_q * q, 1)[:, None]
    query_norm = tl.load(row_scalars + rows * 4, mask=live, other=0.0)
    store_tile(d_query, rows * Du, live, features, Du, d_q * query_norm[:, None])
