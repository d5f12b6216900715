"""What PyTorch is doing with a call: running it, tracing it or transforming it."""

import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

# These have no public names. Should PyTorch drop one, calls take a slower way that needs none.
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", None)
_is_any_autocast_on = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
_assert_async = getattr(torch, "_assert_async", None)
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", bool)  # PyTorch is removing TorchScript.
ORDINARY, _NO_CONTEXT = (Tensor, nn.Parameter), nullcontext()

Function = TypeVar("Function", bound=Callable[..., Any])
Mode = Literal[
    "eager",  # Ordinary tensors, and nothing wants to see what is called.
    "compiled",  # By the compiler behind Dynamo, which follows our Python down to each kernel.
    "observed",  # By Dynamo, torch.export, a dispatch mode or a tensor's subclass.
    "transformed",  # By torch.func, forward-mode AD or DTensor, for which our ops have no rules.
    "scripted",  # By TorchScript, which is made to run without Python and so without the kernels.
    "onnx",
]


def mode_of(tensors: Sequence[Tensor | None]) -> Mode:
    is_compiling, is_scripted = torch.compiler.is_compiling(), _is_jit_tracing()
    # Asking `torch.onnx` would import it.
    if (
        (is_compiling or is_scripted)
        and "torch.onnx" in sys.modules
        and torch.onnx.is_in_onnx_export()
    ):
        return "onnx"
    if (_is_in_torch_func is not None and _is_in_torch_func()) or (
        getattr(forward_ad, "_current_level", 0) >= 0
        and any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    ):
        return "transformed"
    if is_scripted or _is_in_torch_func is None:
        return "scripted"
    for x in tensors:
        if x is not None and (type(x) not in ORDINARY or (not is_compiling and x.is_neg())):
            if any(type(y).__name__ == "DTensor" for y in tensors):
                return "transformed"
            is_hidden = is_compiling and not is_dynamo_compiling() and not is_exporting()
            return "compiled" if is_hidden else "observed"
    is_observed = (
        is_compiling or _count_dispatch_modes() or torch.overrides.has_torch_function((None,))
    )
    return "observed" if is_observed else "eager"


def may_be_transformed() -> bool:
    is_dual = getattr(forward_ad, "_current_level", 0) >= 0
    return is_dual or _is_in_torch_func is None or _is_in_torch_func()


def is_plainly_eager() -> bool:
    """Whether ordinary tensors would make the mode "eager", and autocast is off."""
    return not (
        torch.compiler.is_compiling() or _is_jit_tracing() or may_be_transformed()
        or _count_dispatch_modes() or torch.overrides.has_torch_function((None,))
        or _is_any_autocast_on()
    )  # fmt: skip


def is_plain_backward(d_out: Tensor, mode: Mode) -> bool:
    """Whether a kernel may read this gradient, after a forward in that mode.

    Of the gradients that autograd hands out, a batch has no data, nor have the zeros of `sgn`.
    """
    if mode == "compiled" or torch.is_grad_enabled():
        return mode == "compiled"
    try:
        return mode_of((d_out,)) == "eager" and d_out.data_ptr() > 0
    except RuntimeError:
        return False


def run_while_tracing(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which would import Dynamo and so take seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo would answer True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_traced() -> bool:
    return torch.compiler.is_compiling() or bool(_is_jit_tracing())


def is_static(size: int) -> bool:
    """If not, what is traced now will be run for other values of it too."""
    if not torch.compiler.is_compiling():
        return isinstance(size, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)  # To Dynamo, a dynamic size is an int too.


def is_autocasting(x: Tensor) -> bool:
    # PyTorch's quick answer for all devices leaves out some, such as MPS.
    if (x.is_cpu or x.is_cuda) and not _is_any_autocast_on():
        return False
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else _NO_CONTEXT


def quiet_jit() -> AbstractContextManager[Any]:
    """torch.jit.trace warns of each size that is compared, but we compare them only to check."""
    if not _is_jit_tracing():
        return _NO_CONTEXT
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)


def read_flag(value: Any) -> Any:
    """The older ONNX exporter passes every default of `forward` by position, a flag as a tensor."""
    return bool(value) if isinstance(value, Tensor) and _is_jit_tracing() else value


def check_all(condition: Tensor, message: str) -> None:
    """Raises ValueError; or later a RuntimeError, where reading would stall a GPU or a trace."""
    if _assert_async is not None and (condition.is_cuda or torch.compiler.is_compiling()):
        _assert_async(condition.all(), message)
    elif not (condition.is_meta or torch.compiler.is_compiling() or condition.all()):
        raise ValueError(message)
