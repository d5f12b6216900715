"""The two algorithms as their papers give them, line by line. Every back end is tested on them.

Axes: b sample, t token, i input capsule, j output capsule; u, v and m are the features of a
capsule, a vote and a context vector.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.options import AgreementOptions, Extras, Options, Weights


def centre(x: Tensor) -> Tensor:
    # Measured from its first feature, a constant vector is exactly 0, however large it is.
    x = x - x[..., :1].detach()
    return x - x.mean(-1, keepdim=True)


def inverse_norm(centred: Tensor, eps: float) -> Tensor:
    """1 / sqrt(x' . x' + eps) for each vector, and 0 without a gradient for a constant one."""
    squares = centred.square().sum(-1, keepdim=True)
    is_constant = squares <= eps
    return (squares.masked_fill(is_constant, 1) + eps).rsqrt().masked_fill(is_constant, 0)


def standardise(x: Tensor, eps: float) -> Tensor:
    """pearson(x, y) is the dot product of standardise(x) and standardise(y)."""
    centred = centre(x)
    return centred * inverse_norm(centred, eps)


def softmax_over_present(logits: Tensor, present: Tensor, over: str) -> Tensor:
    """The softmax of [..., J, N] logits over "inputs" or "outputs", and 0 where absent."""
    if over == "outputs":
        return logits.softmax(-2) * present
    return logits.masked_fill(~present, torch.finfo(logits.dtype).min).softmax(-1) * present


def alpha_and_beta(present: Tensor, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    n = present.sum(-1, keepdim=True).clamp(min=1).to(torch.promote_types(dtype, torch.float32))
    return (n**-options.alpha_power).to(dtype), (n**-options.beta_power).to(dtype)


def algorithm_1(
    context: Tensor,
    capsules: Tensor,
    weights: Weights,
    mask: Tensor | None,
    options: Options,
    keep: Tensor | None = None,
) -> Tensor:
    """Lin et al. 2020. Returns m as [B, T, J, Dm]. `keep` is each iteration's dropout mask."""
    W, W_m, W_v, query_bias, gate_bias = weights
    if mask is None:
        mask = capsules.new_ones(capsules.shape[:2], dtype=torch.bool)
    present = mask[:, None, None, :]
    u = capsules.masked_fill(~mask[..., None], 0)
    alpha, beta = alpha_and_beta(present, options, u.dtype)
    gamma = options.gamma(W.shape[-2])

    def correlation(m: Tensor) -> Tensor:
        query = standardise(linear(m, W_m, query_bias), options.eps)
        return torch.einsum("biu,btju->btji", standardise(u, options.eps), query).tanh()

    m = context[:, :, None].expand(-1, -1, W.shape[-3], -1)
    vote = torch.einsum("ijvu,biu->bijv" if W.dim() == 4 else "jvu,biu->bijv", W, u)
    rho = correlation(m)
    b = torch.zeros_like(rho)
    for iteration in range(options.iterations):
        c = softmax_over_present(b, present, options.softmax_over)
        v = torch.einsum("btji,bijv->btjv", alpha * c + beta * rho, vote)
        m = m * linear(v, W_v, gate_bias)
        if keep is not None:
            m = m * keep[iteration] * options.keep_scale
        rho = correlation(m)
        b = b + gamma * rho * torch.einsum("bijv,btjv->btji", vote, v)
    return m


def squash(s: Tensor, dim: int = -1, constant: float = 1.0) -> Tensor:
    length = torch.linalg.vector_norm(s, dim=dim, keepdim=True)  # Its gradient at 0 is 0.
    return s * (length / (constant + length.square()))


def procedure_1(votes: Tensor, extras: Extras, options: AgreementOptions) -> tuple[Tensor, Tensor]:
    """Routing by agreement (Sabour et al. 2017). Returns v as [B, J, D], and c as [B, I, J]."""
    initial_logits, mask, output_mask, input_weights = extras
    b = torch.zeros_like(votes[..., 0])
    if initial_logits is not None:
        b = b + initial_logits
    present = torch.ones_like(b, dtype=torch.bool)
    if mask is not None:
        present = present & mask[:, :, None]
    if output_mask is not None:
        present = present & output_mask[:, None]
    votes = torch.where(present[..., None], votes, 0)
    for iteration in range(options.iterations):
        b = b.masked_fill(~present, torch.finfo(b.dtype).min)
        c = b.softmax(2 if options.softmax_over == "outputs" else 1) * present
        if input_weights is not None:
            c = c * torch.where(present, input_weights[..., None], 0)
        s = torch.einsum("bij,bijv->bjv", c, votes)
        v = squash(s, constant=options.squash_constant)
        if iteration + 1 < options.iterations:
            agreement = torch.einsum("bijv,bjv->bij", votes, v)
            b = b + (agreement.detach() if options.detach else agreement)
    return (v if options.squash_output else s).contiguous(), c.detach()
