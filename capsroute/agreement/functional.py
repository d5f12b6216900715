"""`dynamic_routing`: check the arguments, make a `Call` of them, and hand that to a back end."""

from functools import partial
from typing import Any, Literal, get_args, overload

import torch
from torch import Tensor
from torch.fx import Proxy

from capsroute import definition
from capsroute.agreement.call import Call
from capsroute.agreement.op import OPERATOR
from capsroute.agreement.plain import plain_form
from capsroute.agreement.reference import Reference, with_votes
from capsroute.runtime import checks, dispatch, fx
from capsroute.runtime.checks import BackendName, SoftmaxOver, check_like, check_shape, result_dtype
from capsroute.runtime.entry import entry_point
from capsroute.runtime.plan import in_dtypes
from capsroute.runtime.tensors import at_least_float32, cast
from capsroute.runtime.tracing import is_static, mode_of, quiet_jit, without_autocast

READ_ON_CPU = torch.float32, torch.bfloat16
Similarity = Literal["dot", "cosine"]
CHECKS: checks.Checks = checks.COMMON_CHECKS | {
    "accumulate": checks.check_flag,
    "similarity": partial(checks.check_choice, get_args(Similarity)),
    "detach": checks.check_flag,
    "squash_output": checks.check_flag,
    "squash_constant": partial(checks.check_number, 1e-30, 1e30),  # At 0, squash(0) would be 0 / 0.
}


def squash(s: Tensor, dim: int = -1, constant: float = 1.0) -> Tensor:
    """s |s| / (constant + |s|^2) along `dim`. At 0 it is 0, with a finite gradient.

    Example:
        >>> capsroute.squash(torch.tensor([3.0, 4.0]))
        tensor([0.5769, 0.7692])
    """
    if isinstance(s, Proxy):
        return fx.record(squash, s, dim, constant)
    if not isinstance(s, Tensor):
        raise TypeError(f"s must be a tensor, got {type(s).__name__}")
    result_dtype("s", s)
    CHECKS["squash_constant"]("constant", constant)
    wide = cast(s, at_least_float32(s.dtype))  # |s|^2 may not fit float16.
    return cast(definition.squash(wide, dim, constant), s.dtype)


