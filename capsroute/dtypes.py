"""Which dtype a tensor counts as, with and without autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even when it changes nothing, `Tensor.to` costs a decoding step a few microseconds."""
    return x if x.dtype == dtype else x.to(dtype)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def result_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The dtype that `tensor` counts as: its own, or autocast's."""
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {tensor.dtype}")
    if tensor.dtype != torch.float64 and is_autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
