"""The launches that all Triton plans of context-guided routing share. B, T and N set no tile."""

from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import ceil_div
from capsroute.backends.calls import Call, power_of_two
from capsroute.backends.gpu_tape import Factors
from capsroute.backends.steps import Steps
from capsroute.backends.triton.capsules import capsule_gradient, measure_capsules
from capsroute.backends.triton.launch import FUSED, as_bytes, precision_of, unit_of
from capsroute.backends.triton.update import pooled_gradient, update, update_backward

MEASURED_CAPSULES = 16
UPDATE_TILE = 64  # rows and columns


class TritonSteps(Steps):
    fuses_products = False  # whether z and d_s come from our kernels rather than the library's

    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        U = self.lay_out(call.capsules)
        self.pictures, self.strides = (U, as_bytes(call.mask), self.statistics), U.stride()[:2]
        self.keep = self.slots(as_bytes(call.keep))
        self.precision, self.is_half = precision_of(U), U.element_size() == 2
        self.width = max(16, power_of_two(self.sizes[5]))
        self.unit = unit_of(self.sizes[5], *self.strides)
        self.group = power_of_two(self.sizes[3]) if call.softmax_over_outputs else 0
        self.chunk = min(self.width, 128 // U.element_size())  # one cache line
        self.update_options = dict(
            ROWS=UPDATE_TILE, COLUMNS=UPDATE_TILE, CHUNK=self.chunk, PRECISION=self.precision,
            num_warps=4, num_stages=3, **FUSED,
        )  # fmt: skip
        self.query_weight, self.gate_weight = (
            call.query_weight.contiguous(),
            call.gate_weight.contiguous(),
        )

    def lay_out(self, U: Tensor) -> Tensor:
        return U if U.stride(2) == 1 else U.contiguous()

    def measure_capsules(self) -> None:
        B, _, N, _, _, Du = self.sizes
        measure_capsules[(B * ceil_div(N, MEASURED_CAPSULES),)](
            *self.pictures, *self.strides, N, Du, self.call.eps, MEASURED_CAPSULES, self.width,
            self.unit, **FUSED,
        )  # fmt: skip

    def update(self, r: int, m: Tensor) -> Tensor:
        call, (B, T, _, J, Dm, Du) = self.call, self.sizes
        new_m, columns = (
            torch.empty_like(self.gate[r], dtype=torch.float32),
            ceil_div(Dm, UPDATE_TILE),
        )
        gram_weight = z = None
        if self.fuses_products and self.z[r] is not None:
            gram_weight, z = call.gram_weight.contiguous(), self.z[r]
            columns += ceil_div(Du, UPDATE_TILE)
        update[ceil_div(B * T, UPDATE_TILE), columns, J](
            self.pooled[r], self.gate_weight, call.gate_bias.contiguous(), gram_weight,
            self.keep[r], m, self.gate[r], new_m, self.m[r + 1], z,
            B * T, J, Dm, Du, call.keep_scale, **self.update_options,
        )  # fmt: skip
        if not self.fuses_products:
            self.gram_product(r)
        return new_m

    def update_backward(self, r: int, d_m: Tensor, dtype: torch.dtype) -> Tensor:
        (B, T, _, J, Dm, Du), d_old_m = self.sizes, torch.empty_like(d_m, dtype=dtype)
        update_backward[ceil_div(B * T * J, UPDATE_TILE), ceil_div(Dm, UPDATE_TILE)](
            d_m, self.d_query[r + 1], self.query_weight, self.keep[r], self.m[r], self.gate[r],
            self.d_gate[r], d_old_m, B * T * J, Dm, Du, self.call.keep_scale, **self.update_options,
        )  # fmt: skip
        return d_old_m

    def pooled_gradient(self, r: int) -> None:
        if not self.fuses_products:
            return super().pooled_gradient(r)
        B, T, _, J, Dm, Du = self.sizes
        pooled_gradient[ceil_div(B * T, UPDATE_TILE), ceil_div(Du, UPDATE_TILE), J](
            self.d_gate[r], self.gate_weight, self.d_z[r], self.call.gram_weight.contiguous(),
            self.d_pooled[r], B * T, J, Dm, Du, **self.update_options,
        )  # fmt: skip
        return None

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        tiles = (min(self.width, 256), 2) if self.is_half else (64, 3)
        self.launch_capsule_gradient(factors, d_U, self.tape.pearson, None, *tiles)

    def launch_capsule_gradient(
        self, factors: Factors, d_U: Tensor, pearson: Any, pull: Any, columns: int, stages: int
    ) -> None:
        (B, T, N, J, _, Du), tape, capsules = self.sizes, self.tape, 64
        capsule_gradient[B * ceil_div(N, capsules), ceil_div(Du, columns)](
            *self.pictures, factors.weights, factors.d_pooled, factors.d_scores, tape.query,
            factors.d_agreement, tape.z, pearson, pull, d_U,
            *self.strides, B, T * J, N, Du, self.call.iterations,
            ROWS=16, CAPSULES=capsules, COLUMNS=columns, UNIT=self.unit, PRECISION=self.precision,
            num_warps=4, num_stages=stages, **FUSED,
        )  # fmt: skip
