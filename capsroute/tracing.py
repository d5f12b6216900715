"""What PyTorch is doing with a call: running it, tracing it or transforming it."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

# These have no public names. Should PyTorch drop one, calls take a slower way that needs none.
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_in_torch_func = getattr(torch._C, "_are_functorch_transforms_active", None)
_assert_async = getattr(torch, "_assert_async", None)
# PyTorch is removing TorchScript, and `torch.jit.trace` has gone already.
_is_jit_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)


def is_traced() -> bool:
    """If so, what is done now will be done for other values of B, T and N too."""
    return torch.compiler.is_compiling() or _is_jit_tracing()


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and no tracer or mode wants to see what is called."""
    if is_traced() or _count_dispatch_modes():
        return False
    for x in tensors:
        if x is not None and (type(x) not in (Tensor, nn.Parameter) or x.is_neg()):
            return False
    return not torch.overrides.has_torch_function_unary(tensors[0])


def is_transformed(*tensors: Tensor | None) -> bool:
    """In torch.func or forward-mode AD, where a custom operator fails or drops the tangent."""
    if _is_in_torch_func is not None and _is_in_torch_func():
        return True
    return any(x is not None and unpack_dual(x).tangent is not None for x in tensors)


def is_exporting_to_onnx() -> bool:
    """Asking `torch.onnx` would import it."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def prefers_plain_pytorch() -> bool:
    """TorchScript is made to run without Python, and so without the kernels."""
    return _is_jit_tracing() or _is_in_torch_func is None


def quiet_jit() -> AbstractContextManager[Any]:
    """torch.jit.trace warns of each size that is compared, but we compare them only to check."""
    if not _is_jit_tracing():
        return nullcontext()
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)


def read_flag(value: Any) -> Any:
    """The older ONNX exporter passes every default of `forward` by position, a flag as a tensor."""
    if not (isinstance(value, Tensor) and _is_jit_tracing()):
        return value
    with quiet_jit():
        return bool(value)


def check_all(condition: Tensor, message: str) -> None:
    """Raises ValueError; or later a RuntimeError, where reading would stall a GPU or a trace."""
    if _assert_async is not None and (condition.is_cuda or torch.compiler.is_compiling()):
        _assert_async(condition.all(), message)
    elif not (condition.is_meta or torch.compiler.is_compiling() or condition.all()):
        raise ValueError(message)
