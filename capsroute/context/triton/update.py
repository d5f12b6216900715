"""The products of a tile of ROWS tokens with the weights, CHUNK terms at a time.

d_x is the gradient of the loss with respect to x. The widths are fixed at compilation, because of
a run-time width Triton knows only whether 16 divides it, and otherwise loads one number at a time.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.call import Call
from capsroute.context.tape import Factors
from capsroute.context.triton.capsules import CapsuleLoop
from capsroute.context.triton.scores import dropped
from capsroute.runtime.launch import FUSED, as_bytes
from capsroute.runtime.tensors import ceil_div
from capsroute.runtime.tiles import add_product, load_tile, store_tile

UPDATE_TILE = 64  # rows and columns

# fmt: off


@triton.jit
def times_transposed(
    pooled: tensor, weight: tensor, rows: tensor, valid: tensor, j: tensor, columns: tensor,
    width: tensor, Du: tensor, CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """Some columns of s W_j^T, for a weight of [J, width, Du]."""
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, Du, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        W = load_tile(weight, (j * width + columns) * Du, columns < width, chunk, Du)
        s = load_tile(pooled, rows * Du, valid, chunk, Du)
        acc = add_product(acc, s, tl.trans(W), PRECISION)
    return acc


@triton.jit
def add_times(
    acc: tensor, x: tensor, weight: tensor, rows: tensor, valid: tensor, columns: tensor,
    terms: tensor, width: tensor, CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """acc + some columns of x W, for a W of [terms, width]."""
    for start in range(0, terms, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        some = load_tile(x, rows * terms, valid, chunk, terms)
        W = load_tile(weight, chunk * width, chunk < terms, columns, width)
        acc = add_product(acc, some, W, PRECISION)
    return acc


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
    rows, valid = token * J + j, token < tokens
    if z is not None:  # noqa: SIM102
        if first >= Dm:
            own = first - tl.cdiv(Dm, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
            x = times_transposed(pooled, gram_weight, rows, valid, j, own, Du, Du, CHUNK, PRECISION)
            store_tile(z, rows * Du, valid, own, Du, x)
            return

    columns, starts = first + tl.arange(0, COLUMNS), rows * Dm
    g = times_transposed(pooled, gate_weight, rows, valid, j, columns, Dm, Du, CHUNK, PRECISION)
    g += tl.load(gate_bias + columns, mask=columns < Dm, other=0.0).to(tl.float32)[None, :]
    product = load_tile(m, starts, valid, columns, Dm).to(tl.float32) * g
    product = dropped(product, keep, starts, valid, columns, Dm, keep_scale)
    store_tile(gate, starts, valid, columns, Dm, g)
    store_tile(new_m, starts, valid, columns, Dm, product)
    store_tile(rounded_m, starts, valid, columns, Dm, product)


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
    starts, valid = rows * Dm, rows < count

    d_product = load_tile(d_new_m, starts, valid, columns, Dm).to(tl.float32)
    if d_next_query is not None:
        d_product = add_times(
            d_product, d_next_query, query_weight, rows, valid, columns, Du, Dm, CHUNK, PRECISION
        )
    if gate is not None:
        d_product = dropped(d_product, keep, starts, valid, columns, Dm, keep_scale)
        old_m = load_tile(m, starts, valid, columns, Dm).to(tl.float32)
        store_tile(d_gate, starts, valid, columns, Dm, d_product * old_m)
        d_product *= load_tile(gate, starts, valid, columns, Dm).to(tl.float32)
    store_tile(d_m, starts, valid, columns, Dm, d_product)


@triton.jit(do_not_specialize=["tokens"])
def pooled_gradient(
    d_gate: tensor, gate_weight: tensor, d_z: tensor, gram_weight: tensor, d_pooled: tensor,
    tokens: tensor, J: tensor, Dm: constexpr, Du: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """d_s = d_gate (W_v W_j) + d_z (gamma W_j^T W_j). The last iteration has no z."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    rows, valid = token * J + j, token < tokens
    d_s = tl.zeros((ROWS, COLUMNS), tl.float32)
    gate_weight += j * Dm * Du
    d_s = add_times(d_s, d_gate, gate_weight, rows, valid, columns, Dm, Du, CHUNK, PRECISION)
    if d_z is not None:
        gram_weight += j * Du * Du
        d_s = add_times(d_s, d_z, gram_weight, rows, valid, columns, Du, Du, CHUNK, PRECISION)
    store_tile(d_pooled, rows * Du, valid, columns, Du, d_s)


class TritonLoop(CapsuleLoop):
    """All of the loop but `attend`, in which the plans differ."""

    fuses_products = False  # whether z and d_s come from our kernels rather than the library's

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        self.keep, self.gate_weight = self.slots(as_bytes(call.keep)), call.gate_weight.contiguous()
        self.chunk = min(self.width, 128 // call.capsules.element_size())  # one cache line
        self.update_options = dict(
            ROWS=UPDATE_TILE, COLUMNS=UPDATE_TILE, CHUNK=self.chunk, PRECISION=self.precision,
            num_warps=4, num_stages=3, **FUSED,
        )

    def update(self, r: int, m: Tensor) -> Tensor:
        call, (B, T, _, J, Dm, Du, _) = self.call, self.sizes
        new_m = torch.empty_like(self.gate[r], dtype=torch.float32)
        columns = ceil_div(Dm, UPDATE_TILE)
        gram_weight = z = None
        if self.fuses_products and self.z[r] is not None:
            gram_weight, z = call.gram_weight.contiguous(), self.z[r]
            columns += ceil_div(Du, UPDATE_TILE)
        update[ceil_div(B * T, UPDATE_TILE), columns, J](
            self.pooled[r], self.gate_weight, call.gate_bias.contiguous(), gram_weight,
            self.keep[r], m, self.gate[r], new_m, self.m[r + 1], z,
            B * T, J, Dm, Du, call.keep_scale, **self.update_options,
        )
        if not self.fuses_products:
            self.gram_product(r)
        return new_m

    def update_backward(self, r: int, d: list[Factors], d_m: Tensor, dtype: torch.dtype) -> Tensor:
        (B, T, _, J, Dm, Du, _), d_old_m = self.sizes, torch.empty_like(d_m, dtype=dtype)
        update_backward[ceil_div(B * T * J, UPDATE_TILE), ceil_div(Dm, UPDATE_TILE)](
            d_m, d[r + 1].d_query, self.call.query_weight.contiguous(), self.keep[r], self.m[r],
            self.gate[r], d[r].d_gate, d_old_m, B * T * J, Dm, Du, self.call.keep_scale,
            **self.update_options,
        )
        return d_old_m

    def pooled_gradient(self, d: Factors) -> None:
        if not self.fuses_products:
            return super().pooled_gradient(d)
        B, T, _, J, Dm, Du, _ = self.sizes
        pooled_gradient[ceil_div(B * T, UPDATE_TILE), ceil_div(Du, UPDATE_TILE), J](
            d.d_gate, self.gate_weight, d.d_z, self.call.gram_weight.contiguous(),
            d.d_pooled, B * T, J, Dm, Du, **self.update_options,
        )
        return None
