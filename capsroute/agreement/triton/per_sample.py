"""One program takes a sample through all iterations, with a pass over its votes for each."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.agreement.call import Call
from capsroute.agreement.triton.votes import (
    VoteLauncher,
    coupling,
    coupling_backward,
    load_step,
    load_votes,
    squash,
    squash_backward,
)
from capsroute.runtime.launch import FUSED, UNFUSED
from capsroute.runtime.tensors import ceil_div
from capsroute.runtime.tiles import LOWEST, load_tile, rounded, store_tile

UNSPECIALIZED = ["logit_stride", "count", "J", "iterations"]

# fmt: off


@triton.jit(do_not_specialize=UNSPECIALIZED)
def agree(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalizers: tensor, out: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, k: tensor, SQUASH_OUTPUT: constexpr,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    a = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    s = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    for r in range(iterations):
        b_max, b_sum = tl.full((OUTPUTS,), LOWEST, tl.float32), tl.zeros((OUTPUTS,), tl.float32)
        sums = tl.zeros((INPUTS, OUTPUTS, WIDTH), tl.float32)  # Threads add them up only once.
        for start in range(0, count, INPUTS):
            tile, logits, weights = load_votes(
                votes, initial, input_weights, mask, sample,
                start + tl.arange(0, INPUTS).to(tl.int64), j, d,
                logit_stride, sample_stride, input_stride, output_stride, count, J, D,
            )
            b = logits + tl.sum(tile * a[None], 2)
            if OVER_OUTPUTS:
                sums += (coupling(b, b_max, b_sum, True) * weights)[:, :, None] * tile
            else:  # a running softmax
                new_max = tl.maximum(b_max, tl.max(b, 0))
                shrink, powers = tl.exp(b_max - new_max), tl.exp(b - new_max[None, :])
                sums = sums * shrink[None, :, None] + (powers * weights)[:, :, None] * tile
                b_max, b_sum = new_max, b_sum * shrink + tl.sum(powers, 0)
        s = tl.sum(sums, 0) / tl.maximum(b_sum, 1.0)[:, None]
        rows = (sample * iterations + r) * J + j
        store_tile(pooled, rows * D, j < J, d, D, s)
        store_tile(probes, rows * D, j < J, d, D, a)
        tl.store(normalizers + 2 * rows, b_max, mask=j < J)
        tl.store(normalizers + 2 * rows + 1, b_sum, mask=j < J)
        a += squash(s, k)
    if SQUASH_OUTPUT:
        s = squash(s, k)
    store_tile(out, (sample * J + j) * D, j < J, d, D, s)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "first"])
def agree_backward(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalizers: tensor, d_out: tensor, d_pooled: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, first: tensor, k: tensor,
    SQUASH_OUTPUT: constexpr,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:
    """Each d_s, from the last iteration back to `first`."""
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    rows = (sample * iterations + iterations - 1) * J + j
    d_s = load_tile(d_out, (sample * J + j) * D, j < J, d, D).to(tl.float32)
    if SQUASH_OUTPUT:
        d_s = squash_backward(load_tile(pooled, rows * D, j < J, d, D), d_s, k)
    store_tile(d_pooled, rows * D, j < J, d, D, d_s)
    # Every later a holds an iteration's v, so d_v is the sum of the later d_a.
    d_v = tl.zeros((INPUTS, OUTPUTS, WIDTH), tl.float32)
    for _ in range(first + 1, iterations):
        s, a, b_max, b_sum = load_step(pooled, probes, normalizers, rows, j < J, d, D)
        for start in range(0, count, INPUTS):
            tile, logits, weights = load_votes(
                votes, initial, input_weights, mask, sample,
                start + tl.arange(0, INPUTS).to(tl.int64), j, d,
                logit_stride, sample_stride, input_stride, output_stride, count, J, D,
            )
            d_b = coupling_backward(tile, logits, weights, s, a, b_max, b_sum, d_s, OVER_OUTPUTS)[1]
            d_v += d_b[:, :, None] * tile
        rows -= J
        d_s = squash_backward(load_tile(pooled, rows * D, j < J, d, D), tl.sum(d_v, 0), k)
        store_tile(d_pooled, rows * D, j < J, d, D, d_s)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "first"])
def vote_gradient(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalizers: tensor, d_pooled: tensor,
    d_votes: tensor, d_logits: tensor, d_input_weights: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, first: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:
    """d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, for one tile."""
    tiles, j, d = tl.cdiv(count, INPUTS), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0) % tiles * INPUTS + tl.arange(0, INPUTS)).to(tl.int64)
    tile, logits, weights = load_votes(
        votes, initial, input_weights, mask, sample, i, j, d,
        logit_stride, sample_stride, input_stride, output_stride, count, J, D,
    )
    d_tile, d_initial = tl.zeros(tile.shape, tl.float32), tl.zeros(logits.shape, tl.float32)
    d_weights = tl.zeros((INPUTS,), tl.float32)
    for r in range(first, iterations):
        rows = (sample * iterations + r) * J + j
        s, a, b_max, b_sum = load_step(pooled, probes, normalizers, rows, j < J, d, D)
        d_s = load_tile(d_pooled, rows * D, j < J, d, D)
        c, d_b, d_w = coupling_backward(
            tile, logits, weights, s, a, b_max, b_sum, d_s, OVER_OUTPUTS
        )
        # The first iteration with a gradient has a = 0, or else its agreements are detached.
        d_tile += c[:, :, None] * d_s[None] + tl.where(r > first, d_b, 0.0)[:, :, None] * a[None]
        d_initial += d_b
        d_weights += d_w
    pairs = (sample * count + i)[:, None] * J + j[None, :]
    valid = (i < count)[:, None] & (j < J)[None, :]
    inside = valid[:, :, None] & (d < D)[None, None, :]
    d_tile = rounded(d_tile, d_votes.dtype.element_ty)
    tl.store(d_votes + pairs[:, :, None] * D + d[None, None, :], d_tile, mask=inside)
    if d_logits is not None:
        tl.store(d_logits + pairs, d_initial, mask=valid)
    if d_input_weights is not None:
        tl.store(d_input_weights + sample * count + i, d_weights, mask=i < count)


class Launcher(VoteLauncher):
    TILE_NUMBERS = 8_192  # 16 for each thread of 16 warps, which leaves registers for the sums

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        inputs = min(128, max(1, self.TILE_NUMBERS // self.numbers))
        self.options = self.tile(inputs, 16 if inputs * self.numbers >= self.TILE_NUMBERS else 4)

    def forward(self) -> Tensor:
        call = self.call
        out = call.inputs.new_empty(call.out_shape)
        # Where loads are vectors, a lane adds up several products before it shuffles.
        has_vectors = math.gcd(self.U.data_ptr(), *self.strides, out.shape[2]) % 16 == 0
        agree[(len(out),)](
            *self.inputs, *self.passed, out, *self.sizes, self.k, call.squash_output,
            **self.options, **(FUSED if has_vectors else UNFUSED),
        )
        return out

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, tape, (B, count, J, D, _) = self.call, self.passed, self.call.sizes
        d_pooled, d_votes = torch.empty_like(self.tape.s), call.inputs.new_empty(B, count, J, D)
        d_logits = d_pooled.new_empty(B, count, J) if with_logits else None
        d_weights = None if call.input_weights is None else d_pooled.new_empty(B, count)
        if count:
            agree_backward[(B,)](
                *self.inputs, *tape, d_out, d_pooled,
                *self.sizes, self.first, self.k, call.squash_output, **self.options, **UNFUSED,
            )
            vote_gradient[(B * ceil_div(count, self.options["INPUTS"]),)](
                *self.inputs, *tape, d_pooled, d_votes, d_logits, d_weights,
                *self.sizes, self.first, **self.options, **UNFUSED,
            )
        return call.gradients(d_votes, d_logits, d_weights, None)
