"""`RoutingAttention`: routing behind the call of `nn.MultiheadAttention`."""

from typing import Any

import torch
from torch import Tensor, nn

from capsroute.definition import alpha_and_beta
from capsroute.modules import ContextRouting
from capsroute.options import check_device, check_shape


class RoutingAttention(nn.Module):
    """Takes the place of cross-attention: the query is the context and the keys are the capsules.

    A Transformer layer adds its own residual, so this returns the routed vector minus the query,
    and a fresh module adds nothing.

    Args:
        context_dim: the width of the query and of the result.
        capsule_dim: the width of the keys; by default that of the query.
        num_outputs: J, which stands where attention has its heads.
        batch_first: True for [B, T, D] tensors, False for [T, B, D].
        options: the keyword arguments of `ContextRouting`.
    """

    def __init__(
        self,
        context_dim: int,
        capsule_dim: int | None = None,
        num_outputs: int = 1,
        *,
        batch_first: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.batch_first = batch_first
        capsule_dim = context_dim if capsule_dim is None else capsule_dim
        self.routing = ContextRouting(context_dim, capsule_dim, num_outputs, **options)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the change to the query, and the last iteration's alpha c + beta rho.

        `key_padding_mask` is True, or -inf, where a key is to be ignored. The weights are
        [B, T, N], or [B, J, T, N] without averaging, and are those of a pass without dropout.
        """
        if attn_mask is not None or is_causal:
            raise ValueError(
                "attn_mask must be None and is_causal False: every query sees the same capsules. "
                "Use key_padding_mask to hide capsules from a whole sample."
            )
        is_batched = not isinstance(query, Tensor) or query.dim() != 2
        context = self._batch_first("query", query, is_batched, "T", self.routing.context_dim)
        capsules = self._batch_first(
            "key", key, is_batched, "N", self.routing.capsule_dim, B=context.shape[0]
        )
        if value is not key and not (isinstance(value, Tensor) and value.is_set_to(key)):
            raise ValueError("value must be the same tensor as key: a capsule serves as both")
        mask = _presence(key_padding_mask, capsules, is_batched)

        routed = self.routing(context, capsules, mask)
        change = routed - context.to(routed.dtype)
        weights = None
        if need_weights:
            weights = self._last_weights(context, capsules, mask).to(routed.dtype)
            weights = weights.mean(2) if average_attn_weights else weights.transpose(1, 2)
        if not is_batched:
            return change[0], None if weights is None else weights[0]
        return change if self.batch_first else change.transpose(0, 1), weights

    def _batch_first(
        self, name: str, x: Tensor, is_batched: bool, length: str, width: int, **known: int
    ) -> Tensor:
        if not is_batched:
            check_shape(name, x, (length, "D"), D=width)
            return x[None]
        axes = ("B", length, "D") if self.batch_first else (length, "B", "D")
        check_shape(name, x, axes, D=width, **known)
        return x if self.batch_first else x.transpose(0, 1)

    def _last_weights(self, context: Tensor, capsules: Tensor, mask: Tensor | None) -> Tensor:
        c, rho = self.routing.trace(context, capsules, mask)
        if mask is None:
            mask = capsules.new_ones(capsules.shape[:2], dtype=torch.bool)
        alpha, beta = alpha_and_beta(mask[:, None, None], self.routing._options(), c.dtype)
        return alpha * c[-1] + beta * rho[-1]


def _presence(padding: Tensor | None, capsules: Tensor, is_batched: bool) -> Tensor | None:
    """Turns attention's padding mask into routing's mask, which is True where present."""
    if padding is None:
        return None
    B, N, _ = capsules.shape
    check_shape("key_padding_mask", padding, ("B", "N") if is_batched else ("N",), B=B, N=N)
    check_device("key_padding_mask", padding, "key", capsules.device)
    padding = padding.reshape(B, N)
    if padding.dtype == torch.bool:
        return ~padding
    if not padding.is_floating_point():
        raise TypeError(f"key_padding_mask must be bool or floating point, got {padding.dtype}")
    present = padding == 0
    is_plain = (present | padding.isneginf()).all()
    message = "a float key_padding_mask must hold only 0 and -inf: routing cannot add it to scores"
    if padding.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(is_plain, message)  # Reading it here would stall the GPU or the trace.
    elif not is_plain:
        raise ValueError(message)
    return present
