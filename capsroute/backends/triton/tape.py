"""What the Triton kernels pass from one to the next, and from forward to backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsroute.backends.base import Call

SCORE_PADDING = 16  # Keeps rows aligned whatever N is, so a new N compiles nothing.


class Tape(NamedTuple):
    """A slot for each iteration, with a row for each (sample, token, j)."""

    # Operands of matrix products, in the call's dtype:
    m: Tensor  # [I, B T, J, Dm], as the iteration finds it
    query: Tensor  # [I, B T, J, Du], centred and of unit length
    z: Tensor  # [I - 1, B T, J, Du], gamma W_j^T W_j s, which the next iteration reads
    pooled: Tensor  # [I, B T, J, Du], s = w U
    gate: Tensor  # [I, B T, J, Dm]
    # In float32:
    pearson: Tensor  # [I, B T, J, N padded]
    agreement: Tensor  # likewise
    logits: Tensor  # likewise
    row_scalars: Tensor  # [I, B T, J, 4]: the query's inverse norm, the softmax's top and sum, n
    statistics: Tensor  # [B, N, 2], or empty if the call brings its own


def new_tape(call: Call, slots: int | None = None) -> Tape:
    """A call that needs no backward takes fewer `slots`, and uses them in turn."""
    B, T, N, J, Dm, Du = call.sizes
    count = slots or call.iterations
    padded_n = (N + SCORE_PADDING - 1) // SCORE_PADDING * SCORE_PADDING

    def operand(width: int, count: int = count) -> Tensor:
        return call.context.new_empty(count, B * T, J, width)

    def exact(*shape: int) -> Tensor:
        return call.context.new_empty(shape, dtype=torch.float32)

    return Tape(
        m=operand(Dm),
        query=operand(Du),
        z=operand(Du, count - 1),
        pooled=operand(Du),
        gate=operand(Dm),
        pearson=exact(count, B * T, J, padded_n),
        agreement=exact(count, B * T, J, padded_n),
        logits=exact(count, B * T, J, padded_n),
        row_scalars=exact(count, B * T, J, 4),
        statistics=exact(B, N, 2) if call.statistics is None else exact(0),
    )
