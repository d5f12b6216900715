"""The plans of csrc/cpu/agreement."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import WIDEST_PAIRED, AgreementPlan, Call, Form, Request
from capsroute.agreement.costs import NARROW
from capsroute.runtime.backends import CPU_PADDING
from capsroute.runtime.cpu import launch, launch_backward, new_floats
from capsroute.runtime.plan import Order
from capsroute.runtime.tensors import round_up, zero_absent


class GivenVotes(AgreementPlan):
    kernel = "given_votes"
    max_outputs: float = 1_024
    can_be_default = True

    def takes(self, request: Request) -> bool:
        return (request.cosine or request.form == "votes") and not request.has_places

    def cost(self, request: Request) -> float:
        return request.costs.given_votes()

    def priority(self, request: Request) -> float:
        return -self.cost(request)

    def order(self, request: Request) -> Order:
        """A cosine takes each vote's length, so the votes are made ahead of the call."""
        return Order(makes_votes=request.cosine and request.form != "votes")

    def layout(self, request: Request) -> str:
        return "cpu"

    def tape_shapes(self, B: int, R: int, J: int, D: int, K: int) -> list[tuple[int, ...]]:
        """Of the tape in csrc/cpu/kernels.h."""
        return [(B, R, J, round_up(D, CPU_PADDING))]

    def new_tape(self, call: Call) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        return [new_floats(call.inputs, *x) for x in self.tape_shapes(B, call.iterations, J, D, K)]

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

    def takes(self, request: Request) -> bool:
        return request.form == "shared" and not request.cosine

    def cost(self, request: Request) -> float:
        return request.costs.shared_weights(has_weights=request.matrices > 0)

    def tape_shapes(self, B: int, R: int, J: int, D: int, K: int) -> list[tuple[int, ...]]:
        """s, p and q. For many outputs q would take much room, so backward makes it again."""
        widths = (D, K, K) if R > 1 and J * max(K, CPU_PADDING) < 2_048 else (D, K)
        return [(B, R, J, round_up(width, CPU_PADDING)) for width in widths]


class PairedWeights(GivenVotes):
    form, kernel = "pairs", "paired_weights"

    def takes(self, request: Request) -> bool:
        return request.form == "pairs" and request.K <= WIDEST_PAIRED and not request.cosine

    def cost(self, request: Request) -> float:
        return request.costs.paired_weights()

    def tape_shapes(self, B: int, R: int, J: int, D: int, K: int) -> list[tuple[int, ...]]:
        return [(B, R, J, D), (B, R, J, 2)]


class AcrossSamples(GivenVotes):
    """It has a lane for each sample, where `GivenVotes` has one for each feature or input."""

    kernel = "across_samples"

    def takes(self, request: Request) -> bool:
        return request.has_places or request.has_shared_votes or super().takes(request)

    def cost(self, request: Request) -> float:
        return request.costs.across_samples()

    def layout(self, request: Request) -> str:
        return "cpu.across_samples"

    def tape_shapes(self, B: int, R: int, J: int, D: int, K: int) -> list[tuple[int, ...]]:
        """Backward routes again, which costs less than storing each s."""
        return [(0, 0)]


class FewInputs(AcrossSamples):
    """The same routing with a lane for each output, for few inputs and many outputs."""

    kernel = "few_inputs"

    def takes(self, request: Request) -> bool:
        return not request.has_places and super().takes(request)

    def cost(self, request: Request) -> float:
        return request.costs.few_inputs()


class AcrossOutputs(GivenVotes):
    """For votes that many outputs share. It has a lane for each output."""

    form, kernel = "shared", "across_outputs"

    def takes(self, request: Request) -> bool:
        has_more = request.has_input_weights or request.has_output_mask or request.has_bias
        is_plain = request.has_logits and request.softmax_over_outputs and not has_more
        return request.has_shared_votes and is_plain

    def cost(self, request: Request) -> float:
        return request.costs.across_outputs()

    def layout(self, request: Request) -> str:
        return self.name

    def tape_shapes(self, B: int, R: int, J: int, D: int, K: int) -> list[tuple[int, ...]]:
        """It has no s of the usual shape, but s^T."""
        return [(0, 0), (B, R, D, round_up(J, CPU_PADDING))]


