"""`add_adapters`: routing on the results of another model's layers, by forward hooks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from capsroute.context import reading as passes
from capsroute.context.hooked import is_hooked
from capsroute.context.module import ContextRouting
from capsroute.context.reading import Reading, current, may_be_recomputed
from capsroute.runtime import checks
from capsroute.runtime.tensors import cast
from capsroute.runtime.tracing import is_autocasting, is_traced

STOCK_LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer


class Adapters(nn.ModuleList):
    """What `add_adapters` returns: a `ContextRouting` for each layer, and nothing of the model.

    Example:
        >>> adapters = capsroute.add_adapters([torch.nn.Linear(8, 8)], 8, 4, readout_dim=2)
        >>> adapters.state_dict()["0.readout.weight"].shape
        torch.Size([8, 2])
    """

    def __init__(self, modules: Iterable[ContextRouting] = ()) -> None:
        super().__init__(modules)
        self._handles: list[Any] = []
        self._reading: Reading | None = None

    @contextmanager
    def reading(self, capsules: Tensor, mask: Tensor | None = None) -> Iterator[None]:
        """Inside this block the layers read [B, N, capsule_dim] capsules, under a [B, N] mask.

        A layer's batch may have k B rows, with k neighbouring rows for each sample, as beams do.
        """
        if not torch.compiler.is_compiling() and not any(x.hooks_dict_ref() for x in self._handles):
            raise RuntimeError(
                "These adapters are on no layers: they were removed, or copied without their "
                "model. Call add_adapters, and load their state_dict into its result."
            )
        first: Any = self[0]
        checks.check_shape("capsules", capsules, "B N capsule_dim", None, None, first.capsule_dim)
        checks.result_dtype("capsules", capsules)
        if mask is not None:
            mask = checks.read_mask("mask", mask, "capsules", capsules, "N", capsules.shape[1])
        outer, reading = self._reading, Reading(self, capsules, mask)
        if not torch.compiler.is_compiling():
            reading.open(outer)
        self._reading = reading
        try:
            yield
        finally:
            self._reading = outer
            if not torch.compiler.is_compiling():
                reading.close()

    def remove(self) -> None:
        """Takes the adapters off their layers. They keep their weights."""
        while self._handles:
            self._handles.pop().remove()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reading": None}

    def _after_layer(self, i: int, layer: nn.Module, _: Any, result: Any) -> Any:
        if not torch.compiler.is_compiling():
            reading = current(self, self._reading)
        elif passes.is_graph_recomputed:  # by a checkpoint outside the graph
            return torch.compiler.disable(self._after_layer)(i, layer, None, result)
        else:
            reading = self._reading
        if reading is None:
            return None
        is_sequence = isinstance(result, (tuple, list)) and len(result) > 0
        try:
            out = self._adapt(i, layer, result[0] if is_sequence else result, reading)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"The adapter on layer {i} ({type(layer).__name__}): {error}") from None
        if not torch.compiler.is_compiling():
            reading.keep_for_recomputation(out)
        if not is_sequence:
            return out
        return getattr(result, "_make", type(result))([out, *result[1:]])

    def _adapt(self, i: int, layer: nn.Module, x: Any, reading: Reading) -> Tensor:
        routing: Any = self._modules[str(i)]
        checks.check_shape("its result", x, "B T context_dim", None, None, routing.context_dim)
        owner = layer.self_attn if isinstance(layer, STOCK_LAYERS) else layer
        is_turned = vars(owner).get("batch_first") is False
        x = x.transpose(0, 1) if is_turned else x
        (rows, T, width), B = x.shape, reading.capsules.shape[0]
        if rows != B and (B == 0 or rows % B):
            raise ValueError(f"its batch of {rows} is no multiple of the {B} samples of capsules")

        weight = checks.parameter(routing, "query_weight")
        if weight.is_meta and not (x.is_meta or is_hooked(routing)):
            raise ValueError(
                "it is on the meta device, as its layer was. Give add_adapters a device"
            )
        # One may train adapters in float32 on a model in 16 bits.
        dtype = x.dtype if is_autocasting(x) else weight.dtype
        context = cast(x if rows == B else x.reshape(B, rows // B * T, width), dtype)
        out = self._route(i, routing, context, reading)
        if dtype != x.dtype:
            out = x + (out - context).to(x.dtype).reshape(x.shape)
        elif rows != B:
            out = out.reshape(x.shape)
        return out.transpose(0, 1) if is_turned else out

    def _route(self, i: int, routing: ContextRouting, context: Tensor, reading: Reading) -> Tensor:
        # With gradients, a pass must do the same work each time that it is computed.
        is_decoding = not (torch.is_grad_enabled() or is_traced() or may_be_recomputed())
        if is_decoding and i in reading.prepared:
            with suppress(TypeError, ValueError):  # The weights or autocast may have changed.
                return routing(context, reading.prepared[i])
        capsules = reading.capsules.to(context.device, context.dtype)
        mask = None if reading.mask is None else reading.mask.to(context.device)
        if not is_decoding:
            return routing(context, capsules, mask)
        reading.prepared[i] = routing.prepare(capsules, mask)
        return routing(context, reading.prepared[i])


def add_adapters(
    layers: Iterable[nn.Module],
    context_dim: int,
    capsule_dim: int,
    *,
    readout_dim: int | None = 64,
    **options: Any,
) -> Adapters:
    """Puts a `ContextRouting` on the result of each layer, on its device and in its dtype.

    Fresh adapters change nothing, and outside `reading` the model is the original.

    Args:
        layers: modules whose result, or its first element, is [B, T, context_dim].

    The other arguments are those of `ContextRouting`.

    Example:
        >>> layer = torch.nn.TransformerDecoderLayer(64, nhead=4, batch_first=True)
        >>> decoder = torch.nn.TransformerDecoder(layer, num_layers=2)
        >>> adapters = capsroute.add_adapters(decoder.layers, context_dim=64, capsule_dim=32)
        >>> with adapters.reading(torch.randn(2, 49, 32)):
        ...     decoder(torch.randn(2, 5, 64), memory=torch.randn(2, 9, 64)).shape
        torch.Size([2, 5, 64])
    """
    if not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of modules, got one {type(layers).__name__}")
    if not (layers := list(layers)):
        raise ValueError("layers must hold at least one module, got none")
    if not options.get("fuse", True):
        raise ValueError("fuse must be True: an adapter keeps the shape of its layer's result")
    adapters = Adapters()
    for i, layer in enumerate(layers):
        if not isinstance(layer, nn.Module) or type(layer).forward is nn.Module.forward:
            raise TypeError(
                f"layer {i} must be a module with a forward, got {type(layer).__name__}"
            )
        like = next((p for p in layer.parameters() if p.dtype in checks.DTYPES), None)
        placed = {} if like is None else {"device": like.device, "dtype": like.dtype}
        settings: Any = placed | options | {"readout_dim": readout_dim}
        adapters.append(ContextRouting(context_dim, capsule_dim, **settings))
    for i, layer in enumerate(layers):
        # It comes first, so that hooks which collect hidden states see what the next layer gets.
        hook = partial(adapters._after_layer, i)
        adapters._handles.append(handle := layer.register_forward_hook(hook, prepend=True))
        handle.extra_dict_ref = ()  # They hold nothing of ours, and dead ones cannot be unpickled.
    return adapters
