"""`RoutingAttention`: routing behind the call of `nn.MultiheadAttention`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from capsroute.context import origin
from capsroute.context.functional import Scale
from capsroute.context.hooked import Wanted, needs_call
from capsroute.context.module import ContextRouting
from capsroute.context.prepared import PreparedCapsules
from capsroute.runtime import fx, tracing
from capsroute.runtime.checks import BackendName, SoftmaxOver, check_like, check_shape, result_dtype
from capsroute.runtime.tensors import cast

# Added to attention's scores, this already leaves a key no weight. Models use -1e4 and less.
HIGHEST_PADDING = -1_000


class _NoProjection:
    """nn.TransformerEncoder leaves its fused path on finding a weight with this method."""

    weight = bias = None

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class RoutingAttention(nn.Module):
    """Routing with the call of attention: the query is the context and the keys are the capsules.

    A Transformer layer adds its own residual, so this returns the routed vector minus the query,
    and a fresh module adds nothing.

    Args:
        context_dim: the width of the query and of the result.
        capsule_dim: the width of the keys; by default that of the query.
        num_outputs: J. It is no number of heads: each output has the whole width.
        batch_first: True for [B, T, D] tensors, False for [T, B, D].

    The other arguments are those of `ContextRouting`.

    Example:
        >>> layer = torch.nn.TransformerDecoderLayer(256, nhead=8, batch_first=True)
        >>> routing = capsroute.RoutingAttention(256, batch_first=True, readout_dim=64)
        >>> layer.multihead_attn = routing
        >>> layer(torch.randn(2, 16, 256), memory=torch.randn(2, 196, 256)).shape
        torch.Size([2, 16, 256])
    """

    # PyTorch's encoder layers read these to learn whether their fused attention can stand in.
    _qkv_same_embed_dim, in_proj_bias = False, None
    in_proj_weight = out_proj = _NoProjection()

    def __init__(
        self,
        context_dim: int,
        capsule_dim: int | None = None,
        num_outputs: int = 1,
        *,
        batch_first: bool = False,
        readout_dim: int | None = None,
        route_dim: int | None = None,
        bias: bool = True,
        iterations: int = 3,
        softmax_over: SoftmaxOver = "inputs",
        scale: Scale = "mean",
        dropout: float = 0.0,
        eps: float = 1e-6,
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.batch_first = batch_first
        capsule_dim = context_dim if capsule_dim is None else capsule_dim
        self.routing = ContextRouting(
            context_dim, capsule_dim, num_outputs, readout_dim=readout_dim, route_dim=route_dim,
            bias=bias, iterations=iterations, softmax_over=softmax_over, scale=scale,
            dropout=dropout, eps=eps, backend=backend, device=device, dtype=dtype,
        )  # fmt: skip

    def reset_parameters(self) -> None:
        self.routing.reset_parameters()

    def forward(
        self,
        query: Tensor,
        key: Tensor | PreparedCapsules,
        value: Tensor | PreparedCapsules,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the change to the query, and the last iteration's alpha c + beta rho.

        `key_padding_mask` is True, -inf or `finfo.min` where a key is to be ignored. The weights
        are [B, T, N], or [B, J, T, N] without averaging, and are those of a pass without dropout.
        """
        options = need_weights, attn_mask, average_attn_weights, is_causal
        if isinstance(query, Proxy) or isinstance(key, Proxy):
            return fx.record(self, query, key, value, key_padding_mask, *options)
        if need_weights is Wanted.PREPARED:
            return self._prepare(key, key_padding_mask)
        if query is key is value and getattr(query, "is_nested", False) and not need_weights:
            return self._among_nested(query), None
        is_batched = not isinstance(query, Tensor) or query.dim() != 2
        with tracing.quiet_jit():
            context = self._batch_first("query", query, is_batched, "T", self.routing.context_dim)
            capsules: Any
            if isinstance(key, PreparedCapsules):
                _check_prepared(key, value, key_padding_mask)
                capsules, mask, N = key, None, key._fields["capsules"].shape[1]
            else:
                capsules = self._read_key(key, value, is_batched, B=context.shape[0])
                mask, N = _presence(key_padding_mask, capsules, is_batched), capsules.shape[1]
            if attn_mask is not None or is_causal:
                _check_nothing_hidden(attn_mask, is_causal, context.shape[1], N)

        dtype, weights = result_dtype("query", context), None
        if need_weights:
            out, weights = self.routing(context, capsules, mask, return_couplings=Wanted.WEIGHTS)
            weights = weights.to(dtype)
            weights = weights.mean(2) if average_attn_weights else weights.transpose(1, 2)
        else:
            out = self.routing(context, capsules, mask)
        change = cast(out - context, dtype)
        if not is_batched:
            return change[0], None if weights is None else weights[0]
        return change if self.batch_first else change.transpose(0, 1), weights

    def prepare(self, key: Tensor, key_padding_mask: Tensor | None = None) -> PreparedCapsules:
        """For decoding. The result stands for both `key` and `value`, and holds the mask.

        Example:
            >>> attention = capsroute.RoutingAttention(64, batch_first=True, readout_dim=16)
            >>> memory = attention.prepare(torch.randn(2, 49, 64))
            >>> attention(torch.randn(2 * 5, 1, 64), memory, memory)[0].shape  # five beams each
            torch.Size([10, 1, 64])
        """
        if not needs_call(self, key):
            return self._prepare(key, key_padding_mask)
        return origin.after_call(self(key, key, key, key_padding_mask, Wanted.PREPARED))

    def _prepare(self, key: Any, padding: Tensor | None) -> Any:
        is_batched = not isinstance(key, Tensor) or key.dim() != 2
        with tracing.quiet_jit():
            capsules = self._read_key(key, key, is_batched, B=None)
            mask = _presence(padding, capsules, is_batched)
        return self.routing.prepare(capsules, mask)

    def _among_nested(self, x: Tensor) -> Tensor:
        """An nn.TransformerEncoder whose first layer has attention gives the others no padding."""
        lengths, padded = [len(row) for row in x.unbind()], x.to_padded_tensor(0.0)
        mask = torch.arange(padded.shape[1]) < torch.tensor(lengths)[:, None]
        change = self.routing(padded, padded, mask.to(x.device)) - padded
        return torch.nested.as_nested_tensor([y[:n] for y, n in zip(change, lengths, strict=True)])

    def _read_key(self, key: Tensor, value: Any, is_batched: bool, B: int | None) -> Tensor:
        width, wanted = self.routing.context_dim, self.routing.capsule_dim
        if isinstance(key, Tensor) and key.dim() and wanted != width == key.shape[-1]:
            raise ValueError(
                f"key must be {wanted} wide, got {list(key.shape)}. In RoutingAttention({width}, "
                f"{wanted}), the {wanted} was taken as capsule_dim, where nn.MultiheadAttention "
                "has its number of heads. For keys as wide as the query, write "
                f"RoutingAttention({width})."
            )
        capsules = self._batch_first("key", key, is_batched, "N", wanted, B=B)
        if value is key:
            return capsules
        # FSDP's casts and a tracer's views make two tensors of what the caller gave as one.
        message = "value must equal key: a capsule serves as both"
        if not isinstance(value, Tensor) or (value.shape, value.device) != (key.shape, key.device):
            raise ValueError(message)
        if tracing.mode_of((key, value)) != "eager" or not value.is_set_to(key):
            tracing.check_all((value == key) | (value.isnan() & key.isnan()), message)
        return capsules

    def _batch_first(
        self, name: str, x: Tensor, is_batched: bool, length: str, width: int, B: int | None = None
    ) -> Tensor:
        if not is_batched:
            check_shape(name, x, f"{length} D", None, width)
            return x[None]
        axes, sizes = (
            (f"B {length} D", (B, None)) if self.batch_first else (f"{length} B D", (None, B))
        )
        check_shape(name, x, axes, *sizes, width)
        return x if self.batch_first else x.transpose(0, 1)


