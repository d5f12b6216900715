"""The loop of every plan that takes context-guided routing an iteration at a time.

    x = W_m m + query_bias                          a library product
    s = attend(x, z)                                correlation, softmax and aggregation
    m = dropout(m * (W_v W_j s + gate_bias))        `update`, with z = gamma W_j^T W_j s

d_x is the gradient of the loss with respect to x, and r counts the iterations.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.backends import gpu_tape
from capsroute.backends.calls import Call
from capsroute.backends.gpu_tape import Factors, by_output, context_gradient, on_device_of


class Steps(ABC):
    """One call, forward or backward."""

    fuses_tail = False
    Tape: Any = gpu_tape.Tape

    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        self.call, self.sizes, self.with_tape = call, call.sizes, bool(tape)
        self.tape = self.Tape._make(part.contiguous() for part in tape) if tape else self.scratch()
        given = call.statistics
        self.statistics = self.tape.statistics if given is None else given.contiguous()
        self.m, self.query = self.slots(self.tape.m), self.slots(self.tape.query)
        self.pooled, self.gate = self.slots(self.tape.pooled), self.slots(self.tape.gate)
        self.z = self.slots(self.tape.z, but_last=1)
        self.row_scalars = self.slots(self.tape.row_scalars)

    def scratch(self) -> Any:
        """What stands in for the tape when no backward will follow."""
        return gpu_tape.new_tape(self.call, slots=min(self.call.iterations, 2), score_slots=0)

    def slots(self, part: Tensor | None, first: int = 0, but_last: int = 0) -> list[Any]:
        """A view for each r, and None where the part has no slot, as at r = -1 and past the end."""
        views, count = () if part is None else part.unbind(), self.call.iterations
        return [
            views[(r - first) % len(views)] if views and first <= r < count - but_last else None
            for r in range(count + 1)
        ]

    def forward(self) -> Tensor:
        call, (B, T, N, J, Dm, _) = self.call, self.sizes
        out = call.context.new_empty(B, T, J, Dm)
        if self.with_tape or J > 1:
            self.m[0].view_as(out).copy_(call.context[:, :, None])
        else:
            self.m[0] = call.context.contiguous()
        self.m[call.iterations] = out
        with on_device_of(out):
            if call.statistics is None and N:
                self.measure_capsules()
            m = self.m[0]
            for r in range(call.iterations):
                self.attend(r, linear(self.m[r], call.query_weight, call.query_bias))
                m = self.update(r, m)
        return out

    def backward(self, d_out: Tensor, with_capsules: bool) -> list[Tensor]:
        with on_device_of(d_out):
            factors = self.new_factors(with_capsules)
            d_context = self.iterate_backward(d_out, factors)
            d_U = d_out.new_empty(self.call.capsules.shape if with_capsules else 0)
            if d_U.numel():
                self.capsule_gradient(factors, d_U)
            # What the weights' gradients do not need makes room for them.
            del self.d_pooled, self.weights, self.d_scores, self.d_agreement
            factors = factors.for_weights()
            d_weights = gpu_tape.weight_gradients(self.tape, factors, self.fuses_tail)
        return [d_context, d_U, *d_weights]

    def iterate_backward(self, d_out: Tensor, factors: Factors) -> Tensor:
        """Fills the factors, and returns the context's gradient."""
        self.d_gate, self.d_pooled = self.slots(factors.d_gate), self.slots(factors.d_pooled)
        self.d_query, self.d_z = self.slots(factors.d_query), self.slots(factors.d_z, but_last=1)
        self.weights, self.d_scores = self.slots(factors.weights), self.slots(factors.d_scores)
        self.d_agreement = self.slots(factors.d_agreement, first=1)
        d_m, d_logits = d_out.contiguous(), None
        for r in reversed(range(self.call.iterations)):
            d_m = self.update_backward(r, d_m, torch.float32)
            self.pooled_gradient(r)
            d_logits = self.attend_backward(r, d_logits)
        d_m = self.update_backward(-1, d_m, d_out.dtype if self.sizes[3] == 1 else torch.float32)
        return context_gradient(d_m, d_out.dtype)

    def new_factors(self, with_capsules: bool) -> Factors:
        return gpu_tape.new_factors(self.tape)

    def gram_product(self, r: int) -> None:
        """z = gamma W_j^T W_j s, if another iteration follows."""
        if self.z[r] is not None:
            torch.bmm(by_output(self.pooled[r]), self.call.gram_weight.mT, out=by_output(self.z[r]))

    def pooled_gradient(self, r: int) -> None:
        """d_s, through the gate and through z."""
        d_s = by_output(self.d_pooled[r])
        torch.bmm(by_output(self.d_gate[r]), self.call.gate_weight, out=d_s)
        if self.d_z[r] is not None:
            d_s.baddbmm_(by_output(self.d_z[r]), self.call.gram_weight)

    @abstractmethod
    def measure_capsules(self) -> None:
        """Fills `statistics`."""

    @abstractmethod
    def attend(self, r: int, raw_query: Tensor) -> None:
        """Fills query[r] and pooled[r]."""

    @abstractmethod
    def update(self, r: int, m: Tensor) -> Tensor:
        """Fills gate[r], z[r] and m[r + 1], and returns the last in float32."""

    @abstractmethod
    def update_backward(self, r: int, d_m: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes d_m back through iteration r + 1's query and r's gate, and fills d_gate[r]."""

    @abstractmethod
    def attend_backward(self, r: int, d_next_logits: Tensor | None) -> Tensor | None:
        """Fills d_query[r], d_z[r - 1] and the capsules' factors. Returns d_b."""

    @abstractmethod
    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        """d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part through U's norms."""
