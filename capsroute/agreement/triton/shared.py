"""A capsule layer with shared weights, in the loop of split.py. No votes are formed.

The passes take the capsules for votes, and `through_weights` comes between them:

    p_j = c_j U        s_j = W_j p_j        q_j = W_j^T a_j        b_j = initial_j + U q_j
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.agreement.call import Call
from capsroute.agreement.torch import weight_gradient
from capsroute.agreement.triton import split
from capsroute.agreement.triton.votes import squash, squash_backward
from capsroute.runtime.launch import UNFUSED, precision_of
from capsroute.runtime.tensors import ceil_div, power_of_two
from capsroute.runtime.tiles import add_product, load_tile, store_tile

TILE_SAMPLES = 16

# fmt: off


@triton.jit
def to_votes(
    x: tensor, starts: tensor, valid: tensor, W: tensor, d: tensor, D: tensor, K: tensor,
    CHUNK: constexpr, PRECISION: constexpr,
) -> tensor:
    """W x, for some rows of x."""
    acc = tl.zeros((starts.shape[0], d.shape[0]), tl.float32)
    for first in range(0, K, CHUNK):
        k = first + tl.arange(0, CHUNK)
        columns = tl.trans(load_tile(W, d * K, d < D, k, K))
        acc = add_product(acc, load_tile(x, starts, valid, k, K), columns, PRECISION)
    return acc


@triton.jit
def to_capsules(
    y: tensor, x: tensor, starts: tensor, valid: tensor, W: tensor, d: tensor, D: tensor, K: tensor,
    CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """Stores W^T y in some rows of x."""
    for first in range(0, K, CHUNK):
        k, zeros = first + tl.arange(0, CHUNK), tl.zeros((y.shape[0], CHUNK), tl.float32)
        product = add_product(zeros, y, load_tile(W, d * K, d < D, k, K), PRECISION)
        store_tile(x, starts, valid, k, K, product)


@triton.jit(do_not_specialize=["B", "J", "iterations", "r"])
def through_weights(
    W: tensor, pooled: tensor, probes: tensor, sums: tensor, earlier: tensor, out: tensor,
    weight_stride: tensor, B: tensor, J: tensor, D: tensor, K: tensor, iterations: tensor,
    r: tensor, k: tensor, SQUASH_OUTPUT: constexpr,
    SAMPLES: constexpr, WIDTH: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """For one j: s = W p, and then a += squash(s) and q = W^T a, or the result."""
    sample, j = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES), tl.program_id(1)
    rows, valid, d = (sample * iterations + r) * J + j, sample < B, tl.arange(0, WIDTH)
    W += j * weight_stride
    s = to_votes(pooled, rows * K, valid, W, d, D, K, CHUNK, PRECISION)
    store_tile(sums, rows * D, valid, d, D, s)
    store_tile(earlier, rows * D, valid & (r == 0), d, D, tl.zeros_like(s))
    if r + 1 < iterations:
        a = load_tile(earlier, rows * D, valid & (r > 0), d, D) + squash(s, k)
        store_tile(earlier, (rows + J) * D, valid, d, D, a)
        to_capsules(a, probes, (rows + J) * K, valid, W, d, D, K, CHUNK, PRECISION)
    else:
        store_tile(out, (sample * J + j) * D, valid, d, D, squash(s, k) if SQUASH_OUTPUT else s)


@triton.jit(do_not_specialize=["B", "J", "iterations", "r"])
def through_weights_backward(
    W: tensor, sums: tensor, d_out: tensor, d_probes: tensor, later_d_v: tensor, d_v: tensor,
    d_sums: tensor, d_pooled: tensor,
    weight_stride: tensor, B: tensor, J: tensor, D: tensor, K: tensor, iterations: tensor,
    r: tensor, k: tensor, SQUASHED: constexpr,
    SAMPLES: constexpr, WIDTH: constexpr, CHUNK: constexpr, PRECISION: constexpr,
) -> None:
    """For one j: d_v is d_out, or the sum of the later d_a = W d_q. Then d_s, and d_p = W^T d_s."""
    sample, j = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES), tl.program_id(1)
    rows, valid, d = (sample * iterations + r) * J + j, sample < B, tl.arange(0, WIDTH)
    pairs = sample * J + j
    W += j * weight_stride
    if d_out is None:
        acc = to_votes(d_probes, pairs * K, valid, W, d, D, K, CHUNK, PRECISION)
        if later_d_v is not None:
            acc += load_tile(later_d_v, pairs * D, valid, d, D)
        store_tile(d_v, pairs * D, valid, d, D, acc)
    else:
        acc = load_tile(d_out, pairs * D, valid, d, D).to(tl.float32)
    if SQUASHED:
        acc = squash_backward(load_tile(sums, rows * D, valid, d, D), acc, k)
    store_tile(d_sums, rows * D, valid, d, D, acc)
    to_capsules(acc, d_pooled, rows * K, valid, W, d, D, K, CHUNK, PRECISION)


class Launcher(split.Launcher):
    may_skip_first_pass = False

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        self.W = None if call.weight is None else call.weight.contiguous()
        if self.W is None:
            return
        B, _, J, D, K = call.sizes
        self.d_probes: list[Tensor] = []
        self.grid, width = (ceil_div(B, TILE_SAMPLES), J), max(16, power_of_two(D))
        self.arguments = D * K * (len(self.W) > 1), B, J, D, K, call.iterations
        self.multiplying = dict(
            SAMPLES=TILE_SAMPLES, WIDTH=width, CHUNK=16 if width > 128 else 32,
            PRECISION=precision_of(self.W), num_warps=8 if width > 128 else 4, num_stages=2,
            **UNFUSED,
        )

    def combine(self, r: int, scalars: Tensor | None, out: Tensor | None) -> None:
        super().combine(r, scalars, out if self.W is None else None)
        if self.W is not None:
            tape = self.tape
            through_weights[self.grid](
                self.W, tape.p, tape.q, tape.s, tape.a, out, *self.arguments, r, self.k,
                self.call.squash_output, **self.multiplying,
            )

    def combine_backward(
        self, r: int, d_out: Tensor | None, later_d_v: Tensor | None, d_pooled: Tensor
    ) -> Tensor | None:
        if self.W is None:
            return super().combine_backward(r, d_out, later_d_v, d_pooled)
        d_q = d_v = None
        if d_out is None:
            d_q, d_v = self.partials.sum(2), d_pooled.new_empty(self.call.out_shape)
            self.d_probes.insert(0, d_q[:, None])
        else:
            self.d_sums = torch.empty_like(self.tape.s)
        through_weights_backward[self.grid](
            self.W, self.tape.s, d_out, d_q, later_d_v, d_v, self.d_sums, d_pooled,
            *self.arguments, r, self.k, d_out is None or self.call.squash_output,
            **self.multiplying,
        )
        return d_v

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """d_U = the sum of c^T d_p + d_b^T q, and d_W = the sum of d_s p^T + a d_q^T."""
        first, (p, q, _) = self.first, self.passed
        factors = torch.cat([couplings.transpose(0, 1), d_logits[1:].transpose(0, 1)], dim=1)
        vectors = torch.cat([d_pooled[:, first:], q[:, first + 1 :]], dim=1).to(factors.dtype)
        d_U = factors.flatten(1, 2).mT @ vectors.flatten(1, 2)
        if self.W is None:
            return d_U, None
        left = torch.cat([self.d_sums[:, first:], self.tape.a[:, first + 1 :]], dim=1)
        right = torch.cat([p[:, first:], *self.d_probes], dim=1)
        return d_U, weight_gradient(self.W, left.transpose(1, 2), right.transpose(1, 2))