def _check_prepared(key: PreparedCapsules, value: Any, padding: Tensor | None) -> None:
    if padding is not None:
        raise ValueError("key_padding_mask must be None with a prepared key; give it to prepare()")
    if value is not key and getattr(value, "_origin", value) is not key._origin:
        raise ValueError("value must be the prepared key: a capsule serves as both")


def _check_nothing_hidden(attn_mask: Tensor | None, is_causal: bool, T: int, N: int) -> None:
    message = (
        "attn_mask must hide nothing and is_causal be False: every query sees the same capsules. "
        "Use key_padding_mask to hide capsules from a whole sample."
    )
    if is_causal and N > 1:
        raise ValueError(message)
    if attn_mask is not None:
        rows = (None,) if isinstance(attn_mask, Tensor) and attn_mask.dim() == 3 else ()
        check_shape("attn_mask", attn_mask, "rows " * len(rows) + "T N", *rows, T, N)
        tracing.check_all(attn_mask == 0, message)


def _presence(padding: Tensor | None, capsules: Tensor, is_batched: bool) -> Tensor | None:
    """Turns attention's padding mask into routing's mask, which is True where present."""
    if padding is None:
        return None
    B, N, _ = capsules.shape
    check_shape("key_padding_mask", padding, *(("B N", B, N) if is_batched else ("N", N)))
    check_like("key_padding_mask", padding, "key", capsules.device)
    padding = padding.reshape(B, N)
    if padding.dtype == torch.bool:
        return ~padding
    if not padding.is_floating_point():
        raise TypeError(
            f"key_padding_mask must be bool or floating point, got {padding.dtype}. For a "
            "tokenizer's mask, which is 1 where a key is present, pass `mask == 0`."
        )
    present = padding == 0
    tracing.check_all(
        present | (padding <= HIGHEST_PADDING),
        "a float key_padding_mask must hold only 0 and -inf, or a number such as finfo.min in "
        "place of -inf: routing cannot add it to scores",
    )
    return present
