"""A plan for the layer, in which a matrix product makes the votes for another plan."""

from collections.abc import Sequence

from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.reference import vote_gradients, votes_of, with_votes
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

    def votes(self, U: Tensor, W: Tensor) -> Tensor:
        return votes_of(U, W)

    def vote_gradients(self, U: Tensor, W: Tensor, d_votes: Tensor) -> Sequence[Tensor]:
        return vote_gradients(U, W, d_votes)

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        return cast(self.routing.forward(self._for_each_output(call), tape), call.inputs.dtype)

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        made, W = self._for_each_output(call), call.weight
        assert W is not None
        d_votes, *others, _, d_bias = self.routing.backward(
            made, tape, cast(d_out, made.inputs.dtype), with_logits
        )
        del made
        d_votes = d_votes.sum_to_size(*d_votes.shape[:2], *W.shape[-3:-1])
        d_U, d_W = self.vote_gradients(zero_absent(call.inputs, call.mask), W, d_votes)
        return [d_U.contiguous(), *others, d_W.contiguous(), d_bias]

    def _for_each_output(self, call: Call) -> Call:
        made = with_votes(call, self.votes)
        if made.form == "votes":
            return made
        return made._replace(inputs=made.inputs[:, :, None].expand(-1, -1, call.sizes.J, -1))
