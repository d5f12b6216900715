"""The operators' options, which check themselves."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

BackendName = Literal["auto", "reference", "cpu", "triton", "cuda", "torch"]
SoftmaxOver = Literal["inputs", "outputs"]
Scale = Literal["mean", "sqrt", "none"]

BACKEND_NAMES: tuple[str, ...] = get_args(BackendName)
BETA_POWERS = {"mean": 1.0, "sqrt": 0.5, "none": 0.0}


class Weights(NamedTuple):
    vote_weight: Tensor  # [J, Dv, Du], or [N, J, Dv, Du]
    query_weight: Tensor  # [Du, Dm]
    gate_weight: Tensor  # [Dm, Dv]
    query_bias: Tensor | None = None  # [Du]
    gate_bias: Tensor | None = None  # [Dm]

    def to(self, dtype: torch.dtype) -> "Weights":
        return Weights(*[x if x is None or x.dtype == dtype else x.to(dtype) for x in self])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Options:
    iterations: int = 3
    softmax_over: str = "inputs"
    scale: str = "mean"
    dropout_p: float = 0.0
    eps: float = 1e-6
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations)
        check_choice("softmax_over", self.softmax_over, ("inputs", "outputs"))
        check_choice("scale", self.scale, tuple(BETA_POWERS))
        check_number("dropout_p", self.dropout_p, most=1.0)
        check_number("eps", self.eps, most=1e30)
        check_choice("backend", self.backend, BACKEND_NAMES)

    @property
    def alpha_power(self) -> float:
        """alpha = n^-alpha_power"""
        return 1.0 if self.softmax_over == "outputs" and self.scale != "none" else 0.0

    @property
    def beta_power(self) -> float:
        """beta = n^-beta_power"""
        return BETA_POWERS[self.scale]

    def gamma(self, vote_width: int) -> float:
        return 1.0 if self.scale == "none" else vote_width**-0.5

    @property
    def keep_p(self) -> float:
        """The share of m that survives one iteration's dropout."""
        return (1.0 - self.dropout_p) ** (1.0 / self.iterations)

    @property
    def keep_scale(self) -> float:
        return 1.0 / self.keep_p if self.dropout_p < 1 else 0.0

    def for_kernels(self) -> tuple[int, bool, float, float, float, float]:
        """The last fields of a back end's `Call`."""
        powers = self.alpha_power, self.beta_power
        return self.iterations, self.softmax_over == "outputs", *powers, self.keep_scale, self.eps


@dataclass(frozen=True)
class AgreementOptions:
    iterations: int = 3
    softmax_over: str = "outputs"
    detach: bool = False
    squash_output: bool = True
    squash_constant: float = 1.0
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_count("iterations", self.iterations)
        check_choice("softmax_over", self.softmax_over, ("inputs", "outputs"))
        check_choice("backend", self.backend, BACKEND_NAMES)
        check_flag("detach", self.detach)
        check_flag("squash_output", self.squash_output)
        check_squash_constant("squash_constant", self.squash_constant)

    def for_kernels(self) -> tuple[int, bool, bool, bool, float]:
        """The last fields of a back end's `AgreementCall`."""
        flags = self.softmax_over == "outputs", self.detach, self.squash_output
        return self.iterations, *flags, float(self.squash_constant)


class Extras(NamedTuple):
    """What a call of routing by agreement may bring besides its votes or capsules."""

    initial_logits: Tensor | None = None  # [I, J] or [B, I, J]
    mask: Tensor | None = None  # [B, I]
    output_mask: Tensor | None = None  # [B, J]
    input_weights: Tensor | None = None  # [B, I]


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, int | torch.SymInt | Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")


def check_number(name: str, value: Any, most: float) -> None:
    if not isinstance(value, float | Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be between 0 and {most:g}, got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_squash_constant(name: str, value: Any) -> None:
    if not isinstance(value, float | Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 1e-30 <= float(value) <= 1e30:  # At 0, squash(0) would be 0 / 0.
        raise ValueError(f"{name} must be positive, between 1e-30 and 1e30, got {value}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
