"""The Triton back end and its plans. Triton itself is imported on first use."""

import importlib
import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import Backend, Plan, Refusal
from capsroute.backends.calls import (
    AGREEMENT,
    PAIRED,
    SHARED,
    AgreementCall,
    Call,
    Request,
    power_of_two,
)
from capsroute.backends.gpu import GpuBackend
from capsroute.backends.gpu_tape import new_agreement_tape, new_tape
from capsroute.backends.light_tape import new_light_tape
from capsroute.backends.with_votes import WithVotes


class TritonPlan(Plan):
    def __init__(
        self, backend: Backend, variant: str, steps: str, can_be_default: bool = False
    ) -> None:
        """`steps` names the class that launches a call's kernels, as "module.Class"."""
        super().__init__(backend, variant)
        self._steps, self.can_be_default = steps, can_be_default

    @cached_property
    def steps(self) -> Any:
        module, name = self._steps.split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def forward(self, call: Any, tape: list[Tensor]) -> Tensor:
        return self.steps(call, tape).forward()

    def backward(
        self, call: Any, tape: list[Tensor], d_out: Tensor, with_second: bool
    ) -> list[Tensor]:
        return self.steps(call, tape).backward(d_out, with_second)


class KeepsScores(TritonPlan):
    def layout(self, request: Request) -> str:
        return "scores"

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call))


class BatchedProducts(KeepsScores):
    def can_beat(self, default: Plan) -> bool:
        """Its 21 launches alone take as long as all of "cuda.streamed" does on an H100."""
        return default.name != "cuda.streamed"


class RecomputesScores(TritonPlan):
    dtypes, max_width = (torch.float16, torch.bfloat16), 512  # Shared memory holds whole capsules.

    def layout(self, request: Request) -> str:
        return "light"

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_light_tape(call))


class Agreement(TritonPlan):
    operator, max_outputs = AGREEMENT, 256
    max_numbers = 32_768  # of one input's votes, padded, which a program holds in its registers

    def unsupported(self, request: Request) -> Refusal | None:
        width = request.Dm if self.operator == PAIRED else request.Du
        if refusal := super().unsupported(request):
            return refusal
        if power_of_two(request.J) * power_of_two(width) > self.max_numbers:
            reason = (
                f"takes J times the width up to {self.max_numbers:,}, each rounded up to a power "
                f"of two, got {request.J} and {width}. Use smaller ones."
            )
            return Refusal(ValueError, reason, "votes")
        return None

    def layout(self, request: Request) -> str:
        return "sums"

    def new_tape(self, call: AgreementCall) -> list[Tensor]:
        return new_agreement_tape(call)


class Shared(Agreement):
    operator, max_width = SHARED, 512  # Shared memory holds whole rows of W.


class Paired(Agreement):
    operator, max_numbers = PAIRED, 512  # for each of a tile's 16 samples


class TritonBackend(GpuBackend):
    name = "triton"

    def __init__(self) -> None:
        super().__init__()
        per_sample = Agreement(self, "per_sample", "agreement_steps.PerSample", can_be_default=True)
        split = Agreement(self, "split", "agreement_steps.Split")
        self.plans = (
            KeepsScores(self, "two_pass", "two_pass_steps.TwoPass", can_be_default=True),
            BatchedProducts(self, "bmm", "bmm_steps.Bmm"),
            RecomputesScores(self, "one_pass", "one_pass_steps.OnePass"),
            per_sample,
            split,
            Shared(self, "shared", "layer_steps.Shared"),
            WithVotes(per_sample),
            WithVotes(split),
            Paired(self, "paired", "layer_steps.Paired"),
        )

    @cached_property
    def launch(self) -> Any:
        return importlib.import_module(f"{__name__}.launch")

    @property
    def is_interpreted(self) -> bool:
        is_asked_for = os.environ.get("TRITON_INTERPRET") == "1"
        return is_asked_for and not self.missing_kernels() and self.launch.INTERPRETED

    def missing_kernels(self, index: int = 0) -> str | None:
        try:
            self.launch  # noqa: B018
        except ImportError as error:
            return f"Triton did not load ({error}). PyTorch's CUDA builds for Linux bring it."
        return None

    def missing(self, device: torch.device | None = None) -> str | None:
        if (reason := super().missing(device)) is None or self.is_interpreted:
            return None
        if torch.cuda.is_available():
            return reason
        if os.environ.get("TRITON_INTERPRET") == "1" and (failure := self.missing_kernels()):
            return failure
        return f"{reason} Started with TRITON_INTERPRET=1, Python runs it slowly on the CPU."

    def describe(self) -> str:
        return "Triton's interpreter, on the CPU" if self.is_interpreted else super().describe()

    def accepts(self, device: torch.device) -> bool:
        return super().accepts(device) or (device.type == "cpu" and self.is_interpreted)
