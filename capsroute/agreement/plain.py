"""The calls on a CPU that plain PyTorch runs as fast as a kernel of ours could be reached."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call, Request
from capsroute.definition import masked_softmax, squash
from capsroute.runtime.dispatch import Choice, forced
from capsroute.runtime.tensors import cast

# The multiply-adds that a compiler's own loops make in the time of one launch, and the votes that
# they add up as fast as a kernel does.
FUSED_WORK, FUSED_SUM = 32_000, 200_000


def plain_form(choice: Choice) -> Callable[[Call, Any], Tensor] | None:
    request: Any = choice.request
    if choice.mode == "compiled" and choice.named == "auto" and not forced and _fuses(request):
        return by_sums
    # An export is run without us or compiled later, and no kernel reads float16.
    is_plain = choice.mode == "observed" or request.dtype == torch.float16
    return one_iteration if is_plain and choice.order.is_one_sum else None


def _fuses(request: Request) -> bool:
    (B, N, J, D, K, R, *_), is_even = request.costs, request.is_one_sum
    if request.has_extras or request.cosine or request.N == 0:
        return False
    if is_even and request.form == "votes" and (request.is_transposed or J * D >= 8):
        squashing = 0 if request.is_transposed else 20  # Only across samples is it vectorised well.
        return B * (N + squashing) * J * D <= FUSED_SUM
    passes, softmax = 2 * R - 1, 0 if is_even else 10 * R * N * J
    if request.matrices:
        return B * (passes * K * (N * (1 if is_even else J) + J * D) + softmax) <= FUSED_WORK
    return B * (N * J * D * (passes + K * (request.form == "pairs")) + softmax) <= FUSED_WORK


def by_sums(call: Call, request: Request) -> Tensor:
    """Broadcast products and sums over [B, I, J, .], which a compiler fuses into one function."""
    u, b, W = (
        x if x is None else x.float() for x in (call.inputs, call.initial_logits, call.weight)
    )
    assert u is not None
    u = u if u.dim() == 4 else u[:, :, None]
    if W is not None and W.dim() == 4:
        u, W = (u[:, :, :, None] * W).sum(4), None
    dim, count = (2, request.J) if call.softmax_over_outputs else (1, request.N)
    b = b if b is None else b.expand(request.B, -1, -1)[..., None]
    present = None if b is None else b != -torch.inf
    for iteration in range(call.iterations):
        if b is None:
            s = u.sum(1, keepdim=True) / count
        else:
            s = (masked_softmax(b, present, dim) * u).sum(1, keepdim=True)
        s = s if W is None else (s[..., None, :] * W).sum(4)
        s = s if call.bias is None else s + call.bias
        v = squash(s, 3, call.squash_constant)
        if iteration + 1 < call.iterations:
            agreement = (u * (v if W is None else (v[..., None] * W).sum(3))).sum(3, keepdim=True)
            agreement = agreement.detach() if call.detach else agreement
            b = b + agreement if b is not None and call.accumulate else agreement
    return cast((v if call.squash_output else s).squeeze(1), request.dtype).contiguous()


def one_iteration(call: Call, request: Request) -> Tensor:
    """From equal couplings c: v_j = squash(c sum_i W_ij u_i)."""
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
