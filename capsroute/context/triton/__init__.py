"""The Triton plans. Each has a file of its name, which is imported on first use, with Triton."""

import importlib
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from capsroute.context.call import Call, Request
from capsroute.context.loop import Loop, LoopPlan
from capsroute.context.tape import new_light_tape
from capsroute.runtime.plan import Plan


class TritonPlan(LoopPlan):
    @cached_property
    def launcher(self) -> type[Loop]:
        return importlib.import_module(f"capsroute.context.{self.name}").Launcher

    def loop(self, call: Call, tape: Sequence[Tensor]) -> Loop:
        return self.launcher(call, tape)


class TwoPass(TritonPlan):
    can_be_default = True


class Bmm(TritonPlan):
    def can_beat(self, default: Plan) -> bool:
        """Its 21 launches alone take as long as all of "cuda.streamed" does on an H100."""
        return default.name != "cuda.streamed"


class OnePass(TritonPlan):
    dtypes, max_width = (torch.float16, torch.bfloat16), 512  # Shared memory holds whole capsules.

    def layout(self, request: Request) -> str:
        return "light"

    def new_tape(self, call: Call) -> Sequence[Tensor]:
        return new_light_tape(call)
