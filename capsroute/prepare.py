"""`PreparedCapsules`: all that depends only on the pictures and the weights."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from operator import index
from typing import Any

import torch
from torch import Tensor

from capsroute import dispatch, folding, tracing
from capsroute.backends import BACKENDS
from capsroute.backends.calls import CONTEXT, power_of_two
from capsroute.dtypes import at_least_float32, cast, without_autocast
from capsroute.folding import FoldedWeights, UnfoldedWeights
from capsroute.options import Options, Weights
from capsroute.origin import Origin
from capsroute.reference import capsule_statistics


@dataclass(frozen=True, eq=False)
class PreparedCapsules:
    """Pictures ready for routing, from `ContextRouting.prepare`.

    `prepared[rows]` keeps some of the pictures, `len(prepared)` counts them, and
    `prepared.backend` names the back end that will route them. The other fields are private.

    Example:
        >>> routing = capsroute.ContextRouting(64, 32)
        >>> prepared = routing.prepare(torch.randn(4, 49, 32))
        >>> routing(torch.randn(2, 5, 64), prepared[[0, 3]]).shape
        torch.Size([2, 5, 64])
    """

    backend: str
    _options: Options
    _dtype: torch.dtype  # of the call; the tensors are in the dtype that the back end computes in
    _weights: FoldedWeights | UnfoldedWeights
    _capsules: Tensor
    _mask: Tensor | None = None
    _statistics: Tensor | None = None  # None leaves them to the kernel
    _origin: Origin | None = None  # None in a compiled or exported graph, which checks nothing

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

    def to(self, *arguments: Any, **options: Any) -> "PreparedCapsules":
        """On another device or for another dtype, with the arguments of `Tensor.to`."""
        like = self._capsules.new_empty(0, dtype=self._dtype).to(*arguments, **options)
        if not like.is_floating_point():
            raise TypeError(f"dtype must be floating point, got {like.dtype}")
        tensors = {name: getattr(self, name) for name in _TENSORS}
        changes: dict[str, Any] = {
            n: x.to(like.device) for n, x in tensors.items() if x is not None
        }
        weights = type(self._weights)(*[x.to(like.device) for x in self._weights])
        moved = replace(self, _dtype=like.dtype, _weights=weights, **changes)
        is_auto = self._options.backend == "auto"
        backend = rechoose(moved) if is_auto else self.backend
        is_same = (backend, like.dtype) == (self.backend, self._dtype)
        return moved if is_same else lay_out(moved, backend)


def choose_backend(
    options: Options,
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int],
    *tensors: Tensor | None,
) -> str:
    """`sizes` are J, Dm, Du and N. The tensors are those that may carry a tangent."""
    J, Dm, Du, N = sizes
    return dispatch.choose_backend(
        options.backend,
        tracing.is_transformed(*tensors),
        operator=CONTEXT,
        device=device,
        dtype=dtype,
        # `index` has torch.compile specialise on these sizes, so that the choice is a constant.
        J=index(J),
        Dm=index(Dm),
        Du=index(Du),
        iterations=index(options.iterations),
        softmax_over_outputs=options.softmax_over == "outputs",
        N=0 if tracing.is_traced() or not isinstance(N, int) else N and power_of_two(N),
    )


def rechoose(prepared: PreparedCapsules, context: Tensor | None = None) -> str:
    """Since they were prepared, they may have moved, or a transform or an export have begun."""
    U, weights = prepared._capsules, prepared._weights
    sizes = weights[-1].shape[0], weights.gate_bias.shape[0], U.shape[2], U.shape[1]
    return choose_backend(prepared._options, U.device, prepared._dtype, sizes, context)


def compute_dtype(backend: str, dtype: torch.dtype) -> torch.dtype:
    is_fused = backend != "reference"
    return BACKENDS[backend].compute_dtype(dtype) if is_fused else at_least_float32(dtype)


def prepare(
    capsules: Tensor,
    weights: Weights,
    mask: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    context: Tensor | None = None,
    origin: Origin | None = None,
) -> PreparedCapsules:
    """Chooses the back end and readies its inputs: for this context alone, or else for any."""
    (J, _, Du), Dm = weights.vote_weight.shape, weights.query_weight.shape[1]
    sizes = J, Dm, Du, capsules.shape[1]
    backend = choose_backend(options, capsules.device, dtype, sizes, context, capsules, *weights)
    weights, is_fused = weights.to(compute_dtype(backend, dtype)), backend != "reference"
    may_skip_folding = not is_fused or BACKENDS[backend].takes_unfolded_weights
    matrices: FoldedWeights | UnfoldedWeights
    if (
        context is not None
        and may_skip_folding
        and not tracing.is_traced()
        and folding.is_cheaper_unfolded(
            len(context) * context.shape[1], weights, options.iterations
        )
    ):
        matrices = folding.unfolded(weights)
    else:
        is_eager = is_fused and tracing.is_eager((weights.vote_weight, weights.gate_weight))
        with without_autocast(capsules.device):
            matrices = folding.fold(weights, options, in_few_launches=is_eager)
    if context is None:  # `Module.to` would otherwise convert those that are its parameters.
        matrices = type(matrices)(*[x.view_as(x) for x in matrices])
    prepared = PreparedCapsules(backend, options, dtype, matrices, capsules, mask, None, origin)
    return lay_out(prepared, backend, for_reuse=context is None)


def lay_out(prepared: PreparedCapsules, backend: str, for_reuse: bool = True) -> PreparedCapsules:
    """As this back end takes them. For one use, a kernel takes the capsules' norms itself."""
    U, mask, weights, dtype = prepared._capsules, prepared._mask, prepared._weights, prepared._dtype
    exact, options, statistics = compute_dtype(backend, dtype), prepared._options, None
    if weights.gate_bias.dtype != exact:
        weights = type(weights)(*[x.to(exact) for x in weights])
    with without_autocast(U.device):
        if backend == "reference":
            U = cast(U, exact) if mask is None else cast(U, exact).masked_fill(~mask[..., None], 0)
            statistics = capsule_statistics(U, options.eps)
        else:
            U = cast(U, BACKENDS[backend].capsule_dtype(dtype, None if for_reuse else U.dtype))
            if for_reuse:
                U = U.contiguous()
                statistics = capsule_statistics(U.detach(), options.eps)
    return PreparedCapsules(backend, options, dtype, weights, U, mask, statistics, prepared._origin)


