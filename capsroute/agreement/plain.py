"""The calls on a CPU that plain PyTorch runs as fast as a kernel of ours could be reached."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call, Request
from capsroute.agreement.costs import LANES, NARROW
from capsroute.definition import masked_softmax, squash
from capsroute.runtime.dispatch import Choice, forced
from capsroute.runtime.tensors import cast, needs_gradient

FUSED_WORK = 32_000  # the multiply-adds that a compiler's own loops make in the time of one launch
OP_NUMBERS = 20_000  # what PyTorch adds up, or copies, in the time that a call of our op takes
MANY_VOTES = 800_000  # numbers, which no longer stay in the cache

Form = Callable[[Call, Any], Tensor]


def plain_form(call: Call, choice: Choice) -> Form | None:
    request: Any = choice.request
    if choice.mode == "eager" or choice.backend != "cpu" or choice.named != "auto" or forced:
        return None
    if choice.mode == "compiled":
        return _compiled_form(request, needs_gradient(*call.leaves))
    return one_iteration if request.is_one_sum and _is_quick(request) else None


def _is_quick(request: Request) -> bool:
    """For a trace that may be compiled later. Where its sizes are free, our op checks each call."""
    B, N, J, D, K, *_ = request.costs
    if request.B and request.N:  # Each row of a sum or a norm costs PyTorch as much as a vector.
        return request.form == "votes" and B * (N + 4) * J * max(D, LANES) <= OP_NUMBERS
    return request.form != "pairs" or N * J * D * K <= OP_NUMBERS


def _compiled_form(request: Request, learns: bool) -> Form | None:
    """A compiler's own loops do as well as a kernel for a single sum, and for a tiny call."""
    if request.has_extras or request.cosine or request.N == 0:
        return None
    if request.iterations == 1 and request.form != "votes":
        return _one_iteration_of_layer(request, learns)
    if request.is_one_sum:
        return (_one_sum_samples_last if request.has_samples_last else _one_sum)(request, learns)
    if request.N == 1 and request.softmax_over_outputs and _suits_one_input(request, learns):
        return _one_input
    is_tiny = _work(request) * request.iterations**2 <= _most_work(request, learns)
    # For one sample's few wide votes, both only read the weights.
    reads_weights = request.form == "pairs" and request.B == 1 and request.N <= 3
    return by_sums if is_tiny or (reads_weights and request.D > NARROW) else None


def _one_sum(request: Request, learns: bool) -> Form | None:
    """A compiler goes down each column of the votes, which is slow if they are many or narrow."""
    B, N, J, D, *_ = request.costs
    if J * D == 1:  # Its lanes then go along the inputs.
        return _sum_in_float32
    has_many_votes = B * N * J * D > MANY_VOTES and (N > 100 or J * D > 64)
    has_narrow_columns = J * D < 2 * LANES and N >= LANES and B * N > 2_000
    has_large_result = learns and N > 2 and B * J * D > 8_000
    return None if has_many_votes or has_narrow_columns or has_large_result else _sum_in_float32


def _one_sum_samples_last(request: Request, learns: bool) -> Form | None:
    """A transposition of s pays where samples are few, or where it is small and in float32."""
    (B, N, J, D, *_), is_float32 = request.costs, request.dtype == torch.float32
    if B * N * J * D > MANY_VOTES and N > 100:
        return None
    if not learns:
        return _sum_and_transpose if B < LANES and D > 1 else _sum_samples_last
    if B * N * J * D <= 20_000:
        return _sum_in_float32
    is_large = B * J >= 2_000 if 1 < D < LANES else B * J * D > 200_000
    return _sum_and_transpose if B < LANES or (is_float32 and not is_large) else _sum_samples_last


def _one_iteration_of_layer(request: Request, learns: bool) -> Form | None:
    """As a rule, a launch needs fewer buffers than a compiler's loops would."""
    if request.has_logits:
        has_one_output = request.J == request.matrices == 1 and request.softmax_over_outputs
        return _one_output if has_one_output else None
    if request.J * request.D == 1:
        if request.N <= 3 or _work(request) <= 3 * FUSED_WORK:
            return _one_number
        if request.form == "pairs" and request.dtype != torch.float16:  # s may not fit that.
            return _one_long_product
    # For one sample, both only read the weights, and a compiler is slow only over long rows.
    reads_weights = request.B == 1 and request.matrices * request.D * request.K > FUSED_WORK
    is_as_fast = reads_weights and request.K <= 256 and request.dtype == torch.float32
    return _one_sample if is_as_fast and not learns else None


