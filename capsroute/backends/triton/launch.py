"""The order of the Triton kernels and the library products between them, and their tile sizes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.backends.calls import Call
from capsroute.backends.gpu_tape import (
    Tape,
    by_output,
    context_gradient,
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
MEASURED_CAPSULES = 16
BUSY_PROGRAMS = 256  # About two for each multiprocessor of the largest cards.
SHARED_OUT_FROM = 1_024  # Over fewer capsules, the added launches cost more than spans save.


class RouteTiles(NamedTuple):
    ROWS: int
    SCORED: int
    CHUNK: int
    SUMMED: int
    COLUMNS: int
    num_warps: int
    num_stages: int


class UpdateTiles(NamedTuple):
    ROWS: int
    COLUMNS: int
    CHUNK: int
    num_warps: int
    num_stages: int


class GradientTiles(NamedTuple):
    ROWS: int
    CAPSULES: int
    COLUMNS: int
    num_warps: int
    num_stages: int


class Tiles(NamedTuple):
    route: RouteTiles  # and undo_route
    update: UpdateTiles  # and undo_update
    capsule_gradient: GradientTiles


def choose_tiles(width: int, element_bytes: int) -> Tiles:
    """They fit the 99 KB of shared memory on consumer cards. B, T and N play no part."""
    chunk = min(width, 128 // element_bytes)  # one cache line
    if element_bytes == 2:  # The best compromise over the benchmark's shapes, on an H100.
        route = RouteTiles(16, 128, chunk, 32, min(width, 128), 4, 3)
        gradient = GradientTiles(16, 64, min(width, 256), 4, 2)
    else:
        route = RouteTiles(16, 64, chunk, 32, min(width, 128), 4, 2)
        gradient = GradientTiles(16, 64, 64, 4, 3)
    return Tiles(route, UpdateTiles(64, 64, chunk, 4, 3), gradient)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Plan:
    """A call's tensors as the kernels want them, and its tiles, which B, T and N do not change."""

    def __init__(self, call: Call, tape: Tape) -> None:
        _, T, N, J, _, Du = call.sizes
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
        self.tiles = choose_tiles(self.width, U.element_size())
        self.group = power_of_two(J) if call.softmax_over_outputs else 0
        self.call, self.route_sizes = call, (T, N, J, Du, call.alpha_power, call.beta_power)

    def options(self, sizes: RouteTiles | UpdateTiles | GradientTiles) -> dict[str, Any]:
        group = {"GROUP": self.group} if isinstance(sizes, RouteTiles) else {}
        return {**sizes._asdict(), **group, "PRECISION": self.precision}

    def update_grid(self, rows: int) -> tuple[int, int]:
        sizes, Dm = self.tiles.update, self.call.context.shape[2]
        return ceil_div(rows, sizes.ROWS), ceil_div(Dm, sizes.COLUMNS)


