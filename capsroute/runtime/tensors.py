"""Sizes, casts, padding, and the pieces of plain PyTorch that both operators use."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

LOWEST = torch.finfo(
    torch.float32
).min  # The maximum of no logits. It is finite, as -inf - -inf is NaN.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def power_of_two(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


def half_octave(size: int) -> int:
    """Rounds up to 4, 6, 8, 12, 16 and so on."""
    half = power_of_two(size) * 3 // 4
    return half if half >= size else power_of_two(size)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even when it changes nothing, `Tensor.to` costs a decoding step a few microseconds."""
    return x if x.dtype == dtype else x.to(dtype)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def padded(x: Tensor, shape: Sequence[int]) -> Tensor:
    """With zeros that bring its last axes to `shape`."""
    ends = [(0, wanted - size) for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False)]
    return pad(x, sum(ends, ())) if any(end for _, end in ends) else x


def crop(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `padded`. The empty vector that stands for no gradient stays as it is."""
    if x.shape == shape or x.dim() != len(shape):
        return x
    return x[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)


def zero_absent(x: Tensor, mask: Tensor | None) -> Tensor:
    """A masked capsule may hold NaN, which would otherwise reach the weights' gradient."""
    return x if mask is None else x.where(mask[..., None], 0)


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """A kernel is launched on the current device, which need not be the tensors'."""
    is_elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if is_elsewhere else nullcontext()


def bmm_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a b in float32, with a rounded to b's dtype."""
    a = a.to(b.dtype)
    if b.is_cuda and b.dtype != torch.float32 and a.numel() and b.numel():
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def softmax_backward(c: Tensor, d_c: Tensor, dim: int) -> Tensor:
    return c * (d_c - (c * d_c).sum(dim, keepdim=True))


def max_and_sum(b: Tensor, present: Tensor | None) -> Tensor:
    """[..., 2]: what a kernel needs to recompute a softmax over the last axis."""
    if not b.shape[-1]:
        return b.new_zeros(*b.shape[:-1], 2)
    b = b if present is None else b.where(present, -torch.inf)
    b_max = b.amax(-1, keepdim=True).clamp(min=LOWEST)
    return torch.cat([b_max, (b - b_max).exp().sum(-1, keepdim=True)], dim=-1)
