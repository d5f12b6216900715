"""Back ends and their plans. A plan checks nothing, draws no random numbers, knows no autograd."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.backends.calls import CONTEXT, UNFOLDED, Request

PADDED = "padded "  # before a layout's name: the same tape, with zeros after each vector


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


class Backend(ABC):
    """A library of kernels, which a user can name."""

    name: str
    device_type: str  # where "auto" may choose it
    plans: Sequence["Plan"]
    takes_unfolded_weights = False

    @abstractmethod
    def missing(self, device: torch.device | None = None) -> str | None:
        """Why it cannot run in this process, or on that device of its type, and the remedy."""

    @abstractmethod
    def describe(self) -> str:
        """The instruction set or card that it runs on."""

    def accepts(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensors that its plans take and return, for a result in `dtype`."""
        return dtype

    def capsule_dtype(self, dtype: torch.dtype, given: torch.dtype | None) -> torch.dtype:
        """The same for a picture's capsules. `given` is their dtype, if a cast would cost time."""
        return self.compute_dtype(dtype)


class Refusal(NamedTuple):
    """Why a plan does not cover a call. The reason goes on from the back end's name."""

    error: type[Exception]
    reason: str
    limit: str | None = None  # the size that is too large, of which "auto" warns


class Plan(ABC):
    """One way to run an operator, forward and backward."""

    operator = CONTEXT
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    max_width: float = 1_024
    max_outputs: float = 8
    max_iterations: float = 8
    # Only a plan that a card has run can be a default. Any other must win in `capsroute tune`.
    can_be_default = False
    is_tried_first = False  # A first call times it: a card has run it, and it needs no compiler.
    is_oracle = False  # The others are checked against it in float32, and it is the last resort.

    def __init__(self, backend: Backend, variant: str = "") -> None:
        self.backend, self.name = backend, f"{backend.name}.{variant}".rstrip(".")

    def unsupported(self, request: Request) -> Refusal | None:
        if request.dtype not in self.dtypes:
            dtypes = ", ".join(map(str, self.dtypes))
            return Refusal(TypeError, f"takes {dtypes}, got {request.dtype}.")
        is_too_wide, has_too_many = request.width > self.max_width, self.max_outputs < request.J
        if self.operator not in (CONTEXT, UNFOLDED) and (is_too_wide or has_too_many):
            reason = (
                f"takes J up to {self.max_outputs} and widths up to {self.max_width}, "
                f"got {request.J} and {request.width}. Use smaller ones."
            )
            return Refusal(ValueError, reason, "votes")
        if is_too_wide:
            reason = (
                f"takes a context and capsules up to {self.max_width} wide, got {request.width}. "
                "Project them first, as ContextRouting(..., route_dim=256) does."
            )
            return Refusal(ValueError, reason, "width")
        if has_too_many:
            reason = (
                f"takes up to {self.max_outputs} output capsules (vote_weight's J, or "
                f"num_outputs), got {request.J}. Use fewer."
            )
            return Refusal(ValueError, reason, "outputs")
        if request.iterations > self.max_iterations:
            reason = (
                f"takes up to {self.max_iterations} iterations, got {request.iterations}. "
                "Use fewer."
            )
            return Refusal(ValueError, reason, "iterations")
        return None

    def priority(self, request: Request) -> int:
        """Of the plans that can be the default, the highest is."""
        return 1

    def can_beat(self, default: "Plan") -> bool:
        """If not, it is never timed against that default."""
        return True

    def layout(self, request: Request) -> str:
        """Names its tape. Any forward goes with any backward of the same layout."""
        return self.backend.name

    def fits(self, request: Request, layout: str | None) -> bool:
        """Whether it can fill and read a tape of that layout. A padded one takes it a copy."""
        return layout is None or self.layout(request) in (layout, layout.removeprefix(PADDED))

    @abstractmethod
    def new_tape(self, call: Any) -> list[Tensor]:
        """Room for what forward keeps for backward. Also called with fake tensors."""

    @abstractmethod
    def forward(self, call: Any, tape: list[Tensor]) -> Tensor:
        """Returns the result, which is not empty, and fills all of the tape if there is one."""

    @abstractmethod
    def backward(
        self, call: Any, tape: list[Tensor], d_out: Tensor, with_second: bool, /
    ) -> list[Tensor]:
        """The gradients, contiguous. The second is empty unless it is asked for."""
