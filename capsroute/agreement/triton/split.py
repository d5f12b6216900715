"""Routing by agreement with a sample's inputs shared among programs: two launches an iteration.

`pass_over_votes` sums one split of the inputs, and a `combine` kernel adds the splits in order.
Backward stores c and d_b, each 1 / D of the votes, so the votes' gradient is an outer product
that reads no votes. The tape and the shapes of the tiles are those of votes.py.
"""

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
from capsroute.runtime.launch import FUSED, UNFUSED, card_of
from capsroute.runtime.tensors import ceil_div, power_of_two
from capsroute.runtime.tiles import LOWEST, MOST_SPLITS, is_present, load_tile, my_split, store_tile

# Where these start depends on B and I, which must not cost a compilation.
ANY_SLOT = {"do_not_specialize_on_alignment": ["couplings", "d_logits", "d_input_weights"]}

# fmt: off


@triton.jit(do_not_specialize=["logit_stride", "count", "J", "iterations", "r"], **ANY_SLOT)
def pass_over_votes(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor,
    pooled: tensor, probes: tensor, normalizers: tensor,
    d_pooled: tensor, couplings: tensor, d_logits: tensor, d_input_weights: tensor,
    partials: tensor, split_scalars: tensor,
    logit_stride: tensor, sample_stride: tensor, input_stride: tensor, output_stride: tensor,
    count: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor,
    INPUTS: constexpr, OUTPUTS: constexpr, WIDTH: constexpr, OVER_OUTPUTS: constexpr,
) -> None:
    """A split's sum of c_ij vote_ij. Given d_pooled: of d_b_ij vote_ij, and it stores c and d_b."""
    sample, j, d = tl.program_id(0).to(tl.int64), tl.arange(0, OUTPUTS), tl.arange(0, WIDTH)
    rows, valid = (sample * iterations + r) * J + j, j < J
    if d_pooled is None:
        a = load_tile(probes, rows * D, valid & (r > 0), d, D)
        b_max, b_sum = tl.full((OUTPUTS,), LOWEST, tl.float32), tl.zeros((OUTPUTS,), tl.float32)
    else:
        s, a, b_max, b_sum = load_step(pooled, probes, normalizers, rows, valid, d, D)
        d_s = load_tile(d_pooled, rows * D, valid, d, D)
    begin, end = my_split(count, INPUTS)
    sums = tl.zeros((OUTPUTS, WIDTH), tl.float32)
    for start in range(begin, end, INPUTS):
        i = start + tl.arange(0, INPUTS).to(tl.int64)
        tile, logits, weights = load_votes(
            votes, initial, input_weights, mask, sample, i, j, d,
            logit_stride, sample_stride, input_stride, output_stride, count, J, D,
        )
        if d_pooled is not None:
            c, factors, d_weights = coupling_backward(
                tile, logits, weights, s, a, b_max, b_sum, d_s, OVER_OUTPUTS
            )
            store_tile(couplings, (sample * J + j) * count, valid, i, count, tl.trans(c))
            store_tile(d_logits, (sample * J + j) * count, valid, i, count, tl.trans(factors))
            if d_input_weights is not None:
                tl.store(d_input_weights + sample * count + i, d_weights, mask=i < count)
        elif OVER_OUTPUTS:
            factors = coupling(logits + tl.sum(tile * a[None], 2), b_max, b_sum, True) * weights
        else:  # a running softmax
            b = logits + tl.sum(tile * a[None], 2)
            new_max = tl.maximum(b_max, tl.max(b, 0))
            shrink, powers = tl.exp(b_max - new_max), tl.exp(b - new_max[None, :])
            b_max, b_sum, sums = new_max, b_sum * shrink + tl.sum(powers, 0), sums * shrink[:, None]
            factors = powers * weights
        sums += tl.sum(factors[:, :, None] * tile, 0)
    mine = (sample * J + j) * tl.num_programs(1) + tl.program_id(1)
    store_tile(partials, mine * D, valid, d, D, sums)
    if split_scalars is not None:
        tl.store(split_scalars + 2 * mine, b_max, mask=valid)
        tl.store(split_scalars + 2 * mine + 1, b_sum, mask=valid)


