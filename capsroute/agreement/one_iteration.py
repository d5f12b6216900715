"""One iteration from equal couplings c, in plain PyTorch: v_j = squash(c sum_i W_ij u_i)."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call, Request
from capsroute.definition import squash
from capsroute.runtime.tensors import cast
from capsroute.runtime.tracing import Mode


def is_left_to_pytorch(request: Request, mode: Mode) -> bool:
    """A compiler fuses the sum of given votes with its neighbours, and no kernel reads float16."""
    is_traced = mode == "observed" or (mode == "compiled" and request.form == "votes")
    return is_traced or request.dtype == torch.float16


def one_iteration(call: Call, request: Request) -> Tensor:
    s = _sum_of_votes(call.inputs, call.weight, request)
    count = request.J if call.softmax_over_outputs else request.N
    if call.bias is not None or not call.squash_output:
        s, count = s / count if call.bias is None else torch.add(call.bias, s, alpha=1 / count), 1
    k = call.squash_constant * count**2  # squash(s / n, k) = squash(s, k n^2)
    s = s.contiguous()  # A norm is slow over any axis but the last in memory.
    return cast(squash(s, 2, k) if call.squash_output else s, request.dtype)


def _sum_of_votes(x: Tensor, W: Tensor | None, request: Request) -> Tensor:
    """sum_i W_ij u_i, in float32."""
    if W is None:
        return _sum_inputs(x)
    B, (J, D, K) = x.shape[0], W.shape[-3:]
    if W.dim() == 3:
        p = _sum_inputs(x)
        if W.dtype == torch.bfloat16 and 0 < request.B <= 4 and not W.requires_grad:
            return linear(p.bfloat16(), W.flatten(0, 1)).float().view(B, J, D)  # W is not copied.
        return linear(p, cast(W, torch.float32).flatten(0, 1)).view(B, J, D)
    U, N = cast(x, torch.float32), W.shape[0]
    if N == 1:
        return linear(U, cast(W, torch.float32).reshape(J * D, K)).view(B, J, D)
    # One product needs a copy of the weights, which is larger than the votes of few samples.
    if 0 < request.B <= 1.25 * K:
        votes = torch.bmm(U.transpose(0, 1), cast(W, torch.float32).reshape(N, J * D, K).mT)
        return votes.sum(0).view(B, J, D)
    if J * D < 16:  # The copy is faster with the longer axis last.
        W = W.permute(1, 2, 0, 3).to(torch.float32, memory_format=torch.contiguous_format)
        return linear(U.reshape(B, N * K), W.reshape(J * D, N * K)).view(B, J, D)
    W = W.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return torch.mm(U.reshape(B, N * K), W.reshape(N * K, J * D)).view(B, J, D)


def _sum_inputs(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else None  # which would cost bfloat16 a copy
    if x.dim() == 4 and x.stride(0) == 1:  # PyTorch is fast only if the result keeps this order.
        return cast(x.permute(1, 2, 3, 0).sum(0, dtype=dtype).permute(2, 0, 1), torch.float32)
    return cast(x.sum(1, dtype=dtype), torch.float32)
