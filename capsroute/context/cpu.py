"""The plans of csrc/cpu/context."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.context.call import Call, ContextPlan, Request, Sizes, has_few_capsules
from capsroute.context.folding import folded
from capsroute.context.native import sizes_of, structs
from capsroute.runtime.backends import CPU, CPU_PADDING, Struct, new_bytes
from capsroute.runtime.plan import Order, in_dtypes
from capsroute.runtime.tensors import cast, crop, padded, round_up

TAPE = "probes", "scores", "pooled", "votes", "gates", "query_norms"
NO_TAPE: Struct = dict.fromkeys(TAPE)
GRADIENTS = "context", "capsules", "query_weight", "query_bias", "gate_weight", "gate_bias"
STEPS = 16  # that prepared capsules are expected to serve
WIDEST_VOTES = 4_096  # A few rows must fit `paired_terms` in csrc/cpu/simd/dot_products.h.
TILE_TOKENS = 48  # A sample's votes serve at most so many, and are then made again.


class Folded(ContextPlan):
    can_be_default = folds = True

    def order(self, request: Request) -> Order:
        return Order(self.folds, _makes_votes(request, request.iterations))

    def layout(self, request: Request) -> str:
        return "cpu"

    def new_tape(self, call: Call) -> list[Tensor]:
        """`Tape` of csrc/cpu/kernels.h. As one piece, it would need fresh pages each time."""
        (B, T, N, J, Dm, Du, Dv), R = call.sizes, call.iterations
        N, Dm, Du, Dv = [size + -size % CPU_PADDING for size in (N, Dm, Du, Dv)]
        row_sizes = (2 * R - 1) * Du, (2 * R - 1) * N, R * Du, R * Dv, R * Dm, R
        return [call.context.new_empty(B * T * J * size) for size in row_sizes]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        if not (tape or call.is_folded) and self.folds:  # It was traced without its sizes.
            call = folded(
                in_dtypes(call, [torch.float32, call.capsules.dtype, *[torch.float32] * 5])
            )
        size, arguments = _problem(call, tape)
        out, workspace = call.context.new_empty(*size.out_shape), new_bytes(size.forward_bytes)
        CPU.prefer_huge_pages(out, workspace, *tape)
        CPU.kernels.forward(*arguments, {"out": out, "workspace": workspace})
        return out

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        size, arguments = _problem(call, [part.contiguous() for part in tape])
        context, capsules, *others = size.gradient_shapes
        shapes = context, capsules if with_capsules else (0,), *others
        found = [d_out.new_empty(*shape) for shape in shapes]
        d: Struct = dict(zip(GRADIENTS, found, strict=False), gram_weight=None, vote_weight=None)
        d["gram_weight" if call.is_folded else "vote_weight"] = found[-1]
        CPU.prefer_huge_pages(workspace := new_bytes(size.backward_bytes), *found)
        CPU.kernels.backward(*arguments, d, {"d_out": d_out.contiguous(), "workspace": workspace})
        if size.is_plain:
            return found
        return [_like(x, gradient) for x, gradient in zip(call.leaves, found, strict=True)]


class Unfolded(Folded):
    folds = False

    def takes(self, request: Request) -> bool:
        return 0 < request.Dv <= WIDEST_VOTES

    def priority(self, request: Request) -> int:
        return 0 if request.cheapest_order().folds else 2


def _makes_votes(sizes: Sizes | Request, iterations: int) -> bool:
    """By the padded widths: the votes are kept where the tape has room for s, and must fit it."""
    Dm, Du = round_up(sizes.Dm, CPU_PADDING), round_up(sizes.Du, CPU_PADDING)
    return has_few_capsules(min(sizes.T, TILE_TOKENS), sizes.N, Dm, Du, iterations)


def statistics(capsules: Tensor, eps: float) -> Tensor:
    """`capsule_statistics` of the reference, in one pass."""
    U, (B, N, Du) = cast(capsules, torch.float32).contiguous(), capsules.shape
    CPU.kernels.statistics(
        U, B * N, Du, eps, found := U.new_empty(B, N, 2), torch.get_num_threads()
    )
    return found


def with_projections(call: Call) -> Tensor | None:
    """Prepared statistics, and after them each capsule's gate and z, where that saves time.

    A step then reads only `query_weight`. For under three rows, reading a matrix is what costs.
    """
    (_, _, N, J, Dm, Du, _), B, R = call.sizes, call.capsules.shape[0], call.iterations
    if not B or N * (Dm + Du) > STEPS * max(1, 3 / B) * (R * Dm + (R - 1) * Du) or Du < N:
        return None
    assert call.statistics is not None
    U, middle = call.capsules.detach().float(), round_up(Dm, CPU_PADDING)
    found = U.new_zeros(B, N, CPU_PADDING + J * (middle + round_up(Du, CPU_PADDING)))
    found[..., :2], each = call.statistics, found[..., CPU_PADDING:].unflatten(2, (J, -1))
    for start, W in [(0, call.gate_weight), (middle, call.gram_weight)][:R]:
        product = linear(U, W.detach().flatten(0, 1)).view(B, N, J, W.shape[1])
        each.narrow(3, start, W.shape[1]).copy_(product)
    return found


def _like(x: Tensor, gradient: Tensor) -> Tensor:
    """Without the padding, and in the dtype of x."""
    if gradient.dtype == x.dtype or gradient.dim() != x.dim():
        return crop(gradient, x.shape)
    CPU.prefer_huge_pages(short := x.new_empty(x.shape))
    return short.copy_(gradient[tuple(map(slice, x.shape))])


class _Dimensions(NamedTuple):
    """All that follows from a call's sizes and dtypes."""

    struct: Struct
    padded_widths: tuple[int, ...]  # Dm and Du; or none, if they need no padding
    is_plain: bool  # If so, the gradients need neither cropping nor rounding.
    out_shape: tuple[int, ...]
    gradient_shapes: tuple[tuple[int, ...], ...]
    forward_bytes: int
    backward_bytes: int


