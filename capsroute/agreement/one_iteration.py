"""One iteration from equal couplings c routes nothing: v_j = squash(c sum_i W_ij u_i).

On a CPU, kernels make the sum, the product and the squash. A trace records plain PyTorch, which a
compiler can fuse.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from capsroute import definition
from capsroute.agreement.call import Call
from capsroute.agreement.linear import linear
from capsroute.agreement.torch import squash_backward
from capsroute.runtime.backends import CPU
from capsroute.runtime.dispatch import Choice
from capsroute.runtime.tensors import cast
from capsroute.runtime.tracing import is_plain_backward, is_static

WIDEST_ROW = 1_024  # kWidestRow of csrc/cpu/kernels.h


def one_iteration(call: Call, choice: Choice) -> Tensor:
    request: Any = choice.request
    x, W, dtype = call.inputs, call.weight, request.dtype
    is_native = choice.mode == "eager" and torch.float16 not in (dtype, x.dtype)
    if W is None:
        s = _sum_inputs(x, is_native)
    elif is_native and W.dtype != torch.float16:
        s = linear(x, W, sums=True) if W.dim() == 4 else linear(_sum_inputs(x, True), W)
    elif W.dim() == 3:
        s = _times(_sum_inputs(x, False), W.flatten(0, 1)).view(x.shape[0], request.J, request.D)
    else:
        s = _sum_of_votes(x, W, 0 < request.B <= 1.25 * request.K)
    count = request.J if call.softmax_over_outputs else request.N
    if call.bias is not None or not call.squash_output:
        s, count = s / count if call.bias is None else torch.add(call.bias, s, alpha=1 / count), 1
    k = call.squash_constant * count**2  # squash(s / n, k) = squash(s, k n^2)
    if is_native and call.squash_output and request.D <= WIDEST_ROW:
        if s.requires_grad:
            return _Squash.apply(s, k, dtype)
        return CPU.kernels.squash(s, None, k, dtype, False)
    s = s.contiguous()  # A norm is slow over any axis but the last in memory.
    return cast(definition.squash(s, 2, k) if call.squash_output else s, dtype)


def _times(p: Tensor, W: Tensor) -> Tensor:
    rows, learns = p.shape[0], W.requires_grad and torch.is_grad_enabled()
    if W.dtype == torch.bfloat16 and is_static(rows) and rows <= 4 and not learns:
        return functional.linear(p.bfloat16(), W).float()  # Converting W would take longer.
    return functional.linear(p, cast(W, torch.float32))


def _sum_of_votes(U: Tensor, W: Tensor, has_few_samples: bool) -> Tensor:
    """One product needs a copy of the weights, which is larger than the votes of few samples."""
    U, B, (N, J, D, K) = cast(U, torch.float32), U.shape[0], W.shape
    if N == 1:
        return functional.linear(U, cast(W, torch.float32).reshape(J * D, K)).view(B, J, D)
    if has_few_samples:
        votes = torch.bmm(U.transpose(0, 1), cast(W, torch.float32).reshape(N, J * D, K).mT)
        return _sum_inputs(votes.transpose(0, 1), False).view(B, J, D)
    if J * D < 16:  # The copy is faster with the longer axis last.
        W = W.permute(1, 2, 0, 3).to(torch.float32, memory_format=torch.contiguous_format)
        return functional.linear(U.reshape(B, N * K), W.reshape(J * D, N * K)).view(B, J, D)
    W = W.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return torch.mm(U.reshape(B, N * K), W.reshape(N * K, J * D)).view(B, J, D)


def _sum_inputs(x: Tensor, is_native: bool) -> Tensor:
    """Over axis 1, in float32."""
    if is_native:
        return _Sum.apply(x) if x.requires_grad else CPU.kernels.sum_inputs(x)
    dtype = torch.float32 if x.dtype == torch.float16 else None  # which would cost bfloat16 a copy
    if x.dim() == 4 and x.stride(0) == 1:  # PyTorch is fast only if the result keeps this order.
        return cast(x.permute(1, 2, 3, 0).sum(0, dtype=dtype).permute(2, 0, 1), torch.float32)
    return cast(x.sum(1, dtype=dtype), torch.float32)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.like = x.shape, x.dtype
        return CPU.kernels.sum_inputs(x)

    @staticmethod
    def backward(ctx: Any, d_s: Tensor) -> Tensor:
        shape, dtype = ctx.like
        return cast(d_s, dtype).unsqueeze(1).expand(shape)


class _Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, k: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(s)
        ctx.k = k
        return CPU.kernels.squash(s, None, k, dtype, True)

    @staticmethod
    def backward(ctx: Any, d_v: Tensor) -> tuple[Tensor, None, None]:
        (s,) = ctx.saved_tensors
        if is_plain_backward(d_v):
            return CPU.kernels.squash(s, d_v, ctx.k, s.dtype, True), None, None
        return squash_backward(s, d_v.float(), ctx.k), None, None