class OwnVotes(GivenVotes):
    """It makes the layer's votes for another plan's kernel."""

    def __init__(self, name: str, routing: GivenVotes) -> None:
        super().__init__(name)
        self.routing, self.kernel = routing, f"own_{routing.kernel}"

    def takes(self, request: Request) -> bool:
        has_weights = request.form == "pairs" or request.matrices > 0
        return has_weights and not request.cosine and self.routing.takes(_of_votes(request))

    def cost(self, request: Request) -> float:
        routing = _of_votes(request)._replace(dtype=torch.float32, is_transposed=False)
        # Near a tie, the plan that stores no votes is the better one.
        return 1.05 * (request.costs.votes() + self.routing.cost(routing))

    def layout(self, request: Request) -> str:
        return self.kernel

    def new_tape(self, call: Call) -> list[Tensor]:
        """It ends in the votes, unless linear_narrow.h makes them as fast as they are read."""
        (B, N, J, D, K), W = call.sizes, call.weight
        assert W is not None
        is_kept = K > NARROW or W.shape[-3] * D < 64
        votes = B, N * is_kept, W.shape[-3], D
        shapes = *self.routing.tape_shapes(B, call.iterations, J, D, D), votes
        return [new_floats(call.inputs, *shape) for shape in shapes]

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        if call.mask is not None:
            call = call._replace(inputs=zero_absent(call.inputs, call.mask))
        return super().backward(call, tape, d_out, with_logits)


def _of_votes(request: Request) -> Request:
    form: Form = "shared" if request.matrices == 1 else "votes"
    return request._replace(form=form, K=request.D, matrices=0)


class OneIteration(GivenVotes):
    """From equal couplings, a single iteration is a sum, a product and a squash."""

    kernel, max_outputs = "one_iteration", math.inf

    def takes(self, request: Request) -> bool:
        return request.is_one_sum

    def cost(self, request: Request) -> float:
        return 0

    def compute_dtype(self, request: Request) -> torch.dtype:
        """A copy of given votes would take longer than their sum."""
        is_half = request.form == "votes" and request.dtype == torch.float16
        return request.dtype if is_half else torch.float32

    def layout(self, request: Request) -> str:
        return self.name

    def new_tape(self, call: Call) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        shapes = [(B, 1, J, D), (B, K)][: 1 + (call.form == "shared")]
        return [new_floats(call.inputs, *shape) for shape in shapes]

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        if call.form == "pairs":
            return super().backward(call, tape, d_out, False)
        B, _, *sizes = shape = call.inputs.shape
        d_inputs, *others = launch_backward(self.kernel, call, tape, d_out, False, (B, 1, *sizes))
        return [d_inputs.expand(shape), *others]


class SamplesLast(OneIteration):
    """Votes whose samples are last in memory give such a result, and get such a gradient."""

    kernel = "samples_last"

    def takes(self, request: Request) -> bool:
        return request.is_one_sum and request.form == "votes"

    def cost(self, request: Request) -> float:
        return -1 if request.has_samples_last else math.inf

    def layout(self, request: Request) -> str:
        return self.kernel

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        B, _, J, D = (votes := call.inputs).shape
        steps = votes.stride()
        if steps[0] != 1 or (J > 1 and steps[2] != D * B) or (D > 1 and steps[3] != B):
            call = call._replace(inputs=votes.movedim(0, 3).contiguous().movedim(3, 0))
        out = votes.new_empty_strided((B, J, D), (1, D * B, B))
        launch(self.kernel, call, (out, *tape), self.name)
        return out

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        B, _, J, D = shape = (votes := call.inputs).shape
        d_vote, none = votes.new_empty_strided((B, 1, J, D), (1, 0, D * B, B)), votes.new_empty(0)
        d_bias = None if call.bias is None else call.bias.new_empty(J, D)
        arguments = *call, d_out.permute(1, 2, 0), *tape
        launch(f"{self.kernel}_backward", arguments, (d_vote, None, None, None, d_bias))
        return [d_vote.expand(shape), none, none, none, none if d_bias is None else d_bias]
