"""One call as a plan gets it, what of it decides who runs it, and the limits of the kernels."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from capsroute.agreement.costs import Costs
from capsroute.runtime.plan import Order, Plan, Refusal
from capsroute.runtime.tensors import half_octave, power_of_two

# A plan routes given votes, or capsules with weights that the inputs share or one for each pair.
Form = Literal["votes", "shared", "pairs"]
# A kernel makes each pair's vote anew in every pass, at K operations for each number. From wider
# capsules it is faster to make the votes once and store them.
WIDEST_PAIRED = 16


class Sizes(NamedTuple):
    B: int
    N: int  # the inputs, which the docs call I
    J: int
    D: int
    K: int  # D where there is no weight


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    form: Form
    B: int
    N: int
    J: int
    D: int
    K: int
    iterations: int = 3
    softmax_over_outputs: bool = True
    matrices: int = 0  # of shared weights: J, 1 or none
    detach: bool = False
    has_logits: bool = False
    has_input_weights: bool = False
    has_mask: bool = False
    has_output_mask: bool = False
    has_bias: bool = False
    accumulate: bool = True
    cosine: bool = False
    has_places: bool = False
    is_transposed: bool = False  # The last axis of the inputs is not the last in memory.
    has_samples_last: bool = False  # of given votes, in memory

    @property
    def operator(self) -> str:
        return "dynamic_routing"

    @property
    def is_empty(self) -> bool:
        return self.B == 0

    @property
    def has_extras(self) -> bool:
        return self.has_input_weights or self.has_mask or self.has_output_mask or self.has_places

    @property
    def is_one_sum(self) -> bool:
        """Whether it has one iteration, whose couplings are all equal."""
        is_even = not self.has_logits and (self.softmax_over_outputs or self.N > 0)
        return self.iterations == 1 and is_even and not self.has_extras

    def rounded(self) -> "Request":
        B, N = half_octave(self.B), power_of_two(self.N)
        return self._replace(B=B, N=N, is_transposed=False, has_samples_last=False)

    @property
    def costs(self) -> Costs:
        """Where the samples or the inputs are not known, there are taken to be many."""
        B, N, are_given = self.B or 16, self.N or 256, self.form == "votes"
        return Costs(
            B, N, self.J, self.D, self.K, self.iterations,
            N * self.J if self.form == "pairs" else self.matrices,
            self.form == "shared" and self.matrices < 2 and not self.cosine,
            are_given and self.dtype.itemsize == 2, are_given and self.is_transposed,
        )  # fmt: skip

    def cheapest_order(self) -> Order:
        is_cheaper = self.matrices > 0 and self.costs.votes_pay()
        return Order(makes_votes=self.form == "pairs" or is_cheaper or self.needs_votes)

    @property
    def has_shared_votes(self) -> bool:
        return self.form == "shared" and self.matrices == 0 and not self.cosine

    @property
    def needs_votes(self) -> bool:
        """Whether they are made ahead of a GPU's plans. A cosine takes each one's length."""
        is_wide = self.form == "pairs" and self.K > WIDEST_PAIRED
        return is_wide or (self.cosine and self.form != "votes")


class Call(NamedTuple):
    # Votes [B, I, J, D]; or capsules [B, I, K], which without a weight are votes for all outputs.
    # A convolution's votes have P places, each a sample: [B, I, J, D, P], or [B, I, P, J, D].
    inputs: Tensor
    initial_logits: Tensor | None  # [I, J] or [B, I, J]; float32, or on a CPU bfloat16
    input_weights: Tensor | None  # [B, I], float32
    weight: Tensor | None  # [J, D, K], [1, D, K] or [I, J, D, K]
    bias: Tensor | None  # [J, D], float32
    mask: Tensor | None  # [B, I]
    output_mask: Tensor | None  # [B, J]
    iterations: int
    softmax_over_outputs: bool
    detach: bool
    squash_output: bool
    squash_constant: float
    accumulate: bool = True
    cosine: bool = False
    channels_last: bool = False  # If so, the result is [B, J, P, D], and else [B, J, D, P].

    @property
    def leaves(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        return self[:5]

    @property
    def form(self) -> Form:
        if self.weight is None:
            return "votes" if self.inputs.dim() > 3 else "shared"
        return "pairs" if self.weight.dim() == 4 else "shared"

    @property
    def sizes(self) -> Sizes:
        (B, N, *outputs, K), logits, W = self.inputs.shape, self.initial_logits, self.weight
        if len(outputs) == 2:
            P, J, D = (*outputs, K) if self.channels_last else (K, *outputs)
            return Sizes(B * P, N, J, D, D)
        J, D = (outputs[0] if outputs else 1, K) if W is None else W.shape[-3:-1]
        return Sizes(B, N, J if logits is None else logits.shape[-1], D, K)

    @property
    def out_shape(self) -> tuple[int, ...]:
        if self.inputs.dim() == 5:
            B, _, first, second, last = self.inputs.shape
            return (B, second, first, last) if self.channels_last else (B, first, second, last)
        shape, W, logits = self.inputs.shape, self.weight, self.initial_logits
        J, D = (1, *shape[2:])[-2:] if W is None else W.shape[-3:-1]
        return shape[0], J if logits is None else logits.shape[-1], D

    @property
    def first_with_gradient(self) -> int:
        return self.iterations - 1 if self.detach else 0

    def request(self, dtype: torch.dtype | None = None) -> Request:
        x, W = self.inputs, self.weight
        steps, is_transposed, has_samples_last = x.stride(), True, False
        # A trace must get constants, which branches give.
        if type(steps[-1]) is int and steps[-1] == 1:
            is_transposed = False
        if type(steps[0]) is int and steps[0] == 1 and len(steps) == 4 and x.shape[0] != 1:
            has_samples_last = True
        return Request(
            x.device, dtype or x.dtype, self.form, *self.sizes, self.iterations,
            self.softmax_over_outputs, W.shape[0] if W is not None and W.dim() == 3 else 0,
            self.detach, self.initial_logits is not None, self.input_weights is not None,
            self.mask is not None, self.output_mask is not None, self.bias is not None,
            self.accumulate, self.cosine, x.dim() == 5, is_transposed, has_samples_last,
        )  # fmt: skip

    def multiply_adds(self, order: Order) -> int:
        (B, N, J, D, K), passes = self.sizes, 2 * self.iterations - 1
        if self.weight is None:
            return B * J * passes * N * D
        if self.form == "pairs" or order.makes_votes:
            return B * N * D * (K * (J if self.form == "pairs" else len(self.weight)) + J * passes)
        return B * J * passes * K * (N + D)

    def gradients(
        self, d_inputs: Tensor, d_logits: Tensor | None, d_input_weights: Tensor | None,
        d_weight: Tensor | None, d_bias: Tensor | None = None,
    ) -> list[Tensor]:  # fmt: skip
        """As a plan returns them: dense, and empty for None. Logits [I, J] get their sum."""
        logits = self.initial_logits
        if d_logits is not None and logits is not None and logits.dim() == 2:
            d_logits = d_logits.sum(0)
        found = d_inputs, d_logits, d_input_weights, d_weight, d_bias
        return [self.inputs.new_empty(0) if x is None else x.contiguous() for x in found]


class AgreementPlan(Plan[Call, Request]):
    form: Form = "votes"
    max_width: float = 1_024
    max_outputs: float = 256

    def takes(self, request: Request) -> bool:
        return self.form == ("votes" if request.needs_votes else request.form)

    def order(self, request: Request) -> Order:
        """Votes that are made for it are stored, and routed by the plan that suits them."""
        makes_votes = (
            request.cheapest_order().makes_votes if request.matrices == 1 else request.needs_votes
        )
        return Order(makes_votes=makes_votes)

    def unsupported(self, request: Request) -> Refusal | None:
        width = request.D if self.form == "votes" else max(request.D, request.K)
        limits = ("J", request.J, self.max_outputs), ("widths", width, self.max_width)
        for name, size, most in limits if request.dtype in self.dtypes else ():
            if size > most:
                return Refusal(ValueError, f"takes {name} up to {most}, got {size}.", name)
        return super().unsupported(request)
