"""The plans of csrc/cpu/context."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.context.call import Call, ContextPlan, Request, Sizes, has_few_capsules
from capsroute.context.native import cropped, sizes_of, structs, widened
from capsroute.runtime.backends import CPU, CPU_PADDING, Struct
from capsroute.runtime.plan import Order
from capsroute.runtime.tensors import crop, padded, round_up

TAPE = "probes", "scores", "pooled", "votes", "gates", "query_norms"
NO_TAPE: Struct = dict.fromkeys(TAPE)
NO_GRAM = {"gram_weight": None}
WANTED = "context", "query_weight", "query_bias", "gate_weight", "gate_bias", "vote_weight"
HOST, DENSE = torch.device("cpu"), torch.contiguous_format
WIDEST_VOTES = 4_096  # A few rows must fit `paired_terms` in csrc/cpu/simd/dot_products.h.
TILE_TOKENS = 48  # A sample's votes serve at most so many, and are then made again.


class Folded(ContextPlan):
    can_be_default = True

    def order(self, request: Request) -> Order:
        return Order(True, _makes_votes(request, request.iterations))

    def layout(self, request: Request) -> str:
        return "cpu"

    def new_tape(self, call: Call) -> list[Tensor]:
        """`Tape` of csrc/cpu/kernels.h. As one piece, it would need fresh pages each time."""
        (B, T, N, J, Dm, Du, Dv), R = call.sizes, call.iterations
        N, Dm, Du, Dv = [size + -size % CPU_PADDING for size in (N, Dm, Du, Dv)]
        row_sizes = (2 * R - 1) * Du, (2 * R - 1) * N, R * Du, R * Dv, R * Dm, R
        return [call.context.new_empty(B * T * J * size) for size in row_sizes]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        wide, size, arguments = _problem(call, tape)
        out = torch.empty(*size.out_shape, dtype=torch.float32, device=HOST)
        workspace = torch.empty(size.forward_bytes, dtype=torch.uint8, device=HOST)
        CPU.prefer_huge_pages(out, workspace, *tape)
        CPU.kernels.forward(*arguments, {"out": out, "workspace": workspace})
        return out if wide is call else crop(out, call.out_shape)

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        wide, size, arguments = _problem(call, [part.contiguous() for part in tape])
        d_out = (d_out if wide is call else padded(d_out, size.out_shape)).contiguous()
        d_U = d_out.new_empty(wide.capsules.shape if with_capsules else 0)
        d = {name: torch.empty_like(getattr(wide, name), memory_format=DENSE) for name in WANTED}
        d_context, *d_weights = d.values()
        last = {"gram_weight": d["vote_weight"], "vote_weight": None} if call.is_folded else NO_GRAM
        workspace = torch.empty(size.backward_bytes, dtype=torch.uint8, device=HOST)
        CPU.prefer_huge_pages(workspace, d_U, *d.values())
        buffers = {"d_out": d_out, "workspace": workspace}
        CPU.kernels.backward(*arguments, {**d, **last, "capsules": d_U}, buffers)
        if call.capsules.dtype == torch.bfloat16:
            CPU.prefer_huge_pages(short := torch.empty_like(d_U, dtype=torch.bfloat16))
            d_U = short.copy_(d_U)
        gradients = [d_context, d_U, *d_weights]
        return gradients if wide is call else cropped(gradients, call)


class Unfolded(Folded):
    def takes(self, request: Request) -> bool:
        return 0 < request.Dv <= WIDEST_VOTES

    def priority(self, request: Request) -> int:
        return 0 if request.cheapest_order().folds else 2

    def order(self, request: Request) -> Order:
        return super().order(request)._replace(folds=False)


def _makes_votes(sizes: Sizes | Request, iterations: int) -> bool:
    """By the padded widths: the votes are kept where the tape has room for s, and must fit it."""
    Dm, Du = round_up(sizes.Dm, CPU_PADDING), round_up(sizes.Du, CPU_PADDING)
    return has_few_capsules(min(sizes.T, TILE_TOKENS), sizes.N, Dm, Du, iterations)


class _Dimensions(NamedTuple):
    """All that follows from a call's sizes, with the widths padded."""

    widths: tuple[int, ...]  # Dm, Du and Dv; or none, if they need no padding
    struct: Struct
    out_shape: tuple[int, ...]
    forward_bytes: int
    backward_bytes: int


@lru_cache(maxsize=1_024)
def _dimensions(sizes: Sizes, R: int, is_short: bool, kernels: Any, threads: int) -> _Dimensions:
    B, T, _, J, *given = sizes
    Dm, Du, Dv = widths = [round_up(width, CPU_PADDING) for width in given]
    struct = sizes_of(sizes, Dm, Du, R) | {"Dv": Dv, "has_bfloat16_capsules": is_short}
    struct["has_few_capsules"] = _makes_votes(sizes, R)
    needs = kernels.forward_workspace(struct, threads), kernels.backward_workspace(struct, threads)
    return _Dimensions(() if widths == given else tuple(widths), struct, (B, T, J, Dm), *needs)


def _problem(call: Call, tape: Sequence[Tensor]) -> tuple[Call, _Dimensions, tuple]:
    """The padded call, and the arguments that make `Problem` of csrc/cpu/kernels.h."""
    is_short, threads = call.capsules.dtype == torch.bfloat16, torch.get_num_threads()
    size = _dimensions(call.sizes, call.iterations, is_short, CPU.kernels, threads)
    call = widened(call, *size.widths) if size.widths else call
    options, inputs = structs(call, Tensor.contiguous)
    inputs["bfloat16_capsules"] = inputs["capsules"] if is_short else None
    inputs["vote_weight"], inputs["gamma"] = inputs["gram_weight"], call.gamma
    kept = dict(zip(TAPE, tape, strict=True)) if tape else NO_TAPE
    return call, size, (size.struct, options, inputs, kept, threads)
