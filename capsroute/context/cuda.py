"""The plans of csrc/cuda."""

import importlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsroute.context.call import Call, ContextPlan, Request
from capsroute.context.tape import (
    SCORE_PADDING,
    Factors,
    Tape,
    context_gradient,
    new_tape,
    weight_gradients,
)  # fmt: skip
from capsroute.runtime.backends import BACKENDS, Struct
from capsroute.runtime.plan import PADDED, Refusal
from capsroute.runtime.tensors import ceil_div, crop, on_device_of, padded, round_up

WIDTHS = (64, 128, 256, 512)
ALIGNMENT = 16  # The bytes that a lane loads at once.
# Each tile reads all the weights and all of a sample's capsules, in every iteration. Past these
# sizes Triton is faster: it shares both out among its programs.
BEST_WIDTH, BEST_CAPSULES = 256, 1_024
TILE_ROWS, WIDEST_RESIDENT = 16, 256  # The library's own, needed before it is loaded.
NO_TAPE: Struct = dict.fromkeys(Tape._fields)

# A private name, which Triton uses too. It spares each launch the making of a Stream object.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


class Streamed(ContextPlan):
    """A block for each tile, which reads weights and capsules from global memory as it goes."""

    dtypes, max_width = (torch.float16, torch.bfloat16), WIDTHS[-1]
    can_be_default = is_tried_first = True
    sums_norm_terms = False  # whether route_backward does, for capsule_gradient

    def unsupported(self, request: Request) -> Refusal | None:
        if request.softmax_over_outputs and request.J > 1:
            reason = 'takes softmax_over="outputs" with J = 1 only; "triton" takes any J.'
            return Refusal(ValueError, reason)
        return super().unsupported(request)

    def priority(self, request: Request) -> int:
        return 2 if request.width <= BEST_WIDTH and request.N <= BEST_CAPSULES else 0

    def layout(self, request: Request) -> str:
        return "scores" if request.Dm == request.Du and request.Du in WIDTHS else PADDED + "scores"

    def new_tape(self, call: Call) -> Sequence[Tensor]:
        return new_tape(call, width=_width(call))

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        (B, T, N, J, Dm, _, _), D = call.sizes, _width(call)
        out = call.context.new_empty(B, T, J, D)
        if tape:
            kept: Struct = dict(zip(Tape._fields, tape, strict=True))
        else:
            scores = B * T * J * round_up(N, SCORE_PADDING) * 4
            statistics = B * N * 8 if call.statistics is None else 0
            parts = {"pearson": scores, "logits": scores, "statistics": statistics}
            kept = NO_TAPE | _in_one_workspace(out, parts)
        self._launch("forward", call, kept, out)
        return crop(out, (B, T, J, Dm))

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        (B, T, N, J, *_), D, kept = call.sizes, _width(call), Tape._make(map(_dense, tape))
        d_out = _dense(d_out if d_out.shape[3] == D else padded(d_out, (D,)))
        d_gate, d_query, d_z = map(torch.empty_like, (kept.gate, kept.query, kept.z))
        d_U = d_out.new_empty((B, N, D) if with_capsules else 0)
        # With one output there is nothing to sum, so the kernel rounds the gradient itself.
        d_m = torch.empty_like(d_out, dtype=torch.float32) if J > 1 else d_out.new_empty(B, T, D)

        rows, padded_n, slots = B * T * J, round_up(N, SCORE_PADDING), call.iterations
        scores, tiles = rows * padded_n, B * ceil_div(T, TILE_ROWS) * J
        parts = {
            "d_pooled": slots * rows * D * 2,
            "d_weights": scores * 4,
            "d_logits": scores * 4,
            "norm_sums": tiles * padded_n * 4 if self.sums_norm_terms and with_capsules else 0,
            "weights": slots * scores * 2,
            "d_scores": slots * scores * 2,
            "d_agreement": (slots - 1) * scores * 2,
        }
        gradients = _in_one_workspace(d_out, parts) | {
            "d_out": d_out,
            "d_gate": d_gate,
            "d_query": d_query,
            "d_z": d_z,
            "d_m": d_m if J > 1 else None,
            "d_context": None if J > 1 else d_m,
            "d_capsules": d_U,
        }
        self._launch("backward", call, kept._asdict(), gradients)
        del gradients  # The workspace can now serve the products below.

        d_context = context_gradient(d_m, d_out.dtype) if J > 1 else d_m
        spent: Any = None  # These factors were for the capsules' gradient alone.
        factors = Factors(d_gate, spent, d_query, d_z, spent, spent, spent)
        found = d_context, d_U, *self.weight_gradients(kept, factors)
        return [crop(d, x.shape) for d, x in zip(found, call.leaves, strict=True)]

    def weight_gradients(self, tape: Tape, factors: Factors) -> list[Tensor]:
        return weight_gradients(tape, factors)

    def _launch(self, direction: str, call: Call, tape: Struct, results: Tensor | Struct) -> None:
        sizes, D, device = call.sizes, _width(call), call.context.get_device()  # -1 in tests
        call = call if sizes.Dm == sizes.Du == D else _widened(call, D)
        if ((U := call.capsules).data_ptr() | (U.stride(0) | U.stride(1)) * 2) % ALIGNMENT:
            call = call._replace(capsules=U.clone(memory_format=torch.contiguous_format))
        stream = _raw_stream(device) if device >= 0 else None
        place = {"is_bfloat16": U.dtype == torch.bfloat16, "device": device, "stream": stream}
        problem = _structs(call, D, sizes.Du)
        backend: Any = BACKENDS["cuda"]
        with on_device_of(U):  # A launch makes its device the current one.
            launch = getattr(backend.library, direction)
            launch(self.name, *problem, tape, results, place)


