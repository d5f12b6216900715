"""`context_routing`: check, cast, prepare, draw the dropout mask, and call a back end."""

from operator import index

import torch
from torch import Tensor

from capsroute import dispatch, ops, reference
from capsroute.backends import BACKENDS
from capsroute.backends.calls import CONTEXT, power_of_two
from capsroute.definition import Trace, algorithm_1
from capsroute.options import (
    Options,
    Weights,
    cast,
    check_call,
    without_autocast,
)
from capsroute.prepare import PreparedCapsules, capsule_statistics, fold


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
    softmax_over: str = "inputs",
    scale: str = "mean",
    dropout_p: float = 0.0,
    eps: float = 1e-6,
    backend: str = "auto",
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
        mask: [B, N] bool, True where the capsule is present.
        iterations: how often the context is gated.
        softmax_over: "inputs" or "outputs".
        scale: "mean", "sqrt" or "none"; how the sum over capsules is kept from growing.
        dropout_p: the share of the result that is dropped, over all iterations together.
        eps: a vector whose centred sum of squares is at most this correlates with nothing.
        backend: "auto", "reference", "cpu", "triton", "cuda" or "torch". A named one runs or
            raises.

    Returns:
        [B, T, J, Dm], in the context's dtype or autocast's.
    """
    options = Options(iterations, softmax_over, scale, dropout_p, eps, backend)
    weights = Weights(vote_weight, query_weight, gate_weight, query_bias, gate_bias)
    dtype = check_call(context, capsules, weights, mask)
    if vote_weight.dim() == 3:
        return route(context, prepare(capsules, weights, mask, options, dtype), options)
    if backend not in ("auto", "reference"):
        raise ValueError(
            f'backend="{backend}" takes a vote_weight of shape [J, Dv, Du], got '
            f'{list(vote_weight.shape)}; one matrix a pair needs backend="reference"'
        )
    keep = draw_dropout(context, vote_weight.shape[1], options)
    dispatch.count_reference()
    return run_definition(context, capsules, weights, mask, options, keep)[0].to(dtype)


def prepare(
    capsules: Tensor,
    weights: Weights,
    mask: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    for_reuse: bool = False,
) -> PreparedCapsules:
    """Chooses the back end and readies its inputs. For one use, a kernel takes the norms itself."""
    (J, _, Du), Dm = weights.vote_weight.shape, weights.query_weight.shape[1]
    N = capsules.shape[1]
    backend = dispatch.choose_backend(
        options.backend,
        dispatch.under_transform(),
        operator=CONTEXT,
        device=capsules.device,
        dtype=dtype,
        # `index` has torch.compile specialise on these sizes, so that the choice is a constant.
        J=index(J),
        Dm=index(Dm),
        Du=index(Du),
        iterations=index(options.iterations),
        softmax_over_outputs=options.softmax_over == "outputs",
        N=0 if torch.compiler.is_compiling() or not isinstance(N, int) else power_of_two(N),
    )
    with without_autocast(capsules.device):
        statistics = None
        if backend == "reference":
            capsules = capsules.to(torch.promote_types(dtype, torch.float32))
            if mask is not None:
                capsules = capsules.masked_fill(~mask[..., None], 0)
            statistics = capsule_statistics(capsules, options.eps)
        else:
            capsules = cast(capsules, BACKENDS[backend].compute_dtype(dtype))
            if for_reuse:
                capsules = capsules.contiguous()
                statistics = capsule_statistics(capsules.detach(), options.eps)
        weights = weights.to(capsules.dtype)
        is_eager = backend != "reference" and ops.is_eager((weights[0], weights[2]))
        folded = fold(weights, options, in_few_launches=is_eager)
    return PreparedCapsules(
        backend, options.backend == "auto", dtype, folded, capsules, mask, statistics
    )


def route(context: Tensor, prepared: PreparedCapsules, options: Options) -> Tensor:
    capsules, weights, mask = prepared._capsules, prepared._weights, prepared._mask
    statistics = prepared._statistics
    context = cast(context, capsules.dtype)
    keep = draw_dropout(context, weights.gate_weight.shape[0], options)
    if prepared.backend == "reference":
        assert statistics is not None
        dispatch.count_reference()
        with without_autocast(context.device):
            m = reference.route(context, capsules, weights, mask, statistics, keep, options)
        return cast(m, prepared._dtype)

    backend = "auto" if prepared._is_auto and options.backend == "auto" else prepared.backend
    call = context, capsules, *weights, mask, statistics, keep, *options.for_kernels()
    return cast(ops.CONTEXT(call, backend), prepared._dtype)


def run_definition(
    context: Tensor,
    capsules: Tensor,
    weights: Weights,
    mask: Tensor | None,
    options: Options,
    keep: Tensor | None = None,
) -> tuple[Tensor, Trace]:
    """The line-by-line algorithm, in at least float32."""
    dtype = torch.promote_types(context.dtype, torch.float32)
    with without_autocast(context.device):
        return algorithm_1(
            context.to(dtype), capsules.to(dtype), weights.to(dtype), mask, options, keep
        )


def draw_dropout(context: Tensor, outputs: int, options: Options) -> Tensor | None:
    """[iterations, B, T, J, Dm], True for the survivors. Drawn here, it suits every back end."""
    if options.dropout_p == 0:
        return None
    B, T, Dm = context.shape
    shape = (options.iterations, B, T, outputs, Dm)
    return torch.rand(shape, dtype=torch.float32, device=context.device) < options.keep_p
