"""Launches a kernel of csrc/cpu: at once, or as an op of the graph that is being compiled.

The op's own kernel is C++, so a compiled graph runs none of our Python.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsroute.runtime.backends import CPU
from capsroute.runtime.tracing import ORDINARY

_library = torch.library.Library("capsroute", "FRAGMENT")
_library.define(
    "launch(str instruction_set, str kernel, str plan, Tensor[] inputs, Tensor(a!)[] results, "
    "float[] numbers) -> ()",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("capsroute::launch", lambda *_, **__: None, lib=_library)


def _register() -> bool:
    """False without the kernels, or where PyTorch's functions cannot be found by name."""
    try:
        find = ctypes.CDLL(torch._C.__file__).__getitem__
        CPU.library.register_op(lambda name: ctypes.cast(find(name), ctypes.c_void_p).value)
    except (ImportError, AttributeError, OSError):
        return False
    return True


HAS_OP = _register()


def new_floats(like: Tensor, *sizes: int) -> Tensor:
    """PyTorch parses sizes faster one by one than in a tuple, and a dtype only slowly."""
    if like.dtype == torch.float32:
        return like.new_empty(*sizes)
    return like.new_empty(*sizes, dtype=torch.float32)


def launch(
    kernel: str, arguments: Sequence[Any], results: Sequence[Tensor | None], plan: str = ""
) -> None:
    """Fills the results. The binding.h of each operator lists them, and the arguments.

    A graph's runs are counted under the name of any `plan`.
    """
    if type(arguments[0]) in ORDINARY or not torch.compiler.is_compiling():
        CPU.kernels.launch(kernel, (*arguments, *results))
        return
    inputs, outputs = ([x for x in each if isinstance(x, Tensor)] for each in (arguments, results))
    numbers = [1.0 if isinstance(x, Tensor) else float(x or 0) for x in (*arguments, *results)]
    torch.ops.capsroute.launch(CPU.kernels.name, kernel, plan, inputs, outputs, numbers)


def launch_backward(
    kernel: str, call: Any, tape: Sequence[Tensor], d_out: Tensor, with_second: bool,
    first_shape: Sequence[int] = (),
) -> list[Tensor]:  # fmt: skip
    """A plan's gradients. Each is like its leaf, unless the first is given another shape."""
    first, second, *others = call.leaves
    found: list[Tensor | None] = [first.new_empty(*first_shape or first.shape)]
    for x in second if with_second else None, *others:
        found.append(x if x is None else x.new_empty(*x.shape))
    launch(f"{kernel}_backward", (*call, d_out, *tape), found)
    none = first.new_empty(0)
    return [none if x is None else x for x in found]
