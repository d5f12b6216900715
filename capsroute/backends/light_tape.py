"""The tape of plans that recompute the scores in backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsroute.backends.base import round_up
from capsroute.backends.calls import Call
from capsroute.backends.gpu_tape import SCORE_PADDING


class LightTape(NamedTuple):
    """As `gpu_tape.Tape`. For three iterations it has one array of scores where that has nine."""

    m: Tensor
    query: Tensor
    z: Tensor
    pooled: Tensor
    gate: Tensor
    attended: Tensor  # [I - 1, B T, J, Du] in float32: sum_i c_i u_i, from the second iteration on
    logits: Tensor  # [I - 2, B T, J, N padded]: those that a later iteration adds to
    row_scalars: Tensor
    statistics: Tensor


def new_light_tape(call: Call, for_backward: bool = True) -> LightTape:
    (B, T, N, J, Dm, Du), count, exact = call.sizes, call.iterations, torch.float32

    def part(slots: int, otherwise: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        slots = max(0, slots if for_backward else min(slots, otherwise))
        return call.context.new_empty(slots, B * T, J, width, dtype=dtype)

    return LightTape(
        m=part(count, 2, Dm),
        query=part(count, 1, Du),
        z=part(count - 1, 1, Du),
        pooled=part(count, 1, Du),
        gate=part(count, 1, Dm),
        attended=part(count - 1, 0, Du, exact),
        logits=part(count - 2, 2, round_up(N, SCORE_PADDING), exact),
        row_scalars=part(count, 1, 4, exact),
        statistics=call.context.new_empty((B, N, 2) if call.statistics is None else 0, dtype=exact),
    )
