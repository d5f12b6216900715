"""What every Triton launch needs: the card's size, and the compiler's options."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Every launch says whether a * b + c may be fused. Where a warp adds up products by shuffles,
# fusing gives its lanes different roundings of one sum, which they then race to store.
FUSED: dict[str, Any] = {"enable_fp_fusion": True}
UNFUSED: dict[str, Any] = {"enable_fp_fusion": False}


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one program may have
    major: int  # of the compute capability


STAND_IN = Card(132, 227 << 10, 9)  # for CPU tensors, in the interpreter


@cache
def _card(index: int) -> Card:
    properties: Any = torch.cuda.get_device_properties(index)
    return Card(
        properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major
    )


def card_of(x: Tensor) -> Card:
    return _card(x.get_device()) if x.is_cuda else STAND_IN


def precision_of(x: Tensor) -> str:
    """`tl.dot` would take TF32 unasked."""
    is_allowed = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_allowed else "ieee"


def unit_of(width: int, *strides: int) -> int:
    """8 for sizes such as 200, whose rows Triton would otherwise load one number at a time."""
    return 8 if width % 16 and math.gcd(width, *strides) % 8 == 0 else 1


def as_bytes(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.contiguous().view(torch.uint8)