class Resident(Streamed):
    """Keeps as many capsules as fit in shared memory.

    "resident" has a block for each tile. "paired" has one for two, which share the weights' loads.
    """

    can_be_default = is_tried_first = False
    max_width, sums_norm_terms = WIDEST_RESIDENT, True

    def weight_gradients(self, tape: Tape, factors: Factors) -> list[Tensor]:
        if BACKENDS["triton"].missing(tape.m.device):
            return weight_gradients(tape, factors)
        with on_device_of(tape.m):
            fused = importlib.import_module("capsroute.context.triton.weight_gradients")
            return fused.weight_gradients(tape, factors)


def _width(call: Call) -> int:
    return WIDTHS[bisect_left(WIDTHS, max(call.query_weight.shape))]


def _dense(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % ALIGNMENT else x


def _in_one_workspace(like: Tensor, sizes: dict[str, int]) -> Struct:
    """Pointers to parts of so many bytes, null for none. The first is the workspace itself.

    That keeps it alive as long as the struct. Each size but the last is a multiple of ALIGNMENT.
    """
    workspace = like.new_empty(sum(sizes.values()), dtype=torch.uint8)
    parts: Struct = {}
    address = start = workspace.data_ptr()
    for name, size in sizes.items():
        parts[name] = (workspace if address == start else address) if size else None
        address += size
    return parts


def _widened(call: Call, D: int) -> Call:
    """With zeros that bring both widths to D."""
    vectors, matrices = (D,), (D, D)
    return call._replace(
        context=padded(call.context, vectors),
        capsules=padded(call.capsules, vectors),
        query_weight=padded(call.query_weight, matrices),
        query_bias=padded(call.query_bias, vectors),
        gate_weight=padded(call.gate_weight, matrices),
        gate_bias=padded(call.gate_bias, vectors),
        vote_weight=padded(call.vote_weight, matrices),
        keep=None if call.keep is None else padded(call.keep, vectors),
    )


def _structs(call: Call, D: int, features: int) -> tuple[Struct, Struct, Struct]:
    """`Sizes`, `Options` and `InputsOf` of csrc/problem.h, for the padded width D."""
    # The kernels follow the capsules' strides, so a slice or an expanded sample is not copied.
    if (strides := (U := call.capsules).stride())[2] != 1:
        strides = (U := _dense(U)).stride()
    mask, statistics, keep = call.mask, call.statistics, call.keep
    B, T, N, J, *_ = call.sizes
    return {
        "B": B, "T": T, "N": N, "J": J, "Dm": D, "Du": D, "features": features,
        "iterations": call.iterations,
    }, {
        "softmax_over_outputs": call.softmax_over_outputs, "alpha_power": call.alpha_power,
        "beta_power": call.beta_power, "keep_scale": call.keep_scale, "eps": call.eps,
    }, {
        "context": _dense(call.context), "capsules": U, "sample_stride": strides[0],
        "capsule_stride": strides[1], "query_weight": _dense(call.query_weight),
        "query_bias": _dense(call.query_bias), "gate_weight": _dense(call.gate_weight),
        "gate_bias": _dense(call.gate_bias), "gram_weight": _dense(call.vote_weight),
        "mask": mask if mask is None else mask.contiguous(),
        "statistics": statistics if statistics is None else statistics.contiguous(),
        "keep": keep if keep is None else _dense(keep),
    }  # fmt: skip
