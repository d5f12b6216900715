"""The kernels that go over the capsules once for a whole call: their norms, and their gradient."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
    add_product,
    aligned,
    is_present,
    load_statistics,
    load_tile,
    padded,
    standardise,
    store_tile,
)

# fmt: off


@triton.jit(do_not_specialize=["N"])
def measure_capsules(
    U: tensor, mask: tensor, statistics: tensor,
    picture_stride: tensor, capsule_stride: tensor, N: tensor, Du: tensor, eps: tensor,
    ROWS: constexpr, WIDTH: constexpr, UNIT: constexpr,
) -> None:
    """Each capsule's mean and inverse norm."""
    tiles = tl.cdiv(N, ROWS)
    picture = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    features = tl.arange(0, WIDTH)
    present = is_present(mask, picture, i, N)
    U += picture * aligned(picture_stride, UNIT)
    u = load_tile(U, i * aligned(capsule_stride, UNIT), present, features, aligned(Du, UNIT))
    _, mean, inverse_norm = standardise(u.to(tl.float32), features, Du, eps)
    tl.store(statistics + (picture * N + i) * 2, mean, mask=i < N)
    tl.store(statistics + (picture * N + i) * 2 + 1, inverse_norm, mask=i < N)


@triton.jit(do_not_specialize=["B", "picture_rows", "N", "iterations"])
def capsule_gradient(
    U: tensor, mask: tensor, statistics: tensor, weights: tensor, d_pooled: tensor,
    d_scores: tensor, query: tensor, d_agreement: tensor, z: tensor, pearson: tensor, pull: tensor,
    d_U: tensor, picture_stride: tensor, capsule_stride: tensor, B: tensor, picture_rows: tensor,
    N: tensor, Du: tensor, iterations: tensor,
    ROWS: constexpr, CAPSULES: constexpr, COLUMNS: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.

    That part needs each capsule's sum of d_score pearson: `pull`, or else `pearson` to make it of.
    """
    tiles = tl.cdiv(N, CAPSULES)
    picture = (tl.program_id(0) // tiles).to(tl.int64)
    i = tl.program_id(0) % tiles * CAPSULES + tl.arange(0, CAPSULES)
    columns, padded_n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), padded(N)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)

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
        if pull is None:
            norm_shares += d_score.to(tl.float32) * load_tile(pearson, scores, live, i, padded_n)

    present = is_present(mask, picture, i, N)
    mean, inverse_norm = load_statistics(statistics, picture, i, N, present)
    U += picture * aligned(picture_stride, UNIT)
    u = load_tile(U, i.to(tl.int64) * capsule_stride, present, columns, Du)
    if pull is None:
        along_u = tl.sum(norm_shares, 0)
    else:
        along_u = tl.load(pull + picture * N + i, mask=present, other=0.0)
    d_u -= (along_u * inverse_norm)[:, None] * (u.to(tl.float32) - mean[:, None])
    d_u = tl.where(present[:, None], d_u, 0.0)
    store_tile(d_U, (picture * N + i) * Du, i < N, columns, Du, d_u)
