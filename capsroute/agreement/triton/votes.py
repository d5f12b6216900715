"""What the kernels of this folder share, and what all their launches begin with.

The logits are never stored, since with a_j the sum of the earlier v_j,

    b_ij = initial_ij + vote_ij . a_j

A tile of votes is [INPUTS, OUTPUTS, WIDTH], and what has no `i` is [OUTPUTS, WIDTH].
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.agreement.call import Call
from capsroute.agreement.torch import Tape
from capsroute.runtime.launch import as_bytes
from capsroute.runtime.tensors import power_of_two
from capsroute.runtime.tiles import LOWEST, is_present, load_tile


@triton.jit
def load_votes(
    votes: tensor, initial: tensor, input_weights: tensor, mask: tensor, sample: tensor,
    i: tensor, j: tensor, d: tensor, logit_stride: tensor, sample_stride: tensor,
    input_stride: tensor, output_stride: tensor, count: tensor, J: tensor, D: tensor,
) -> tuple[tensor, ...]:  # fmt: skip
    """The votes, 0 where there are none; their initial logits, -inf there; and the inputs' weights.

    An absent output comes as initial logits of -inf.
    """
    present = is_present(mask, sample, i, count)
    valid = present[:, None] & (j < J)[None, :]
    starts = i[:, None] * input_stride + j.to(tl.int64)[None, :] * output_stride
    inside = valid[:, :, None] & (d < D)[None, None, :]
    votes += sample * sample_stride
    tile = tl.load(votes + starts[:, :, None] + d[None, None, :], mask=inside, other=0.0)
    tile, weights = tile.to(tl.float32), 1.0
    if initial is None:
        logits = tl.where(valid, 0.0, float("-inf"))
    else:
        pairs = sample * logit_stride + i[:, None] * J + j[None, :]
        logits = tl.load(initial + pairs, mask=valid, other=float("-inf"))
        tile = tl.where((logits == float("-inf"))[:, :, None], 0.0, tile)
    if input_weights is not None:
        weights = tl.load(input_weights + sample * count + i, mask=present, other=0.0)[:, None]
    return tile, logits, weights


@triton.jit
def coupling(b: tensor, b_max: tensor, b_sum: tensor, OVER_OUTPUTS: constexpr) -> tensor:
    """c = softmax(b): over outputs, or over inputs given each output's max and sum."""
    if OVER_OUTPUTS:
        powers = tl.exp(b - tl.maximum(tl.max(b, 1), LOWEST)[:, None])
        c = powers / tl.maximum(tl.sum(powers, 1), 1.0)[:, None]
    else:
        c = tl.exp(b - b_max[None, :]) / tl.maximum(b_sum, 1.0)[None, :]
    return c


@triton.jit
def squash(s: tensor, k: tensor) -> tensor:
    squares = tl.sum(s * s, 1)
    return s * (tl.sqrt(squares) / (k + squares))[:, None]


@triton.jit
def squash_backward(s: tensor, d_v: tensor, k: tensor) -> tensor:
    squares = tl.sum(s * s, 1)
    length, inverse = tl.sqrt(squares), 1 / (k + squares)
    along_s = tl.sum(s * d_v, 1) / tl.where(length > 0, length, 1.0) * inverse
    return (length * inverse)[:, None] * d_v + (along_s * (k - squares) * inverse)[:, None] * s


@triton.jit
def load_step(
    pooled: tensor, probes: tensor, normalizers: tensor, rows: tensor, valid: tensor, d: tensor,
    D: tensor,
) -> tuple[tensor, ...]:  # fmt: skip
    """One iteration's s, a, max and sum."""
    s, a = load_tile(pooled, rows * D, valid, d, D), load_tile(probes, rows * D, valid, d, D)
    b_max = tl.load(normalizers + 2 * rows, mask=valid, other=0.0)
    return s, a, b_max, tl.load(normalizers + 2 * rows + 1, mask=valid, other=0.0)


@triton.jit
def coupling_backward(
    tile: tensor, logits: tensor, weights: tensor, s: tensor, a: tensor, b_max: tensor,
    b_sum: tensor, d_s: tensor, OVER_OUTPUTS: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """The weighted c; d_b = c (d_c - sum(c d_c)), where over inputs that sum is s . d_s; and the
    gradient of the inputs' weights."""
    c = coupling(logits + tl.sum(tile * a[None], 2), b_max, b_sum, OVER_OUTPUTS)
    d_c = tl.sum(tile * d_s[None], 2)
    d_weights = tl.sum(c * d_c, 1)
    if OVER_OUTPUTS:
        d_b = c * weights * (d_c - d_weights[:, None])
    else:  # Subtracting first leaves exactly 0 where one vote is all of s.
        weighted = (weights + tl.zeros_like(c))[:, :, None] * tile
        d_b = c * tl.sum((weighted - s[None]) * d_s[None], 2)
    return c * weights, d_b, d_weights


class VoteLauncher:
    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        (_, count, J, _, K), logits, weights = call.sizes, call.initial_logits, call.input_weights
        self.call, self.tape = call, Tape.of(tape)
        self.passed = self.tape.p, self.tape.q, self.tape.normalizers  # what a pass reads and fills
        x = call.inputs if call.inputs.stride(-1) == 1 else call.inputs.contiguous()
        if call.output_mask is not None:
            logits = x.new_zeros(count, J, dtype=torch.float32) if logits is None else logits
            logits = logits.where(call.output_mask[:, None], -torch.inf)
        dense = [None if y is None else y.contiguous() for y in (logits, weights)]
        self.U, self.mask, self.is_plain = (
            x,
            as_bytes(call.mask),
            logits is None and weights is None,
        )
        self.inputs = x, *dense, self.mask
        # Capsules are read as votes that all outputs share.
        self.strides = *x.stride()[:2], x.stride(2) if x.dim() == 4 else 0
        self.logit_stride = count * J if logits is not None and logits.dim() == 3 else 0
        self.sizes = self.logit_stride, *self.strides, count, J, K, call.iterations
        self.first, self.k = call.first_with_gradient, call.squash_constant
        self.width = power_of_two(K)
        self.numbers = power_of_two(J) * self.width  # of one input's votes, padded

    def tile(self, inputs: int, warps: int) -> dict[str, Any]:
        return {
            "INPUTS": inputs,
            "OUTPUTS": self.numbers // self.width,
            "WIDTH": self.width,
            "OVER_OUTPUTS": self.call.softmax_over_outputs,
            "num_warps": warps,
            "num_stages": 1,
        }
