"""The checks of options and tensors. Each error names the argument."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from capsroute.runtime.tracing import is_autocasting, read_flag

BackendName = Literal["auto", "reference", "cpu", "triton", "cuda", "torch"]
SoftmaxOver = Literal["inputs", "outputs"]
Checks = dict[str, Callable[[str, Any], None]]  # by the name of an option
DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_number(least: float, most: float, name: str, value: Any) -> None:
    if not isinstance(value, (float, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) <= most:
        wanted = f"{'positive, ' * (least > 0)}between {least:g} and {most:g}"
        raise ValueError(f"{name} must be {wanted}, got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool) and not isinstance(read_flag(value), bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(choices: tuple[str, ...], name: str, value: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


COMMON_CHECKS: Checks = {
    "iterations": check_count,
    "softmax_over": partial(check_choice, get_args(SoftmaxOver)),
    "backend": partial(check_choice, get_args(BackendName)),
}


class CheckedModule(nn.Module):
    """Checks an option when it is set, so that no call has to."""

    _checks: ClassVar[Checks]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, np.generic):  # torch.compile would take it for an array.
            value = value.item()
        if name in self._checks:
            self._checks[name](name, value)
        super().__setattr__(name, value)


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up that each parameter first costs."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def check_shape(name: str, x: Any, axes: str, *sizes: int | None) -> None:
    """`axes` has a name for each of the sizes, and None stands for any size."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")
    if len(shape := x.shape) == len(sizes):
        for axis, size in enumerate(sizes):
            if size is not None and shape[axis] != size:
                break
        else:
            return
    wanted = [a if n is None else f"{a}={n}" for a, n in zip(axes.split(), sizes, strict=True)]
    raise ValueError(f"{name} must have shape [{', '.join(wanted)}], got {list(shape)}")


def result_dtype(name: str, x: Tensor) -> torch.dtype:
    """The dtype that `x` counts as: its own, or autocast's."""
    if (dtype := x.dtype) not in DTYPES:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {dtype}")
    is_cast = dtype != torch.float64 and is_autocasting(x)
    return torch.get_autocast_dtype(x.device.type) if is_cast else dtype


def check_like(
    name: str, x: Tensor, other: str, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on {device}, like {other}, got {x.device}")
    if dtype is not None and x.dtype != dtype and result_dtype(name, x) != dtype:
        raise TypeError(f"{name} must be {dtype}, like {other}, got {x.dtype}")


def read_mask(name: str, mask: Any, owner: str, x: Tensor, axis: str, size: int) -> Tensor:
    """[B, size] as bool. A float mask is refused: one of zeros could mean "all" or "none"."""
    check_shape(name, mask, f"B {axis}", x.shape[0], size)
    check_like(name, mask, owner, x.device)
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"{name} must be torch.bool or an integer tensor, True or 1 where present, "
            f"got {mask.dtype}"
        )
    return mask if mask.dtype == torch.bool else mask != 0
