"""The pieces that the Triton kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.backends import gpu_tape

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
SCORE_PADDING = constexpr(gpu_tape.SCORE_PADDING)
SPAN_STEP = constexpr(256)  # A multiple of every tile of capsules.
MOST_SPANS = constexpr(32)
LOWEST = constexpr(-3.0e38)  # A finite start for a running maximum, as -inf - -inf is NaN.


@triton.jit
def rounded(x: tensor, dtype: constexpr) -> tensor:
    if INTERPRETED and x.dtype == tl.float32 and dtype == tl.bfloat16:  # Its cast cuts bits off.
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def add_product(total: tensor, a: tensor, b: tensor, PRECISION: constexpr = "ieee") -> tensor:
    """total + a b, with a rounded to b's dtype."""
    a = rounded(a, b.dtype)
    if INTERPRETED:  # Its bfloat16 product is wrong.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def load_tile(
    matrix: tensor, starts: tensor, live: tensor, columns: tensor, width: tensor
) -> tensor:
    """Some columns of the rows that begin at `starts`; 0 in dead rows and past the width."""
    inside = live[:, None] & (columns < width)[None, :]
    return tl.load(matrix + starts[:, None] + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_tile(
    matrix: tensor, starts: tensor, live: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    inside = live[:, None] & (columns < width)[None, :]
    values = rounded(values, matrix.dtype.element_ty)
    tl.store(matrix + starts[:, None] + columns[None, :], values, mask=inside)


@triton.jit
def aligned(size: tensor, UNIT: constexpr) -> tensor:
    """The same size, now known to be a multiple of UNIT. Triton itself notices only 16."""
    return size // UNIT * UNIT


@triton.jit
def padded(N: tensor) -> tensor:
    return tl.cdiv(N, SCORE_PADDING) * SCORE_PADDING


@triton.jit
def my_rows(T: tensor, J: tensor, ROWS: constexpr, GROUP: constexpr) -> tuple[tensor, ...]:
    """This program's picture, its (token, j) rows, and which of them exist.

    Under a softmax over outputs, each token takes GROUP rows: J, rounded up to a power of two.
    """
    per_token = GROUP if GROUP else J
    tiles = tl.cdiv(T * per_token, ROWS)
    picture = (tl.program_id(0) // tiles).to(tl.int64)
    places = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    token, j = places // per_token, places % per_token
    return picture, (picture * T + token) * J + j, (token < T) & (j < J)


@triton.jit
def my_span(N: tensor, STEP: constexpr = SPAN_STEP) -> tuple[tensor, tensor]:
    """The capsules that this program takes, where those of a picture are shared out."""
    size = tl.cdiv(N, tl.num_programs(1) * STEP) * STEP
    begin = tl.program_id(1) * size
    return begin, tl.minimum(begin + size, N)


@triton.jit
def store_share(
    whole: tensor, shares: tensor, rows: tensor, live: tensor, columns: tensor, width: tensor,
    values: tensor,
) -> None:  # fmt: skip
    """A sum over this program's span. Of several, `shares` is [rows, spans, width]."""
    if tl.num_programs(1) == 1:
        store_tile(whole, rows * width, live, columns, width, values)
    else:
        starts = (rows * tl.num_programs(1) + tl.program_id(1)) * width
        store_tile(shares, starts, live, columns, width, values)


@triton.jit
def is_present(mask: tensor, picture: tensor, i: tensor, N: tensor) -> tensor:
    present = i < N
    if mask is not None:
        present = present & (tl.load(mask + picture * N + i, mask=present, other=0) != 0)
    return present


@triton.jit
def load_statistics(
    statistics: tensor, picture: tensor, i: tensor, N: tensor, present: tensor
) -> tuple[tensor, tensor]:
    """The capsules' means and inverse norms; 0 for the absent."""
    pair = statistics + (picture * N + i) * 2
    return tl.load(pair, mask=present, other=0.0), tl.load(pair + 1, mask=present, other=0.0)


@triton.jit
def standardise(x: tensor, columns: tensor, width: tensor, eps: tensor) -> tuple[tensor, ...]:
    """Each row centred, its mean, and its inverse norm, which is 0 for a constant row."""
    inside = (columns < width)[None, :]
    # Measured from its first feature, a constant row is exactly 0, however large it is.
    origin = tl.sum(tl.where(columns[None, :] == 0, x, 0.0), 1)
    x = tl.where(inside, x - origin[:, None], 0.0)
    offset = tl.sum(x, 1) / width
    centred = tl.where(inside, x - offset[:, None], 0.0)
    squares = tl.sum(centred * centred, 1)
    is_constant = squares <= eps
    inverse_norm = tl.where(is_constant, 0.0, tl.rsqrt(tl.where(is_constant, 1.0, squares + eps)))
    return centred, origin + offset, inverse_norm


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
    b: tensor, live: tensor, present: tensor, top: tensor, total: tensor, GROUP: constexpr
) -> tensor:
    """c = softmax(b): over each token's outputs, or over inputs given each row's top and sum."""
    b = tl.where(live[:, None] & present[None, :], b, float("-inf"))
    if GROUP:
        powers = tl.exp(b - tl.maximum(over_outputs(b, GROUP, True), LOWEST))
        sums = over_outputs(powers, GROUP)
    else:
        powers = tl.exp(b - top[:, None])
        sums = total[:, None]
    return powers / tl.maximum(sums, 1.0)  # A sum is 0 if it is empty, and otherwise at least 1.


@triton.jit
def dropped(x: tensor, keep: tensor, starts: tensor, live: tensor, columns: tensor,
            width: tensor, keep_scale: tensor) -> tensor:  # fmt: skip
    if keep is not None:
        x = x * tl.where(load_tile(keep, starts, live, columns, width) != 0, keep_scale, 0.0)
    return x
