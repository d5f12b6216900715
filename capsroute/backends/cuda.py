"""The CUDA C++ kernels of csrc/cuda."""

from bisect import bisect_left
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import PADDED, Plan, Refusal, ceil_div, round_up
from capsroute.backends.calls import Call, Request
from capsroute.backends.gpu import GpuBackend
from capsroute.backends.gpu_tape import (
    SCORE_PADDING,
    Factors,
    Tape,
    context_gradient,
    new_tape,
    weight_gradients,
)
from capsroute.backends.native import Problem, Struct, load_library

WIDTHS = (64, 128, 256, 512)
ALIGNMENT = 16  # The bytes that a lane loads at once.
# Each tile reads all the weights and all of a picture's capsules, in every iteration. Past these
# sizes Triton is faster: it shares both out among its programs.
BEST_WIDTH, BEST_CAPSULES = 256, 1_024
TILE_ROWS, WIDEST_RESIDENT = 16, 256  # The library's own, needed before it is loaded.
NO_TAPE: Struct = dict.fromkeys(Tape._fields)

# A private name, which Triton uses too. It spares each launch the making of a Stream object.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self.plans = (
            Streamed(self, "streamed"),
            Resident(self, "resident"),
            Resident(self, "paired"),
        )

    @cached_property
    def library(self) -> Any:
        return load_library("cuda")

    def missing_kernels(self, index: int) -> str | None:
        try:
            with torch.cuda.device(index):
                error = self.library.probe(index)
        except ImportError as failure:
            return f"Its kernels {failure}. Put nvcc on the PATH, then install capsroute again."
        return error and (
            f"Its kernels do not run on this card: {error}. Install capsroute again on this "
            "machine, with an nvcc that is no newer than the driver."
        )


class Streamed(Plan):
    """A block for each tile, which reads weights and capsules from global memory as it goes."""

    backend: CudaBackend
    dtypes, max_width, can_be_default = (torch.float16, torch.bfloat16), WIDTHS[-1], True
    is_tried_first = True
    fuses_tail = False  # whether one Triton kernel makes the weights' gradients, if Triton is here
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

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call, width=_width(call)))

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        problem = _problem(call)
        out = call.context.new_empty(problem.out_shape)
        if tape:
            kept = dict(zip(Tape._fields, tape, strict=True))
        else:
            B, T, J, _ = problem.out_shape
            N = problem.sizes["N"]
            scores = B * T * J * round_up(N, SCORE_PADDING) * 4
            statistics = B * N * 8 if call.statistics is None else 0
            parts = {"pearson": scores, "logits": scores, "statistics": statistics}
            kept = NO_TAPE | _in_one_workspace(out, parts)
        self._launch(self.backend.library.forward, problem, kept, out)
        return problem.crop_output(out)

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        problem, kept = _problem(call), Tape._make([part.contiguous() for part in tape])
        (B, T, J, D), N = problem.out_shape, problem.sizes["N"]
        d_out = problem.lay_out(d_out, problem.out_shape)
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
        self._launch(self.backend.library.backward, problem, kept._asdict(), gradients)
        del gradients  # The workspace can now serve the products below.

        d_context = context_gradient(d_m, d_out.dtype) if J > 1 else d_m
        spent: Any = None  # These factors were for the capsules' gradient alone.
        factors = Factors(d_gate, spent, d_query, d_z, spent, spent, spent)
        d_weights = weight_gradients(kept, factors, self.fuses_tail)
        return problem.crop_gradients([d_context, d_U, *d_weights])

    def _launch(
        self, launcher: Any, problem: Problem, tape: Struct, results: Tensor | Struct
    ) -> None:
        context = problem.call.context
        device = context.get_device()  # -1 on the host, in tests
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):  # A launch makes its device the current one.
                return self._launch(launcher, problem, tape, results)
        place = {
            "is_bfloat16": context.dtype == torch.bfloat16,
            "device": device,
            "stream": _raw_stream(device) if device >= 0 else None,
        }
        return launcher(
            self.name, problem.sizes, problem.options, problem.inputs, tape, results, place
        )


class Resident(Streamed):
    """Keeps as many capsules as fit in shared memory.

    "resident" has a block for each tile. "paired" has one for two, which share the weights' loads.
    """

    can_be_default = is_tried_first = False
    fuses_tail = sums_norm_terms = True
    max_width = WIDEST_RESIDENT


def _width(call: Call) -> int:
    return WIDTHS[bisect_left(WIDTHS, max(call.query_weight.shape))]


def _problem(call: Call) -> Problem:
    width = _width(call)
    return Problem(call, width, width, ALIGNMENT)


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
