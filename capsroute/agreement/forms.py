"""Special cases of routing by agreement in plain PyTorch, written for a compiler to fuse."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call, Request
from capsroute.agreement.costs import LANES
from capsroute.definition import masked_softmax, squash
from capsroute.runtime.tensors import cast


def fills_lanes(request: Request) -> bool:
    """Whether a compiler's lanes should be samples. It then has to transpose the result."""
    return request.has_samples_last and request.J * request.D <= LANES <= request.B / 2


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
    if fills_lanes(request):  # The samples become a fifth axis.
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
    out = out[0].permute(2, 0, 1) if fills_lanes(request) else out
    return cast(out, request.dtype).contiguous()


def one_input(call: Call, request: Request) -> Tensor:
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


def one_output(call: Call, request: Request) -> Tensor:
    """The softmax of one logit is 1, or 0 if it is absent. `round` keeps NaN and passes back 0."""
    assert call.initial_logits is not None and call.weight is not None
    c = ((b := call.initial_logits.float()) - b).round().add(1).where(b != -torch.inf, 0)
    p = (c * call.inputs.float()).sum(1, keepdim=True)
    return _from_sum(linear(p, call.weight.squeeze(0).float()), call, request)


def one_sample(call: Call, request: Request) -> Tensor:
    """A compiler fuses this product, and would leave `linear` to a library."""
    s = torch.einsum("bk,jdk->bjd", call.inputs.sum(1), call.weight)
    return _from_sum(s, call, request)


def one_number(call: Call, request: Request) -> Tensor:
    """One output of one feature is a single dot product, which needs no buffer."""
    u, _, W = _in_float32(call)
    assert W is not None
    return _from_sum((u * W.reshape(-1, request.K)).sum((1, 2), keepdim=True), call, request)


def one_long_product(call: Call, request: Request) -> Tensor:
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


def sum_in_float32(call: Call, request: Request) -> Tensor:
    x = call.inputs  # If it learns, backward would write out each gradient, only to convert it.
    return _from_sum(_sum_inputs(x if x.requires_grad else x.float()).float(), call, request)


def sum_samples_last(call: Call, request: Request) -> Tensor:
    """All is [J, D, B], or else a compiler would transpose the gradient."""
    bias = None if call.bias is None else call.bias[..., None]
    s, k = _coupled(_sum_inputs(call.inputs.permute(1, 2, 3, 0), 0).float(), bias, call, request)
    if not call.squash_output:
        return cast(s, request.dtype).permute(2, 0, 1)
    squares = s.square().sum(1, keepdim=True)  # A norm is slow over any axis but the last.
    length = squares.relu().sqrt()  # The ReLU makes the gradient 0 at 0.
    # A result that is a view would cost a compiled graph a step of its own.
    return cast(s.permute(2, 0, 1) * (length / (k + squares)).permute(2, 0, 1), request.dtype)


def sum_and_transpose(call: Call, request: Request) -> Tensor:
    """Of votes with their samples last. `as_strided` makes a compiler sum in the memory's order."""
    x, (B, J, D) = call.inputs.permute(1, 2, 3, 0), call.out_shape
    s = _sum_inputs(x if x.requires_grad else x.float(), 0).contiguous()
    return _from_sum(s.as_strided((B, J, D), (1, D * B, B)).contiguous().float(), call, request)


def _sum_inputs(x: Tensor, dim: int = 1) -> Tensor:
    dtype = torch.float32 if x.dtype == torch.float16 else None  # which would cost bfloat16 a copy
    return x.sum(dim, dtype=dtype)