@overload
def dynamic_routing(
    votes: Tensor, initial_logits: Tensor | None = ..., *, mask: Tensor | None = ...,
    output_mask: Tensor | None = ..., input_weights: Tensor | None = ..., iterations: int = ...,
    softmax_over: SoftmaxOver = ..., detach: bool = ..., squash_output: bool = ...,
    squash_constant: float = ..., bias: Tensor | None = ..., accumulate: bool = ...,
    similarity: Similarity = ..., return_couplings: Literal[False] = ...,
    backend: BackendName = ...,
) -> Tensor: ...  # fmt: skip
@overload
def dynamic_routing(
    votes: Tensor, initial_logits: Tensor | None = ..., *, mask: Tensor | None = ...,
    output_mask: Tensor | None = ..., input_weights: Tensor | None = ..., iterations: int = ...,
    softmax_over: SoftmaxOver = ..., detach: bool = ..., squash_output: bool = ...,
    squash_constant: float = ..., bias: Tensor | None = ..., accumulate: bool = ...,
    similarity: Similarity = ..., return_couplings: Literal[True], backend: BackendName = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@entry_point(CHECKS)
def dynamic_routing(
    votes: Tensor,
    initial_logits: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    output_mask: Tensor | None = None,
    input_weights: Tensor | None = None,
    iterations: int = 3,
    softmax_over: SoftmaxOver = "outputs",
    detach: bool = False,
    squash_output: bool = True,
    squash_constant: float = 1.0,
    bias: Tensor | None = None,
    accumulate: bool = True,
    similarity: Similarity = "dot",
    return_couplings: bool = False,
    backend: BackendName = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Routing by agreement: Procedure 1 of Sabour et al. 2017.

    `DynamicRouting` also makes the votes, and is much faster than making them yourself.

    Args:
        votes: [B, I, J, D], what each of I input capsules predicts for each of J outputs; or
            [B, I, 1, D], shared by the J outputs that `initial_logits` has.
        initial_logits: [I, J], or [B, I, J] for each sample; None is 0.
        mask: [B, I], True or 1 where the input capsule is present.
        output_mask: [B, J], likewise. An absent output takes no part in the softmax, and is 0.
        input_weights: [B, I]. They multiply the couplings after each softmax.
        iterations: how often the outputs are computed.
        softmax_over: "outputs" or "inputs".
        detach: True treats the agreements as constants, so gradients flow through the last
            iteration only.
        squash_output: False returns the last s as it is.
        squash_constant: k in s |s| / (k + |s|^2).
        bias: [J, D], which is added to s in every iteration.
        accumulate: False replaces the logits by each iteration's agreements, where True adds them.
        similarity: "dot" or "cosine"; how the agreement of a vote and an output is measured.
        return_couplings: True also returns the last couplings, [B, I, J], which pass no gradient.
        backend: "auto", "reference", "cpu", "triton" or "torch". A named one runs or raises.

    Returns:
        [B, J, D], in the votes' dtype or autocast's.

    Example:
        >>> votes = torch.randn(32, 1152, 10, 16)
        >>> capsroute.dynamic_routing(votes).shape
        torch.Size([32, 10, 16])
    """
    with quiet_jit():
        check_shape("votes", votes, "B I J D", None, None, None, None)
        dtype, (_, _, J, D) = result_dtype("votes", votes), votes.shape
        if J == 0 or D == 0:
            raise ValueError(f"votes has shape {list(votes.shape)}; only B and I may be 0")
        if J == 1 and isinstance(initial_logits, Tensor) and initial_logits.dim() in (2, 3):
            J = max(initial_logits.shape[-1], 1)
        call = Call(
            votes if votes.shape[2] == J else votes[:, :, 0], initial_logits, input_weights, None,
            bias, mask, output_mask, iterations, softmax_over == "outputs", detach, squash_output,
            float(squash_constant), accumulate, similarity == "cosine",
        )  # fmt: skip
        return route(checked(call, "votes", J, dtype), backend, dtype, return_couplings)


def checked(call: Call, name: str, J: int, dtype: torch.dtype) -> Call:
    """Checks what a call brings besides its votes or capsules, which `name` names."""
    x, logits = call.inputs, call.initial_logits
    if call.mask is not None:
        call = call._replace(mask=checks.read_mask("mask", call.mask, name, x, "I", x.shape[1]))
    if (outputs := call.output_mask) is not None:
        call = call._replace(output_mask=checks.read_mask("output_mask", outputs, name, x, "J", J))

    def check(label: str, y: Tensor, axes: str, *sizes: int) -> None:
        check_shape(label, y, axes, *sizes)
        # It may also be float32, in which the kernels keep it.
        check_like(label, y, name, x.device, y.dtype if y.dtype == torch.float32 else dtype)

    if isinstance(logits, Tensor) and logits.dim() > 2:
        check("initial_logits", logits, "B I J", *x.shape[:2], J)
    elif logits is not None:
        check("initial_logits", logits, "I J", x.shape[1], J)
    if call.input_weights is not None:
        check("input_weights", call.input_weights, "B I", *x.shape[:2])
    if call.bias is not None and call.weight is None:
        check("bias", call.bias, "J D", J, x.shape[-1])
    return call


def route(
    call: Call, backend: str, dtype: torch.dtype, return_couplings: bool
) -> Tensor | tuple[Tensor, Tensor]:
    if return_couplings is not False:
        checks.check_flag("return_couplings", return_couplings)
    request = call.request(dtype)
    size = request.J if call.softmax_over_outputs else request.N
    if call.iterations > 1 and is_static(size) and size == 1:  # A softmax of one logit is always 1.
        call, request = call._replace(iterations=1), request._replace(iterations=1)
    if call.cosine and call.iterations == 1:  # No agreement is measured.
        call, request = call._replace(cosine=False), request._replace(cosine=False)
    choice = dispatch.choose(backend, request, mode_of(call.leaves))
    if request.has_places and choice.backend != "cpu":
        return _route_places_as_samples(call, backend, dtype)
    if not return_couplings and (plain := plain_form(call, choice)):
        dispatch.count("cpu.one_iteration")
        with without_autocast(call.inputs):
            return plain(call, choice.request)
    if not (choice.backend == "cpu" and _is_read_as_it_is(call)) or choice.order.makes_votes:
        call = _in_dtype(call, choice.dtype)
    if choice.order.makes_votes:
        with without_autocast(call.inputs):
            call = with_votes(call)
        if choice.backend != "reference":
            return route(call, backend, dtype, return_couplings)
    if choice.backend == "reference":
        dispatch.count("reference")
        with without_autocast(call.inputs):
            out, c = Reference(call).forward()
    else:
        tape: list[Tensor] | None = [] if return_couplings else None
        out = OPERATOR(call, choice, tape)
        if tape is not None:
            c = _last_couplings(_in_dtype(call, torch.float32), tape[0])
    if not return_couplings:
        return cast(out, dtype)
    c = c.detach().expand(out.shape[0], -1, -1).transpose(1, 2)
    return cast(out, dtype), c.to(dtype).contiguous()


def _route_places_as_samples(call: Call, backend: str, dtype: torch.dtype) -> Tensor:
    votes = call.inputs.movedim(2 if call.channels_last else 4, 1)
    samples = call._replace(inputs=votes.flatten(0, 1), channels_last=False)
    out: Any = route(samples, backend, dtype, False)
    out = out.reshape(*votes.shape[:2], *votes.shape[3:])
    return out.movedim(1, 2 if call.channels_last else 3).contiguous()


@torch.no_grad()
def _last_couplings(call: Call, sums: Tensor) -> Tensor:
    """No kernel stores c. It follows from each iteration's s, with which a tape starts."""
    with without_autocast(sums):
        if sums.shape[1] == 0:  # This plan keeps none.
            return Reference(with_votes(call) if call.form == "pairs" else call).forward()[1]
        reference, a = Reference(call), None
        for s in sums[:, :-1, :, : call.sizes.D].unbind(1):
            a = reference.next_a(a, s)
        return reference.couplings(reference.logits(None if a is None else reference.times(a)))


def _is_read_as_it_is(call: Call) -> bool:
    """The CPU's kernels read bfloat16 too, but for the small tensors."""
    x, logits, input_weights, W, bias = call.leaves
    return (
        x.dtype in READ_ON_CPU and (W is None or W.dtype in READ_ON_CPU)
        and (logits is None or logits.dtype in READ_ON_CPU)
        and (input_weights is None or input_weights.dtype == torch.float32)
        and (bias is None or bias.dtype == torch.float32)
    )  # fmt: skip


def _in_dtype(call: Call, dtype: torch.dtype) -> Call:
    """Logits, the inputs' weights and the bias stay in float32 at least."""
    wide = at_least_float32(dtype)
    return in_dtypes(call, (dtype, wide, wide, dtype, wide))
