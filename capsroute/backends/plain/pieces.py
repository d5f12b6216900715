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
