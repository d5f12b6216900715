"""The check of every tensor that a call brings."""

from typing import Any

import torch
from torch import Tensor

from capsroute.dtypes import result_dtype
from capsroute.options import Extras, Weights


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


def check_like(
    name: str, tensor: Tensor, other: str, dtype: torch.dtype, device: torch.device
) -> None:
    check_device(name, tensor, other, device)
    if tensor.dtype != dtype and result_dtype(name, tensor) != dtype:
        raise TypeError(f"{name} must be {dtype}, like {other}, got {tensor.dtype}")


def read_mask(
    mask: Any, name: str, owner: str, device: torch.device, **sizes: int
) -> Tensor | None:
    """As bool. A float mask is refused, because one of zeros could mean "all" or "none"."""
    if mask is None:
        return None
    check_shape(name, mask, tuple(sizes), **sizes)
    check_device(name, mask, owner, device)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"{name} must be torch.bool or an integer tensor, True or 1 where present, "
            f"got {mask.dtype}"
        )
    return mask if mask.dtype == torch.bool else mask != 0


def read_capsule_mask(mask: Any, capsules: Tensor) -> Tensor | None:
    B, N = capsules.shape[:2]
    return read_mask(mask, "mask", "capsules", capsules.device, B=B, N=N)


def check_call(context: Any, capsules: Any, weights: Weights) -> torch.dtype:
    """Checks the tensors of `context_routing`, and returns the result's dtype."""
    check_shape("context", context, ("B", "T", "Dm"))
    check_shape("capsules", capsules, ("B", "N", "Du"), B=context.shape[0])
    dtype = result_dtype("context", context)
    check_like("capsules", capsules, "context", dtype, context.device)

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


def check_votes(votes: Any, logits: Any) -> tuple[torch.dtype, int]:
    """Checks the votes of `dynamic_routing`, and returns the result's dtype and J."""
    check_shape("votes", votes, ("B", "I", "J", "D"))
    dtype, J = result_dtype("votes", votes), votes.shape[2]
    if 0 in votes.shape[2:]:
        raise ValueError(f"votes has shape {list(votes.shape)}; only B and I may be 0")
    if J == 1 and isinstance(logits, Tensor) and logits.dim() in (2, 3):
        J = max(logits.shape[-1], 1)
    return dtype, J


def read_extras(extras: Extras, name: str, inputs: Tensor, J: int, dtype: torch.dtype) -> Extras:
    """Logits and weights may also be float32, in which the kernels keep them."""
    (logits, mask, output_mask, input_weights), (B, count) = extras, inputs.shape[:2]
    mask = read_mask(mask, "mask", name, inputs.device, B=B, I=count)
    output_mask = read_mask(output_mask, "output_mask", name, inputs.device, B=B, J=J)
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
    return Extras(logits, mask, output_mask, input_weights)
