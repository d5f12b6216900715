"""The layer's products with its weights, as csrc/cpu/agreement/linear.h makes them.

That kernel reads bfloat16 and a matrix for each pair without the copies that PyTorch needs.
"""

from typing import Any

import torch
from torch import Tensor

from capsroute.agreement.reference import vote_gradients
from capsroute.runtime.backends import CPU
from capsroute.runtime.tracing import is_plain_backward


def linear(x: Tensor, W: Tensor, sums: bool = False) -> Tensor:
    """The votes [..., J, D] of x [..., K], in float32. With `sums`, pairs' votes are added up."""
    if torch.is_grad_enabled() and (x.requires_grad or W.requires_grad):
        return _Linear.apply(x, W, sums)
    return CPU.kernels.linear(x, W, sums)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor, sums: bool) -> Tensor:
        ctx.save_for_backward(x, W)
        return CPU.kernels.linear(x, W, sums)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, W = ctx.saved_tensors
        if is_plain_backward(d_y):
            return *CPU.kernels.linear_backward(x, W, d_y, *ctx.needs_input_grad[:2]), None
        return *vote_gradients(x.float(), W.float(), d_y), None
