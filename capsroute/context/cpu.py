"""The plans of csrc/cpu/context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.context.call import Call, ContextPlan, Request
from capsroute.context.folding import folded
from capsroute.runtime.backends import CPU, CPU_PADDING
from capsroute.runtime.cpu import launch, launch_backward, new_floats
from capsroute.runtime.plan import Order, in_dtypes
from capsroute.runtime.products import linear
from capsroute.runtime.tensors import cast, round_up

STEPS = 16  # that prepared capsules are expected to serve
WIDEST_VOTES = 4_096  # A few rows must fit `paired_terms` in csrc/cpu/simd/dot_products.h.


class Folded(ContextPlan):
    can_be_default = folds = True

    def order(self, request: Request) -> Order:
        sizes = request.T, request.N, request.J, request.Dm, request.Du, request.iterations
        return Order(self.folds, CPU.library.has_few_capsules(*sizes))

    def layout(self, request: Request) -> str:
        return "cpu"

    def new_tape(self, call: Call) -> list[Tensor]:
        """`Tape` of csrc/cpu/kernels.h. As one piece, it would need fresh pages each time."""
        (B, T, N, J, Dm, Du, Dv), R = call.sizes, call.iterations
        N, Dm, Du, Dv = [size + -size % CPU_PADDING for size in (N, Dm, Du, Dv)]
        row_sizes = (2 * R - 1) * Du, (2 * R - 1) * N, R * Du, R * Dv, R * Dm, R
        return [new_floats(call.context, B * T * J * size) for size in row_sizes]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        if not (tape or call.is_folded) and self.folds:  # It was traced without its sizes.
            given = call.context.dtype, call.capsules.dtype
            call = folded(in_dtypes(call, [*given, *[torch.float32] * 5]))
        out = call.context.new_empty(*call.out_shape)
        launch("context", call, (out, *tape), self.name)
        return out

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        return launch_backward("context", call, tape, d_out, with_capsules)


class Unfolded(Folded):
    folds = False

    def takes(self, request: Request) -> bool:
        return 0 < request.Dv <= WIDEST_VOTES

    def priority(self, request: Request) -> int:
        return 0 if request.cheapest_order().folds else 2


def statistics(capsules: Tensor, eps: float) -> Tensor:
    """`capsule_statistics` of the reference, in one pass."""
    found = new_floats(capsules, *capsules.shape[:2], 2)
    launch("statistics", (cast(capsules, torch.float32), eps), (found,))
    return found


def with_projections(call: Call, T: int) -> Tensor | None:
    """Prepared statistics, and after them each capsule's gate and z, where that saves time.

    A step of T tokens then reads only `query_weight`, and the projections.
    """
    (B, N, _), (J, Dm, Du), R = call.capsules.shape, call.gate_weight.shape, call.iterations
    matrices, projected = (call.gate_weight, call.gram_weight)[:R], Dm + Du * (R > 1)
    # The multiply-adds that a token saves. Reading a number costs as much as eight.
    saving = (Du - N) * (R * Dm + (R - 1) * Du) + (R - 1 + 1 / J) * N * Du
    if not B or STEPS * (T * saving + 8 * projected * (Du / B - N)) < N * Du * projected:
        return None
    assert call.statistics is not None
    U, starts = call.capsules.detach().float(), [0, round_up(Dm, CPU_PADDING)]
    width = starts[1] + round_up(Du, CPU_PADDING) * (R > 1)
    found = U.new_zeros(B, N, CPU_PADDING + J * width)
    found[..., :2], each = call.statistics, found[..., CPU_PADDING:].unflatten(2, (J, -1))
    for start, W in zip(starts, matrices, strict=False):
        product = linear(U, W.detach().flatten(0, 1)).view(B, N, J, W.shape[1])
        each.narrow(3, start, W.shape[1]).copy_(product)
    return found
