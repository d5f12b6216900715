"""The Pearson norm, the softmax and the other pieces that this folder's kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.context import tape
from capsroute.runtime.tiles import LOWEST, load_tile

SCORE_PADDING = constexpr(tape.SCORE_PADDING)


@triton.jit
def padded(N: tensor) -> tensor:
    return tl.cdiv(N, SCORE_PADDING) * SCORE_PADDING


@triton.jit
def my_rows(T: tensor, J: tensor, ROWS: constexpr, GROUP: constexpr) -> tuple[tensor, ...]:
    """This program's sample, its (token, j) rows, and which of them exist.

    Under a softmax over outputs, each token takes GROUP rows: J, rounded up to a power of two.
    """
    per_token = GROUP if GROUP else J
    tiles = tl.cdiv(T * per_token, ROWS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    places = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    token, j = places // per_token, places % per_token
    return sample, (sample * T + token) * J + j, (token < T) & (j < J)


@triton.jit
def load_statistics(
    statistics: tensor, sample: tensor, i: tensor, N: tensor, present: tensor
) -> tuple[tensor, tensor]:
    """The capsules' means and inverse norms; 0 for the absent."""
    pair = statistics + (sample * N + i) * 2
    return tl.load(pair, mask=present, other=0.0), tl.load(pair + 1, mask=present, other=0.0)


@triton.jit
def standardize(x: tensor, columns: tensor, width: tensor, eps: tensor) -> tuple[tensor, ...]:
    """Each row centered, its mean, and its inverse norm, which is 0 for a constant row."""
    inside = (columns < width)[None, :]
    # Measured from its first feature, a constant row is exactly 0, however large it is.
    origin = tl.sum(tl.where(columns[None, :] == 0, x, 0.0), 1)
    x = tl.where(inside, x - origin[:, None], 0.0)
    offset = tl.sum(x, 1) / width
    centered = tl.where(inside, x - offset[:, None], 0.0)
    squares = tl.sum(centered * centered, 1)
    is_constant = squares <= eps
    inverse_norm = tl.where(is_constant, 0.0, tl.rsqrt(tl.where(is_constant, 1.0, squares + eps)))
    return centered, origin + offset, inverse_norm


@triton.jit
def tanh_of_correlation(x: tensor) -> tensor:
    """On [-1, 1] this Pade approximant is within 5e-8 of tanh."""
    square = x * x
    return x * ((square + 105.0) * square + 945.0) / ((square * 15.0 + 420.0) * square + 945.0)


@triton.jit
def negative_power(n: tensor, power: tensor) -> tensor:
    return tl.exp2(-power * tl.log2(tl.maximum(n, 1.0)))


@triton.jit
def over_outputs(x: tensor, GROUP: constexpr, MAXIMUM: constexpr = False) -> tensor:
    """The sum, or the maximum, over each token's GROUP rows, given to each of them."""
    grouped = tl.reshape(x, (x.shape[0] // GROUP, GROUP, x.shape[1]))
    if MAXIMUM:  # noqa: SIM108
        reduced = tl.max(grouped, 1, keep_dims=True)
    else:
        reduced = tl.sum(grouped, 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(reduced, grouped.shape), x.shape)


@triton.jit
def coupling(
    b: tensor, valid: tensor, present: tensor, b_max: tensor, b_sum: tensor, GROUP: constexpr
) -> tensor:
    """c = softmax(b): over each token's outputs, or over inputs given each row's max and sum."""
    b = tl.where(valid[:, None] & present[None, :], b, float("-inf"))
    if GROUP:
        powers = tl.exp(b - tl.maximum(over_outputs(b, GROUP, True), LOWEST))
        sums = over_outputs(powers, GROUP)
    else:
        powers = tl.exp(b - b_max[:, None])
        sums = b_sum[:, None]
    return powers / tl.maximum(sums, 1.0)  # A sum is 0 if it is empty, and otherwise at least 1.


@triton.jit
def dropped(x: tensor, keep: tensor, starts: tensor, valid: tensor, columns: tensor,
            width: tensor, keep_scale: tensor) -> tensor:  # fmt: skip
    if keep is not None:
        x = x * tl.where(load_tile(keep, starts, valid, columns, width) != 0, keep_scale, 0.0)
    return x
