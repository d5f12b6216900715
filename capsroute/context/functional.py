"""`context_routing`: check the arguments, make a `Call` of them, and hand that to a back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from capsroute import definition
from capsroute.context import reference
from capsroute.context.call import Call
from capsroute.context.folding import folded
from capsroute.context.op import OPERATOR
from capsroute.runtime import checks, dispatch
from capsroute.runtime.backends import CPU
from capsroute.runtime.checks import BackendName, SoftmaxOver, check_like, check_shape
from capsroute.runtime.dispatch import Choice
from capsroute.runtime.entry import entry_point
from capsroute.runtime.plan import in_dtypes
from capsroute.runtime.tensors import at_least_float32, cast, needs_gradient, zero_absent
from capsroute.runtime.tracing import mode_of, quiet_jit, without_autocast

Scale = Literal["mean", "sqrt", "none"]
CHECKS: checks.Checks = checks.COMMON_CHECKS | {
    "scale": partial(checks.check_choice, get_args(Scale)),
    "dropout_p": partial(checks.check_number, 0, 1),
    "eps": partial(checks.check_number, 0, 1e30),
}
# What float16 is given of a context is no larger, which leaves its products room to grow 16 times.
LARGEST_IN_FLOAT16 = 4_096


@entry_point(CHECKS)
def context_routing(
    context: Tensor,
    capsules: Tensor,
    vote_weight: Tensor,
    query_weight: Tensor,
    gate_weight: Tensor,
    query_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    iterations: int = 3,
    softmax_over: SoftmaxOver = "inputs",
    scale: Scale = "mean",
    dropout_p: float = 0.0,
    eps: float = 1e-6,
    backend: BackendName = "auto",
) -> Tensor:
    """Routes each sample's capsules under the guidance of each of its context vectors.

    This is Algorithm 1 of Lin et al. 2020; `capsroute/definition.py` has it line by line.

    Args:
        context: [B, T, Dm].
        capsules: [B, N, Du].
        vote_weight: [J, Dv, Du], or on the reference back end [N, J, Dv, Du], one matrix a pair.
        query_weight: [Du, Dm], W_m.
        gate_weight: [Dm, Dv], W_v.
        query_bias: [Du]; None is 0.
        gate_bias: [Dm]; None is 0.
        mask: [B, N], True or 1 where the capsule is present.
        iterations: how often the context is gated.
        softmax_over: "inputs" or "outputs".
        scale: "mean", "sqrt" or "none"; how the sum over capsules is kept from growing.
        dropout_p: the share of the result that is dropped, over all iterations together.
        eps: a vector whose centred sum of squares is at most this correlates with nothing.
        backend: "auto", "reference", "cpu", "triton", "cuda" or "torch". A named one runs or
            raises.

    Returns:
        [B, T, J, Dm], in the context's dtype or autocast's.

    Example:
        >>> context, capsules = torch.randn(8, 16, 64), torch.randn(8, 49, 32)
        >>> W, W_m, W_v = torch.randn(2, 24, 32), torch.randn(32, 64), torch.randn(64, 24)
        >>> capsroute.context_routing(context, capsules, W, W_m, W_v).shape
        torch.Size([8, 16, 2, 64])
    """
    options = iterations, softmax_over, scale, eps
    weights = vote_weight, query_weight, gate_weight, query_bias, gate_bias
    with quiet_jit():
        dtype = _check_tensors(context, capsules, *weights)
        if mask is not None:
            mask = checks.read_mask("mask", mask, "capsules", capsules, "N", capsules.shape[1])
        call = with_dropout(make_call(context, capsules, weights, mask, *options), dropout_p)
        if vote_weight.dim() == 3:
            return route(call, backend, dtype, dtype)
    if backend not in ("auto", "reference"):
        raise ValueError(
            f'backend="{backend}" takes a vote_weight of shape [J, Dv, Du], got '
            f'{list(vote_weight.shape)}; one matrix a pair needs backend="reference"'
        )
    dispatch.count("reference")
    wide = [
        x if x is None else cast(x, at_least_float32(dtype)) for x in (context, capsules, *weights)
    ]
    with without_autocast(context):
        return definition.algorithm_1(
            *wide, mask=mask, iterations=iterations, softmax_over=softmax_over, scale=scale,  # type: ignore[arg-type]
            eps=eps, keep=call.keep, keep_scale=call.keep_scale,
        ).to(dtype)  # fmt: skip


def _check_tensors(
    context: Tensor, capsules: Tensor, W: Tensor, W_m: Tensor, W_v: Tensor,
    query_bias: Tensor | None, gate_bias: Tensor | None,
) -> torch.dtype:  # fmt: skip
    """Returns the result's dtype."""
    check_shape("context", context, "B T Dm", None, None, None)
    (B, _, Dm), device, dtype = (
        context.shape,
        context.device,
        checks.result_dtype("context", context),
    )

    def check(name: str, x: Tensor, axes: str, *sizes: int | None) -> torch.Size:
        check_shape(name, x, axes, *sizes)
        check_like(name, x, "context", device, dtype)
        return x.shape

    _, N, Du = check("capsules", capsules, "B N Du", B, None, None)
    pairs = (N,) if isinstance(W, Tensor) and W.dim() == 4 else ()
    *_, J, Dv, _ = check("vote_weight", W, "N " * len(pairs) + "J Dv Du", *pairs, None, None, Du)
    for name, x, size in (
        ("context", context, Dm),
        ("capsules", capsules, Du),
        ("vote_weight", W, J * Dv),
    ):
        if size == 0:
            raise ValueError(f"{name} has shape {list(x.shape)}; only B, T and N may be 0")
    check("query_weight", W_m, "Du Dm", Du, Dm)
    check("gate_weight", W_v, "Dm Dv", Dm, Dv)
    if query_bias is not None:
        check("query_bias", query_bias, "Du", Du)
    if gate_bias is not None:
        check("gate_bias", gate_bias, "Dm", Dm)
    return dtype


