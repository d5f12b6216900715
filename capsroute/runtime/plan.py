"""What an operator gives the runtime: its call, its request, and its plans."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from capsroute.runtime.backends import BACKENDS, Backend
from capsroute.runtime.tensors import cast

PADDED = "padded "  # before a layout's name: the same tape, with zeros after each vector


class Order(NamedTuple):
    """The order of a call's products."""

    folds: bool = False  # The weights are first multiplied with each other.
    makes_votes: bool = False  # They are applied to each capsule once, not to each iteration's sum.


class Fields(Protocol):
    """A named tuple."""

    def __iter__(self) -> Iterator[Any]: ...
    def _asdict(self) -> dict[str, Any]: ...
    def __hash__(self) -> int: ...


class Request(Fields, Protocol):
    """All that decides who runs a call. B, T or N is 0 where it is not known, as in a trace."""

    @property
    def operator(self) -> str: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def iterations(self) -> int: ...
    @property
    def is_empty(self) -> bool: ...
    def cheapest_order(self) -> Order: ...
    def rounded(self) -> Self:
        """Calls of about one size share their checks and their times."""


class Call(Fields, Protocol):
    """A plan's arguments: its leaves, which have gradients, the other tensors, and the options."""

    @property
    def leaves(self) -> tuple[Tensor, Tensor | None, *tuple[Tensor | None, ...]]: ...
    @property
    def out_shape(self) -> tuple[int, ...]: ...
    def request(self, dtype: torch.dtype | None = None) -> Request: ...
    def multiply_adds(self, order: Order) -> int: ...


class Refusal(NamedTuple):
    """Why a plan does not cover a call. The reason goes on from the back end's name."""

    error: type[Exception]
    reason: str
    limit: str | None = None  # the size that is too large, of which "auto" warns


C = TypeVar("C", bound=Call)
R = TypeVar("R", bound=Request)


def in_dtypes(call: C, dtypes: Sequence[torch.dtype]) -> C:
    """With its leaves in these."""
    for x, dtype in zip(call.leaves, dtypes, strict=True):
        if x is not None and x.dtype != dtype:
            pairs = zip_longest(call, dtypes)
            return type(call)(*[y if y is None or to is None else cast(y, to) for y, to in pairs])
    return call


class Plan(ABC, Generic[C, R]):
    """One way to run an operator. It checks nothing, draws no random numbers, knows no autograd."""

    dtypes: tuple[torch.dtype, ...] = torch.float32, torch.float16, torch.bfloat16
    max_iterations: float = 8
    can_be_default = False  # A GPU plan must first have been timed on a card.
    is_tried_first = False  # A first call times it beside the default: it needs no compiler.
    is_oracle = False  # The others are checked against it in float32, and it is the last resort.

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.name.partition(".")[0]]

    def takes(self, request: R) -> bool:
        """Whether it is for this form of the weights at all."""
        return True

    def unsupported(self, request: R) -> Refusal | None:
        if request.dtype not in self.dtypes:
            dtypes = ", ".join(map(str, self.dtypes))
            return Refusal(TypeError, f"takes {dtypes}, got {request.dtype}.")
        if (count := request.iterations) > self.max_iterations:
            reason = f"takes up to {self.max_iterations} iterations, got {count}. Use fewer."
            return Refusal(ValueError, reason, "iterations")
        return None

    def priority(self, request: R) -> float:
        """Of the plans that can be the default, the highest is."""
        return 1

    def can_beat(self, default: "Plan") -> bool:
        """If not, it is never timed against that default."""
        return True

    def compute_dtype(self, request: R) -> torch.dtype:
        """Of the tensors that it takes and returns."""
        return self.backend.compute_dtype(request.dtype)

    def order(self, request: R) -> Order:
        return request.cheapest_order()

    @abstractmethod
    def layout(self, request: R) -> str:
        """Names its tape. Any forward goes with any backward of the same layout."""

    def fits(self, request: R, layout: str | None) -> bool:
        """Whether it can fill and read a tape of that layout. A padded one takes it a copy."""
        return layout is None or self.layout(request) in (layout, layout.removeprefix(PADDED))

    @abstractmethod
    def new_tape(self, call: C) -> Sequence[Tensor]:
        """Room for what forward keeps for backward. Also called with fake tensors."""

    @abstractmethod
    def forward(self, call: C, tape: Sequence[Tensor]) -> Tensor:
        """Returns the result, which is not empty, and fills all of the tape if there is one."""

    @abstractmethod
    def backward(
        self, call: C, tape: Sequence[Tensor], d_out: Tensor, with_second: bool, /
    ) -> list[Tensor]:
        """The gradients, dense or expanded. The second is empty unless it is asked for."""


PLANS: dict[str, Sequence[Plan]] = {}  # Each operator enters its own.


def plans_for(request: Request) -> list[Plan]:
    return [plan for plan in PLANS[request.operator] if plan.takes(request)]
