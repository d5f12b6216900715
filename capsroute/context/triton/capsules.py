"""The kernels that go over the capsules once for a whole call: their norms, and their gradient."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.call import Call
from capsroute.context.loop import Loop
from capsroute.context.tape import Factors
from capsroute.context.triton.scores import load_statistics, padded, standardize
from capsroute.runtime.launch import FUSED, as_bytes, precision_of, unit_of
from capsroute.runtime.tensors import ceil_div, power_of_two
from capsroute.runtime.tiles import add_product, aligned, is_present, load_tile, store_tile

MEASURED_CAPSULES = 16

# fmt: off


@triton.jit(do_not_specialize=["N"])
def measure_capsules(
    U: tensor, mask: tensor, statistics: tensor,
    sample_stride: tensor, capsule_stride: tensor, N: tensor, Du: tensor, eps: tensor,
    ROWS: constexpr, WIDTH: constexpr, UNIT: constexpr,
) -> None:
    """Each capsule's mean and inverse norm."""
    tiles = tl.cdiv(N, ROWS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    i = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    features = tl.arange(0, WIDTH)
    present = is_present(mask, sample, i, N)
    U += sample * aligned(sample_stride, UNIT)
    u = load_tile(U, i * aligned(capsule_stride, UNIT), present, features, aligned(Du, UNIT))
    _, mean, inverse_norm = standardize(u.to(tl.float32), features, Du, eps)
    tl.store(statistics + (sample * N + i) * 2, mean, mask=i < N)
    tl.store(statistics + (sample * N + i) * 2 + 1, inverse_norm, mask=i < N)


@triton.jit(do_not_specialize=["B", "sample_rows", "N", "iterations"])
def capsule_gradient(
    U: tensor, mask: tensor, statistics: tensor, weights: tensor, d_pooled: tensor,
    d_scores: tensor, query: tensor, d_agreement: tensor, z: tensor, pearson: tensor, pull: tensor,
    d_U: tensor, sample_stride: tensor, capsule_stride: tensor, B: tensor, sample_rows: tensor,
    N: tensor, Du: tensor, iterations: tensor,
    ROWS: constexpr, CAPSULES: constexpr, COLUMNS: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.

    That part needs each capsule's sum of d_score pearson: `pull`, or else `pearson` to make it of.
    """
    tiles = tl.cdiv(N, CAPSULES)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    i = tl.program_id(0) % tiles * CAPSULES + tl.arange(0, CAPSULES)
    columns, padded_n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), padded(N)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)

    d_u = tl.zeros((CAPSULES, COLUMNS), tl.float32)
    norm_partials = tl.zeros((ROWS, CAPSULES), tl.float32)
    for first in range(0, iterations * sample_rows, ROWS):
        terms = first + tl.arange(0, ROWS)
        slot = (terms // sample_rows).to(tl.int64)
        rows = (slot * B + sample) * sample_rows + terms % sample_rows
        scores, vectors = rows * padded_n, rows * Du
        valid, has_z = slot < iterations, slot < iterations - 1

        w = load_tile(weights, scores, valid, i, padded_n)
        d_s = load_tile(d_pooled, vectors, valid, columns, Du)
        d_u = add_product(d_u, tl.trans(w), d_s, PRECISION)
        d_score = load_tile(d_scores, scores, valid, i, padded_n)
        q = load_tile(query, vectors, valid, columns, Du)
        d_u = add_product(d_u, tl.trans(d_score), q, PRECISION)
        d_a = load_tile(d_agreement, scores, has_z, i, padded_n)
        d_u = add_product(d_u, tl.trans(d_a), load_tile(z, vectors, has_z, columns, Du), PRECISION)
        if pull is None:
            norm_partials += d_score.to(tl.float32) * load_tile(pearson, scores, valid, i, padded_n)

    present = is_present(mask, sample, i, N)
    mean, inverse_norm = load_statistics(statistics, sample, i, N, present)
    U += sample * aligned(sample_stride, UNIT)
    u = load_tile(U, i.to(tl.int64) * capsule_stride, present, columns, Du)
    if pull is None:
        along_u = tl.sum(norm_partials, 0)
    else:
        along_u = tl.load(pull + sample * N + i, mask=present, other=0.0)
    d_u -= (along_u * inverse_norm)[:, None] * (u.to(tl.float32) - mean[:, None])
    d_u = tl.where(present[:, None], d_u, 0.0)
    store_tile(d_U, (sample * N + i) * Du, i < N, columns, Du, d_u)


class CapsuleLoop(Loop):
    """Launches these kernels for every Triton plan. B, T and N set no tile."""

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        U, self.mask = self.lay_out(call.capsules), as_bytes(call.mask)
        self.capsules, self.strides = (U, self.mask, self.statistics), U.stride()[:2]
        self.precision, self.is_half = precision_of(U), U.element_size() == 2
        self.width = max(16, power_of_two(self.sizes.Du))
        self.unit = unit_of(self.sizes.Du, *self.strides)
        self.group = power_of_two(self.sizes.J) if call.softmax_over_outputs else 0

    def lay_out(self, U: Tensor) -> Tensor:
        return U if U.stride(2) == 1 else U.contiguous()

    def measure_capsules(self) -> None:
        B, _, N, _, _, Du, _ = self.sizes
        measure_capsules[(B * ceil_div(N, MEASURED_CAPSULES),)](
            *self.capsules, *self.strides, N, Du, self.call.eps, MEASURED_CAPSULES, self.width,
            self.unit, **FUSED,
        )

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        tiles = (min(self.width, 256), 2) if self.is_half else (64, 3)
        self.launch_capsule_gradient(factors, d_U, None, *tiles)

    def launch_capsule_gradient(
        self, factors: Factors, d_U: Tensor, pull: Tensor | None, columns: int, stages: int
    ) -> None:
        (B, T, N, J, _, Du, _), tape, capsules = self.sizes, self.tape, 64
        capsule_gradient[B * ceil_div(N, capsules), ceil_div(Du, columns)](
            *self.capsules, factors.weights, factors.d_pooled, factors.d_scores, tape.query,
            factors.d_agreement, tape.z, tape.pearson if pull is None else None, pull, d_U,
            *self.strides, B, T * J, N, Du, self.call.iterations,
            ROWS=16, CAPSULES=capsules, COLUMNS=columns, UNIT=self.unit, PRECISION=self.precision,
            num_warps=4, num_stages=stages, **FUSED,
        )
