"""`dynamic_routing` and `squash`: check, cast, and call a back end."""

from operator import index
from typing import Literal, overload

import torch
from torch import Tensor

from capsroute import definition, dispatch, ops, tracing
from capsroute.backends import BACKENDS
from capsroute.backends.calls import AGREEMENT, SHARED, agreement_operator
from capsroute.checks import check_votes, read_extras
from capsroute.dtypes import at_least_float32, cast, result_dtype, without_autocast
from capsroute.options import (
    AgreementOptions,
    BackendName,
    Extras,
    SoftmaxOver,
    check_flag,
    check_squash_constant,
)
from capsroute.reference_agreement import Reference


def squash(s: Tensor, dim: int = -1, constant: float = 1.0) -> Tensor:
    """s |s| / (constant + |s|^2) along `dim`. At 0 it is 0, with a finite gradient.

    Example:
        >>> capsroute.squash(torch.tensor([3.0, 4.0]))
        tensor([0.5769, 0.7692])
    """
    if not isinstance(s, Tensor):
        raise TypeError(f"s must be a tensor, got {type(s).__name__}")
    result_dtype("s", s)
    check_squash_constant("constant", constant)
    wide = cast(s, at_least_float32(s.dtype))  # |s|^2 may not fit float16.
    return cast(definition.squash(wide, dim, constant), s.dtype)


@overload
def dynamic_routing(
    votes: Tensor, initial_logits: Tensor | None = ..., *, mask: Tensor | None = ...,
    output_mask: Tensor | None = ..., input_weights: Tensor | None = ..., iterations: int = ...,
    softmax_over: SoftmaxOver = ..., detach: bool = ..., squash_output: bool = ...,
    squash_constant: float = ..., return_couplings: Literal[False] = ...,
    backend: BackendName = ...,
) -> Tensor: ...  # fmt: skip
@overload
def dynamic_routing(
    votes: Tensor, initial_logits: Tensor | None = ..., *, mask: Tensor | None = ...,
    output_mask: Tensor | None = ..., input_weights: Tensor | None = ..., iterations: int = ...,
    softmax_over: SoftmaxOver = ..., detach: bool = ..., squash_output: bool = ...,
    squash_constant: float = ..., return_couplings: Literal[True], backend: BackendName = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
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
        return_couplings: True also returns the last couplings, [B, I, J], which pass no gradient.
        backend: "auto", "reference", "cpu", "triton" or "torch". A named one runs or raises.

    Returns:
        [B, J, D], in the votes' dtype or autocast's.

    Example:
        >>> votes = torch.randn(32, 1152, 10, 16)
        >>> capsroute.dynamic_routing(votes).shape
        torch.Size([32, 10, 16])
    """
    options = AgreementOptions(
        iterations, softmax_over, detach, squash_output, squash_constant, backend
    )
    extras = Extras(initial_logits, mask, output_mask, input_weights)
    with tracing.quiet_jit():
        dtype, J = check_votes(votes, initial_logits)
        extras = read_extras(extras, "votes", votes, J, dtype)
        inputs = votes if votes.shape[2] == J else votes[:, :, 0]
        return route(inputs, None, index(J), extras, options, dtype, return_couplings)


def route(
    inputs: Tensor,
    weight: Tensor | None,
    J: int,
    extras: Extras,
    options: AgreementOptions,
    dtype: torch.dtype,
    return_couplings: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """`inputs` and `weight` are as in `AgreementCall`. All has been checked."""
    check_flag("return_couplings", return_couplings)
    operator, K = agreement_operator(inputs, weight), inputs.shape[-1]
    D = K if weight is None else weight.shape[-2]
    tensors = inputs, weight, extras.initial_logits, extras.input_weights
    chosen = choose_backend(operator, inputs.device, dtype, J, D, K, options, *tensors)
    wide = at_least_float32(dtype)
    logits, mask, output_mask, input_weights = extras
    logits, input_weights = _cast(logits, wide), _cast(input_weights, wide)
    extras = Extras(logits, mask, output_mask, input_weights)

    if chosen == "reference":
        dispatch.count_reference()
        with without_autocast(inputs.device):
            reference = Reference(cast(inputs, wide), _cast(weight, wide), J, extras, options)
            out, c = reference.route()
        return (cast(out, dtype), _as_couplings(c, dtype)) if return_couplings else cast(out, dtype)

    exact = BACKENDS[chosen].compute_dtype(dtype)
    inputs, weight = cast(inputs, exact), _cast(weight, exact)
    call = inputs, logits, input_weights, weight, mask, output_mask, *options.for_kernels()
    op = (
        ops.AGREEMENT if operator == AGREEMENT else ops.SHARED if operator == SHARED else ops.PAIRED
    )
    tape: list[Tensor] | None = [] if return_couplings else None
    out = cast(op(call, options.backend, tape), dtype)
    if tape is None:
        return out
    # No kernel stores c. It follows from the earlier iterations' s, with which every tape starts.
    with torch.no_grad(), without_autocast(inputs.device):
        reference = Reference(cast(inputs, wide), _cast(weight, wide), J, extras, options)
        earlier = definition.squash(tape[0][:, :-1, :, :D], constant=options.squash_constant)
        return out, _as_couplings(reference.couplings(earlier.sum(1)), dtype)


def choose_backend(
    operator: str,
    device: torch.device,
    dtype: torch.dtype,
    J: int,
    D: int,
    K: int,
    options: AgreementOptions,
    *tensors: Tensor | None,
) -> str:
    return dispatch.choose_backend(
        options.backend,
        tracing.is_transformed(*tensors),
        operator=operator,
        device=device,
        dtype=dtype,
        J=index(J),
        Dm=index(D),
        Du=index(K),
        iterations=index(options.iterations),
        softmax_over_outputs=options.softmax_over == "outputs",
    )


def _cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None else cast(x, dtype)


def _as_couplings(c: Tensor, dtype: torch.dtype) -> Tensor:
    return c.detach().transpose(1, 2).to(dtype).contiguous()
