"""What the GPU kernels pass from forward to backward, and the weight gradients made of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.context.call import Call
from capsroute.runtime.tensors import round_up

SCORE_PADDING = 32  # Keeps rows aligned whatever N is. kScorePadding in csrc/cuda/kernels.h.


class Tape(NamedTuple):
    """A slot for each of R iterations, with a row for each (sample, token, j)."""

    # Operands of matrix products, in the call's dtype:
    m: Tensor  # [R, B T, J, Dm], as the iteration finds it
    query: Tensor  # [R, B T, J, Du], centred and of unit length
    z: Tensor  # [R - 1, B T, J, Du], gamma W_j^T W_j s, which the next iteration reads
    pooled: Tensor  # [R, B T, J, Du], s = w U
    gate: Tensor  # [R, B T, J, Dm]
    # In float32:
    pearson: Tensor  # [R, B T, J, N padded]
    agreement: Tensor  # likewise
    logits: Tensor  # likewise
    row_scalars: Tensor  # [R, B T, J, 4]: the query's inverse norm, the softmax's max and sum, n
    statistics: Tensor  # [B, N, 2], or empty if the call brings its own


class Factors(NamedTuple):
    """What backward leaves for the final products, in the call's dtype and laid out as the tape."""

    d_gate: Tensor
    d_pooled: Tensor
    d_query: Tensor  # of W_m m + query_bias
    d_z: Tensor
    weights: Tensor  # w = alpha c + beta rho
    d_scores: Tensor  # of u . q
    d_agreement: Tensor  # from the second iteration on

    def for_weights(self) -> "Factors":
        """Lets go of what `weight_gradients` does not read."""
        gone: Any = None
        return self._replace(d_pooled=gone, weights=gone, d_scores=gone, d_agreement=gone)


def new_tape(
    call: Call, slots: int | None = None, width: int | None = None, score_slots: int | None = None
) -> Tape:
    """A call that needs no backward takes fewer slots. `width` pads both Dm and Du."""
    B, T, N, J, Dm, Du, _ = call.sizes
    count, padded_n = slots or call.iterations, round_up(N, SCORE_PADDING)
    scores = count if score_slots is None else score_slots, B * T, J, padded_n

    def operand(true_width: int, count: int = count) -> Tensor:
        return call.context.new_empty(count, B * T, J, width or true_width)

    def fp32(*shape: int) -> Tensor:
        return call.context.new_empty(shape, dtype=torch.float32)

    return Tape(
        m=operand(Dm),
        query=operand(Du),
        z=operand(Du, count - 1),
        pooled=operand(Du),
        gate=operand(Dm),
        pearson=fp32(*scores),
        agreement=fp32(*scores),
        logits=fp32(*scores),
        row_scalars=fp32(count, B * T, J, 4),
        statistics=fp32(B, N, 2) if call.statistics is None else fp32(0),
    )


class LightTape(NamedTuple):
    """As `Tape`. For three iterations it has one array of scores where that has nine."""

    m: Tensor
    query: Tensor
    z: Tensor
    pooled: Tensor
    gate: Tensor
    attended: Tensor  # [R - 1, B T, J, Du] in float32: sum_i c_i u_i, from the second iteration on
    logits: Tensor  # [R - 2, B T, J, N padded]: those that a later iteration adds to
    row_scalars: Tensor
    statistics: Tensor


def new_light_tape(call: Call, for_backward: bool = True) -> LightTape:
    (B, T, N, J, Dm, Du, _), count, fp32 = call.sizes, call.iterations, torch.float32

    def part(slots: int, otherwise: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        slots = max(0, slots if for_backward else min(slots, otherwise))
        return call.context.new_empty(slots, B * T, J, width, dtype=dtype)

    return LightTape(
        m=part(count, 2, Dm),
        query=part(count, 1, Du),
        z=part(count - 1, 1, Du),
        pooled=part(count, 1, Du),
        gate=part(count, 1, Dm),
        attended=part(count - 1, 0, Du, fp32),
        logits=part(count - 2, 2, round_up(N, SCORE_PADDING), fp32),
        row_scalars=part(count, 1, 4, fp32),
        statistics=call.context.new_empty((B, N, 2) if call.statistics is None else 0, dtype=fp32),
    )


def new_factors(tape: Tape) -> Factors:
    vectors = tape.gate, tape.pooled, tape.query, tape.z
    scores = tape.pearson, tape.pearson, tape.pearson[1:]
    return Factors._make(tape.m.new_empty(like.shape) for like in (*vectors, *scores))


def context_gradient(d_m: Tensor, dtype: torch.dtype) -> Tensor:
    """Every output's m starts as the context."""
    return (d_m.sum(2) if d_m.shape[2] > 1 else d_m[:, :, 0]).to(dtype)


def weight_gradients(tape: Tape | LightTape, factors: Factors) -> list[Tensor]:
    """Of query_weight, query_bias, gate_weight, gate_bias and gram_weight."""
    d_query = rows_of(factors.d_query)
    ones = d_query.new_ones(len(d_query))  # On a GPU, a product sums columns faster than `sum`.
    return [
        d_query.T @ rows_of(tape.m),
        d_query.T @ ones,
        torch.bmm(by_output(factors.d_gate).mT, by_output(tape.pooled)),
        rows_of(factors.d_gate).T @ ones,
        torch.bmm(by_output(factors.d_z).mT, by_output(tape.pooled[:-1])),
    ]


def by_output(x: Tensor) -> Tensor:
    """[..., J, D] as [J, rows, D], for a product with each output's own matrix."""
    return x.flatten(0, -3).transpose(0, 1)


def rows_of(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
