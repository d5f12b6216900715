"""The products of a tile of ROWS tokens with the weights, CHUNK terms at a time.

d_x is the gradient of the loss with respect to x. The widths are fixed at compilation, because of
a run-time width Triton knows only whether 16 divides it, and otherwise loads one number at a time.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends.triton.tiles import (
    add_product,
    dropped,
    load_tile,
    store_tile,
)

# fmt: off


@triton.jit
def times_transposed(
    pooled: tensor, weight: tensor, rows: tensor, live: tensor, j: tensor, columns: tensor,
    width: tensor, Du: tensor, CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """Some columns of s W_j^T, for a weight of [J, width, Du]."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, Du, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        W = load_tile(weight, (j * width + columns) * Du, columns < width, chunk, Du)
        s = load_tile(pooled, rows * Du, live, chunk, Du)
        total = add_product(total, s, tl.trans(W), PRECISION)
    return total


@triton.jit
def add_times(
    total: tensor, x: tensor, weight: tensor, rows: tensor, live: tensor, columns: tensor,
    terms: tensor, width: tensor, CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """total + some columns of x W, for a W of [terms, width]."""
    for start in range(0, terms, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        some = load_tile(x, rows * terms, live, chunk, terms)
        W = load_tile(weight, chunk * width, chunk < terms, columns, width)
        total = add_product(total, some, W, PRECISION)
    return total


@triton.jit(do_not_specialize=["tokens"])
def update(
    pooled: tensor, gate_weight: tensor, gate_bias: tensor, gram_weight: tensor, keep: tensor,
    m: tensor, gate: tensor, new_m: tensor, rounded_m: tensor, z: tensor,
    tokens: tensor, J: tensor, Dm: constexpr, Du: constexpr, keep_scale: tensor,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """m = dropout(m * (W_v W_j s + gate_bias)), in float32 and rounded to the call's dtype.

    Given z, the programs past m's columns make z = gamma W_j^T W_j s.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first, j = tl.program_id(1) * COLUMNS, tl.program_id(2)
    rows, live = token * J + j, token < tokens
    if z is not None:  # noqa: SIM102
        if first >= Dm:
            of_z = first - tl.cdiv(Dm, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
            x = times_transposed(pooled, gram_weight, rows, live, j, of_z, Du, Du, CHUNK, PRECISION)
            store_tile(z, rows * Du, live, of_z, Du, x)
            return

    columns, starts = first + tl.arange(0, COLUMNS), rows * Dm
    g = times_transposed(pooled, gate_weight, rows, live, j, columns, Dm, Du, CHUNK, PRECISION)
    g += tl.load(gate_bias + columns, mask=columns < Dm, other=0.0).to(tl.float32)[None, :]
    product = load_tile(m, starts, live, columns, Dm).to(tl.float32) * g
    product = dropped(product, keep, starts, live, columns, Dm, keep_scale)
    store_tile(gate, starts, live, columns, Dm, g)
    store_tile(new_m, starts, live, columns, Dm, product)
    store_tile(rounded_m, starts, live, columns, Dm, product)


@triton.jit(do_not_specialize=["count"])
def update_backward(
    d_new_m: tensor, d_next_query: tensor, query_weight: tensor, keep: tensor, m: tensor,
    gate: tensor, d_gate: tensor, d_m: tensor,
    count: tensor, Dm: constexpr, Du: constexpr, keep_scale: tensor,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """Through the next iteration's W_m m, and m = dropout(m * gate), where each exists."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    starts, live = rows * Dm, rows < count

    d_product = load_tile(d_new_m, starts, live, columns, Dm).to(tl.float32)
    if d_next_query is not None:
        d_product = add_times(
            d_product, d_next_query, query_weight, rows, live, columns, Du, Dm, CHUNK, PRECISION
        )
    if gate is not None:
        d_product = dropped(d_product, keep, starts, live, columns, Dm, keep_scale)
        old_m = load_tile(m, starts, live, columns, Dm).to(tl.float32)
        store_tile(d_gate, starts, live, columns, Dm, d_product * old_m)
        d_product *= load_tile(gate, starts, live, columns, Dm).to(tl.float32)
    store_tile(d_m, starts, live, columns, Dm, d_product)


@triton.jit(do_not_specialize=["tokens"])
def pooled_gradient(
    d_gate: tensor, gate_weight: tensor, d_z: tensor, gram_weight: tensor, d_pooled: tensor,
    tokens: tensor, J: tensor, Dm: constexpr, Du: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """d_s = d_gate (W_v W_j) + d_z (gamma W_j^T W_j). The last iteration has no z."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    rows, live = token * J + j, token < tokens
    d_s = tl.zeros((ROWS, COLUMNS), tl.float32)
    gate_weight += j * Dm * Du
    d_s = add_times(d_s, d_gate, gate_weight, rows, live, columns, Dm, Du, CHUNK, PRECISION)
    if d_z is not None:
        gram_weight += j * Du * Du
        d_s = add_times(d_s, d_z, gram_weight, rows, live, columns, Du, Du, CHUNK, PRECISION)
    store_tile(d_pooled, rows * Du, live, columns, Du, d_s)
