"""A capsule layer with a matrix for each pair, in the loop of split.py. No votes are stored.

A tile of SAMPLES makes one input's votes at a time, in registers, as [SAMPLES, OUTPUTS, WIDTH].
TERMS holds a capsule's K features.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.agreement.triton import split
from capsroute.runtime.launch import UNFUSED, precision_of
from capsroute.runtime.tensors import ceil_div, power_of_two
from capsroute.runtime.tiles import LOWEST, add_product, load_tile, my_split, store_tile

ANY_SIZE = ["sample_stride", "B", "count", "J", "iterations"]
TILE_SAMPLES = 16

# fmt: off


@triton.jit
def load_rows(x: tensor, rows: tensor, valid: tensor, D: tensor, WIDTH: constexpr) -> tensor:
    """[SAMPLES, OUTPUTS, WIDTH], from rows [SAMPLES, OUTPUTS] of D numbers."""
    d = tl.arange(0, WIDTH)[None, None, :]
    return tl.load(x + rows[:, :, None] * D + d, mask=valid[:, :, None] & (d < D), other=0.0)


@triton.jit
def matrices_of(
    i: tensor, J: tensor, D: tensor, K: tensor, OUTPUTS: constexpr, WIDTH: constexpr
) -> tuple[tensor, tensor]:
    """Where each (j, d) row of input i's matrices starts, and which of them exist."""
    places = tl.arange(0, OUTPUTS * WIDTH)
    j, d = places // WIDTH, places % WIDTH
    return ((i.to(tl.int64) * J + j) * D + d) * K, (j < J) & (d < D)


@triton.jit
def has_input(mask: tensor, sample: tensor, i: tensor, B: tensor, count: tensor) -> tensor:
    present = sample < B
    if mask is not None:
        present = present & (tl.load(mask + sample * count + i, mask=present, other=0) != 0)
    return present


@triton.jit(do_not_specialize=[*ANY_SIZE, "logit_stride", "r"], **split.ANY_SLOT)
def pass_over_pairs(
    U: tensor, initial: tensor, input_weights: tensor, mask: tensor, W: tensor,
    pooled: tensor, probes: tensor, normalizers: tensor,
    d_pooled: tensor, couplings: tensor, d_logits: tensor, d_input_weights: tensor,
    partials: tensor, split_scalars: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor,
    B: tensor, count: tensor, J: tensor, D: constexpr, K: constexpr, iterations: tensor, r: tensor,
    SAMPLES: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, TERMS: constexpr,
    OVER_OUTPUTS: constexpr, PRECISION: constexpr,
) -> None:
    """As `pass_over_votes`. It stores c and d_b as [I, B, J]."""
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    j, k = tl.arange(0, OUTPUTS)[None, :], tl.arange(0, TERMS)
    rows, valid = (sample[:, None] * iterations + r) * J + j, (sample < B)[:, None] & (j < J)
    a = load_rows(probes, rows, valid & (r > 0), D, WIDTH)
    if d_pooled is None:
        b_max, b_sum = tl.full(rows.shape, LOWEST, tl.float32), tl.zeros(rows.shape, tl.float32)
    else:
        b_max = tl.load(normalizers + 2 * rows, mask=valid, other=0.0)
        b_sum = tl.load(normalizers + 2 * rows + 1, mask=valid, other=0.0)
        d_s = load_rows(d_pooled, rows, valid, D, WIDTH)
        s = load_rows(pooled, rows, valid, D, WIDTH)

    begin, end = my_split(count, 1)
    sums = tl.zeros((SAMPLES, OUTPUTS, WIDTH), tl.float32)
    for step in range(begin, end):
        # vote_ij = W_ij u_i, and b_ij = initial_ij + vote_ij . a_j
        i = step + tl.zeros((), tl.int64)
        present = has_input(mask, sample, i, B, count)
        u = load_tile(U, sample * sample_stride + i * input_stride, present, k, K)
        starts, exists = matrices_of(i, J, D, K, OUTPUTS, WIDTH)
        matrices = tl.trans(load_tile(W, starts, exists, k, K))
        zeros = tl.zeros((SAMPLES, OUTPUTS * WIDTH), tl.float32)
        votes = add_product(zeros, u, matrices, PRECISION)
        votes, takes_part = tl.reshape(votes, sums.shape), present[:, None] & (j < J)
        b = tl.where(takes_part, tl.sum(votes * a, 2), float("-inf"))
        if initial is not None:
            b += tl.load(initial + sample[:, None] * logit_stride + i * J + j, takes_part, 0.0)
        weights = 1.0
        if input_weights is not None:
            weights = tl.load(input_weights + sample * count + i, mask=present, other=0.0)[:, None]

        if OVER_OUTPUTS:
            powers = tl.exp(b - tl.maximum(tl.max(b, 1), LOWEST)[:, None])
            c = powers / tl.maximum(tl.sum(powers, 1), 1.0)[:, None]
        elif d_pooled is None:  # a running softmax
            new_max = tl.maximum(b_max, b)
            shrink, c = tl.exp(b_max - new_max), tl.exp(b - new_max)
            b_max, b_sum, sums = new_max, b_sum * shrink + c, sums * shrink[:, :, None]
        else:
            c = tl.exp(b - b_max) / tl.maximum(b_sum, 1.0)
        factors = c * weights

        if d_pooled is not None:  # d_b = c (d_c - sum(c d_c))
            d_c, pairs = tl.sum(votes * d_s, 2), (i * B + sample) * J
            d_weights = tl.sum(c * d_c, 1)
            store_tile(couplings, pairs, sample < B, tl.arange(0, OUTPUTS), J, factors)
            if OVER_OUTPUTS:
                factors *= d_c - d_weights[:, None]
            else:
                weighted = (weights + tl.zeros_like(c))[:, :, None] * votes
                factors = c * tl.sum((weighted - s) * d_s, 2)
            store_tile(d_logits, pairs, sample < B, tl.arange(0, OUTPUTS), J, factors)
            if d_input_weights is not None:
                tl.store(d_input_weights + sample * count + i, d_weights, mask=sample < B)
        sums += factors[:, :, None] * votes

    mine = (sample[:, None] * J + j) * tl.num_programs(1) + tl.program_id(1)
    d = tl.arange(0, WIDTH)[None, None, :]
    tl.store(partials + mine[:, :, None] * D + d, sums, mask=valid[:, :, None] & (d < D))
    if split_scalars is not None:
        tl.store(split_scalars + 2 * mine, b_max, mask=valid)
        tl.store(split_scalars + 2 * mine + 1, b_sum, mask=valid)


