"""A plan for the layer, in which a library product makes the votes for another plan."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.reference import with_votes
from capsroute.runtime.plan import Order, Refusal
from capsroute.runtime.tensors import zero_absent


class WithVotes(AgreementPlan):
    """The votes last only for one direction: backward makes them again."""

    form = "pairs"

    def __init__(self, routing: AgreementPlan) -> None:
        self.routing, self.name, self.is_oracle = routing, routing.name, routing.is_oracle
        self.can_be_default, self.is_tried_first = routing.can_be_default, routing.is_tried_first

    def unsupported(self, request: Request) -> Refusal | None:
        return self.routing.unsupported(request)

    def order(self, request: Request) -> Order:
        return super().order(request)._replace(makes_votes=False)

    def layout(self, request: Request) -> str:
        return self.routing.layout(request)

    def new_tape(self, call: Call) -> Sequence[Tensor]:
        return self.routing.new_tape(call)

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        return self.routing.forward(with_votes(call), tape)

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        d_votes, *others, _, d_bias = self.routing.backward(
            with_votes(call), tape, d_out, with_logits
        )
        U, W = zero_absent(call.inputs, call.mask), call.weight
        d_U = torch.einsum("bijd,ijdk->bik", d_votes, W)
        d_W = torch.einsum("bijd,bik->ijdk", d_votes, U)
        return [d_U.contiguous(), *others, d_W.contiguous(), d_bias]
