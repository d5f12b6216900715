"""The pieces that the Triton kernels of both operators share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from capsroute.runtime import tensors

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
MOST_SPLITS = constexpr(32)
LOWEST = constexpr(tensors.LOWEST)


@triton.jit
def rounded(x: tensor, dtype: constexpr) -> tensor:
    if INTERPRETED and x.dtype == tl.float32 and dtype == tl.bfloat16:  # Its cast cuts bits off.
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def add_product(acc: tensor, a: tensor, b: tensor, PRECISION: constexpr = "ieee") -> tensor:
    """acc + a b, with a rounded to b's dtype."""
    a = rounded(a, b.dtype)
    if INTERPRETED:  # Its bfloat16 product is wrong.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def load_tile(
    matrix: tensor, starts: tensor, valid: tensor, columns: tensor, width: tensor
) -> tensor:
    """Some columns of the rows that begin at `starts`; 0 in the other rows and past the width."""
    inside = valid[:, None] & (columns < width)[None, :]
    return tl.load(matrix + starts[:, None] + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_tile(
    matrix: tensor, starts: tensor, valid: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    inside = valid[:, None] & (columns < width)[None, :]
    values = rounded(values, matrix.dtype.element_ty)
    tl.store(matrix + starts[:, None] + columns[None, :], values, mask=inside)


@triton.jit
def aligned(size: tensor, UNIT: constexpr) -> tensor:
    """The same size, now known to be a multiple of UNIT. Triton itself notices only 16."""
    return size // UNIT * UNIT


@triton.jit
def my_split(N: tensor, STEP: constexpr) -> tuple[tensor, tensor]:
    """The capsules that this program takes, where those of a sample are shared out."""
    size = tl.cdiv(N, tl.num_programs(1) * STEP) * STEP
    begin = tl.program_id(1) * size
    return begin, tl.minimum(begin + size, N)


@triton.jit
def is_present(mask: tensor, sample: tensor, i: tensor, N: tensor) -> tensor:
    present = i < N
    if mask is not None:
        present = present & (tl.load(mask + sample * N + i, mask=present, other=0) != 0)
    return present
