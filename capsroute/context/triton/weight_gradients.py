"""The tail of backward: all three weights' gradients and both biases', from the tape's rows.

    d W_m               = d_query^T m       d query_bias = the sum of d_query's rows
    d (W_v W_j)         = d_gate_j^T s_j    d gate_bias  = the sum of d_gate's rows
    d (gamma W_j^T W_j) = d_z_j^T s_j

The results are small and the sums long, so the rows are cut into parts that fill the card. Each
(product, j, part) leaves a partial sum of [width + 1, width] in float32. Its last row is
the bias's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.tape import Factors, Tape
from capsroute.runtime.launch import FUSED, card_of, unit_of
from capsroute.runtime.tensors import ceil_div, power_of_two
from capsroute.runtime.tiles import add_product, aligned, load_tile, rounded, store_tile

SHORTEST_PART = 512  # rows; a shorter one would cost more in its partial sum than in its product
ADDED_ROWS = 8

# fmt: off


@triton.jit(do_not_specialize=["tokens", "iterations", "parts"])
def weight_gradient_partials(
    d_query: tensor, d_gate: tensor, d_z: tensor, m: tensor, pooled: tensor, partials: tensor,
    tokens: tensor, iterations: tensor, parts: tensor, J: tensor, Dm: tensor, Du: tensor,
    width: tensor, TILE: constexpr, ROWS: constexpr, UNIT: constexpr,
) -> None:
    """One tile of one partial sum: left^T right over a part of output j's rows."""
    slot = tl.program_id(2)
    product, j, part = slot // (J * parts), slot // parts % J, slot % parts
    if product == 0:
        left, right, height, length = d_query, m, Du, Dm
    elif product == 1:
        left, right, height, length = d_gate, pooled, Dm, Du
    else:
        left, right, height, length = d_z, pooled, Du, Du
    height, length = aligned(height, UNIT), aligned(length, UNIT)
    left, right = tl.multiple_of(left, 16), tl.multiple_of(right, 16)
    count = (iterations - product // 2) * tokens.to(tl.int64)  # The last iteration has no z.
    size = tl.cdiv(count, parts * ROWS) * ROWS
    down = tl.program_id(0) * TILE + tl.arange(0, TILE)
    across = tl.program_id(1) * TILE + tl.arange(0, TILE)

    acc, sums = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, 16), tl.float32)
    ones = rounded(tl.full((ROWS, 16), 1.0, tl.float32), m.dtype.element_ty)
    for first in range(part * size, tl.minimum(part * size + size, count), ROWS):
        terms = first + tl.arange(0, ROWS)
        rows, valid = terms * J + j, terms < count
        a = tl.trans(load_tile(left, rows * height, valid, down, height))
        b = load_tile(right, rows * length, valid, across, length)
        acc = add_product(acc, a, b)
        sums = add_product(sums, a, ones)  # A product leaves `a` in shared memory.

    partials += slot.to(tl.int64) * (width + 1) * width
    store_tile(partials, down * width, down < height, across, width, acc)
    if tl.program_id(1) == 0:
        last_row = partials + width * width + tl.zeros((1, 16), tl.int32)  # Any column will do.
        inside = (down < height)[:, None] & (tl.arange(0, 16) == 0)[None, :]
        tl.store(last_row + down[:, None], sums, mask=inside)


@triton.jit
def add_up(
    partials: tensor, out: tensor, count: tensor, rows: tensor, height: tensor, length: tensor,
    width: tensor, WIDTH: constexpr,
) -> None:
    columns, acc = tl.arange(0, WIDTH), tl.zeros((rows.shape[0], WIDTH), tl.float32)
    for _ in range(count):
        acc += load_tile(partials, rows * width, rows < height, columns, length)
        partials += (width + 1) * width
    store_tile(out, rows * length, rows < height, columns, length, acc)


@triton.jit(do_not_specialize=["parts"])
def add_up_partials(
    partials: tensor, d_query_weight: tensor, d_query_bias: tensor, d_gate_weight: tensor,
    d_gate_bias: tensor, d_gram_weight: tensor,
    parts: tensor, J: tensor, Dm: tensor, Du: tensor, width: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """Some rows of one (product, j), in a fixed order. What all outputs share falls to j = 0."""
    rows, one = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 1)
    product, j = tl.program_id(1) // J, tl.program_id(1) % J
    partials += tl.program_id(1).to(tl.int64) * parts * (width + 1) * width
    if tl.program_id(0) == tl.num_programs(0) - 1:  # the biases
        if product == 0 and j == 0:
            add_up(partials + width * width, d_query_bias, J * parts, one, 1, Du, width, WIDTH)
        if product == 1 and j == 0:
            add_up(partials + width * width, d_gate_bias, J * parts, one, 1, Dm, width, WIDTH)
    elif product == 0:
        if j == 0:
            add_up(partials, d_query_weight, J * parts, rows, Du, Dm, width, WIDTH)
    elif product == 1:
        add_up(partials, d_gate_weight + j * Dm * Du, parts, rows, Dm, Du, width, WIDTH)
    else:
        add_up(partials, d_gram_weight + j * Du * Du, parts, rows, Du, Du, width, WIDTH)


def weight_gradients(tape: Tape, factors: Factors) -> list[Tensor]:
    (iterations, tokens, J, Dm), Du, m = tape.m.shape, tape.pooled.shape[3], tape.m
    width = max(Dm, Du)
    tile = min(max(16, power_of_two(width)), 128)
    tiles = ceil_div(width, tile)
    room = card_of(m).multiprocessors // (3 * J * tiles * tiles)
    parts = max(1, min(room, iterations * tokens // SHORTEST_PART))
    partials = m.new_empty(3 * J * parts, width + 1, width, dtype=torch.float32)
    operands = factors.d_query, factors.d_gate, factors.d_z, m, tape.pooled
    weight_gradient_partials[tiles, tiles, len(partials)](
        *(x.clone() if x.data_ptr() % 16 else x for x in operands), partials,
        tokens, iterations, parts, J, Dm, Du, width,
        TILE=tile, ROWS=64, UNIT=unit_of(Dm, Du),
        num_warps=8 if tile == 128 else 4, num_stages=3, **FUSED,
    )
    shapes = (Du, Dm), (Du,), (J, Dm, Du), (Dm,), (J, Du, Du)
    gradients = [m.new_empty(shape) for shape in shapes]
    add_up_partials[ceil_div(width, ADDED_ROWS) + 1, 3 * J](
        partials, *gradients, parts, J, Dm, Du, width, ADDED_ROWS, power_of_two(width), **FUSED
    )
    return gradients