_TENSORS = "_capsules", "_mask", "_statistics"


@dataclass(frozen=True)
class _Structure:
    """What a pytree keeps beside the tensors. An exported program takes any of equal structure."""

    names: tuple[str, ...]
    backend: str
    options: Options
    dtype: torch.dtype
    origin: Origin | None = field(default=None, compare=False, repr=False)

    def dump(self) -> list:
        return [self.names, self.backend, asdict(self.options), str(self.dtype).split(".")[1]]

    @staticmethod
    def load(dumped: list) -> "_Structure":
        names, backend, options, dtype = dumped
        return _Structure(tuple(names), backend, Options(**options), getattr(torch, dtype))


def _flatten(prepared: PreparedCapsules) -> tuple[list, _Structure]:
    names = tuple(name for name in _TENSORS if getattr(prepared, name) is not None)
    static = prepared.backend, prepared._options, prepared._dtype, prepared._origin
    children = [tuple(prepared._weights), *(getattr(prepared, name) for name in names)]
    return children, _Structure(("_weights", *names), *static)


def _unflatten(children: Any, structure: _Structure) -> PreparedCapsules:
    tensors = dict(zip(structure.names, children, strict=True))
    tensors["_weights"] = FoldedWeights(*tensors["_weights"])
    static = structure.backend, structure.options, structure.dtype
    return PreparedCapsules(*static, **tensors, _origin=structure.origin)


# The public `torch.export.register_dataclass` takes neither a dtype nor an origin among the fields.
with suppress(ImportError):
    from torch.utils._pytree import GetAttrKey, register_pytree_node

    def _flatten_with_keys(prepared: PreparedCapsules) -> tuple[list, _Structure]:
        children, structure = _flatten(prepared)
        return list(zip(map(GetAttrKey, structure.names), children, strict=True)), structure

    register_pytree_node(
        PreparedCapsules,
        _flatten,
        _unflatten,
        serialized_type_name="capsroute.PreparedCapsules",
        to_dumpable_context=_Structure.dump,
        from_dumpable_context=_Structure.load,
        flatten_with_keys_fn=_flatten_with_keys,
    )

# A saved program holds its example inputs, and these classes run no code of their own on loading.
torch.serialization.add_safe_globals([PreparedCapsules, FoldedWeights, Options, Origin])
