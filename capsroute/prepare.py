"""The algebra that all back ends share: what depends on the picture and the weights alone.

With U the capsules and w = alpha c + beta rho, the votes need never be formed:

    s = w U        gate = (W_v W_j) s + gate_bias        agreement = U (gamma W_j^T W_j s)
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.definition import centre, inverse_norm
from capsroute.options import Options, Weights, without_autocast


class FoldedWeights(NamedTuple):
    query_weight: Tensor  # [Du, Dm]     W_m
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [J, Dm, Du]  W_v W_j
    gate_bias: Tensor  # [Dm]
    gram_weight: Tensor  # [J, Du, Du]  gamma W_j^T W_j


def fold(weights: Weights, options: Options, in_few_launches: bool = False) -> FoldedWeights:
    """`in_few_launches` is for eager calls of the kernels: it suits no tracer or transform."""
    W, W_m, W_v, query_bias, gate_bias = weights
    gamma = options.gamma(W.shape[1])
    if not in_few_launches:
        gate_weight = torch.bmm(W_v.expand(W.shape[0], -1, -1), W)
        gram_weight = torch.bmm(W.transpose(1, 2), W * gamma)
    elif torch.is_grad_enabled() and (W.requires_grad or W_v.requires_grad):
        gate_weight, gram_weight = _Fold.apply(W, W_v, gamma)
    else:
        gate_weight, gram_weight = _folded(W, W_v, gamma)
    query_bias = W_m.new_zeros(W_m.shape[0]) if query_bias is None else query_bias
    gate_bias = W_v.new_zeros(W_v.shape[0]) if gate_bias is None else gate_bias
    return FoldedWeights(W_m, query_bias, gate_weight, gate_bias, gram_weight)


def _folded(W: Tensor, W_v: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    J, _, Du = W.shape
    gram_weight = W.new_empty(J, Du, Du).baddbmm_(W.mT, W, beta=0, alpha=gamma)
    return torch.bmm(W_v.expand(J, -1, -1), W), gram_weight


class _Fold(torch.autograd.Function):
    """A_j = W_v W_j and G_j = gamma W_j^T W_j. Backward takes four launches, and autograd seven."""

    @staticmethod
    def forward(ctx: Any, W: Tensor, W_v: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(W, W_v)
        ctx.gamma = gamma
        return _folded(W, W_v, gamma)

    @staticmethod
    def backward(ctx: Any, d_A: Tensor, d_G: Tensor) -> tuple[Tensor | None, ...]:
        (W, W_v), d_W, d_W_v = ctx.saved_tensors, None, None
        J = W.shape[0]
        with without_autocast(W.device):
            if ctx.needs_input_grad[0]:
                d_W = torch.bmm(W_v.T.expand(J, -1, -1), d_A)
                d_W.baddbmm_(W, d_G + d_G.mT, alpha=ctx.gamma)
            if ctx.needs_input_grad[1]:
                d_W_v = torch.bmm(d_A, W.mT)
                d_W_v = d_W_v.sum(0) if J > 1 else d_W_v[0]
        return d_W, d_W_v, None


def capsule_statistics(capsules: Tensor, eps: float) -> Tensor:
    """[B, N, 2]: each capsule's mean and the inverse norm of its centred features."""
    u = capsules.to(torch.promote_types(capsules.dtype, torch.float32))
    return torch.cat([u.mean(-1, keepdim=True), inverse_norm(centre(u), eps)], dim=-1)


@dataclass(frozen=True, eq=False)
class PreparedCapsules:
    """Pictures ready for routing, from `ContextRouting.prepare`.

    `prepared[rows]` keeps some of the pictures, `len(prepared)` counts them, and
    `prepared.backend` names the back end that will route them. The other fields are private.
    """

    backend: str
    _is_auto: bool  # if so, on a GPU a plan of another back end may prove faster and take over
    _dtype: torch.dtype  # of the result; the tensors are in the dtype that the back end computes in
    _weights: FoldedWeights
    _capsules: Tensor
    _mask: Tensor | None
    _statistics: Tensor | None  # None leaves them to the kernel

    def __len__(self) -> int:
        return self._capsules.shape[0]

    def __getitem__(self, rows: Tensor | slice | list[int] | int) -> "PreparedCapsules":
        if isinstance(rows, tuple) or (isinstance(rows, Tensor) and rows.dim() > 1):
            raise TypeError("rows must index the pictures alone: a slice, list or 1-D tensor")
        if isinstance(rows, Tensor):
            rows = rows.reshape(-1)
        elif not isinstance(rows, slice | list):
            rows = [rows]
        return replace(
            self,
            _capsules=self._capsules[rows],
            _mask=None if self._mask is None else self._mask[rows],
            _statistics=None if self._statistics is None else self._statistics[rows],
        )
