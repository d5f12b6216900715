"""Whether a plan is right: its results on a sample, beside plain PyTorch's in float32."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from capsroute.backends import plans_of
from capsroute.backends.base import Plan
from capsroute.backends.calls import Call
from capsroute.samples import FEWEST, Sample

# The relative L2 distance that is allowed to the worst sample's result, and to a gradient.
TOLERANCES = {
    torch.float32: (1e-4, 1e-3),
    torch.float16: (1e-2, 3e-2),
    torch.bfloat16: (3e-2, 1e-1),
}


class Oracle:
    def __init__(self, sample: Sample) -> None:
        self.sample, exact = sample, copy(sample)
        exact.call = sample.call._make(map(_in_float32, sample.call))
        exact.d_out = sample.d_out.float()
        plans = plans_of(sample.key.request.operator)
        self.wanted = _results(exact, next(plan for plan in plans if plan.is_oracle))

    def fault(self, plan: Plan) -> str | None:
        """What is wrong with the plan's results, if anything."""
        key = self.sample.key
        # TF32 has float16's bits, but Triton cuts the others off and does not round.
        allowed = TOLERANCES[torch.bfloat16 if key.allows_tf32 else key.request.dtype]
        for i, error in enumerate(self.errors(plan)):
            if not error <= allowed[i > 0]:
                return f"a relative error of {error:.2g} in {'a gradient' if i else 'its result'}"
        return None if self.reads_last_capsule(plan) else "a result that lacks the last capsule"

    def errors(self, plan: Plan) -> list[float]:
        found, wanted = self.by_sample(_results(self.sample, plan)), self.by_sample(self.wanted)
        request = self.sample.key.request
        # A gradient may be the same few numbers over and over, and those may cancel by chance.
        numbers = len(wanted[0]) * min(request.Dm, request.Du)
        errors = [
            _worst(a, b) * min(1, min(numbers, b.numel()) / FEWEST)
            for a, b in zip(found, wanted, strict=True)
        ]
        return torch.stack(errors).tolist()

    def by_sample(self, results: list[Tensor]) -> list[Tensor]:
        """Each as a matrix: with a row for each sample, or with one row for a parameter."""
        call = self.sample.call
        if isinstance(call, Call):
            each, parameters = results[:3], [x.flatten() for x in results[3:]]
            if parameters and min(call.query_weight.shape) < FEWEST:
                parameters = [torch.cat(parameters)]  # At a width of 2, the query's are 0.
        else:
            each, parameters = results[:4], [x.flatten() for x in results[4:]]
            if len(each) > 2 and each[2].dim() == 2:  # logits that the samples share
                parameters.append(each.pop(2).flatten())
        rows = [x.flatten(1) for x in each if x.numel()]
        return rows + [x[None] for x in parameters if x.numel()]

    def reads_last_capsule(self, plan: Plan) -> bool:
        """Among thousands, one capsule weighs less than a rounding. A NaN in it shows anyway."""
        call = self.sample.call
        last = (call.capsules if isinstance(call, Call) else call.inputs)[-1, -1]
        before = last.clone()
        last.fill_(torch.nan)
        try:
            return bool(self.sample.forward(plan)[0][-1].isnan().any())
        finally:
            last.copy_(before)


def _in_float32(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x


def _results(sample: Sample, plan: Plan) -> list[Tensor]:
    """The result, and then any gradients."""
    with _EmptyHoldsNan():
        out, tape = sample.forward(plan)
        return [out, *(sample.backward(plan, tape) if sample.key.with_backward else [])]


def _worst(found: Tensor, wanted: Tensor) -> Tensor:
    """A row that is short by chance is measured against the mean length."""
    lengths = torch.linalg.vector_norm(wanted, dim=1)
    distances = torch.linalg.vector_norm(found - wanted, dim=1)
    return (distances / (lengths.maximum(lengths.mean()) + 1e-6)).max()


class _EmptyHoldsNan(TorchFunctionMode):
    """Or a kernel that missed a store might find the last plan's right answer in its place."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else -1)
        return result
