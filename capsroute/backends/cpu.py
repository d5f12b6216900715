"""The C++ kernels of csrc/cpu."""

import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import Backend, Plan, round_up
from capsroute.backends.calls import DIFFERENTIABLE, UNFOLDED, Call, UnfoldedCall
from capsroute.backends.cpu_agreement import GivenVotes, PairedWeights, SharedWeights
from capsroute.backends.native import PADDING, Problem, Struct, load_library

HUGE_PAGE_BYTES = 2 << 20
ISA_VARIABLE = "CAPSROUTE_CPU_ISA"
TAPE = "probes", "scores", "pooled", "votes", "gates", "query_norms"
NO_TAPE: Struct = dict.fromkeys(TAPE)


class CpuBackend(Backend):
    name = device_type = "cpu"
    takes_unfolded_weights = True
    has_bfloat16_products = False  # known once the kernels are loaded, which choosing them does

    def __init__(self) -> None:
        guided = CpuRouting(self), CpuUnfolded(self, "unfolded")
        self.plans = *guided, GivenVotes(self), SharedWeights(self), PairedWeights(self)

    @cached_property
    def library(self) -> Any:
        return load_library("cpu")

    @cached_property
    def kernels(self) -> Any:
        """The fastest instruction set that the processor has, or the one that the user names."""
        sets = {kernels.name: kernels for kernels in self.library.instruction_sets()}
        name = os.environ.get(ISA_VARIABLE) or next(iter(sets))
        if name not in sets:
            raise LookupError(
                f"{ISA_VARIABLE} is {name!r}, and this processor runs {', '.join(sets)}. "
                "Unset it, or name one of those."
            )
        self.has_bfloat16_products = sets[name].has_bfloat16_products
        return sets[name]

    @cached_property
    def _failure(self) -> str | None:
        try:
            self.kernels  # noqa: B018
        except LookupError as error:
            return str(error)
        except ImportError as error:
            return f"Its kernels {error}. Install GCC or Clang, then install capsroute again."
        return None

    def missing(self, device: torch.device | None = None) -> str | None:
        return self._failure

    def describe(self) -> str:
        return f"{self.kernels.name}, {torch.get_num_threads()} threads"

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def capsule_dtype(self, dtype: torch.dtype, given: torch.dtype | None) -> torch.dtype:
        """From capsules in bfloat16, the kernels make all products in that dtype if they can."""
        is_short = dtype == torch.bfloat16 and (given == dtype or self.has_bfloat16_products)
        return dtype if is_short else torch.float32

    def prefer_huge_pages(self, *fresh: Tensor) -> None:
        for tensor in fresh:
            if tensor.nbytes > HUGE_PAGE_BYTES:
                self.library.prefer_huge_pages(tensor, tensor.nbytes)


class CpuRouting(Plan):
    backend: CpuBackend
    can_be_default = True

    def new_tape(self, call: Call | UnfoldedCall) -> list[Tensor]:
        """`Tape` of csrc/cpu/kernels.h, in the order of TAPE."""
        B, T, N, J, Dm, Du = call.sizes
        N, Dm, Du = (round_up(size, PADDING) for size in (N, Dm, Du))
        steps, probes = call.iterations, 2 * call.iterations - 1
        row_sizes = probes * Du, probes * N, steps * Du, steps * _Dv(call), steps * Dm, steps
        return [call.context.new_empty(B * T * J * size) for size in row_sizes]

    def forward(self, call: Call | UnfoldedCall, tape: list[Tensor]) -> Tensor:
        problem, threads = CpuProblem(call), torch.get_num_threads()
        out = call.context.new_empty(problem.out_shape)
        size = self.backend.kernels.forward_workspace(problem.sizes, threads)
        workspace = out.new_empty(size, dtype=torch.uint8)
        self.backend.prefer_huge_pages(out, workspace, *tape)
        self.backend.kernels.forward(
            problem.sizes,
            problem.options,
            problem.inputs,
            dict(zip(TAPE, tape, strict=True)) if tape else NO_TAPE,
            threads,
            {"out": out, "workspace": workspace},
        )
        return problem.crop_output(out)

    def backward(
        self, call: Call | UnfoldedCall, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        problem, threads = CpuProblem(call), torch.get_num_threads()
        d_out = problem.lay_out(d_out, problem.out_shape)
        gradients = {
            name: d_out.new_empty(
                problem.inputs[name].shape if with_capsules or name != "capsules" else 0
            )
            for name in call._fields[:DIFFERENTIABLE]
        }
        size = self.backend.kernels.backward_workspace(problem.sizes, threads)
        workspace = d_out.new_empty(size, dtype=torch.uint8)
        self.backend.prefer_huge_pages(workspace, *gradients.values())
        self.backend.kernels.backward(
            problem.sizes,
            problem.options,
            problem.inputs,
            {name: part.contiguous() for name, part in zip(TAPE, tape, strict=True)},
            threads,
            {"gram_weight": None, "vote_weight": None} | gradients,
            {"d_out": d_out, "workspace": workspace},
        )
        if problem.sizes["has_bfloat16_capsules"]:
            short = torch.empty_like(gradients["capsules"], dtype=torch.bfloat16)
            self.backend.prefer_huge_pages(short)
            gradients["capsules"] = short.copy_(gradients["capsules"])
        return problem.crop_gradients(list(gradients.values()))


class CpuUnfolded(CpuRouting):
    operator = UNFOLDED


class CpuProblem(Problem):
    """With what `Dimensions` and `Inputs` of csrc/cpu/kernels.h add."""

    def __init__(self, call: Call | UnfoldedCall) -> None:
        Dm, Du = call.context.shape[2], call.capsules.shape[2]
        Dm, Du, Dv = round_up(Dm, PADDING), round_up(Du, PADDING), _Dv(call)
        super().__init__(call, Dm, Du)
        inputs, is_short = self.inputs, call.capsules.dtype == torch.bfloat16
        self.sizes.update(Dv=Dv, has_bfloat16_capsules=is_short)
        inputs["bfloat16_capsules"] = inputs["capsules"] if is_short else None
        if isinstance(call, Call):
            inputs.update(vote_weight=None, gamma=1.0)
            return
        self.is_padded |= call.vote_weight.shape[1] != Dv
        inputs["vote_weight"] = self.lay_out(call.vote_weight, (self.sizes["J"], Dv, Du))
        inputs["gate_weight"] = self.lay_out(call.gate_weight, (Dm, Dv))
        inputs.update(gram_weight=None, gamma=call.gamma)


def _Dv(call: Call | UnfoldedCall) -> int:
    return round_up(call.vote_weight.shape[1], PADDING) if isinstance(call, UnfoldedCall) else 0
