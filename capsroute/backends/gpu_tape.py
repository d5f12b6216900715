"""What the GPU kernels pass from forward to backward, and the weight gradients made of it."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.backends.base import round_up
from capsroute.backends.calls import AgreementCall, Call

SCORE_PADDING = 32  # Keeps rows aligned whatever N is. kScorePadding in csrc/cuda/kernels.h.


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
    B, T, N, J, Dm, Du = call.sizes
    count, padded_n = slots or call.iterations, round_up(N, SCORE_PADDING)
    scores = count if score_slots is None else score_slots, B * T, J, padded_n

    def operand(true_width: int, count: int = count) -> Tensor:
        return call.context.new_empty(count, B * T, J, width or true_width)

    def exact(*shape: int) -> Tensor:
        return call.context.new_empty(shape, dtype=torch.float32)

    return Tape(
        m=operand(Dm),
        query=operand(Du),
        z=operand(Du, count - 1),
        pooled=operand(Du),
        gate=operand(Dm),
        pearson=exact(*scores),
        agreement=exact(*scores),
        logits=exact(*scores),
        row_scalars=exact(count, B * T, J, 4),
        statistics=exact(B, N, 2) if call.statistics is None else exact(0),
    )


def new_agreement_tape(call: AgreementCall) -> list[Tensor]:
    """For each iteration: s, a, and the top and the sum of a softmax over inputs.

    With shared weights, c U and W^T a follow.
    """
    (B, _, J, D, K), x, W = call.sizes, call.inputs, call.weight
    sizes = (D, D, 2, K, K) if W is not None and W.dim() == 3 else (D, D, 2)
    return [x.new_empty(B, call.iterations, J, size, dtype=torch.float32) for size in sizes]


def new_factors(tape: Tape) -> Factors:
    vectors = tape.gate, tape.pooled, tape.query, tape.z
    scores = tape.pearson, tape.pearson, tape.pearson[1:]
    return Factors._make(tape.m.new_empty(like.shape) for like in (*vectors, *scores))


def context_gradient(d_m: Tensor, dtype: torch.dtype) -> Tensor:
    """Every output's m starts as the context."""
    return (d_m.sum(2) if d_m.shape[2] > 1 else d_m[:, :, 0]).to(dtype)


def weight_gradients(tape: Tape, factors: Factors, fused: bool = False) -> list[Tensor]:
    """Of query_weight, query_bias, gate_weight, gate_bias and gram_weight.

    `fused` has one Triton kernel make them all, if Triton is installed.
    """
    if fused and (tail := _triton_tail()):
        with on_device_of(tape.m):
            return tail.weight_gradients(tape, factors)
    d_query = rows_of(factors.d_query)
    ones = d_query.new_ones(len(d_query))  # On a GPU, a product sums columns faster than `sum`.
    return [
        d_query.T @ rows_of(tape.m),
        d_query.T @ ones,
        torch.bmm(by_output(factors.d_gate).mT, by_output(tape.pooled)),
        rows_of(factors.d_gate).T @ ones,
        torch.bmm(by_output(factors.d_z).mT, by_output(tape.pooled[:-1])),
    ]


@cache
def _triton_tail() -> Any:
    try:
        return importlib.import_module("capsroute.backends.triton.weight_gradients")
    except ImportError:
        return None


def by_output(x: Tensor) -> Tensor:
    """[..., J, D] as [J, rows, D], for a product with each output's own matrix."""
    return x.flatten(0, -3).transpose(0, 1)


def rows_of(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """A kernel is launched on the current device, which need not be the tensors'."""
    is_elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if is_elsewhere else nullcontext()
