"""`context_routing`: check, cast, prepare, draw the dropout mask, and call a back end."""

import torch
from torch import Tensor

from capsroute import dispatch, ops, reference, tracing
from capsroute.checks import check_call, read_capsule_mask
from capsroute.definition import algorithm_1
from capsroute.dtypes import at_least_float32, cast, without_autocast
from capsroute.folding import UnfoldedWeights
from capsroute.options import BackendName, Options, Scale, SoftmaxOver, Weights
from capsroute.prepare import PreparedCapsules, prepare

# What float16 is given of a context is no larger, which leaves its products room to grow 16 times.
LARGEST_IN_FLOAT16 = 4_096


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
    options = Options(iterations, softmax_over, scale, dropout_p, eps, backend)
    weights = Weights(vote_weight, query_weight, gate_weight, query_bias, gate_bias)
    with tracing.quiet_jit():
        dtype, mask = check_call(context, capsules, weights), read_capsule_mask(mask, capsules)
        if vote_weight.dim() == 3:
            prepared = prepare(capsules, weights, mask, options, dtype, context)
            return cast(route(context, prepared, options), dtype)
    if backend not in ("auto", "reference"):
        raise ValueError(
            f'backend="{backend}" takes a vote_weight of shape [J, Dv, Du], got '
            f'{list(vote_weight.shape)}; one matrix a pair needs backend="reference"'
        )
    keep, exact = draw_dropout(context, vote_weight.shape[1], options), at_least_float32(dtype)
    dispatch.count_reference()
    with without_autocast(context.device):
        tensors = context.to(exact), capsules.to(exact), weights.to(exact)
        return algorithm_1(*tensors, mask, options, keep).to(dtype)


def route(
    context: Tensor,
    prepared: PreparedCapsules,
    options: Options,
    record: list[reference.Iteration] | None = None,
) -> Tensor:
    """m, in the dtype that the back end computes in. Only the reference fills a `record`."""
    U, weights, mask = prepared._capsules, prepared._weights, prepared._mask
    context, statistics = cast(context, weights.gate_bias.dtype), prepared._statistics
    keep = draw_dropout(context, weights[-1].shape[0], options)
    if prepared.backend == "reference":
        assert statistics is not None
        if record is None:
            dispatch.count_reference()
        with without_autocast(context.device):
            return reference.route(context, U, weights, mask, statistics, keep, options, record)

    call = context, U, *weights, mask, statistics, keep, *options.for_kernels()
    if isinstance(weights, UnfoldedWeights):
        return ops.UNFOLDED((*call, options.gamma(weights.vote_weight.shape[1])), prepared.backend)
    # With "auto", a GPU's tuner may overrule the default.
    return ops.CONTEXT(call, options.backend)


def route_unrounded(context: Tensor, prepared: PreparedCapsules, options: Options) -> Tensor:
    """m in the context's dtype. From a back end with fewer bits, only the change is taken."""
    dtype = prepared._weights.gate_bias.dtype
    if dtype.itemsize >= context.dtype.itemsize:
        return cast(route(context, prepared, options), context.dtype)
    if dtype != torch.float16:
        rounded = context.to(dtype)[:, :, None]
        change = route(rounded[:, :, 0], prepared, options).to(context.dtype) - rounded
        return context[:, :, None] + change
    # m is proportional to the context, and the correlation ignores its size but for query_bias,
    # which next to such a vector is about as small as a rounding.
    largest = context.detach().abs().amax(-1, keepdim=True)
    factor = (largest / LARGEST_IN_FLOAT16).clamp(min=1).log2().ceil().exp2()
    rounded = (context / factor).to(dtype)[:, :, None]
    change = route(rounded[:, :, 0], prepared, options).to(context.dtype) - rounded
    return torch.addcmul(context[:, :, None], change, factor[:, :, None])


def draw_dropout(context: Tensor, outputs: int, options: Options) -> Tensor | None:
    """[iterations, B, T, J, Dm], True for the survivors. Drawn here, it suits every back end."""
    if options.dropout_p == 0:
        return None
    B, T, Dm = context.shape
    shape = (options.iterations, B, T, outputs, Dm)
    return torch.rand(shape, dtype=torch.float32, device=context.device) < options.keep_p