@triton.jit(do_not_specialize=[*ANY_SIZE, "first"])
def pair_gradients(
    U: tensor, mask: tensor, W: tensor, probes: tensor, d_pooled: tensor, couplings: tensor,
    d_logits: tensor, d_U: tensor, d_W: tensor, sample_stride: tensor, input_stride: tensor,
    B: tensor, count: tensor, J: tensor, D: constexpr, K: constexpr, iterations: tensor,
    first: tensor, SAMPLES: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, TERMS: constexpr,
    PRECISION: constexpr,
) -> None:
    """For one input: d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, and from that
    d_u_i = sum_j W_ij^T d_vote_ij, and d_W_ij = the sum over samples of d_vote_ij u_i^T."""
    i, j, k = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS)[None, :], tl.arange(0, TERMS)
    starts, exists = matrices_of(i, J, D, K, OUTPUTS, WIDTH)
    matrices = load_tile(W, starts, exists, k, K)
    d_matrices = tl.zeros((OUTPUTS * WIDTH, TERMS), tl.float32)
    for start in range(0, B, SAMPLES):
        sample = start + tl.arange(0, SAMPLES).to(tl.int64)
        present = has_input(mask, sample, i, B, count)
        valid, d_votes = present[:, None] & (j < J), tl.zeros((SAMPLES, OUTPUTS, WIDTH), tl.float32)
        for r in range(first, iterations):
            rows = (sample[:, None] * iterations + r) * J + j
            pairs = ((i + (r - first) * count.to(tl.int64)) * B + sample[:, None]) * J + j
            c = tl.load(couplings + pairs, mask=valid, other=0.0).to(tl.float32)
            d_votes += c[:, :, None] * load_rows(d_pooled, rows, valid, D, WIDTH)
            if r > first:  # Before that, a is 0, or else the agreements are detached.
                d_b = tl.load(d_logits + pairs, mask=valid, other=0.0).to(tl.float32)
                d_votes += d_b[:, :, None] * load_rows(probes, rows, valid, D, WIDTH)
        flat = tl.reshape(d_votes, (SAMPLES, OUTPUTS * WIDTH))
        d_u = add_product(tl.zeros((SAMPLES, TERMS), tl.float32), flat, matrices, PRECISION)
        store_tile(d_U, (sample * count + i) * K, sample < B, k, K, d_u)
        u = load_tile(U, sample * sample_stride + i * input_stride, present, k, K)
        d_matrices = add_product(d_matrices, tl.trans(flat), u, PRECISION)
    store_tile(d_W, starts, exists, k, K, d_matrices)


class Launcher(split.Launcher):
    WARPS_EACH = 16  # at up to 128 registers
    may_skip_first_pass = False

    def set_tiles(self) -> tuple[int, int]:
        call, (B, count, J, D, K) = self.call, self.call.sizes
        assert call.weight is not None
        self.W, outputs = call.weight.contiguous(), power_of_two(J)
        width = max(power_of_two(D), 16 // outputs)
        warps = max(4, outputs * width // 32)
        self.arguments = *self.strides[:2], B, count, J, D, K, call.iterations
        self.options = dict(
            SAMPLES=TILE_SAMPLES, OUTPUTS=outputs, WIDTH=width, TERMS=max(16, power_of_two(K)),
            PRECISION=precision_of(self.W), num_warps=warps, num_stages=1, **UNFUSED,
        )
        return self.count_splits(max(1, count), ceil_div(B, TILE_SAMPLES) * warps), D

    def launch_pass(self, r: int, scalars: Tensor | None, *gradients: Tensor | None) -> None:
        pass_over_pairs[ceil_div(len(self.partials), TILE_SAMPLES), self.splits](
            *self.inputs, self.W, *self.passed, *(gradients or [None] * 4), self.partials, scalars,
            self.logit_stride, *self.arguments, r, OVER_OUTPUTS=self.call.softmax_over_outputs,
            **self.options,
        )

    def by_pair(self, x: Tensor) -> Tensor:
        B, J, count = x.shape
        return x.view(count, B, J).transpose(0, 1)

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        d_U, d_W = self.W.new_empty(self.call.inputs.shape), torch.empty_like(self.W)
        if len(self.W):
            pair_gradients[(len(self.W),)](
                self.U, self.mask, self.W, self.tape.a, d_pooled, couplings, d_logits, d_U, d_W,
                *self.arguments, self.first, **self.options,
            )
        return d_U, d_W
