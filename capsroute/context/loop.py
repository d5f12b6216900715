"""The loop of every plan that takes context-guided routing an iteration at a time.

    x = W_m m + query_bias                          a library product
    s = attend(x, z)                                correlation, softmax and aggregation
    m = dropout(m * (W_v W_j s + gate_bias))        `update`, with z = gamma W_j^T W_j s

d_x is the gradient of the loss with respect to x, and r counts the iterations.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.context.call import Call, ContextPlan, Request
from capsroute.context.tape import (
    Factors,
    Tape,
    by_output,
    context_gradient,
    new_factors,
    new_tape,
    weight_gradients,
)  # fmt: skip
from capsroute.runtime.tensors import on_device_of


class Loop(ABC):
    """One call, forward or backward."""

    Tape: Any = Tape

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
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
        return new_tape(self.call, slots=min(self.call.iterations, 2), score_slots=0)

    def slots(self, part: Tensor | None, first: int = 0, but_last: int = 0) -> list[Any]:
        """A view for each r, and None where the part has no slot, as at r = -1 and past the end."""
        views, count = () if part is None else part.unbind(), self.call.iterations
        return [
            views[(r - first) % len(views)] if views and first <= r < count - but_last else None
            for r in range(count + 1)
        ]

    def forward(self) -> Tensor:
        call, (B, T, N, J, Dm, _, _) = self.call, self.sizes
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
            factors = factors.for_weights()  # What their gradients do not need makes room for them.
            return [d_context, d_U, *self.weight_gradients(factors)]

    def iterate_backward(self, d_out: Tensor, factors: Factors) -> Tensor:
        """Fills the factors, and returns the context's gradient."""
        named = factors._asdict().items()
        slots = [self.slots(x, int(name == "d_agreement"), int(name == "d_z")) for name, x in named]
        d = [Factors._make(views) for views in zip(*slots, strict=True)]
        d_m, d_logits = d_out.contiguous(), None
        for r in reversed(range(self.call.iterations)):
            d_m = self.update_backward(r, d, d_m, torch.float32)
            self.pooled_gradient(d[r])
            d_logits = self.attend_backward(r, d, d_logits)
        d_m = self.update_backward(-1, d, d_m, d_out.dtype if self.sizes.J == 1 else torch.float32)
        return context_gradient(d_m, d_out.dtype)

    def new_factors(self, with_capsules: bool) -> Factors:
        return new_factors(self.tape)

    def weight_gradients(self, factors: Factors) -> list[Tensor]:
        return weight_gradients(self.tape, factors)

    def by_sample(self, x: Tensor) -> Tensor:
        """As [B, T J, width]."""
        return x.view(self.sizes.B, self.sizes.T * self.sizes.J, x.shape[-1])

    def gram_product(self, r: int) -> None:
        """z = gamma W_j^T W_j s, if another iteration follows."""
        if self.z[r] is not None:
            torch.bmm(by_output(self.pooled[r]), self.call.gram_weight.mT, out=by_output(self.z[r]))

    def pooled_gradient(self, d: Factors) -> None:
        """One iteration's d_s, through the gate and through z."""
        d_s = torch.bmm(by_output(d.d_gate), self.call.gate_weight, out=by_output(d.d_pooled))
        if d.d_z is not None:
            d_s.baddbmm_(by_output(d.d_z), self.call.gram_weight)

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
    def update_backward(self, r: int, d: list[Factors], d_m: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes d_m back through iteration r + 1's query and r's gate, and fills r's d_gate."""

    @abstractmethod
    def attend_backward(self, r: int, d: list[Factors], d_next_b: Tensor | None) -> Tensor | None:
        """Fills r's d_query, the d_z before it, and the capsules' factors. Returns d_b."""

    @abstractmethod
    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        """d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part through U's norms."""


class LoopPlan(ContextPlan):
    @abstractmethod
    def loop(self, call: Call, tape: Sequence[Tensor]) -> Loop: ...

    def layout(self, request: Request) -> str:
        return "scores"

    def new_tape(self, call: Call) -> Sequence[Tensor]:
        return new_tape(call)

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        return self.loop(call, tape).forward()

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        return self.loop(call, tape).backward(d_out, with_capsules)
