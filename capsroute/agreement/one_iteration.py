"""One iteration from equal couplings c routes nothing: v_j = squash(c sum_i W_ij u_i).

On a CPU, kernels make the sum, the product and the squash. A trace records plain PyTorch, which a
compiler can fuse.
"""

from typing import Any

import torch
from torch import Tensor

from capsroute import definition
from capsroute.agreement.call import Call
from capsroute.agreement.linear import linear
from capsroute.agreement.plain import sum_of_votes
from capsroute.agreement.torch import squash_backward
from capsroute.runtime.cpu import launch, new_floats
from capsroute.runtime.dispatch import Choice
from capsroute.runtime.tensors import cast
from capsroute.runtime.tracing import is_plain_backward

WIDEST_ROW = 1_024  # kWidestRow of csrc/cpu/kernels.h


def one_iteration(call: Call, choice: Choice) -> Tensor:
    request: Any = choice.request
    x, W, dtype, mode = call.inputs, call.weight, request.dtype, choice.mode
    is_native = mode == "eager" or (mode == "compiled" and W is not None)
    is_native = is_native and torch.float16 not in (dtype, x.dtype, W is None or W.dtype)
    if not is_native:
        s = sum_of_votes(x, W, request)
    elif W is not None and W.dim() == 4:
        s = linear(x, W, mode, sums=True)
    else:
        s = _Sum.apply(x) if x.requires_grad else _sum(x)
        s = s if W is None else linear(s, W, mode)
    count = request.J if call.softmax_over_outputs else request.N
    if call.bias is not None or not call.squash_output:
        s, count = s / count if call.bias is None else torch.add(call.bias, s, alpha=1 / count), 1
    k = call.squash_constant * count**2  # squash(s / n, k) = squash(s, k n^2)
    if mode == "eager" and is_native and call.squash_output and request.D <= WIDEST_ROW:
        if s.requires_grad:
            return _Squash.apply(s, k, dtype)
        v = s if dtype == s.dtype and s.is_contiguous() else s.new_empty(*s.shape, dtype=dtype)
        launch("squash", (s, None, k), (v,))
        return v
    s = s.contiguous()  # A norm is slow over any axis but the last in memory.
    return cast(definition.squash(s, 2, k) if call.squash_output else s, dtype)


def _sum(x: Tensor) -> Tensor:
    """Over axis 1, in float32. Samples that are last in memory stay there."""
    (B, _, *sizes), (stride, _, *strides), is_turned = x.shape, x.stride(), False
    if not x.is_contiguous():
        turned = sizes[-1] * B, B
        is_turned = stride == 1 and x.dim() == 4
        is_turned &= all(n == 1 or a == b for n, a, b in zip(sizes, strides, turned, strict=False))
    if is_turned:
        s = x.new_empty_strided((B, *sizes), (1, *turned), dtype=torch.float32)
    else:
        s = new_floats(x, B, *sizes)
    launch("sum_inputs", (x, is_turned), (s,))
    return s


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.like = x.shape, x.dtype
        return _sum(x)

    @staticmethod
    def backward(ctx: Any, d_s: Tensor) -> Tensor:
        shape, dtype = ctx.like
        return cast(d_s, dtype).unsqueeze(1).expand(shape)


class _Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, k: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(s)
        ctx.k = k
        launch("squash", (s, None, k), (v := s.new_empty(*s.shape, dtype=dtype),))
        return v

    @staticmethod
    def backward(ctx: Any, d_v: Tensor) -> tuple[Tensor, None, None]:
        (s,) = ctx.saved_tensors
        if not is_plain_backward(d_v, "eager"):
            return squash_backward(s, d_v.float(), ctx.k), None, None
        launch("squash", (s, d_v, ctx.k), (d_s := torch.empty_like(s),))
        return d_s, None, None