@triton.jit(do_not_specialize=["splits", "J", "iterations", "r"])
def combine_votes(
    partials: tensor, split_scalars: tensor, pooled: tensor, probes: tensor, normalizers: tensor,
    out: tensor, splits: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor, k: tensor,
    SQUASH_OUTPUT: constexpr, WIDTH: constexpr,
) -> None:
    """One (sample, j): s from its splits, and then a += squash(s), or the result.

    Without `out` it stops at the sum, which shared weights have yet to multiply.
    """
    pair, d = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WIDTH)
    row, valid = (pair // J * iterations + r) * J + pair % J, pair >= 0
    each = tl.arange(0, MOST_SPLITS)
    mine = pair * splits + each
    parts, b_max, b_sum = load_tile(partials, mine * D, each < splits, d, D), 0.0, 0.0
    if split_scalars is not None:
        maxes = tl.load(split_scalars + 2 * mine, mask=each < splits, other=LOWEST)
        b_sums = tl.load(split_scalars + 2 * mine + 1, mask=each < splits, other=0.0)
        b_max = tl.max(maxes, 0)
        shrink = tl.exp(maxes - b_max)
        b_sum = tl.sum(b_sums * shrink, 0)
        parts *= (shrink / tl.maximum(b_sum, 1.0))[:, None]
    s = tl.sum(parts, 0)[None, :]
    store_tile(pooled, row * D, valid, d, D, s)
    tl.store(normalizers + 2 * row, b_max)
    tl.store(normalizers + 2 * row + 1, b_sum)
    store_tile(probes, row * D, valid & (r == 0), d, D, tl.zeros_like(s))
    if out is not None:
        a, v = load_tile(probes, row * D, valid & (r > 0), d, D), squash(s, k)
        store_tile(probes, (row + J) * D, valid & (r + 1 < iterations), d, D, a + v)
        store_tile(out, pair * D, valid & (r + 1 == iterations), d, D, v if SQUASH_OUTPUT else s)


@triton.jit(do_not_specialize=["splits", "J", "iterations", "r"])
def combine_votes_backward(
    partials: tensor, later_d_v: tensor, d_v: tensor, pooled: tensor, d_pooled: tensor,
    splits: tensor, J: tensor, D: tensor, iterations: tensor, r: tensor, k: tensor,
    SQUASHED: constexpr, WIDTH: constexpr,
) -> None:
    """One (sample, j): iteration r's d_s. Every later a holds its v, so d_v is the sum of d_a."""
    pair, d = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WIDTH)
    row, valid = (pair // J * iterations + r) * J + pair % J, pair >= 0
    each = tl.arange(0, MOST_SPLITS)
    parts = load_tile(partials, (pair * splits + each) * D, each < splits, d, D)
    acc = tl.sum(parts.to(tl.float32), 0)[None, :]
    if later_d_v is not None:
        acc += load_tile(later_d_v, pair * D, valid, d, D)
    if d_v is not None:
        store_tile(d_v, pair * D, valid, d, D, acc)
    if SQUASHED:
        acc = squash_backward(load_tile(pooled, row * D, valid, d, D), acc, k)
    store_tile(d_pooled, row * D, valid, d, D, acc)


@triton.jit(do_not_specialize=["B", "count", "J", "iterations", "first"])
def vote_outer_product(
    mask: tensor, probes: tensor, d_pooled: tensor, couplings: tensor, d_logits: tensor,
    d_votes: tensor, B: tensor, count: tensor, J: tensor, D: tensor, iterations: tensor,
    first: tensor, INPUTS: constexpr, WIDTH: constexpr, UNIFORM: constexpr,
) -> None:
    """d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j, for some i and one j.

    The first iteration with a gradient has a = 0, or else its agreements are detached. If UNIFORM,
    its c is 1 / J and was not stored.
    """
    tiles, d = tl.cdiv(count, INPUTS), tl.arange(0, WIDTH)
    j, sample = tl.program_id(0) % J, (tl.program_id(0) // J // tiles).to(tl.int64)
    i = tl.program_id(0) // J % tiles * INPUTS + tl.arange(0, INPUTS)
    pairs, slot = (sample * J + j) * count + i, B.to(tl.int64) * count * J
    vector = ((sample * iterations + first) * J + j) * D + d
    if UNIFORM:
        c = tl.where(is_present(mask, sample, i, count), 1 / J, 0.0)
        pairs -= slot
    else:
        c = tl.load(couplings + pairs, mask=i < count, other=0.0).to(tl.float32)
    d_tile = c[:, None] * tl.load(d_pooled + vector, mask=d < D, other=0.0)[None, :]
    for _ in range(first + 1, iterations):
        pairs, vector = pairs + slot, vector + J * D
        c = tl.load(couplings + pairs, mask=i < count, other=0.0).to(tl.float32)
        d_b = tl.load(d_logits + pairs, mask=i < count, other=0.0).to(tl.float32)
        d_tile += c[:, None] * tl.load(d_pooled + vector, mask=d < D, other=0.0)[None, :]
        d_tile += d_b[:, None] * tl.load(probes + vector, mask=d < D, other=0.0)[None, :]
    store_tile(d_votes, ((sample * count + i) * J + j) * D, i < count, d, D, d_tile)


class Launcher(VoteLauncher):
    """A pass over splits of the inputs, and a kernel that combines them, for each iteration."""

    WARPS_EACH = 12  # as many as a multiprocessor holds, at up to 168 registers for a thread
    may_skip_first_pass = True

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        B, _, J, _, _ = call.sizes
        self.splits, width = self.set_tiles()
        self.partials = self.tape.s.new_empty(B, J, self.splits, width)
        self.combining = {"WIDTH": power_of_two(width), **UNFUSED}
        self.combining["num_warps"] = max(1, power_of_two(width) // 64)

    def set_tiles(self) -> tuple[int, int]:
        """Returns the number of splits, and the width of their sums."""
        B, count, _, _, K = self.call.sizes
        # With a warp for each 256 numbers, a thread sums over a tile's inputs on its own.
        warps = min(16, max(1, self.numbers // 256))
        inputs = min(4, max(1, 1_024 * warps // self.numbers))
        self.options = self.tile(inputs, warps) | UNFUSED
        return self.count_splits(max(1, ceil_div(count, inputs)), B * warps), K

    def count_splits(self, steps: int, warps: int) -> int:
        room = self.WARPS_EACH * card_of(self.call.inputs).multiprocessors // warps
        wanted = max(1, min(MOST_SPLITS.value, steps // 4, room))
        return ceil_div(steps, ceil_div(steps, wanted))

    def launch_pass(self, r: int, scalars: Tensor | None, *gradients: Tensor | None) -> None:
        """Backward gives d_pooled, and room for c, d_b and the gradient of the inputs' weights."""
        pass_over_votes[len(self.partials), self.splits](
            *self.inputs, *self.passed, *(gradients or [None] * 4), self.partials, scalars,
            *self.sizes, r, **self.options,
        )

    def forward(self) -> Tensor:
        call, (B, J, D) = self.call, self.call.out_shape
        out = call.inputs.new_empty(B, J, D)
        shape = B, J, self.splits, 2
        scalars = None if call.softmax_over_outputs else self.partials.new_empty(shape)
        for r in range(call.iterations):
            self.launch_pass(r, scalars)
            self.combine(r, scalars, out)
        return out

    def combine(self, r: int, scalars: Tensor | None, out: Tensor | None) -> None:
        call, (B, J, splits, width) = self.call, self.partials.shape
        combine_votes[(B * J,)](
            self.partials, scalars, *self.passed, out, splits, J, width, call.iterations, r, self.k,
            call.squash_output, **self.combining,
        )

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, (B, count, J, _, _), first = self.call, self.call.sizes, self.first
        # Without logits or weights the first couplings are uniform, and need no pass.
        is_plain = self.is_plain and call.softmax_over_outputs
        self.is_uniform = self.may_skip_first_pass and is_plain and not first
        passes = range(first + self.is_uniform, call.iterations)
        couplings, d_logits = (call.inputs.new_empty(len(passes), B, J, count) for _ in range(2))
        d_weights = (
            None if call.input_weights is None else self.partials.new_empty(len(passes), B, count)
        )
        d_pooled = torch.empty_like(self.tape.p)
        d_v = self.combine_backward(call.iterations - 1, d_out, None, d_pooled)
        for slot, r in reversed(list(enumerate(passes))):
            d_weight = None if d_weights is None else d_weights[slot]
            self.launch_pass(r, None, d_pooled, couplings[slot], d_logits[slot], d_weight)
            if r > first:
                d_v = self.combine_backward(r - 1, None, d_v, d_pooled)
        del self.partials
        d_inputs, d_W = self.input_gradients(d_pooled, couplings, d_logits)
        d_initial = self.by_pair(d_logits.sum(0, dtype=torch.float32)) if with_logits else None
        return call.gradients(
            d_inputs, d_initial, d_weights if d_weights is None else d_weights.sum(0), d_W
        )

    def by_pair(self, x: Tensor) -> Tensor:
        """What a pass has stored, as [B, I, J]."""
        return x.mT

    def combine_backward(
        self, r: int, d_out: Tensor | None, later_d_v: Tensor | None, d_pooled: Tensor
    ) -> Tensor | None:
        """Fills iteration r's d_pooled, from d_out or else from the last pass. Returns its d_v."""
        call, (B, J, D) = self.call, self.call.out_shape
        d_v = d_pooled.new_empty(B, J, D) if d_out is None else None
        partials, splits = (self.partials, self.splits) if d_out is None else (d_out, 1)
        combine_votes_backward[(B * J,)](
            partials, later_d_v, d_v, self.tape.s, d_pooled, splits, J, D, call.iterations, r,
            self.k, d_out is None or call.squash_output, **self.combining,
        )
        return d_v

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Of the inputs, and of any weight."""
        call, (B, count, J, D, _) = self.call, self.call.sizes
        d_votes, inputs = call.inputs.new_empty(B, count, J, D), min(256, 4_096 // self.width)
        if count:
            vote_outer_product[(B * ceil_div(count, inputs) * J,)](
                self.mask, self.tape.a, d_pooled, couplings, d_logits, d_votes,
                B, count, J, D, call.iterations, self.first, inputs, self.width, self.is_uniform,
                **FUSED,
            )
        return d_votes, None
