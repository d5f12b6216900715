"""The plans of csrc/cpu/agreement."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.linear import product, product_backward
from capsroute.agreement.with_votes import WithVotes
from capsroute.runtime.backends import CPU_PADDING
from capsroute.runtime.cpu import launch, launch_backward
from capsroute.runtime.tensors import round_up


class GivenVotes(AgreementPlan):
    kernel, max_outputs = "given_votes", 1_024
    can_be_default = True

    def takes(self, request: Request) -> bool:
        return super().takes(request) and not request.has_places

    def priority(self, request: Request) -> float:
        return -getattr(request.costs, self.kernel)()

    def layout(self, request: Request) -> str:
        return "cpu"

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        """Of the tape in csrc/cpu/kernels.h."""
        return (round_up(D, CPU_PADDING),)

    def new_tape(self, call: Call) -> list[Tensor]:
        (B, _, J, D, K), new = call.sizes, call.inputs.new_empty
        return [new(B, call.iterations, J, n, dtype=torch.float32) for n in self.tape_widths(D, K)]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        out = call.inputs.new_empty(*call.out_shape)
        launch(self.kernel, call, (out, *tape), self.name)
        return out

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        return launch_backward(self.kernel, call, tape, d_out, with_logits)


class SharedWeights(GivenVotes):
    form, kernel, max_width = "shared", "shared_weights", math.inf

    def priority(self, request: Request) -> float:
        return -request.costs.shared_weights(has_weights=request.matrices > 0)

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        return round_up(D, CPU_PADDING), round_up(K, CPU_PADDING), round_up(K, CPU_PADDING)


class PairedWeights(GivenVotes):
    form, kernel = "pairs", "paired_weights"

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        return D, 2


class AcrossSamples(GivenVotes):
    """It has a lane for each sample, where `GivenVotes` has one for each feature or input."""

    kernel = "across_samples"

    def takes(self, request: Request) -> bool:
        return request.has_places or request.has_shared_votes or super().takes(request)

    def layout(self, request: Request) -> str:
        return "cpu.across_samples"

    def new_tape(self, call: Call) -> list[Tensor]:
        """Backward routes again, which costs less than storing each s."""
        return [call.inputs.new_empty(0, 0, dtype=torch.float32)]


class OwnVotes(WithVotes):
    """With few samples, few inputs or narrow outputs, it is cheaper to make the votes."""

    def takes(self, request: Request) -> bool:
        return (request.matrices > 0 and not request.needs_votes) or super().takes(request)

    def priority(self, request: Request) -> float:
        if request.matrices == 1:  # Those votes are stored; see `AgreementPlan.order`.
            return -math.inf
        return self.routing.priority(request) - 1.15 * request.costs.votes()  # made again in backward

    def votes(self, U: Tensor, W: Tensor) -> Tensor:
        return product(U, W)

    def vote_gradients(self, U: Tensor, W: Tensor, d_votes: Tensor) -> Sequence[Any]:
        return product_backward(U, W, d_votes)

    def layout(self, request: Request) -> str:
        return f"votes for {self.routing.layout(request)}"
