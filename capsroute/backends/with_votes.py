"""A layer with a matrix for each pair: a library product makes the votes for another plan."""

import torch
from torch import Tensor

from capsroute.backends.base import Plan, Refusal
from capsroute.backends.calls import PAIRED, AgreementCall, Request


class WithVotes(Plan):
    """The votes last only for one direction: backward makes them again."""

    operator = PAIRED

    def __init__(self, routing: Plan) -> None:
        self.routing, self.backend, self.name = routing, routing.backend, routing.name
        self.can_be_default, self.is_oracle = routing.can_be_default, routing.is_oracle
        self.is_tried_first = routing.is_tried_first

    def unsupported(self, request: Request) -> Refusal | None:
        return self.routing.unsupported(request._replace(Du=request.Dm))

    def layout(self, request: Request) -> str:
        return self.routing.layout(request)

    def new_tape(self, call: AgreementCall) -> list[Tensor]:
        return self.routing.new_tape(call)

    def forward(self, call: AgreementCall, tape: list[Tensor]) -> Tensor:
        return self.routing.forward(_from_votes(call, _present(call)), tape)

    def backward(
        self, call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        U, W = _present(call), call.weight
        d_votes, *others, _ = self.routing.backward(_from_votes(call, U), tape, d_out, with_logits)
        d_U, _, _, d_W = call.gradients(
            torch.einsum("bijd,ijdk->bik", d_votes, W),
            None,
            None,
            torch.einsum("bijd,bik->ijdk", d_votes, U),
        )
        return [d_U, *others, d_W]


def _present(call: AgreementCall) -> Tensor:
    """A masked NaN would otherwise reach the weights' gradient."""
    return call.inputs if call.mask is None else call.inputs.where(call.mask[..., None], 0)


def _from_votes(call: AgreementCall, U: Tensor) -> AgreementCall:
    return call._replace(inputs=torch.einsum("ijdk,bik->bijd", call.weight, U), weight=None)