def make_call(
    context: Tensor, capsules: Tensor, weights: Sequence[Any], mask: Tensor | None,
    iterations: int, softmax_over: str, scale: str, eps: float,
) -> Call:  # fmt: skip
    W, W_m, W_v, query_bias, gate_bias = weights
    query_bias = W_m.new_zeros(W_m.shape[0]) if query_bias is None else query_bias
    gate_bias = W_v.new_zeros(W_v.shape[0]) if gate_bias is None else gate_bias
    alpha_power, beta_power, gamma = definition.scaling(softmax_over, scale, W.shape[-2])
    return Call(
        context, capsules, W_m, query_bias, W_v, gate_bias, W, mask, None, None, iterations,
        softmax_over == "outputs", alpha_power, beta_power, gamma, 1.0, eps,
    )  # fmt: skip


def with_dropout(call: Call, p: float) -> Call:
    """`p` is for all iterations together. Drawn here, one mask suits every back end."""
    if p == 0:
        return call
    (B, T, Dm), keep_p = call.context.shape, (1.0 - p) ** (1.0 / call.iterations)
    shape = call.iterations, B, T, call.vote_weight.shape[-3], Dm
    keep = torch.rand(shape, dtype=torch.float32, device=call.context.device) < keep_p
    return call._replace(keep=keep, keep_scale=1.0 / keep_p if p < 1 else 0.0)


def route(
    call: Call, backend: str, dtype: torch.dtype, out_dtype: torch.dtype, prepared_for: str = "",
    record: list[reference.Iteration] | None = None,
) -> Tensor:  # fmt: skip
    """m in `out_dtype`, for a call that counts as `dtype`. Only the reference fills a `record`."""
    choice = dispatch.choose(backend, call.request(dtype), mode_of(call.leaves))
    context, factor = call.context, None
    is_rounded = choice.dtype.itemsize < out_dtype.itemsize
    if is_rounded and choice.dtype == torch.float16:
        # m is proportional to the context, and the correlation ignores its size but for
        # query_bias, which next to such a vector is about as small as a rounding.
        largest = context.detach().abs().amax(-1, keepdim=True)
        factor = (largest / LARGEST_IN_FLOAT16).clamp(min=1).log2().ceil().exp2()
        call = call._replace(context=context / factor)
    call = arrange(call, choice, prepared_for)
    if choice.backend != "reference":
        m = cast(OPERATOR(call, choice), out_dtype)
    else:
        if record is None:
            dispatch.count("reference")
        with without_autocast(context):
            m = cast(reference.route(call, choice.order, record), out_dtype)
    if not is_rounded:
        return m
    # From a back end with fewer bits than the context has, only the change is taken.
    context, change = context[:, :, None], m - call.context[:, :, None]
    return context + change if factor is None else context.addcmul(change, factor[:, :, None])


@entry_point({})
def route_fields(backend: str, dtype: str, prepared_for: str, *fields: Any) -> Tensor:
    """`route` for the module. The result has the context's dtype."""
    call, counted_as = Call(*fields), getattr(torch, dtype.removeprefix("torch."))
    return route(call, backend, counted_as, call.context.dtype, prepared_for)


def arrange(
    call: Call, choice: Choice, prepared_for: str = "", owner: nn.Module | None = None
) -> Call:
    """As the chosen back end takes it: in its dtype, and folded if that is the order."""
    dtype, U, is_reference = choice.dtype, call.capsules, choice.backend == "reference"
    wanted = [dtype] * 7
    if choice.request.dtype == (short := torch.bfloat16) and choice.backend == "cpu":
        # The CPU's kernels read bfloat16 as it is, and make their products in it if they can.
        if call.context.dtype == short:
            wanted[0] = short
        if U.dtype == short or (CPU.has_bfloat16_products and not prepared_for):
            wanted[1] = short
        if call.query_weight.dtype == short and not choice.order.folds:
            wanted[2:] = [short] * 5
        matrices = call.gate_weight, call.vote_weight  # An owner may have them folded already.
        if owner is not None and all(x.dtype == short for x in matrices):
            wanted[4] = wanted[6] = dtype if needs_gradient(*matrices) else short
    call = in_dtypes(call, wanted)
    if choice.order.folds and not call.is_folded:
        call = folded(call, choice.mode == "eager" and not is_reference, owner)
    if is_reference and prepared_for != "reference":
        U = zero_absent(call.capsules, call.mask)
        with without_autocast(U):
            call = call._replace(capsules=U, statistics=reference.capsule_statistics(U, call.eps))
    return call
