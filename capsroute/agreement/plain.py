"""The calls on a CPU that plain PyTorch runs as fast as a kernel of ours could be reached."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call, Request
from capsroute.agreement.costs import LANES
from capsroute.definition import masked_softmax, squash
from capsroute.runtime.dispatch import Choice, forced
from capsroute.runtime.tensors import cast

# The multiply-adds that a compiler's own loops make in the time of one launch, and the votes that
# they add up as fast as a kernel does.
FUSED_WORK, FUSED_SUM = 32_000, 200_000
NARROW_ROWS = 20_000  # that PyTorch adds up in the time that a call of our op takes


def plain_form(choice: Choice) -> Callable[[Call, Any], Tensor] | None:
    request: Any = choice.request
    if choice.mode == "compiled" and choice.named == "auto" and not forced and _fuses(request):
        return _compiled_sum if request.is_one_sum and request.form == "votes" else by_sums
    # An export is run without us or compiled later, and no kernel reads float16.
    is_plain = request.dtype == torch.float16 or (choice.mode == "observed" and _is_quick(request))
    return one_iteration if is_plain and choice.order.is_one_sum else None


def _is_quick(request: Request) -> bool:
    """PyTorch's sums and norms are slow over many narrow rows."""
    is_narrow = request.form == "votes" and request.D < LANES and not request.has_samples_last
    return not is_narrow or request.B * (request.N + 4) * request.J <= NARROW_ROWS


def _fuses(request: Request) -> bool:
    (B, N, J, D, K, R, *_), is_even = request.costs, request.is_one_sum
    if request.has_extras or request.cosine or request.N == 0:
        return False
    if is_even and request.has_samples_last:
        # A compiler's lanes are samples too. Only too few of them, or many inputs, slow it down.
        most = FUSED_SUM * (1 if B < LANES else 8 if N > 100 else math.inf)
        return most >= B * N * J * D
    if is_even and request.form == "votes" and J * D >= 8:
        return B * (N + 20) * J * D <= FUSED_SUM  # It squashes a number as slowly as it adds 20.
    passes, slow = 2 * R - 1, 10 * R * J * (D + N * (not is_even))  # the squash and the softmax
    if request.matrices:
        return B * (passes * K * (N * (1 if is_even else J) + J * D) + slow) <= FUSED_WORK
    return B * (N * J * D * (passes + K * (request.form == "pairs")) + slow) <= FUSED_WORK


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


def _compiled_sum(call: Call, request: Request) -> Tensor:
    """One iteration over given votes, in the layout and dtype that suit a compiler."""
    learns = call.inputs.requires_grad
    # A compiler transposes few or flat votes faster than PyTorch would transpose d_out.
    is_light = request.D == 1 or call.inputs.numel() <= 60_000
    if request.B < LANES or (learns and is_light):
        request = request._replace(has_samples_last=False)
    if not learns:  # Else backward would write out each input's gradient, only to convert it.
        call = call._replace(inputs=call.inputs.float())
    return one_iteration(call, request)


def one_iteration(call: Call, request: Request) -> Tensor:
    """From equal couplings c: v_j = squash(c sum_i W_ij u_i)."""
    bias, is_last = call.bias, request.has_samples_last
    if is_last:  # All is [J, D, B], or else a compiler would transpose the gradient.
        s = _sum_inputs(call.inputs.permute(1, 2, 3, 0), 0)
        bias = None if bias is None else bias[..., None]
    else:
        s = _sum_of_votes(call.inputs, call.weight, request)
    count = request.J if call.softmax_over_outputs else request.N
    if bias is not None or not call.squash_output:
        s, count = s / count if bias is None else torch.add(bias, s, alpha=1 / count), 1
    k = call.squash_constant * count**2  # squash(s / n, k) = squash(s, k n^2)
    if not is_last:
        return cast(squash(s, 2, k) if call.squash_output else s, request.dtype)
    if call.squash_output:  # PyTorch's norm is slow over any axis but the last in memory.
        squares = s.square().sum(1, keepdim=True)
        s = s * (squares.relu().sqrt() / (k + squares))  # The ReLU makes the gradient 0 at 0.
    return cast(s, request.dtype).permute(2, 0, 1)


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


def _sum_inputs(x: Tensor, dim: int = 1) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else None  # which would cost bfloat16 a copy
    return cast(x.sum(dim, dtype=dtype), torch.float32)
