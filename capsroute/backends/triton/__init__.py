"""The Triton back end. Triton itself is imported on first use."""

import importlib
import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import Plan
from capsroute.backends.calls import AGREEMENT, AgreementCall, Call, Request
from capsroute.backends.gpu import GpuBackend
from capsroute.backends.gpu_tape import new_tape


class TritonAgreement(Plan):
    operator, max_outputs, is_measured = AGREEMENT, 64, True

    @cached_property
    def launchers(self) -> Any:
        return importlib.import_module("capsroute.backends.triton.launch_agreement")

    def new_tape(self, call: AgreementCall) -> list[Tensor]:
        """For each iteration: s, a, and the top and the sum of a softmax over inputs."""
        B, J, D = call.out_shape
        return [
            call.votes.new_empty(B, call.iterations, J, size, dtype=torch.float32)
            for size in (D, D, 2)
        ]

    def forward(self, call: AgreementCall, tape: list[Tensor]) -> Tensor:
        return self.launchers.forward(call, tape or self.new_tape(call))

    def backward(
        self, call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        return self.launchers.backward(call, tape, d_out, with_logits)


class TritonBackend(GpuBackend):
    name = "triton"

    def __init__(self) -> None:
        super().__init__()
        self.plans = TwoPass(self, "two_pass"), TritonAgreement(self, "per_sample")

    @cached_property
    def launchers(self) -> Any:
        return importlib.import_module("capsroute.backends.triton.launch")

    @property
    def is_interpreted(self) -> bool:
        is_asked_for = os.environ.get("TRITON_INTERPRET") == "1"
        return is_asked_for and not self.missing_kernels() and self.launchers.INTERPRETED

    def missing_kernels(self, index: int = 0) -> str | None:
        try:
            self.launchers  # noqa: B018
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


class TwoPass(Plan):
    backend: TritonBackend
    is_measured = True

    def priority(self, request: Request) -> int:
        return 50

    def layout(self, request: Request) -> str:
        return "scores"

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call))

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        return self.backend.launchers.forward(call, tape)

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        return self.backend.launchers.backward(call, tape, d_out, with_capsules)
