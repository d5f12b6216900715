"""Launches a kernel of csrc/cpu: at once, or as an op of the graph that is being compiled."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from capsroute.runtime import dispatch
from capsroute.runtime.backends import CPU
from capsroute.runtime.tracing import ORDINARY

_library = torch.library.Library("capsroute", "FRAGMENT")
_library.define(
    "launch(str text, Tensor[] inputs, Tensor(a!)[] results) -> ()",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)
_OP = torch.ops.capsroute.launch.default


def _replay(text: str, inputs: list[Tensor], results: list[Tensor]) -> None:
    kernel, plan, constants, in_order = _read(text)
    CPU.kernels.launch(kernel, in_order((*inputs, *results, *constants)))
    if plan:
        dispatch.counts[plan] += 1


@cache
def _read(text: str) -> tuple[str, str, list, Callable]:
    kernel, plan, numbers = text.split(";")
    constants, order = json.loads(numbers)
    return kernel, plan, constants, itemgetter(*order)


def _shortcut(*x: Any, **named: Any) -> None:
    """PyTorch's dispatcher takes longer than a small kernel, so only a tracer goes through it."""
    if named or type(x[2][0]) is not Tensor:
        return _dispatch(*x, **named)
    return _replay(*x)


# The name is private. Should PyTorch drop it, each call takes the dispatcher's way to `_replay`.
_dispatch, _OP._op = getattr(_OP, "_op", _OP), _shortcut
_library.impl("launch", _replay, "CPU")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("capsroute::launch", lambda *_, **__: None, lib=_library)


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
    items = *arguments, *results
    # The op has the tensors first, and its text has the constants. This puts them back in order.
    places = sorted(range(len(items)), key=lambda n: not isinstance(items[n], Tensor))
    order = [places.index(n) for n in range(len(items))]
    constants = [x if x is None else float(x) for x in items if not isinstance(x, Tensor)]
    inputs, outputs = ([x for x in each if isinstance(x, Tensor)] for each in (arguments, results))
    # The text has no quotes, which Inductor's C++ wrapper would not escape.
    _OP(f"{kernel};{plan};{json.dumps([constants, order])}", inputs, outputs)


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
