"""What a fused back end is. It checks nothing, draws no random numbers and knows no autograd."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Call(NamedTuple):
    """One call, with folded weights. The first seven tensors have gradients, in this order."""

    context: Tensor  # [B, T, Dm]
    capsules: Tensor  # [B, N, Du]
    query_weight: Tensor  # [Du, Dm]
    query_bias: Tensor  # [Du]
    gate_weight: Tensor  # [J, Dm, Du]
    gate_bias: Tensor  # [Dm]
    gram_weight: Tensor  # [J, Du, Du]
    mask: Tensor | None  # [B, N]
    statistics: Tensor | None  # [B, N, 2]; backward accounts for them as functions of the capsules
    keep: Tensor | None  # [iterations, B, T, J, Dm]
    iterations: int
    softmax_over_outputs: bool
    alpha_power: float
    beta_power: float
    keep_scale: float
    eps: float

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, T, N, J, Dm and Du."""
        (B, T, Dm), (_, N, Du) = self.context.shape, self.capsules.shape
        return B, T, N, self.gate_weight.shape[0], Dm, Du

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, T, _, J, Dm, _ = self.sizes
        return B, T, J, Dm


DIFFERENTIABLE = 7


class AgreementCall(NamedTuple):
    """One call of routing by agreement. The first two tensors have gradients."""

    votes: Tensor  # [B, I, J, D]
    initial_logits: Tensor  # [I, J], float32
    mask: Tensor | None  # [B, I]
    iterations: int
    softmax_over_outputs: bool
    detach: bool
    squash_output: bool

    @property
    def out_shape(self) -> tuple[int, ...]:
        B, _, J, D = self.votes.shape
        return B, J, D


class AgreementKernels(Protocol):
    """A back end's routing by agreement. Its methods are as `Backend`'s."""

    def new_tape(self, call: AgreementCall) -> list[Tensor]: ...

    def forward(self, call: AgreementCall, tape: list[Tensor]) -> Tensor: ...

    def backward(
        self, call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]: ...


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


class Backend(ABC):
    name: str
    device_type: str  # where "auto" may choose it
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    couples_outputs = True  # whether it takes a softmax over several outputs
    agreement: AgreementKernels | None = None

    @abstractmethod
    def missing(self, device: torch.device | None = None) -> str | None:
        """Why it cannot run in this process, or on that device of its type, and the remedy."""

    @abstractmethod
    def describe(self) -> str:
        """The instruction set or card that it runs on."""

    def accepts(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def doubt(
        self, device: torch.device, dtype: torch.dtype, by_agreement: bool = False
    ) -> str | None:
        """Why its results on this device are not to be trusted."""
        return None

    def is_unchecked(
        self, device: torch.device, dtype: torch.dtype, by_agreement: bool = False
    ) -> bool:
        """Whether `doubt` has no answer yet, and cannot find one now."""
        return False

    @abstractmethod
    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensors that it takes and returns, for a result in `dtype`."""

    @abstractmethod
    def new_tape(self, call: Call) -> list[Tensor]:
        """Room for what forward keeps for backward. Also called with fake tensors."""

    @abstractmethod
    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        """Returns m as [B, T, J, Dm], and fills all of the tape if there is one. B T > 0."""

    @abstractmethod
    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        """The seven gradients, contiguous. The capsules' is empty unless it is asked for."""