@lru_cache(maxsize=1_024)
def _dimensions(
    sizes: Sizes, R: int, capsules: torch.dtype, weights: torch.dtype, has_projections: bool,
    kernels: Any, threads: int,
) -> _Dimensions:  # fmt: skip
    B, T, N, J, *given = sizes
    Dm, Du, Dv = widths = [round_up(width, CPU_PADDING) for width in given]
    struct = sizes_of(sizes, Dm, Du, R) | {
        "Dv": Dv, "context_features": sizes.Dm, "vote_features": sizes.Dv,
        "has_bfloat16_capsules": capsules == torch.bfloat16,
        "has_bfloat16_weights": weights == torch.bfloat16,
        "has_few_capsules": has_projections or _makes_votes(sizes, R),
        "has_projections": has_projections,
    }  # fmt: skip
    gate, votes = ((Dm, Dv), (J, Dv, Du)) if Dv else ((J, Dm, Du), (J, Du, Du))
    return _Dimensions(
        struct,
        () if widths[:2] == given[:2] else (Dm, Du),
        widths == given and capsules == weights == torch.float32,
        (B, T, J, sizes.Dm),
        ((B, T, Dm), (B, N, Du), (Du, Dm), (Du,), gate, (Dm,), votes),
        kernels.forward_workspace(struct, threads),
        kernels.backward_workspace(struct, threads),
    )


def _problem(call: Call, tape: Sequence[Tensor]) -> tuple[_Dimensions, tuple]:
    """With the arguments that make `Problem` of csrc/cpu/kernels.h."""
    stride = 2 if call.statistics is None else call.statistics.shape[2]
    dtypes, threads = (call.capsules.dtype, call.query_weight.dtype), torch.get_num_threads()
    has_projections = stride > 2 and not tape
    size = _dimensions(call.sizes, call.iterations, *dtypes, has_projections, CPU.kernels, threads)
    options, inputs = structs(call, Tensor.contiguous)
    if size.padded_widths:
        Dm, Du = size.padded_widths
        for name, width in ("query_bias", Du), ("gate_bias", Dm), ("keep", Dm):
            if (x := getattr(call, name)) is not None:
                inputs[name] = padded(x, (width,)).contiguous()
    inputs["statistics_stride"], inputs["gamma"] = stride, call.gamma
    kept = dict(zip(TAPE, tape, strict=True)) if tape else NO_TAPE
    return size, (size.struct, options, inputs, kept, threads)
