"""The Triton plans. Each has a file of its name, which is imported on first use, with Triton."""

import importlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from capsroute.agreement.call import Call, Request
from capsroute.agreement.torch import GpuPlan
from capsroute.runtime.plan import Refusal
from capsroute.runtime.tensors import on_device_of, power_of_two


class TritonPlan(GpuPlan):
    max_numbers = 32_768  # of one input's votes, padded, which a program holds in its registers

    def unsupported(self, request: Request) -> Refusal | None:
        if request.has_bias or request.cosine or not request.accumulate:
            reason = 'takes no bias, accumulate=False or similarity="cosine". "torch" does.'
            return Refusal(ValueError, reason)
        width = request.K if self.form == "shared" else request.D
        refusal = super().unsupported(request)
        if not refusal and power_of_two(request.J) * power_of_two(width) > self.max_numbers:
            reason = (
                f"takes J times the width up to {self.max_numbers:,}, each rounded up to a power "
                f"of two, got {request.J} and {width}. Use smaller ones."
            )
            return Refusal(ValueError, reason, "votes")
        return refusal

    @cached_property
    def launcher(self) -> Any:
        return importlib.import_module(f"capsroute.agreement.{self.name}").Launcher

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        with on_device_of(call.inputs):
            return self.launcher(call, tape or self.new_tape(call)).forward()

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        with on_device_of(call.inputs):
            return self.launcher(call, tape).backward(d_out.contiguous(), with_logits)


class PerSample(TritonPlan):
    can_be_default = True


class Shared(TritonPlan):
    form, max_width = "shared", 512  # Shared memory holds whole rows of W.


class Paired(TritonPlan):
    form, max_numbers = "pairs", 512  # for each of a tile's 16 samples
