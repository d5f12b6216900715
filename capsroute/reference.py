"""The factored algorithm in plain PyTorch, for any device."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.definition import alpha_and_beta, softmax_over_present, standardise
from capsroute.options import Options
from capsroute.prepare import FoldedWeights


def route(
    context: Tensor,
    U: Tensor,
    weights: FoldedWeights,
    mask: Tensor | None,
    statistics: Tensor,
    keep: Tensor | None,
    options: Options,
) -> Tensor:
    """Returns m as [B, T, J, Dm]. The masked capsules in U have been set to 0."""
    if mask is None:
        mask = U.new_ones(U.shape[:2], dtype=torch.bool)
    present = mask[:, None, None, :]
    alpha, beta = alpha_and_beta(present, options, U.dtype)
    mean, inverse_norm = statistics[:, None, None].unbind(-1)

    def scores(probe: Tensor) -> Tensor:
        return torch.einsum("btju,biu->btji", probe, U)

    def correlation(m: Tensor) -> Tensor:
        q = standardise(linear(m, weights.query_weight, weights.query_bias), options.eps)
        # q sums to 0 but for rounding, which capsules of a large mean would magnify.
        return ((scores(q) - mean * q.sum(-1, keepdim=True)) * inverse_norm).tanh()

    m = context[:, :, None].expand(-1, -1, weights.gate_weight.shape[0], -1)
    rho = correlation(m)
    b = torch.zeros_like(rho)
    for iteration in range(options.iterations):
        c = softmax_over_present(b, present, options.softmax_over)
        s = torch.einsum("btji,biu->btju", alpha * c + beta * rho, U)
        m = m * (torch.einsum("btju,jmu->btjm", s, weights.gate_weight) + weights.gate_bias)
        if keep is not None:
            m = m * keep[iteration] * options.keep_scale
        if iteration + 1 < options.iterations:
            rho = correlation(m)
            b = b + rho * scores(torch.einsum("btju,jwu->btjw", s, weights.gram_weight))
    return m.contiguous()
