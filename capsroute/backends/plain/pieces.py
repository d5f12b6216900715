"""What both operators need in plain PyTorch."""

import torch
from torch import Tensor

LOWEST = -3.0e38  # The top of a softmax over nothing.


def exact_bmm(a: Tensor, b: Tensor) -> Tensor:
    """a b in float32, with a rounded to b's dtype."""
    a = a.to(b.dtype)
    if b.is_cuda and b.dtype != torch.float32 and a.numel() and b.numel():
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def unrounded_bmm(a: Tensor, b: Tensor) -> Tensor:
    """a b in float32. For a 16-bit b, a goes in as its rounding and the rest, in one pass over b.

    Rounding nearly equal couplings would turn their small differences into steps.
    """
    if b.dtype == torch.float32 or not a.numel():
        return exact_bmm(a, b)
    # Unscaled, the rest of a small coupling would underflow in float16.
    scale = a.abs().amax(-1, keepdim=True).clamp(min=1e-30) if b.dtype == torch.float16 else None
    a = a if scale is None else a / scale
    rounded = a.to(b.dtype)
    both = exact_bmm(torch.cat([rounded, (a - rounded).to(b.dtype)], dim=1), b)
    product = torch.add(*both.chunk(2, dim=1))
    return product if scale is None else product * scale


def softmax(b: Tensor, present: Tensor | None, over_outputs: bool) -> Tensor:
    """c from [..., J, N] logits, and 0 where a capsule or a pair is absent."""
    if present is None:
        return b.softmax(-2 if over_outputs else -1)
    return b.where(present, LOWEST).softmax(-2 if over_outputs else -1) * present


def softmax_backward(c: Tensor, d_c: Tensor, over_outputs: bool) -> Tensor:
    return c * (d_c - (c * d_c).sum(-2 if over_outputs else -1, keepdim=True))


def top_and_sum(b: Tensor, present: Tensor | None) -> Tensor:
    """[..., 2]: what a kernel needs to recompute a softmax over the last axis."""
    if not b.shape[-1]:
        return b.new_zeros(*b.shape[:-1], 2)
    b = b if present is None else b.where(present, -torch.inf)
    top = b.amax(-1, keepdim=True).clamp(min=LOWEST)
    return torch.cat([top, (b - top).exp().sum(-1, keepdim=True)], dim=-1)
