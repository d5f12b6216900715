"""What a kernel is given: one call of either operator, and what of it decides who runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

# Context-guided routing: with folded weights, and with weights that are applied in turn.
CONTEXT, UNFOLDED = "context_routing", "unfolded_routing"
# Routing by agreement: from votes, and from capsules with shared weights or a weight for each pair.
AGREEMENT, SHARED, PAIRED = "dynamic_routing", "shared_routing", "paired_routing"


class Request(NamedTuple):
    """A kind of call. Routing by agreement has T = 1, N = I, Dm = D and Du = K."""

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


class Key(NamedTuple):
    """Calls with equal keys share their checks and their times."""

    backend: str
    request: Request
    with_backward: bool
    with_second: bool  # whether backward makes the gradient of the capsules, or of the logits
    allows_tf32: bool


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


class UnfoldedCall(NamedTuple):
    """As `Call`, with the weights as the user has them."""

    context: Tensor
    capsules: Tensor
    query_weight: Tensor
    query_bias: Tensor
    gate_weight: Tensor  # [Dm, Dv]
    gate_bias: Tensor
    vote_weight: Tensor  # [J, Dv, Du]
    mask: Tensor | None
    statistics: Tensor | None
    keep: Tensor | None
    iterations: int
    softmax_over_outputs: bool
    alpha_power: float
    beta_power: float
    keep_scale: float
    eps: float
    gamma: float

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        (B, T, Dm), (_, N, Du) = self.context.shape, self.capsules.shape
        return B, T, N, self.vote_weight.shape[0], Dm, Du

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, T, Dm = self.context.shape
        return B, T, self.vote_weight.shape[0], Dm

    def describe(self) -> tuple:
        (B, T, N, J, Dm, Du), x = self.sizes, self.context
        options = self.iterations, self.softmax_over_outputs
        return UNFOLDED, x.device, x.dtype, J, Dm, Du, *options, B, T, N, ()


class AgreementCall(NamedTuple):
    """Routing by agreement. The first four tensors have gradients."""

    # Votes [B, I, J, D]; or capsules [B, I, K], which without a weight are votes for all outputs.
    inputs: Tensor
    initial_logits: Tensor | None  # [I, J] or [B, I, J], float32
    input_weights: Tensor | None  # [B, I], float32
    weight: Tensor | None  # [J, D, K], [1, D, K] or [I, J, D, K]
    mask: Tensor | None  # [B, I]
    output_mask: Tensor | None  # [B, J]
    iterations: int
    softmax_over_outputs: bool
    detach: bool
    squash_output: bool
    squash_constant: float

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """B, I, J, D and K."""
        shape, logits, W = self.inputs.shape, self.initial_logits, self.weight
        J, D = (shape[2] if len(shape) == 4 else 1, shape[-1]) if W is None else W.shape[-3:-1]
        return shape[0], shape[1], J if logits is None else logits.shape[-1], D, shape[-1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, _, J, D, _ = self.sizes
        return B, J, D

    @property
    def first_with_gradient(self) -> int:
        return self.iterations - 1 if self.detach else 0

    def describe(self) -> tuple:
        """The fields of a `Request`, before B and N are rounded."""
        (B, count, J, D, K), x, W = self.sizes, self.inputs, self.weight
        optional = self.mask, self.initial_logits, self.input_weights, W, self.output_mask
        flags = *[tensor is not None for tensor in optional], self.detach
        options = self.iterations, self.softmax_over_outputs
        return agreement_operator(x, W), x.device, x.dtype, J, D, K, *options, B, 1, count, flags

    def gradients(self, d_inputs: Tensor, *others: Tensor | None) -> list[Tensor]:
        """Contiguous, with an empty vector for each that is None. Logits [I, J] get their sum."""
        d_logits, *rest = others
        if d_logits is not None and self.initial_logits.dim() == 2:  # type: ignore[union-attr]
            d_logits = d_logits.sum(0)
        return [
            (self.inputs if x is None else x).new_empty(0) if d is None else _dense(d)
            for x, d in zip(self[:4], (d_inputs, d_logits, *rest), strict=True)
        ]


def agreement_operator(inputs: Tensor, weight: Tensor | None) -> str:
    if inputs.dim() == 4:
        return AGREEMENT
    return PAIRED if weight is not None and weight.dim() == 4 else SHARED


def _dense(x: Tensor) -> Tensor:
    """With the strides of a new tensor, as a trace expects, on axes of one element too."""
    return x.contiguous().view(-1).view(x.shape)


def make_request(fields: tuple) -> Request:
    """From what a call's `describe` returns."""
    return Request._make((*fields[:8], *bucket(*fields[8:11]), fields[11]))
