"""The order of the Triton kernels and the library products between them, and their tile sizes."""

import torch
from torch import Tensor

from capsroute.backends.base import Call
from capsroute.backends.gpu_tape import (
    Tape,
    by_output,
    new_factors,
    new_tape,
    on_device_of,
    rows_of,
    weight_gradients,
)
from capsroute.backends.triton import tiles
from capsroute.backends.triton.backward import capsule_gradient, undo_route, undo_update
from capsroute.backends.triton.forward import measure_capsules, route, update

INTERPRETED: bool = tiles.INTERPRETED.value
TILE_ROWS = 16  # The fewest that a tensor core takes.
BLOCK = 64
WIDE_TILE_BYTES = 16 * 1024  # A few of these fit the 99 KB of shared memory on consumer cards.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Plan:
    """A call's tensors as the kernels want them, and its tiles, which B, T and N do not change."""

    def __init__(self, call: Call, tape: Tape) -> None:
        B, T, N, J, Dm, Du = call.sizes
        U = call.capsules if call.capsules.stride(2) == 1 else call.capsules.contiguous()
        mask = None if call.mask is None else call.mask.contiguous().view(torch.uint8)
        statistics = tape.statistics if call.statistics is None else call.statistics.contiguous()
        self.pictures, self.strides = (U, mask, statistics), U.stride()[:2]
        self.keep = (
            [None] * call.iterations
            if call.keep is None
            else call.keep.contiguous().view(torch.uint8)
        )

        allows_tf32 = (
            U.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        self.precision = "tf32" if allows_tf32 else "ieee"
        self.width = max(16, power_of_two(Du))
        chunk = min(self.width, 128 // U.element_size())  # one cache line
        group = power_of_two(J) if call.softmax_over_outputs else 0
        self.route_grid = (B * ceil_div(T * (group or J), TILE_ROWS),)
        self.route_sizes = (*self.strides, T, N, J, Du, call.alpha_power, call.beta_power)
        self.route_tiles = {
            "ROWS": TILE_ROWS,
            "SCORED": BLOCK,
            "CHUNK": chunk,
            "SUMMED": min(BLOCK, max(16, WIDE_TILE_BYTES // (self.width * U.element_size()))),
            "WIDTH": self.width,
            "GROUP": group,
            "PRECISION": self.precision,
            "num_warps": 8 if self.width * U.element_size() > 512 else 4,
            "num_stages": 2,
        }
        self.update_tiles = {
            "ROWS": BLOCK,
            "COLUMNS": BLOCK,
            "CHUNK": chunk,
            "PRECISION": self.precision,
        }
        self.column_tiles = ceil_div(Dm, BLOCK)


def forward(call: Call, kept: list[Tensor]) -> Tensor:
    B, T, N, J, Dm, Du = call.sizes
    tape = Tape(*kept) if kept else new_tape(call, slots=min(call.iterations, 2))
    plan, slots = Plan(call, tape), len(tape.m)
    gate_weight, gate_bias = call.gate_weight.contiguous(), call.gate_bias.contiguous()
    out = call.context.new_empty(B, T, J, Dm)
    m = tape.m[0]
    m.view(B, T, J, Dm).copy_(call.context[:, :, None])

    with on_device_of(out):
        if call.statistics is None and N:
            measure_capsules[(B * ceil_div(N, TILE_ROWS),)](
                *plan.pictures, *plan.strides, N, Du, call.eps, ROWS=TILE_ROWS, WIDTH=plan.width
            )
        z = logits = None
        for r in range(call.iterations):
            now, is_last = r % slots, r + 1 == call.iterations
            raw_query = torch.addmm(call.query_bias, rows_of(tape.m[now]), call.query_weight.T)
            route[plan.route_grid](
                *plan.pictures, raw_query, z, logits,
                tape.query[now], tape.pearson[now], tape.agreement[now], tape.logits[now],
                tape.row_scalars[now], tape.pooled[now],
                *plan.route_sizes, call.eps, **plan.route_tiles,
            )  # fmt: skip
            new_m = torch.empty_like(out, dtype=torch.float32)
            update[(ceil_div(B * T, BLOCK), plan.column_tiles, J)](
                tape.pooled[now], gate_weight, gate_bias, plan.keep[r], m,
                tape.gate[now], new_m, out if is_last else tape.m[(r + 1) % slots],
                B * T, J, Dm, Du, call.keep_scale, **plan.update_tiles,
            )  # fmt: skip
            if not is_last:
                m, logits, z = new_m, tape.logits[now], tape.z[r % len(tape.z)]
                torch.bmm(by_output(tape.pooled[now]), call.gram_weight.mT, out=by_output(z))
    return out


def backward(call: Call, kept: list[Tensor], d_out: Tensor, with_capsules: bool) -> list[Tensor]:
    B, T, N, J, Dm, Du = call.sizes
    tape = Tape(*(part.contiguous() for part in kept))
    plan, query_weight = Plan(call, tape), call.query_weight.contiguous()
    factors = new_factors(tape)
    d_gate, d_pooled, d_query, d_z, weights, d_scores, d_agreement = factors
    d_weights = torch.empty_like(tape.pearson[0])
    d_U = d_out.new_empty((B, N, Du) if with_capsules else 0)

    with on_device_of(d_out):
        d_m, d_next_logits = d_out.contiguous(), None
        for r in reversed(range(call.iterations)):
            is_last = r + 1 == call.iterations
            d_new_m, d_m = d_m, torch.empty_like(d_m, dtype=torch.float32)
            undo_update[(ceil_div(B * T * J, BLOCK), plan.column_tiles)](
                d_new_m, None if is_last else d_query[r + 1], query_weight, plan.keep[r],
                tape.m[r], tape.gate[r], d_gate[r], d_m,
                B * T * J, Dm, Du, call.keep_scale, **plan.update_tiles,
            )  # fmt: skip
            d_s = torch.bmm(by_output(d_gate[r]), call.gate_weight, out=by_output(d_pooled[r]))
            if not is_last:
                d_s.baddbmm_(by_output(d_z[r]), call.gram_weight)
            d_logits = torch.empty_like(d_weights) if r else None
            undo_route[plan.route_grid](
                *plan.pictures, tape.query[r], tape.pearson[r], tape.agreement[r], tape.logits[r],
                tape.row_scalars[r], d_pooled[r], d_next_logits,
                d_weights, d_logits, weights[r], d_scores[r], d_agreement[r - 1] if r else None,
                d_query[r], d_z[r - 1] if r else None,
                *plan.route_sizes, **plan.route_tiles,
            )  # fmt: skip
            d_next_logits = d_logits
        if d_U.numel():
            capsule_gradient[(B * ceil_div(N, BLOCK), ceil_div(Du, BLOCK))](
                *plan.pictures, weights, d_pooled, d_scores, tape.query, d_agreement, tape.z,
                tape.pearson, d_U, *plan.strides, B, T * J, N, Du, call.iterations,
                ROWS=TILE_ROWS, CAPSULES=BLOCK, COLUMNS=BLOCK, PRECISION=plan.precision,
            )  # fmt: skip

    d_m += (d_query[0] @ query_weight).view(d_m.shape)
    return [d_m.sum(2).to(d_out.dtype), d_U, *weight_gradients(tape, factors)]
