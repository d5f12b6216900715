"""What a kernel is given: one call of either operator, and what of it decides who runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

CONTEXT, AGREEMENT = "context_routing", "dynamic_routing"


class Request(NamedTuple):
    """A kind of call. Routing by agreement has T = 1, N = I and Dm = Du = D."""

    operator: str
    device: torch.device
    dtype: torch.dtype
    J: int
    Dm: int
    Du: int
    iterations: int
    softmax_over_outputs: bool
    # Rounded up by `bucket`. They are 0 where they are not known yet, or dynamic in a trace.
    B: int = 0
    T: int = 0
    N: int = 0
    flags: tuple[bool, ...] = ()  # whatever else changes a kernel's work, such as a mask

    @property
    def width(self) -> int:
        return max(self.Dm, self.Du)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def bucket(B: int, T: int, N: int) -> tuple[int, int, int]:
    """Calls of about one size share a plan: B goes up to a half-octave, T and N to an octave."""
    octave = B and power_of_two(B)
    half = octave * 3 // 4
    return half if half >= B else octave, T and power_of_two(T), N and power_of_two(N)


class Call(NamedTuple):
    """Context-guided routing with folded weights. The first seven tensors have gradients."""

    context: Tensor  # [B, T, Dm]
    capsules: Tensor  # [B, N, Du]
    query_weight: Tensor  # [Du, Dm]
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [J, Dm, Du]
    gate_bias: Tensor  # [Dm]
    gram_weight: Tensor  # [J, Du, Du]
    mask: Tensor | None  # [B, N]
    statistics: Tensor | None  # [B, N, 2]; backward accounts for them as functions of the capsules
    keep: Tensor | None  # [iterations, B, T, J, Dm]
    iterations: int
    softmax_over_outputs: bool
    alpha_power: float
    beta_power: float
    keep_scale: float
    eps: float

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, T, N, J, Dm and Du."""
        (B, T, Dm), (_, N, Du) = self.context.shape, self.capsules.shape
        return B, T, N, self.gate_weight.shape[0], Dm, Du

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, T, Dm = self.context.shape
        return B, T, self.gate_weight.shape[0], Dm

    def describe(self) -> tuple:
        """The fields of a `Request`, before B, T and N are rounded."""
        (B, T, N, J, Dm, Du), x = self.sizes, self.context
        flags = self.mask is not None, self.statistics is not None, self.keep is not None
        options = self.iterations, self.softmax_over_outputs
        return CONTEXT, x.device, x.dtype, J, Dm, Du, *options, B, T, N, flags


DIFFERENTIABLE = 7


class AgreementCall(NamedTuple):
    """Routing by agreement. The first two tensors have gradients."""

    votes: Tensor  # [B, I, J, D]
    initial_logits: Tensor | None  # [I, J], float32
    mask: Tensor | None  # [B, I]
    iterations: int
    softmax_over_outputs: bool
    detach: bool
    squash_output: bool

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, _, J, D = self.votes.shape
        return B, J, D

    def describe(self) -> tuple:
        """The fields of a `Request`, before B and N are rounded."""
        (B, count, J, D), x = self.votes.shape, self.votes
        flags = self.mask is not None, self.initial_logits is not None, self.detach
        options = self.iterations, self.softmax_over_outputs
        return AGREEMENT, x.device, x.dtype, J, D, D, *options, B, 1, count, flags


def no_logits_gradient(call: AgreementCall) -> Tensor:
    """The empty vector that stands for it."""
    return (call.votes if call.initial_logits is None else call.initial_logits).new_empty(0)


def make_request(fields: tuple) -> Request:
    """From what a call's `describe` returns."""
    return Request._make((*fields[:8], *bucket(*fields[8:11]), fields[11]))