def _suits_one_input(request: Request, learns: bool) -> bool:
    """A kernel is faster over narrow votes, at long products, and for a transposed gradient."""
    is_cheap = request.form == "votes" or request.K <= 32
    transposes = learns and request.has_samples_last
    return request.D > NARROW and is_cheap and not transposes and not request.has_bias


def _most_work(request: Request, learns: bool) -> int:
    """Given votes need no product, so a compiler keeps up for longer."""
    if request.form != "votes":
        return FUSED_WORK
    is_suited = _fills_lanes(request) if request.has_samples_last else learns
    return FUSED_WORK * (30 if is_suited else 6)


def _fills_lanes(request: Request) -> bool:
    """Whether a compiler's lanes should be samples. It then has to transpose the result."""
    return request.has_samples_last and request.J * request.D <= LANES <= request.B / 2


def _work(request: Request) -> int:
    """The multiply-adds of `by_sums`. A number of a squash or a softmax counts as ten."""
    B, N, J, D, K, R, *_ = request.costs
    passes, slow = 2 * R - 1, 10 * R * J * (D + N)
    if request.matrices:
        return B * (passes * K * J * (N + D) + slow)
    return B * (N * J * D * (passes + K * (request.form == "pairs")) + slow)


def _in_float32(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None]:
    b, W = (x if x is None else x.float() for x in (call.initial_logits, call.weight))
    return call.inputs.float(), b, W


def by_sums(call: Call, request: Request) -> Tensor:
    """Broadcast products and sums over [B, I, J, .], which a compiler fuses into one function."""
    u, b, W = _in_float32(call)
    u = u if u.dim() == 4 else u[:, :, None]
    if W is not None and W.dim() == 4:
        u, W = (u[:, :, :, None] * W).sum(4), None
    dim, count = (2, request.J) if call.softmax_over_outputs else (1, request.N)
    b, bias = b if b is None else b.expand(request.B, -1, -1)[..., None], call.bias
    if _fills_lanes(request):  # The samples become a fifth axis.
        u = u[..., None].transpose(0, 4)
        b = b if b is None else b[..., None].transpose(0, 4)
        bias = bias if bias is None else bias[..., None]
    present = None if b is None else b != -torch.inf
    for iteration in range(call.iterations):
        if b is None:
            s = u.sum(1, keepdim=True) / count
        else:
            s = (masked_softmax(b, present, dim) * u).sum(1, keepdim=True)
        s = s if W is None else (s[..., None, :] * W).sum(4)
        s = s if bias is None else s + bias
        v = squash(s, 3, call.squash_constant)
        if iteration + 1 < call.iterations:
            agreement = (u * (v if W is None else (v[..., None] * W).sum(3))).sum(3, keepdim=True)
            agreement = agreement.detach() if call.detach else agreement
            b = b + agreement if b is not None and call.accumulate else agreement
    out = (v if call.squash_output else s).squeeze(1)
    out = out[0].permute(2, 0, 1) if _fills_lanes(request) else out
    return cast(out, request.dtype).contiguous()


def _one_input(call: Call, request: Request) -> Tensor:
    """Each s_j is a multiple of its vote u_j, so the agreement is |u_j| |v_j|."""
    u, b, W = _in_float32(call)
    u = u.squeeze(1) if W is None else linear(u, W.flatten(0, -2))
    u, k = u.reshape(request.B, -1, request.D), call.squash_constant
    length = torch.linalg.vector_norm(u, dim=2)
    b = b if b is None else b.squeeze(-2)
    present = None if b is None else b != -torch.inf
    for iteration in range(call.iterations):
        c = length.new_full((), 1 / request.J) if b is None else masked_softmax(b, present, -1)
        factor = c * (s := c * length) / (k + s.square())  # v_j = factor_j u_j
        if iteration + 1 < call.iterations:
            agreement = factor * length * length
            agreement = agreement.detach() if call.detach else agreement
            b = b + agreement if b is not None and call.accumulate else agreement
    return cast(u * (factor if call.squash_output else c)[..., None], request.dtype).contiguous()


