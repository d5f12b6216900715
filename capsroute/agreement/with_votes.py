"""A plan for the layer, in which a library product makes the votes for another plan."""

from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.reference import with_votes
from capsroute.runtime.plan import Order, Refusal
from capsroute.runtime.tensors import cast, zero_absent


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
        return cast(
            self.routing.forward(_for_each_output(self._wide(call)), tape), call.inputs.dtype
        )

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        given, call = call, self._wide(call)
        d_votes, *others, _, d_bias = self.routing.backward(
            _for_each_output(call), tape, cast(d_out, call.inputs.dtype), with_logits
        )
        U, W = zero_absent(call.inputs, call.mask), call.weight
        assert W is not None
        axes = "ijdk" if W.dim() == 4 else "jdk"
        d_votes = d_votes.sum_to_size(*d_votes.shape[:2], *W.shape[-3:-1])
        d_U = torch.einsum(f"bijd,{axes}->bik", d_votes, W)
        d_W = torch.einsum(f"bijd,bik->{axes}", d_votes, U)
        d_U, _, _, d_W, _ = call.gradients(d_U, None, None, d_W)
        assert given.weight is not None
        return [cast(d_U, given.inputs.dtype), *others, cast(d_W, given.weight.dtype), d_bias]

    def _wide(self, call: Call) -> Call:
        """A CPU makes the votes in float32."""
        dtype, W = self.backend.compute_dtype(call.inputs.dtype), call.weight
        assert W is not None
        return call._replace(inputs=cast(call.inputs, dtype), weight=cast(W, dtype))


def _for_each_output(call: Call) -> Call:
    made = with_votes(call)
    if made.form == "votes":
        return made
    return made._replace(inputs=made.inputs[:, :, None].expand(-1, -1, call.sizes.J, -1))
