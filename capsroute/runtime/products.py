"""`linear` by our own kernels, where they beat PyTorch's: its MKL leaves AMD's AVX-512 unused."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from capsroute.runtime.backends import CPU
from capsroute.runtime.cpu import launch
from capsroute.runtime.tensors import needs_gradient
from capsroute.runtime.tracing import is_plain_backward, is_plainly_eager, is_traced

# The multiply-adds that pay for the way to a kernel, and for the way through autograd.
WORTH_A_LAUNCH, WORTH_AUTOGRAD = 500_000, 4_000_000


def linear(x: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_traced() or type(x) is not Tensor or (work := x.numel() * W.shape[0]) < WORTH_A_LAUNCH:
        return functional.linear(x, W, bias)
    learns = needs_gradient(x, W)
    if (learns and work < WORTH_AUTOGRAD) or not _suits_kernel(x, W, bias):
        return functional.linear(x, W, bias)
    y = _Linear.apply(x, W) if learns else product(x, W)
    return y if bias is None else y.add_(bias)


def _suits_kernel(x: Tensor, W: Tensor, bias: Tensor | None) -> bool:
    """Tensors of a wrong shape or dtype are left to PyTorch, which names the cause."""
    if not (x.is_cpu and _outruns_mkl() and is_plainly_eager()):
        return False
    return (
        CPU.library.signature((x, W, bias)) is not None  # They are ordinary tensors.
        and x.dtype == W.dtype == torch.float32 and 0 < x.dim() <= 5 and W.shape[1:] == x.shape[-1:]
        and (bias is None or (bias.dtype == W.dtype and bias.shape == W.shape[:1]))
    )  # fmt: skip


@cache
def _outruns_mkl() -> bool:
    return not CPU.missing() and CPU.library.IS_AMD and CPU.kernels.name.startswith("avx512")


def product(x: Tensor, W: Tensor) -> Tensor:
    """x W^T by the kernel, for x in float32. W may be in bfloat16."""
    y = x.new_empty(*x.shape[:-1], W.shape[0])
    launch("linear", (x, W), (y,))
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor) -> Tensor:
        learns_x, learns_W = ctx.needs_input_grad
        ctx.save_for_backward(x if learns_W else None, W if learns_x else None)
        return product(x, W)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, W), M = ctx.saved_tensors, d_y.shape[-1]
        if not is_plain_backward(d_y, "eager"):
            d_W = x if x is None else d_y.reshape(-1, M).T @ x.reshape(-1, x.shape[-1])
            return W if W is None else d_y @ W, d_W
        d_x = W if W is None else d_y.new_empty(*d_y.shape[:-1], W.shape[1])
        d_W = x if x is None else d_y.new_empty(M, x.shape[-1])
        launch("linear_backward", (d_y, x, W), (d_x, d_W))
        return d_x, d_W
