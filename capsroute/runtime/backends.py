"""The back ends: whether each can run here, and the loading of its kernels."""

import importlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ISA_VARIABLE = "CAPSROUTE_CPU_ISA"
CPU_PADDING = 16  # The library's own, which a trace needs even where the library is missing.

Struct = dict[str, Tensor | float | None]  # A struct of csrc, by its members' names.


def load_library(name: str) -> Any:
    """Raises ImportError, whose text finishes the sentence "Its kernels ..."."""
    try:
        return importlib.import_module(f"capsroute._native.{name}")
    except ModuleNotFoundError:
        log = Path(__file__).parents[1] / "_native" / f"{name}.log"
        why = f"failed to build (see {log})" if log.exists() else "were not built"
        raise ImportError(why) from None
    except ImportError as error:
        raise ImportError(f"did not load ({error})") from None


class Backend:
    """A library of kernels, which a user can name. Unless it says otherwise, it is for GPUs."""

    name: str
    device_type = "cuda"  # where "auto" may choose it

    def __init__(self) -> None:
        self._missing: dict[int, str | None] = {}  # by the card's index

    def missing(self, device: torch.device | None = None) -> str | None:
        """Why it cannot run in this process, or on that device of its type, and the remedy."""
        if not torch.cuda.is_available() or torch.version.hip:
            return "PyTorch finds no NVIDIA GPU."
        index = None if device is None else device.index
        index = torch.cuda.current_device() if index is None else index
        if index not in self._missing:
            major, minor = capability = torch.cuda.get_device_capability(index)
            too_old = f"It needs a card of sm_80 or newer, and this one is sm_{major}{minor}."
            self._missing[index] = too_old if capability < (8, 0) else self.missing_kernels(index)
        return self._missing[index]

    def missing_kernels(self, index: int) -> str | None:
        """Why the kernels cannot be had for a card that is new enough."""
        return None

    def describe(self) -> str:
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"

    def accepts(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensors that its plans take and return, for a result in `dtype`."""
        return dtype


class CpuBackend(Backend):
    name = device_type = "cpu"
    has_bfloat16_products = False  # known once the kernels are loaded, which choosing them does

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

    def missing(self, device: torch.device | None = None) -> str | None:
        try:
            self.kernels  # noqa: B018
        except LookupError as error:
            return str(error)
        except ImportError as error:
            return f"Its kernels {error}. Install GCC or Clang, then install capsroute again."
        return None

    def describe(self) -> str:
        return f"{self.kernels.name}, {torch.get_num_threads()} threads"

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32


class CudaBackend(Backend):
    name = "cuda"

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


class TritonBackend(Backend):
    name = "triton"

    @cached_property
    def tiles(self) -> Any:
        return importlib.import_module("capsroute.runtime.tiles")

    @property
    def is_interpreted(self) -> bool:
        is_asked_for = os.environ.get("TRITON_INTERPRET") == "1"
        return is_asked_for and not self.missing_kernels(0) and self.tiles.INTERPRETED.value

    def missing_kernels(self, index: int) -> str | None:
        try:
            self.tiles  # noqa: B018
        except ImportError as error:
            return f"Triton did not load ({error}). PyTorch's CUDA builds for Linux bring it."
        return None

    def missing(self, device: torch.device | None = None) -> str | None:
        if (reason := super().missing(device)) is None or self.is_interpreted:
            return None
        if torch.cuda.is_available():
            return reason
        if os.environ.get("TRITON_INTERPRET") == "1" and (failure := self.missing_kernels(0)):
            return failure
        return f"{reason} Started with TRITON_INTERPRET=1, Python runs it slowly on the CPU."

    def describe(self) -> str:
        return "Triton's interpreter, on the CPU" if self.is_interpreted else super().describe()

    def accepts(self, device: torch.device) -> bool:
        return super().accepts(device) or (device.type == "cpu" and self.is_interpreted)


class TorchBackend(Backend):
    name = "torch"

    def missing(self, device: torch.device | None = None) -> str | None:
        return super().missing(device) if device is not None and device.type == "cuda" else None

    def describe(self) -> str:
        return "plain PyTorch in the call's dtype, on a GPU or the CPU"

    def accepts(self, device: torch.device) -> bool:
        return device.type in ("cuda", "cpu")


CPU = CpuBackend()
BACKENDS = {x.name: x for x in (CPU, TritonBackend(), CudaBackend(), TorchBackend())}


def available_backends() -> list[str]:
    """The names that `backend=` can take in this process, besides "auto".

    Example:
        >>> "reference" in capsroute.available_backends()
        True
    """
    return ["reference", *(name for name, backend in BACKENDS.items() if not backend.missing())]