def one_iteration(call: Call, request: Request) -> Tensor:
    """From equal couplings c: v_j = squash(c sum_i W_ij u_i)."""
    x, W = call.inputs, call.weight
    if W is not None and W.dim() == 4:
        s = torch.einsum("bik,ijdk->bjd", cast(x, torch.float32), cast(W, torch.float32))
    else:
        s = x.sum(1, dtype=torch.float32)
        s = s if W is None else linear(s, cast(W, torch.float32).flatten(0, 1)).view(call.out_shape)
    return _from_sum(s, call, request)


def _one_output(call: Call, request: Request) -> Tensor:
    """The softmax of one logit is 1, or 0 if it is absent. `round` keeps NaN and passes back 0."""
    assert call.initial_logits is not None and call.weight is not None
    c = ((b := call.initial_logits.float()) - b).round().add(1).where(b != -torch.inf, 0)
    p = (c * call.inputs.float()).sum(1, keepdim=True)
    return _from_sum(linear(p, call.weight.squeeze(0).float()), call, request)


def _one_sample(call: Call, request: Request) -> Tensor:
    """A compiler fuses this product, and would leave `linear` to a library."""
    s = torch.einsum("bk,jdk->bjd", call.inputs.sum(1), call.weight)
    return _from_sum(s, call, request)


def _one_number(call: Call, request: Request) -> Tensor:
    """One output of one feature is a single dot product, which needs no buffer."""
    u, _, W = _in_float32(call)
    assert W is not None
    return _from_sum((u * W.reshape(-1, request.K)).sum((1, 2), keepdim=True), call, request)


def _one_long_product(call: Call, request: Request) -> Tensor:
    """The same for large pairs, whose backward a library makes faster."""
    assert call.weight is not None
    u, W = cast(call.inputs, request.dtype), cast(call.weight, request.dtype)
    return _from_sum(torch.einsum("bik,ijdk->bjd", u, W).float(), call, request)


def _from_sum(s: Tensor, call: Call, request: Request) -> Tensor:
    s, k = _coupled(s, call.bias, call, request)
    return cast(squash(s, 2, k) if call.squash_output else s, request.dtype)


def _coupled(s: Tensor, bias: Tensor | None, call: Call, request: Request) -> tuple[Tensor, float]:
    """c s + bias, and the squash's k. That may take c, as squash(s / n, k) = squash(s, k n^2)."""
    count = request.J if call.softmax_over_outputs else request.N
    if bias is None and call.squash_output:
        return s, call.squash_constant * count**2
    return s / count if bias is None else torch.add(bias, s, alpha=1 / count), call.squash_constant


def _sum_in_float32(call: Call, request: Request) -> Tensor:
    x = call.inputs  # If it learns, backward would write out each gradient, only to convert it.
    return _from_sum(_sum_inputs(x if x.requires_grad else x.float()).float(), call, request)


def _sum_samples_last(call: Call, request: Request) -> Tensor:
    """All is [J, D, B], or else a compiler would transpose the gradient."""
    bias = None if call.bias is None else call.bias[..., None]
    s, k = _coupled(_sum_inputs(call.inputs.permute(1, 2, 3, 0), 0).float(), bias, call, request)
    if not call.squash_output:
        return cast(s, request.dtype).permute(2, 0, 1)
    squares = s.square().sum(1, keepdim=True)  # A norm is slow over any axis but the last.
    length = squares.relu().sqrt()  # The ReLU makes the gradient 0 at 0.
    # A result that is a view would cost a compiled graph a step of its own.
    return cast(s.permute(2, 0, 1) * (length / (k + squares)).permute(2, 0, 1), request.dtype)


def _sum_and_transpose(call: Call, request: Request) -> Tensor:
    """Of votes with their samples last. `as_strided` makes a compiler sum in the memory's order."""
    x, (B, J, D) = call.inputs.permute(1, 2, 3, 0), call.out_shape
    s = _sum_inputs(x if x.requires_grad else x.float(), 0).contiguous()
    return _from_sum(s.as_strided((B, J, D), (1, D * B, B)).contiguous().float(), call, request)


def _sum_inputs(x: Tensor, dim: int = 1) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else None  # which would cost bfloat16 a copy
    return x.sum(dim, dtype=dtype)
