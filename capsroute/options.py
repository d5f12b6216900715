"""The operators' options, and the check of every argument."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKEND_NAMES = ("auto", "reference", "cpu", "triton", "cuda", "torch")
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
BETA_POWERS = {"mean": 1.0, "sqrt": 0.5, "none": 0.0}


class Weights(NamedTuple):
    vote_weight: Tensor  # [J, Dv, Du], or [N, J, Dv, Du]
    query_weight: Tensor  # [Du, Dm]
    gate_weight: Tensor  # [Dm, Dv]
    query_bias: Tensor | None = None  # [Du]
    gate_bias: Tensor | None = None  # [Dm]

    def to(self, dtype: torch.dtype) -> "Weights":
        return Weights(*[x if x is None or x.dtype == dtype else x.to(dtype) for x in self])  # type: ignore[arg-type]


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even when it changes nothing, `Tensor.to` costs a decoding step a few microseconds."""
    return x if x.dtype == dtype else x.to(dtype)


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


def check_shape(name: str, tensor: Any, axes: tuple[str, ...], **known: int) -> None:
    """Checks that `tensor` has the named axes, and that those in `known` have that size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")
    shape = tensor.shape
    if len(shape) != len(axes) or shape != tuple(map(known.get, axes, shape)):
        wanted = ", ".join(f"{axis}={known[axis]}" if axis in known else axis for axis in axes)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, other: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like {other}, got {tensor.device}")


def is_autocasting(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def result_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The dtype that `tensor` counts as: its own, or autocast's."""
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {tensor.dtype}")
    if tensor.dtype != torch.float64 and is_autocasting(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def check_like(
    name: str, tensor: Tensor, other: str, dtype: torch.dtype, device: torch.device
) -> None:
    check_device(name, tensor, other, device)
    if tensor.dtype != dtype and result_dtype(name, tensor) != dtype:
        raise TypeError(f"{name} must be {dtype}, like {other}, got {tensor.dtype}")


def check_mask(mask: Any, capsules: Tensor, name: str = "capsules", axis: str = "N") -> None:
    if mask is None:
        return
    check_shape("mask", mask, ("B", axis), B=capsules.shape[0], **{axis: capsules.shape[1]})
    check_device("mask", mask, name, capsules.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, True where present, got {mask.dtype}")


def check_call(context: Any, capsules: Any, weights: Weights, mask: Any) -> torch.dtype:
    """Checks the tensors of `context_routing`, and returns the result's dtype."""
    check_shape("context", context, ("B", "T", "Dm"))
    check_shape("capsules", capsules, ("B", "N", "Du"), B=context.shape[0])
    dtype = result_dtype("context", context)
    check_like("capsules", capsules, "context", dtype, context.device)
    check_mask(mask, capsules)

    sizes = {"Dm": context.shape[2], "N": capsules.shape[1], "Du": capsules.shape[2]}
    vote_weight = weights.vote_weight
    per_pair = isinstance(vote_weight, Tensor) and vote_weight.dim() == 4
    vote_axes = ("N", "J", "Dv", "Du") if per_pair else ("J", "Dv", "Du")
    check_shape("vote_weight", vote_weight, vote_axes, **sizes)
    sizes["Dv"] = vote_weight.shape[-2]
    check_shape("query_weight", weights.query_weight, ("Du", "Dm"), **sizes)
    check_shape("gate_weight", weights.gate_weight, ("Dm", "Dv"), **sizes)
    if weights.query_bias is not None:
        check_shape("query_bias", weights.query_bias, ("Du",), **sizes)
    if weights.gate_bias is not None:
        check_shape("gate_bias", weights.gate_bias, ("Dm",), **sizes)
    for name, weight in zip(Weights._fields, weights, strict=True):
        if weight is not None:
            check_like(name, weight, "context", dtype, context.device)

    for name, tensor, axes in (
        ("context", context, 1),
        ("capsules", capsules, 1),
        ("vote_weight", vote_weight, 3),
    ):
        if 0 in tensor.shape[-axes:]:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; only B, T and N may be 0")
    return dtype


def check_votes(votes: Any, extras: Extras) -> tuple[torch.dtype, int]:
    """Checks the tensors of `dynamic_routing`, and returns the result's dtype and J."""
    check_shape("votes", votes, ("B", "I", "J", "D"))
    dtype, J, logits = result_dtype("votes", votes), votes.shape[2], extras.initial_logits
    if 0 in votes.shape[2:]:
        raise ValueError(f"votes has shape {list(votes.shape)}; only B and I may be 0")
    if J == 1 and isinstance(logits, Tensor) and logits.dim() in (2, 3):
        J = max(logits.shape[-1], 1)
    check_extras(extras, "votes", votes, J, dtype)
    return dtype, J


def check_extras(extras: Extras, name: str, inputs: Tensor, J: int, dtype: torch.dtype) -> None:
    """Logits and weights may also be float32, in which the kernels keep them."""
    (logits, mask, output_mask, input_weights), (B, count) = extras, inputs.shape[:2]
    check_mask(mask, inputs, name, "I")
    if output_mask is not None:
        check_shape("output_mask", output_mask, ("B", "J"), B=B, J=J)
        check_device("output_mask", output_mask, name, inputs.device)
        if output_mask.dtype != torch.bool:
            raise TypeError(
                f"output_mask must be torch.bool, True where present, got {output_mask.dtype}"
            )
    is_for_each = isinstance(logits, Tensor) and logits.dim() > 2
    for label, x, axes in (
        ("initial_logits", logits, ("B", "I", "J") if is_for_each else ("I", "J")),
        ("input_weights", input_weights, ("B", "I")),
    ):
        if x is not None:
            check_shape(label, x, axes, B=B, I=count, J=J)
            check_like(
                label, x, name, x.dtype if x.dtype == torch.float32 else dtype, inputs.device
            )
