"""`PreparedCapsules`: all of a call that depends only on the capsules and the weights."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.context.call import Call
from capsroute.context.cpu import statistics, with_projections
from capsroute.context.functional import arrange
from capsroute.context.origin import Origin
from capsroute.context.reference import capsule_statistics
from capsroute.runtime import dispatch
from capsroute.runtime.tensors import at_least_float32, needs_gradient
from capsroute.runtime.tracing import is_traced, mode_of, without_autocast


@dataclass(frozen=True, eq=False)
class PreparedCapsules:
    """Capsules ready for routing, from `ContextRouting.prepare`.

    `prepared[rows]` keeps some of the samples, `len(prepared)` counts them, and
    `prepared.backend` names the back end that will route them. The other fields are private.

    Example:
        >>> routing = capsroute.ContextRouting(64, 32)
        >>> prepared = routing.prepare(torch.randn(4, 49, 32))
        >>> routing(torch.randn(2, 5, 64), prepared[[0, 3]]).shape
        torch.Size([2, 5, 64])
    """

    backend: str
    _named: str  # the module's `backend`
    _dtype: torch.dtype  # of the call; the tensors are in the dtype that the back end computes in
    _fields: dict[str, Any]  # those of a `Call`, but for the context
    _origin: Origin | None  # None in a compiled or exported graph, which checks nothing
    _projected: Tensor | None = None  # for eager calls on a CPU, in the place of the statistics
    _wait: int = 0  # the steps until projections are considered again, or 0 for never

    def __post_init__(self) -> None:
        # FSDP casts every tensor of an input, but the kernels read the statistics as float32.
        U, found = self._fields["capsules"], self._fields["statistics"]
        if isinstance(found, Tensor) and found.dtype != (wide := at_least_float32(self._dtype)):
            U = U.to(wide) if self.backend == "reference" else U.detach().to(wide)
            with without_autocast(U):
                self._fields["statistics"] = capsule_statistics(U, self._fields["eps"])

    def _call(self, context: Tensor) -> Call:
        if is_traced():
            return Call(context, **self._fields)
        if self._wait:
            self._project(context)
        return Call(context, *self._in_order)

    def _project(self, context: Tensor) -> None:
        """A second step shows that these capsules are used again, and for how many tokens."""
        vars(self)["_wait"] -= 1
        if self._wait or self._projected is not None:
            return
        call = Call(context, *self._in_order)
        if mode_of(call.leaves) == "eager":
            with torch.inference_mode(False), torch.no_grad(), without_autocast(context):
                vars(self)["_projected"] = with_projections(call, context.shape[1])
            vars(self).pop("_in_order", None)

    @cached_property
    def _in_order(self) -> tuple:
        fields, x = self._fields, self._projected
        if x is not None and x.dtype == torch.float32:
            fields = fields | {"statistics": x}
        return tuple(fields[name] for name in Call._fields[1:])

    def __len__(self) -> int:
        return self._fields["capsules"].shape[0]

    def __getitem__(self, rows: Tensor | slice | list[int] | int) -> "PreparedCapsules":
        if isinstance(rows, tuple) or (isinstance(rows, Tensor) and rows.dim() > 1):
            raise TypeError("rows must index the samples alone: a slice, list or 1-D tensor")
        if isinstance(rows, Tensor):
            rows = rows.reshape(-1)
        elif not isinstance(rows, slice | list):
            rows = [rows]
        each = {name: self._fields[name] for name in ("capsules", "mask", "statistics")}
        kept = {name: x[rows] for name, x in each.items() if x is not None}
        projected = None if self._projected is None else self._projected[rows]
        wait = self._wait and 2
        return replace(self, _fields=self._fields | kept, _projected=projected, _wait=wait)

    def to(self, *arguments: Any, **options: Any) -> "PreparedCapsules":
        """On another device or for another dtype, with the arguments of `Tensor.to`."""
        like = self._fields["capsules"].new_empty(0, dtype=self._dtype).to(*arguments, **options)
        if not like.is_floating_point():
            raise TypeError(f"dtype must be floating point, got {like.dtype}")
        fields: dict[str, Any] = self._fields | {
            name: x.to(like.device) for name, x in _tensors(self).items()
        }
        if like.dtype == self._dtype and (
            self._named != "auto" or like.device == self._fields["capsules"].device
        ):
            projected = self._projected if like.is_cpu else None
            return replace(self, _fields=fields, _projected=projected, _wait=0)
        call = Call(like.new_empty(0, 0, fields["gate_bias"].shape[0]), **fields)
        return prepare(call, self._named, like.dtype, self._origin)


def prepare(
    call: Call, named: str, dtype: torch.dtype, origin: Origin | None, is_lent: bool = False
) -> PreparedCapsules:
    """From a call without tokens, so the weights are folded. A hook may free any that `is_lent`."""
    request = call.request(dtype)._replace(may_train=True)
    choice = dispatch.choose(named, request, mode := mode_of(call.leaves))
    is_eager_on_cpu = choice.backend == "cpu" and mode == "eager"
    owner = origin.module() if origin is not None and is_eager_on_cpu else None
    call = arrange(call, choice._replace(mode=mode), owner=owner)
    if choice.backend != "reference":  # In a single call, a kernel does these steps itself.
        U = (call.capsules.float() if choice.backend == "cpu" else call.capsules).contiguous()
        measure = statistics if is_eager_on_cpu else capsule_statistics
        with without_autocast(U):
            call = call._replace(capsules=U, statistics=measure(U.detach(), call.eps))
    # `Module.to` would convert a parameter in place, but not a view of it.
    fields = {
        name: (x.clone() if is_lent else x.view_as(x)) if isinstance(x, Tensor) else x
        for name, x in call._asdict().items()
    }
    del fields["context"]
    learns = needs_gradient(*call.leaves)
    with without_autocast(call.capsules):
        projections = (with_projections(call, 1), 2) if is_eager_on_cpu and not learns else ()
    return PreparedCapsules(choice.backend, named, dtype, fields, origin, *projections)


def _tensors(prepared: PreparedCapsules) -> dict[str, Tensor]:
    return {name: x for name, x in prepared._fields.items() if isinstance(x, Tensor)}


@dataclass(frozen=True)
class _Structure:
    """What a pytree keeps beside the tensors. An exported program takes any of equal structure."""

    backend: str
    named: str
    dtype: str
    tensors: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    origin: Origin | None = field(default=None, compare=False, repr=False)


def _flatten(prepared: PreparedCapsules) -> tuple[list[Tensor], _Structure]:
    tensors, dtype = _tensors(prepared), str(prepared._dtype).removeprefix("torch.")
    options = tuple((name, x) for name, x in prepared._fields.items() if name not in tensors)
    static = prepared.backend, prepared._named, dtype, tuple(tensors), options, prepared._origin
    return list(tensors.values()), _Structure(*static)


def _load(dumped: list) -> _Structure:
    backend, named, dtype, tensors, options = dumped
    return _Structure(backend, named, dtype, tuple(tensors), tuple(map(tuple, options)))


def _unflatten(tensors: Any, kept: _Structure) -> PreparedCapsules:
    fields = dict(zip(kept.tensors, tensors, strict=True)) | dict(kept.options)
    return PreparedCapsules(
        kept.backend, kept.named, getattr(torch, kept.dtype), fields, kept.origin
    )


# The public `torch.export.register_dataclass` takes neither a dtype nor an origin among the fields.
with suppress(ImportError):
    from torch.utils._pytree import GetAttrKey, register_pytree_node

    register_pytree_node(
        PreparedCapsules,
        _flatten,
        _unflatten,
        serialized_type_name="capsroute.PreparedCapsules",
        to_dumpable_context=lambda x: [x.backend, x.named, x.dtype, x.tensors, x.options],
        from_dumpable_context=_load,
        flatten_with_keys_fn=lambda x: (
            [(GetAttrKey(n), y) for n, y in _tensors(x).items()],
            _flatten(x)[1],
        ),
    )
