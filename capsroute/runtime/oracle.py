"""Whether a plan is right: its results on a random call, beside plain PyTorch's in float32."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Generic

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode

from capsroute.runtime.cache import Key
from capsroute.runtime.plan import C, Plan, plans_for

FEWEST = 16  # Of fewer numbers than these, a sum may well cancel.
# The relative L2 distance that is allowed to the worst sample's result, and to a gradient.
TOLERANCES = {
    torch.float32: (1e-4, 1e-3),
    torch.float16: (1e-2, 3e-2),
    torch.bfloat16: (3e-2, 1e-1),
}


class Sample(ABC, Generic[C]):
    """A random call with the shapes of another, and a gradient for its result.

    It is scaled so that every step shows in the result while 16 bits still hold it well. Its
    widths are the call's own, since the kernels are compiled for those. Only a few capsules become
    more: among few, a true gradient can be 0, and rounding all that is left.
    """

    gradient_std = 1.0

    def __init__(self, key: Key, like: C) -> None:
        self.key, self.device, self.dtype = key, key.request.device, key.request.dtype
        self.generator = torch.Generator(self.device).manual_seed(0)  # not the user's
        self.call = self.imitate(like)
        self.d_out = self.normal(*self.call.out_shape, std=self.gradient_std)

    @abstractmethod
    def imitate(self, like: C) -> C: ...

    @property
    @abstractmethod
    def capsules(self) -> Tensor: ...

    @abstractmethod
    def sort(self, results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Of the result and the gradients: those with a row for each sample, and the others."""

    def normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device=self.device)
        return x.normal_(mean, std, generator=self.generator)

    def directions(self, *shape: int) -> Tensor:
        return normalize(self.normal(*shape).float(), dim=-1).to(self.dtype)

    def mostly_true(self, like: Tensor | None, *shape: int) -> Tensor | None:
        """The last of each row is true."""
        if like is None:
            return None
        mask = self.normal(*shape) < 1.5
        mask[..., -1] = True
        return mask

    def forward(self, plan: Plan) -> tuple[Tensor, Sequence[Tensor]]:
        tape = plan.new_tape(self.call) if self.key.with_backward else ()
        return plan.forward(self.call, tape), tape

    def backward(self, plan: Plan, tape: Sequence[Tensor]) -> list[Tensor]:
        return plan.backward(self.call, tape, self.d_out, self.key.with_second)


SAMPLES: dict[str, type[Sample]] = {}  # Each operator enters its own.


class Oracle:
    def __init__(self, sample: Sample) -> None:
        self.sample, wide = sample, copy(sample)
        wide.call, wide.d_out = (
            sample.call._make(map(_in_float32, sample.call)),
            sample.d_out.float(),
        )
        self.wanted = _results(wide, next(p for p in plans_for(sample.key.request) if p.is_oracle))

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
        found, wanted = _results(self.sample, plan), self.wanted
        # A gradient may be the same few numbers over and over, and those may cancel by chance.
        B, *_, width = self.sample.call.out_shape
        numbers = B * min(width, self.sample.capsules.shape[-1])
        errors = [
            _worst(a, b) * min(1, min(numbers, b.numel()) / FEWEST)
            for a, b in zip(found, wanted, strict=True)
        ]
        return torch.stack(errors).tolist()

    def reads_last_capsule(self, plan: Plan) -> bool:
        """Among thousands, one capsule weighs less than a rounding. A NaN in it shows anyway."""
        before = (last := self.sample.capsules[-1, -1]).clone()
        last.fill_(torch.nan)
        try:
            return bool(self.sample.forward(plan)[0][-1].isnan().any())
        finally:
            last.copy_(before)


def _in_float32(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x


def _results(sample: Sample, plan: Plan) -> list[Tensor]:
    """The result and any gradients, each with a row for each sample, or else with one row."""
    with _EmptyHoldsNan():
        out, tape = sample.forward(plan)
        gradients = sample.backward(plan, tape) if sample.key.with_backward else []
    each, others = sample.sort([out, *gradients])
    return [x.flatten(1) for x in (*each, *(x[None] for x in others)) if x.numel()]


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
