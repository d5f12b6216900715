"""The Triton back end. Triton itself is imported on first use."""

import importlib
import os
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import Backend, Call
from capsroute.backends.triton.tape import new_tape

OLDEST_CAPABILITY = (8, 0)


class TritonBackend(Backend):
    name, device_type = "triton", "cuda"

    @cached_property
    def launchers(self) -> Any:
        return importlib.import_module("capsroute.backends.triton.launch")

    @cached_property
    def _import_failure(self) -> str | None:
        try:
            self.launchers  # noqa: B018
        except ImportError as error:
            return f"Triton did not load ({error}). PyTorch's CUDA builds for Linux bring it."
        return None

    def missing(self, device: torch.device | None = None) -> str | None:
        if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
            return "PyTorch finds no CUDA GPU. TRITON_INTERPRET=1 runs it, slowly, on the CPU."
        if self._import_failure or self.launchers.INTERPRETED:
            return self._import_failure
        if not torch.cuda.is_available():
            return "TRITON_INTERPRET=1 came after Triton was imported. Set it before Python starts."
        if torch.version.hip:
            return "Its kernels are for NVIDIA cards."
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_CAPABILITY:
            return f"It needs a card of sm_80 or newer, and this one is sm_{major}{minor}."
        return None

    def describe(self) -> str:
        if self.launchers.INTERPRETED:
            return "Triton's interpreter, on the CPU"
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"

    def accepts(self, device: torch.device) -> bool:
        if device.type == "cpu":
            return not self.missing() and self.launchers.INTERPRETED
        return super().accepts(device)

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def new_tape(self, call: Call) -> list[Tensor]:
        return list(new_tape(call))

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        return self.launchers.forward(call, tape)

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        return self.launchers.backward(call, tape, d_out, with_capsules)
