"""The two algorithms as their papers give them, line by line. Every back end is tested on them.

Axes: b sample, t token, i input capsule, j output capsule; u, v and m are the features of a
capsule, a vote and a context vector.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear


def masked_softmax(logits: Tensor, present: Tensor | None, dim: int) -> Tensor:
    """0 where absent, even where all are."""
    if present is None:
        return logits.softmax(dim)
    absent = torch.where(present.any(dim, keepdim=True), -torch.inf, 0.0).to(logits.dtype)
    return logits.where(present, absent).softmax(dim) * present


def center(x: Tensor) -> tuple[Tensor, Tensor]:
    """x - mean(x), and the mean."""
    first = x[..., :1].detach()  # Measured from it, a constant vector is exactly 0, however large.
    centered = x - first
    centered -= (offset := centered.mean(-1, keepdim=True))
    return centered, first + offset


def inverse_norm(squares: Tensor, eps: float) -> Tensor:
    """From a centered vector's sum of squares. It is 0, without a gradient, for a constant one."""
    is_constant = squares <= eps
    return (squares.masked_fill(is_constant, 1) + eps).rsqrt().masked_fill(is_constant, 0)


def standardize(x: Tensor, eps: float) -> Tensor:
    """pearson(x, y) is the dot product of standardize(x) and standardize(y)."""
    centered, _ = center(x)
    return centered * inverse_norm(centered.square().sum(-1, keepdim=True), eps)


def scaling(softmax_over: str, scale: str, vote_width: int) -> tuple[float, float, float]:
    """p, q and gamma. Over n capsules, alpha = n^-p and beta = n^-q."""
    if scale == "none":
        return 0.0, 0.0, 1.0
    return float(softmax_over == "outputs"), 1.0 if scale == "mean" else 0.5, vote_width**-0.5


def power_of_count(present: Tensor, power: float, dtype: torch.dtype) -> Tensor:
    n = present.sum(-1, keepdim=True).clamp(min=1).to(torch.promote_types(dtype, torch.float32))
    return (n**-power).to(dtype)


def algorithm_1(
    context: Tensor, capsules: Tensor, W: Tensor, W_m: Tensor, W_v: Tensor,
    query_bias: Tensor | None = None, gate_bias: Tensor | None = None, *,
    mask: Tensor | None = None, iterations: int = 3, softmax_over: str = "inputs",
    scale: str = "mean", eps: float = 1e-6, keep: Tensor | None = None, keep_scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """Lin et al. 2020. Returns m as [B, T, J, Dm]. `keep` is each iteration's dropout mask."""
    if mask is None:
        mask = capsules.new_ones(capsules.shape[:2], dtype=torch.bool)
    present = mask[:, None, None, :]
    u = capsules.masked_fill(~mask[..., None], 0)
    p, q, gamma = scaling(softmax_over, scale, W.shape[-2])
    alpha, beta = power_of_count(present, p, u.dtype), power_of_count(present, q, u.dtype)

    def correlation(m: Tensor) -> Tensor:
        query = standardize(linear(m, W_m, query_bias), eps)
        return torch.einsum("biu,btju->btji", standardize(u, eps), query).tanh()

    m = context[:, :, None].expand(-1, -1, W.shape[-3], -1)
    vote = torch.einsum("ijvu,biu->bijv" if W.dim() == 4 else "jvu,biu->bijv", W, u)
    rho = correlation(m)
    b = torch.zeros_like(rho)
    for iteration in range(iterations):
        c = masked_softmax(b, present, 2 if softmax_over == "outputs" else 3)
        v = torch.einsum("btji,bijv->btjv", alpha * c + beta * rho, vote)
        m = m * linear(v, W_v, gate_bias)
        if keep is not None:
            m = m * keep[iteration] * keep_scale
        rho = correlation(m)
        b = b + gamma * rho * torch.einsum("bijv,btjv->btji", vote, v)
    return m


def squash(s: Tensor, dim: int = -1, constant: float = 1.0) -> Tensor:
    length = torch.linalg.vector_norm(s, dim=dim, keepdim=True)  # Its gradient at 0 is 0.
    return s * (length / (constant + length.square()))


def inverse_length(x: Tensor) -> Tensor:
    return inverse_norm(x.square().sum(-1, keepdim=True), 0)


def procedure_1(
    votes: Tensor, initial_logits: Tensor | None = None, *, mask: Tensor | None = None,
    output_mask: Tensor | None = None, input_weights: Tensor | None = None, iterations: int = 3,
    softmax_over: str = "outputs", detach: bool = False, squash_output: bool = True,
    squash_constant: float = 1.0, bias: Tensor | None = None, accumulate: bool = True,
    similarity: str = "dot",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Routing by agreement (Sabour et al. 2017). Returns v as [B, J, D], and c as [B, I, J]."""
    b = torch.zeros_like(votes[..., 0])
    if initial_logits is not None:
        b = b + initial_logits
    present = b != -torch.inf
    if mask is not None:
        present = present & mask[:, :, None]
    if output_mask is not None:
        present = present & output_mask[:, None]
    votes = torch.where(present[..., None], votes, 0)
    for iteration in range(iterations):
        c = masked_softmax(b, present, 2 if softmax_over == "outputs" else 1)
        if input_weights is not None:
            c = c * torch.where(present, input_weights[..., None], 0)
        s = torch.einsum("bij,bijv->bjv", c, votes)
        if bias is not None:
            s = s + (bias if output_mask is None else bias * output_mask[..., None])
        v = squash(s, constant=squash_constant)
        if iteration + 1 < iterations:
            pair = (
                (votes, v) if similarity == "dot" else [x * inverse_length(x) for x in (votes, s)]
            )
            agreement = torch.einsum("bijv,bjv->bij", *pair)
            b = (b if accumulate else 0) + (agreement.detach() if detach else agreement)
    return (v if squash_output else s).contiguous(), c.detach()