class Spans:
    """How `route` or `undo_route` shares out a picture's capsules, and room for the shares."""

    def __init__(self, plan: Plan, sums: int) -> None:
        B, T, N, J, _, Du = plan.call.sizes
        row_tiles = B * ceil_div(T * (plan.group or J), plan.tiles.route.ROWS)
        wanted = min(BUSY_PROGRAMS // row_tiles, tiles.MOST_SPANS.value)
        self.count = 1
        if wanted > 1 and N >= SHARED_OUT_FROM:
            steps = ceil_div(N, tiles.SPAN_STEP.value)
            self.count = ceil_div(steps, ceil_div(steps, wanted))
        self.grid = row_tiles, self.count
        self.halves = [(1, 0), (0, 1)] if self.count > 1 else [(1, 1)]
        rows, like = B * T * J if self.count > 1 else 0, plan.pictures[2]
        self.scalars = like.new_empty(rows, 3, self.count)
        self.shares = [like.new_empty(rows, self.count, Du) for _ in range(sums)]

    def add_up(self, *wholes: Tensor | None) -> None:
        for whole, shares in zip(wholes, self.shares, strict=True):
            if self.count > 1 and whole is not None:
                rows_of(whole).copy_(shares.sum(1))


def forward(call: Call, kept: list[Tensor]) -> Tensor:
    B, T, N, J, Dm, Du = call.sizes
    tape = Tape(*kept) if kept else new_tape(call, slots=min(call.iterations, 2))
    plan, slots = Plan(call, tape), len(tape.m)
    spans = Spans(plan, sums=1)
    gate_weight, gate_bias = call.gate_weight.contiguous(), call.gate_bias.contiguous()
    out = call.context.new_empty(B, T, J, Dm)
    m = tape.m[0]
    m.view(B, T, J, Dm).copy_(call.context[:, :, None])

    with on_device_of(out):
        if call.statistics is None and N:
            measure_capsules[(B * ceil_div(N, MEASURED_CAPSULES),)](
                *plan.pictures, *plan.strides, N, Du, call.eps, MEASURED_CAPSULES, plan.width
            )
        z = logits = None
        for r in range(call.iterations):
            now, is_last = r % slots, r + 1 == call.iterations
            raw_query = torch.addmm(call.query_bias, rows_of(tape.m[now]), call.query_weight.T)
            for halves in spans.halves:
                route[spans.grid](
                    *plan.pictures, raw_query, z, logits,
                    tape.query[now], tape.pearson[now], tape.agreement[now], tape.logits[now],
                    tape.row_scalars[now], tape.pooled[now], spans.scalars, *spans.shares,
                    *plan.strides, *plan.route_sizes, call.eps, *halves,
                    WIDTH=plan.width, **plan.options(plan.tiles.route),
                )  # fmt: skip
            spans.add_up(tape.pooled[now])
            new_m = torch.empty_like(out, dtype=torch.float32)
            update[(*plan.update_grid(B * T), J)](
                tape.pooled[now], gate_weight, gate_bias, plan.keep[r], m,
                tape.gate[now], new_m, out if is_last else tape.m[(r + 1) % slots],
                B * T, J, Dm, Du, call.keep_scale, **plan.options(plan.tiles.update),
            )  # fmt: skip
            if not is_last:
                m, logits, z = new_m, tape.logits[now], tape.z[r % len(tape.z)]
                torch.bmm(by_output(tape.pooled[now]), call.gram_weight.mT, out=by_output(z))
    return out


def backward(call: Call, kept: list[Tensor], d_out: Tensor, with_capsules: bool) -> list[Tensor]:
    B, T, N, J, Dm, Du = call.sizes
    tape = Tape(*(part.contiguous() for part in kept))
    plan, query_weight = Plan(call, tape), call.query_weight.contiguous()
    spans, factors = Spans(plan, sums=2), new_factors(tape)
    d_gate, d_pooled, d_query, d_z, weights, d_scores, d_agreement = factors
    d_weights = torch.empty_like(tape.pearson[0])
    d_U = d_out.new_empty((B, N, Du) if with_capsules else 0)
    update_grid, update_options = plan.update_grid(B * T * J), plan.options(plan.tiles.update)

    with on_device_of(d_out):
        d_m, d_next_logits = d_out.contiguous(), None
        for r in reversed(range(call.iterations)):
            is_last = r + 1 == call.iterations
            d_new_m, d_m = d_m, torch.empty_like(d_m, dtype=torch.float32)
            undo_update[update_grid](
                d_new_m, None if is_last else d_query[r + 1], query_weight, plan.keep[r],
                tape.m[r], tape.gate[r], d_gate[r], d_m,
                B * T * J, Dm, Du, call.keep_scale, **update_options,
            )  # fmt: skip
            d_s = torch.bmm(by_output(d_gate[r]), call.gate_weight, out=by_output(d_pooled[r]))
            if not is_last:
                d_s.baddbmm_(by_output(d_z[r]), call.gram_weight)
            d_logits = torch.empty_like(d_weights) if r else None
            d_probes = d_query[r], d_z[r - 1] if r else None
            for halves in spans.halves:
                undo_route[spans.grid](
                    *plan.pictures, tape.query[r], tape.pearson[r], tape.agreement[r],
                    tape.logits[r], tape.row_scalars[r], d_pooled[r], d_next_logits,
                    d_weights, d_logits, weights[r], d_scores[r], d_agreement[r - 1] if r else None,
                    *d_probes, spans.scalars, *spans.shares,
                    *plan.strides, *plan.route_sizes, *halves,
                    **plan.options(plan.tiles.route),
                )  # fmt: skip
            spans.add_up(*d_probes)
            d_next_logits = d_logits
        d_context = torch.empty_like(d_m, dtype=d_out.dtype if J == 1 else torch.float32)
        undo_update[update_grid](
            d_m, d_query[0], query_weight, None, None, None, None, d_context,
            B * T * J, Dm, Du, call.keep_scale, **update_options,
        )  # fmt: skip
        if d_U.numel():
            sizes = plan.tiles.capsule_gradient
            capsule_gradient[(B * ceil_div(N, sizes.CAPSULES), ceil_div(Du, sizes.COLUMNS))](
                *plan.pictures, weights, d_pooled, d_scores, tape.query, d_agreement, tape.z,
                tape.pearson, d_U, *plan.strides, B, T * J, N, Du, call.iterations,
                **plan.options(sizes),
            )  # fmt: skip
    return [context_gradient(d_context, d_out.dtype), d_U, *weight_gradients(tape, factors)]
