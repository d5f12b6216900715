"""What the GPU back ends share: which cards they take."""

from abc import abstractmethod

import torch

from capsroute.backends.base import Backend

OLDEST_CAPABILITY = (8, 0)


class GpuBackend(Backend):
    device_type = "cuda"

    def __init__(self) -> None:
        self._missing: dict[int, str | None] = {}

    @abstractmethod
    def missing_kernels(self, index: int) -> str | None:
        """Why the kernels cannot be had for a card that is new enough."""

    def missing(self, device: torch.device | None = None) -> str | None:
        index = None if device is None else device.index
        if index is None or index not in self._missing:
            if not torch.cuda.is_available() or torch.version.hip:
                return "PyTorch finds no NVIDIA GPU."
            index = torch.cuda.current_device() if index is None else index
            major, minor = torch.cuda.get_device_capability(index)
            self._missing[index] = (
                f"It needs a card of sm_80 or newer, and this one is sm_{major}{minor}."
                if (major, minor) < OLDEST_CAPABILITY
                else self.missing_kernels(index)
            )
        return self._missing[index]

    def describe(self) -> str:
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"
