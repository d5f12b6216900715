"""The CUDA C++ kernels of csrc/cuda."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import Plan, Refusal, round_up
from capsroute.backends.calls import Call, Request
from capsroute.backends.gpu import GpuBackend
from capsroute.backends.gpu_tape import (
    SCORE_PADDING,
    Tape,
    context_gradient,
    new_factors,
    new_tape,
    on_device_of,
    weight_gradients,
)
from capsroute.backends.native import Problem, address, load_library

WIDTHS = (64, 128, 256, 512)
ALIGNMENT = 16  # The bytes that a lane loads at once.
# Each tile reads all the weights and all of a picture's capsules, in every iteration. Past these
# sizes Triton is faster: it shares both out among its programs.
BEST_WIDTH, BEST_CAPSULES = 256, 1_024


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self.plans = (Streamed(self, "streamed"),)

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
    dtypes, is_measured = (torch.float16, torch.bfloat16), True
    fuses_tail = False  # whether one Triton kernel makes the weights' gradients, if Triton is here

    def unsupported(self, request: Request) -> Refusal | None:
        if request.softmax_over_outputs and request.J > 1:
            reason = 'takes softmax_over="outputs" with J = 1 only; "triton" takes any J.'
            return Refusal(ValueError, reason)
        return super().unsupported(request)

    def priority(self, request: Request) -> int:
        return 100 if request.width <= BEST_WIDTH and request.N <= BEST_CAPSULES else 20

    def layout(self, request: Request) -> str:
        return "scores" if request.Dm == request.Du and request.Du in WIDTHS else "padded scores"

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call, width=_width(call)))

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        problem = _problem(call)
        out = call.context.new_empty(problem.out_shape)
        parts = tape or _scratch(call)
        with on_device_of(out):
            addresses = [address(part) for part in parts]
            self.backend.library.forward(*problem.arguments, addresses, out.data_ptr(), _place(out))
        return problem.crop_output(out)

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        problem, kept = _problem(call), Tape._make(part.contiguous() for part in tape)
        d_out, factors = problem.lay_out(d_out, problem.out_shape), new_factors(kept)
        d_w, d_logits = kept.pearson.new_empty(2, *kept.pearson.shape[1:])
        d_m = torch.empty_like(d_out, dtype=torch.float32)
        d_U = d_out.new_empty(problem.shapes[1] if with_capsules else 0)
        with on_device_of(d_out):
            self.backend.library.backward(
                *problem.arguments,
                [address(part) for part in kept],
                [address(x) for x in (d_out, *factors, d_w, d_logits, d_m, d_U)],
                _place(d_out),
            )
        d_context = context_gradient(d_m, d_out.dtype)
        d_weights = weight_gradients(kept, factors, self.fuses_tail)
        return problem.crop_gradients([d_context, d_U, *d_weights])


def _width(call: Call) -> int:
    return next(width for width in WIDTHS if width >= max(call.query_weight.shape))


def _problem(call: Call) -> Problem:
    width = _width(call)
    return Problem(call, width, width, ALIGNMENT)


def _scratch(call: Call) -> list[Tensor | None]:
    """The parts of the tape that forward needs for itself."""
    B, T, N, J, _, _ = call.sizes
    scores = call.context.new_empty(2, B * T * J * round_up(N, SCORE_PADDING), dtype=torch.float32)
    parts = {"pearson": scores[0], "logits": scores[1]}
    if call.statistics is None:
        parts["statistics"] = scores.new_empty(B, N, 2)
    return [parts.get(name) for name in Tape._fields]


def _place(x: Tensor) -> tuple[bool, int, int]:
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    return x.dtype == torch.bfloat16, x.get_device(), stream
