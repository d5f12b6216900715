"""Random calls, on which the tuner checks and times the plans.

They are scaled so that every step shows in the result while 16 bits still hold it well. Axes
of a few elements are enlarged: there a true gradient can be 0, and rounding all that is left.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from capsroute.backends.base import Plan
from capsroute.backends.calls import AgreementCall, Call
from capsroute.reference import capsule_statistics

SMALLEST = 16
TOLERANCE = 0.05  # of the relative L2 distance: several times bfloat16's error


class Sample:
    """A call like the given one, and a gradient for its result. No global generator is used."""

    def __init__(self, like: Call | AgreementCall, with_backward: bool) -> None:
        self.device, self.dtype, self.with_backward = like[0].device, like[0].dtype, with_backward
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.call: Any = self.context_call(like) if isinstance(like, Call) else self.votes(like)
        # Each vote gets about 1 / I of this gradient, which must not underflow in float16.
        std = 1 if isinstance(like, Call) else min(max(like.inputs.shape[1] / SMALLEST, 1), 1_000)
        self.d_out = self.normal(*self.call.out_shape, std=std)

    def normal(self, *shape: int, std: float = 1) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device=self.device)
        return x.normal_(0, std, generator=self.generator)

    def mostly_true(self, like: Tensor | None, *shape: int) -> Tensor | None:
        return None if like is None else self.normal(*shape) < 1.5

    def context_call(self, like: Call) -> Call:
        B, T, N, J, Dm, Du = like.sizes
        N, Dm, Du = (max(size, SMALLEST) for size in (N, Dm, Du))
        U, mask = self.normal(B, N, Du), self.mostly_true(like.mask, B, N)
        if mask is not None:
            U.masked_fill_(~mask[..., None], torch.nan)
        # With this beta, c and rho weigh the same in s, whose features are then near 1 / sqrt(N).
        beta_power, gain = math.log(N * N / Du * (1 + N / Du), N) / 2, (N / Du) ** 0.5 / 4
        return Call(
            context=self.normal(B, T, Dm),
            capsules=U,
            query_weight=self.normal(Du, Dm, std=Dm**-0.5),
            query_bias=self.normal(Du, std=0.5),
            gate_weight=self.normal(J, Dm, Du, std=gain / like.iterations**0.5),
            gate_bias=1 + self.normal(Dm, std=0.1),
            gram_weight=self.normal(J, Du, Du, std=1.5 * gain / like.iterations),
            mask=mask,
            statistics=None if like.statistics is None else capsule_statistics(U, 1e-6),
            keep=self.mostly_true(like.keep, like.iterations, B, T, J, Dm),
            iterations=like.iterations,
            softmax_over_outputs=like.softmax_over_outputs,
            alpha_power=float(like.softmax_over_outputs),
            beta_power=beta_power,
            keep_scale=1.1,
            eps=1e-6,
        )

    def votes(self, like: AgreementCall) -> AgreementCall:
        B, count, J, D, K = like.sizes
        count, D, K, W = max(count, SMALLEST), max(D, SMALLEST), max(K, SMALLEST), like.weight
        # Agreement feeds on itself, so stronger votes would magnify roundings in each iteration.
        std = min(0.5, (D / count) ** 0.25) * 2 / like.iterations
        inputs = self.normal(B, count, *[J] * (like.inputs.dim() == 4), K, std=std)
        if (mask := self.mostly_true(like.mask, B, count)) is not None:
            inputs[~mask] = torch.nan
        if W is not None:
            W = self.normal(*(count, J) if W.dim() == 4 else W.shape[:1], D, K, std=K**-0.5)
        logits, scales = like.initial_logits, like.input_weights
        return like._replace(
            inputs=inputs,
            initial_logits=logits
            if logits is None
            else self.normal(*logits.shape[:-2], count, J).float(),
            input_weights=scales if scales is None else 1 + self.normal(B, count, std=0.2).float(),
            weight=W,
            mask=mask,
            output_mask=self.mostly_true(like.output_mask, B, J),
            squash_constant=1.0,
        )

    def forward(self, plan: Plan) -> tuple[Tensor, list[Tensor]]:
        tape = plan.new_tape(self.call) if self.with_backward else []
        return plan.forward(self.call, tape), tape

    def backward(self, plan: Plan, tape: list[Tensor]) -> list[Tensor]:
        return plan.backward(self.call, tape, self.d_out, self.call[1] is not None)

    def results(self, plan: Plan) -> list[Tensor]:
        """The result, and then any gradients."""
        with _EmptyHoldsNan():
            out, tape = self.forward(plan)
            return [out, *(self.backward(plan, tape) if self.with_backward else [])]

    def fault(self, plan: Plan, wanted: list[Tensor]) -> str | None:
        """What is wrong with the plan, if its results are not the wanted ones."""
        try:
            error = largest_error(self.results(plan), wanted)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Whatever a compiler or a driver may raise.
            return f"{failure!r:.300}"
        return None if error <= TOLERANCE else f"a relative error of {error:.2g}"


def largest_error(found: list[Tensor], wanted: list[Tensor]) -> float:
    def norm(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dtype=torch.float32)

    errors = [norm(a - b) / (norm(b) + 1e-6) for a, b in zip(found, wanted, strict=True)]
    return torch.stack(errors).max().item()


class _EmptyHoldsNan(TorchFunctionMode):
    """Or a kernel that missed a store might find the last plan's right answer in its place."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else -1)
        return result
