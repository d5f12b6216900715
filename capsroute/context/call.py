"""One call as a plan gets it, what of it decides who runs it, and the limits of the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from capsroute.runtime.plan import Order, Plan, Refusal
from capsroute.runtime.tensors import half_octave, power_of_two
from capsroute.runtime.tracing import is_exporting


class Sizes(NamedTuple):
    B: int
    T: int
    N: int
    J: int
    Dm: int
    Du: int
    Dv: int  # 0 where the weights are folded


class Request(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    B: int
    T: int
    N: int
    J: int
    Dm: int
    Du: int
    Dv: int = 0
    iterations: int = 3
    softmax_over_outputs: bool = False
    has_mask: bool = False
    has_statistics: bool = False
    has_dropout: bool = False
    may_train: bool = True

    @property
    def operator(self) -> str:
        return "context_routing"

    @property
    def width(self) -> int:
        return max(self.Dm, self.Du)

    @property
    def is_empty(self) -> bool:
        return self.B * self.T == 0

    def rounded(self) -> "Request":
        B, T, N = half_octave(self.B), power_of_two(self.T), power_of_two(self.N)
        return self._replace(B=B, T=T, N=N, Dv=0, may_train=True)

    def cheapest_order(self) -> Order:
        """By the multiply-adds for one output. Folding costs Dv Du for each number that it makes.

        Where the rows are not known, training is taken to have many, and inference few.
        """
        R, Dm, Du, Dv = self.iterations, self.Dm, self.Du, self.Dv
        projected = Dm + Du * (R > 1)
        # With few capsules, the weights are applied to each once, not to each iteration's s.
        is_few = 0 < self.N * projected <= self.T * R * Du
        if R == 1:  # All outputs share one s, but each would sum its own projections.
            is_few &= self.J * self.N * (Du + self.T) <= self.T * (self.N + self.J * Du)
        with_z = self.N * (R > 1) if is_few else self.T * (R - 1)
        gates = self.N if is_few else self.T * R
        saving = self.B * (gates * ((Du + Dm) * Dv - Dm * Du) + with_z * (Dv - Du) * Du)
        pays = saving >= Dv * Du * projected if self.B * self.T else self.may_train
        return Order(pays or not Dv, is_few)


class Call(NamedTuple):
    """The weights are as the user has them, or else folded (see folding.py)."""

    context: Tensor  # [B, T, Dm]
    capsules: Tensor  # [B, N, Du]
    query_weight: Tensor  # [Du, Dm]     W_m
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [Dm, Dv]     W_v; or folded, [J, Dm, Du]  W_v W_j
    gate_bias: Tensor  # [Dm]
    vote_weight: Tensor  # [J, Dv, Du]  W_j; or folded, [J, Du, Du]  gamma W_j^T W_j
    mask: Tensor | None  # [B, N]
    statistics: Tensor | None  # [B, N, 2]; backward accounts for them as functions of the capsules
    keep: Tensor | None  # [iterations, B, T, J, Dm], True where dropout spares a number
    iterations: int
    softmax_over_outputs: bool
    alpha_power: float  # alpha = n^-alpha_power
    beta_power: float
    gamma: float
    keep_scale: float
    eps: float

    @property
    def leaves(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self[:7]

    @property
    def is_folded(self) -> bool:
        return self.gate_weight.dim() == 3

    @property
    def gram_weight(self) -> Tensor:
        return self.vote_weight

    @property
    def sizes(self) -> Sizes:
        (B, T, Dm), (_, N, Du), (J, Dv, _) = (
            self.context.shape, self.capsules.shape, self.vote_weight.shape
        )  # fmt: skip
        return Sizes(B, T, N, J, Dm, Du, 0 if self.gate_weight.dim() == 3 else Dv)

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, T, Dm = self.context.shape
        return B, T, self.vote_weight.shape[0], Dm

    def request(self, dtype: torch.dtype | None = None) -> Request:
        x, given = self.context, (self.mask is not None, self.statistics is not None)
        options = self.iterations, self.softmax_over_outputs, *given, self.keep is not None
        may_train = not torch.compiler.is_compiling() or (
            torch.is_grad_enabled() and not is_exporting()
        )
        return Request(x.device, dtype or x.dtype, *self.sizes, *options, may_train)

    def multiply_adds(self, order: Order) -> int:
        (B, T, N, J, Dm, Du, Dv), count = self.sizes, self.iterations
        gate, z = (Dv * (Du + Dm), Dv * Du) if Dv else (Dm * Du, Du * Du)
        scores = T * (count * Dm + (2 * count - 1) * N) * Du
        if order.makes_votes:
            z *= count > 1
            return B * J * (scores + N * (gate + z) + T * N * (count * Dm + (count - 1) * Du))
        return B * J * (scores + T * (count * (N * Du + gate) + (count - 1) * z))


class ContextPlan(Plan[Call, Request]):
    max_width: float = 1_024
    max_outputs: float = 8

    def unsupported(self, request: Request) -> Refusal | None:
        if request.dtype in self.dtypes and request.width > self.max_width:
            reason = (
                f"takes a context and capsules up to {self.max_width} wide, got {request.width}. "
                "Project them first, as ContextRouting(..., route_dim=256) does."
            )
            return Refusal(ValueError, reason, "width")
        if request.dtype in self.dtypes and self.max_outputs < request.J:
            reason = (
                f"takes up to {self.max_outputs} output capsules (vote_weight's J, or "
                f"num_outputs), got {request.J}. Use fewer."
            )
            return Refusal(ValueError, reason, "outputs")
        return super().unsupported(request)

    def order(self, request: Request) -> Order:
        return Order(folds=True)
