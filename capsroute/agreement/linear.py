"""The layer's products with its weights, as csrc/cpu/agreement/linear.h makes them.

That kernel reads bfloat16 and a matrix for each pair without the copies that PyTorch needs.
"""

from typing import Any

import torch
from torch import Tensor

from capsroute.agreement.reference import vote_gradients
from capsroute.runtime.cpu import launch, new_floats
from capsroute.runtime.tracing import Mode, is_plain_backward


def product(x: Tensor, W: Tensor, sums: bool = False) -> Tensor:
    """The votes [..., J, D] of x [..., K], in float32. With `sums`, pairs' votes are added up."""
    y = new_floats(x, *x.shape[: 1 if sums else -1], *W.shape[-3:-1])
    launch("linear", (x, W), (y,))
    return y


def product_backward(
    x: Tensor, W: Tensor, d_y: Tensor, with_x: bool = True, with_weight: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    d_x = x.new_empty(*x.shape) if with_x else None
    d_W = W.new_empty(*W.shape) if with_weight else None
    launch("linear_backward", (x, W, d_y), (d_x, d_W))
    return d_x, d_W


def linear(x: Tensor, W: Tensor, mode: Mode, sums: bool = False) -> Tensor:
    """`product`, with gradients."""
    if torch.is_grad_enabled() and (x.requires_grad or W.requires_grad):
        return _Linear.apply(x, W, mode, sums)
    return product(x, W, sums)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor, mode: Mode, sums: bool) -> Tensor:
        ctx.save_for_backward(x, W)
        ctx.mode = mode
        return product(x, W, sums)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, W = ctx.saved_tensors
        if is_plain_backward(d_y, ctx.mode):
            return *product_backward(x, W, d_y, *ctx.needs_input_grad[:2]), None, None
        return *vote_gradients(x.float(), W.float(), d_y), None, None
