"""The "torch" back end: plain PyTorch with products in the call's dtype, and backward by hand.

The tuner checks every other plan against it, and falls back on it where none of them is right.
"""

import math

import torch
from torch import Tensor

from capsroute.backends.base import Plan
from capsroute.backends.calls import AGREEMENT, SHARED, AgreementCall, Call, Request
from capsroute.backends.gpu import GpuBackend
from capsroute.backends.gpu_tape import new_agreement_tape, new_tape
from capsroute.backends.plain import agreement
from capsroute.backends.plain.context import Composition
from capsroute.backends.with_votes import WithVotes


class TorchBackend(GpuBackend):
    name = "torch"

    def __init__(self) -> None:
        super().__init__()
        self.plans = (
            TorchRouting(self),
            TorchAgreement(self),
            TorchShared(self),
            WithVotes(TorchAgreement(self)),
        )

    def missing(self, device: torch.device | None = None) -> str | None:
        is_on_gpu = device is not None and device.type == "cuda"
        return super().missing(device) if is_on_gpu else None

    def missing_kernels(self, index: int) -> str | None:
        return None

    def describe(self) -> str:
        return "plain PyTorch in the call's dtype, on a GPU or the CPU"

    def accepts(self, device: torch.device) -> bool:
        return device.type in ("cuda", "cpu")


class TorchRouting(Plan):
    max_width = max_outputs = max_iterations = math.inf
    is_oracle = True

    def can_beat(self, default: Plan) -> bool:
        """It has the products of "triton.bmm", and five times as many launches."""
        return False

    def layout(self, request: Request) -> str:
        return "scores"

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call))

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        return Composition(call, tape).forward()

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        return Composition(call, tape).backward(d_out, with_capsules)


class TorchAgreement(Plan):
    operator = AGREEMENT
    max_width = max_outputs = max_iterations = math.inf
    is_oracle = is_tried_first = True

    def layout(self, request: Request) -> str:
        return "sums"

    def new_tape(self, call: AgreementCall) -> list[Tensor]:
        return new_agreement_tape(call)

    def forward(self, call: AgreementCall, tape: list[Tensor]) -> Tensor:
        return agreement.forward(call, tape)

    def backward(
        self, call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        return agreement.backward(call, tape, d_out, with_logits)


class TorchShared(TorchAgreement):
    operator, can_be_default = SHARED, True
