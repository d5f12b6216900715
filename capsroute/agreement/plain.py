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

FUSED_WORK = 32_000  # the multiply-adds that a compiler's own loops make in the time of one launch
NARROW_ROWS = 20_000  # that PyTorch adds up in the time that a call of our op takes

Form = Callable[[Call, Any], Tensor]


def plain_form(call: Call, choice: Choice) -> Form | None:
    request: Any = choice.request
    if choice.mode == "compiled" and choice.named == "auto" and not forced:
        learns = any(x is not None and x.requires_grad for x in call.leaves)
        if form := _compiled_form(request, learns and torch.is_grad_enabled()):
            return form
    # An export is run without us or compiled later, and no kernel reads float16.
    is_plain = request.dtype == torch.float16 or (choice.mode == "observed" and _is_quick(request))
    return one_iteration if is_plain and choice.order.is_one_sum else None


def _is_quick(request: Request) -> bool:
    """PyTorch's sums and norms are slow over many narrow rows."""
    is_narrow = request.form == "votes" and request.D < LANES and not request.has_samples_last
    return not is_narrow or request.B * (request.N + 4) * request.J <= NARROW_ROWS


def _compiled_form(request: Request, learns: bool) -> Form | None:
    """A single iteration leaves a kernel nothing to fuse that a compiler would not."""
    B, N, J, D, K, R, *_ = request.costs
    if request.has_extras or request.cosine or request.N == 0:
        return None
    if request.is_one_sum and request.form == "votes":
        # A compiler goes down each column of the votes, which over many inputs misses the cache.
        if N > 100 and B * N * J * D > 1e6:
            return None
        if not request.has_samples_last:
            return _sum_in_float32
        is_narrow = 1 < D < 8 and B * J >= 2_000
        return _sum_and_transpose if B < LANES or (learns and not is_narrow) else _sum_samples_last
    if _work(request) <= FUSED_WORK:
        return by_sums
    if R > 1 or request.form == "votes" or not (request.matrices or request.form == "pairs"):
        return None
    if request.form == "pairs":  # A kernel saves a copy of the weights.
        is_plain = request.is_one_sum and learns and B * N * J * D * K >= 3e6
        return one_iteration if is_plain else None
    if request.is_one_sum:
        has_kernel = (J * D * K >= 1e5 and B < LANES) or (N > 100 and B * N * K > 1e6)
        return None if has_kernel else one_iteration
    return _one_matrix if request.matrices == 1 and (N == 1 or N * J * D >= 512) else None


def _work(request: Request) -> int:
    """The multiply-adds of `by_sums`. A number of a squash or a softmax counts as ten."""
    (B, N, J, D, K, R, *_), is_even = request.costs, request.is_one_sum
    passes, slow = 2 * R - 1, 10 * R * J * (D + N * (not is_even))
    if request.matrices:
        return B * (passes * K * (N * (1 if is_even else J) + J * D) + slow)
    return B * (N * J * D * (passes + K * (request.form == "pairs")) + slow)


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
    if request.has_samples_last:
        return _sum_samples_last(call, request)
    return _from_sum(_sum_of_votes(call.inputs, call.weight, request), call, request)


def _from_sum(s: Tensor, call: Call, request: Request) -> Tensor:
    s, k = _coupled(s, call.bias, call, request)
    return cast(squash(s, 2, k) if call.squash_output else s, request.dtype)


def _coupled(s: Tensor, bias: Tensor | None, call: Call, request: Request) -> tuple[Tensor, float]:
    """c s + bias, and the squash's constant k. If it can, k takes c: squash(s / n, k) = squash(s, k n^2)."""
    count = request.J if call.softmax_over_outputs else request.N
    if bias is None and call.squash_output:
        return s, call.squash_constant * count**2
    return s / count if bias is None else torch.add(bias, s, alpha=1 / count), call.squash_constant


def _sum_in_float32(call: Call, request: Request) -> Tensor:
    x = call.inputs  # If it learns, backward would write out each gradient, only to convert it.
    return _from_sum(_sum_inputs(x if x.requires_grad else x.float()), call, request)


def _sum_samples_last(call: Call, request: Request) -> Tensor:
    """All is [J, D, B], or else a compiler would transpose the gradient."""
    bias = None if call.bias is None else call.bias[..., None]
    s, k = _coupled(_sum_inputs(call.inputs.permute(1, 2, 3, 0), 0), bias, call, request)
    if not call.squash_output:
        return cast(s, request.dtype).permute(2, 0, 1)
    squares = s.square().sum(1, keepdim=True)  # A norm is slow over any axis but the last.
    length = (squares.relu() if s.requires_grad else squares).sqrt()  # Its gradient at 0 is 0.
    # A result that is a view would cost a compiled graph a step of its own.
    return cast(s.permute(2, 0, 1) * (length / (k + squares)).permute(2, 0, 1), request.dtype)


def _sum_and_transpose(call: Call, request: Request) -> Tensor:
    """Of votes with their samples last. `as_strided` makes a compiler sum in the memory's order."""
    x, (B, J, D) = call.inputs.permute(1, 2, 3, 0), call.out_shape
    s = _sum_inputs(x if x.requires_grad else x.float(), 0).contiguous()
    return _from_sum(s.as_strided((B, J, D), (1, D * B, B)).contiguous(), call, request)


def _one_matrix(call: Call, request: Request) -> Tensor:
    """One iteration from given logits: s = c U W^T, in the cheaper order."""
    U, W, b = (x.float() for x in (call.inputs, call.weight, call.initial_logits))
    c = Couplings.apply(b.expand(request.B, -1, -1).mT, 1 if call.softmax_over_outputs else 2)
    N, J, D, K = request.N, request.J, request.D, request.K
    makes_votes = 2 * N * D * (K + J) < J * K * (N + D)
    s = c @ linear(U, W[0]) if makes_votes else linear(c @ U, W[0])
    s = s if call.bias is None else s + call.bias
    return cast(squash(s, 2, call.squash_constant) if call.squash_output else s, request.dtype)


class Couplings(torch.autograd.Function):
    """A softmax that is 0 where all logits are -inf. Backward needs no mask, since c is 0 there."""

    @staticmethod
    def forward(ctx: Any, b: Tensor, dim: int) -> Tensor:
        e = (b - b.amax(dim, keepdim=True).clamp(min=torch.finfo(b.dtype).min)).exp()
        c, ctx.dim = e / e.sum(dim, keepdim=True).clamp(min=1), dim
        ctx.save_for_backward(c)
        return c

    @staticmethod
    def backward(ctx: Any, d_c: Tensor) -> tuple[Tensor, None]:
        (c,) = ctx.saved_tensors
        return c * (d_c - (c * d_c).sum(ctx.dim, keepdim=True)), None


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
