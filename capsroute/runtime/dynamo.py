"""Hides a call on a CPU from Dynamo, which sees one op. The compiler behind it traces the call.

Dynamo guards on every function and setting that it meets, and tests the guards before each run.
For our checks and choices, that takes as long as a small call does.
"""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capsroute.runtime import dispatch
from capsroute.runtime.backends import CPU
from capsroute.runtime.tracing import Function, is_transformed, run_while_tracing

_functions: dict[str, Callable] = {}
_library = torch.library.Library("capsroute", "FRAGMENT")
_library.define("call(Tensor[] tensors, str text) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


def hidden(function: Function) -> Function:
    """Lets `record` take this function. Its arguments are tensors, numbers, text or None."""
    _functions[function.__name__] = function
    return function


def record(name: str, *arguments: Any, **options: Any) -> Any:
    """The function's result, or None if Dynamo must trace the function itself."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    tensors, values = [], []
    for x in (*arguments, *options.values()):
        if type(x) in (Tensor, nn.Parameter) and x.is_cpu:
            tensors.append(x)
            x = ...
        elif not (x is None or type(x) is str or (type(x) in _NUMBERS and has_static_value(x))):
            return None
        values.append(x)
    if is_transformed(tensors) or not (text := _describe(name, tuple(values), tuple(options))):
        return None
    results = _OP(tensors, text)
    return results[0] if len(results) == 1 else tuple(results)


@run_while_tracing
def _describe(name: str, values: tuple, names: tuple[str, ...]) -> str:
    """PyTorch finds a compiled graph again by this text, so it names all that shapes the trace."""
    # An older PyTorch would not tell the function that it is being compiled.
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
        return ""
    state = _digest(), CPU.missing() or CPU.kernels.name, dispatch.forced
    return json.dumps([name, [[] if x is ... else x for x in values], names, state])


@cache
def _digest() -> str:
    package = Path(__file__).parents[1]
    files = sorted([*package.rglob("*.py"), *package.glob("_native/cpu.*")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def _call(tensors: list[Tensor], text: str) -> list[Tensor]:
    (name, values, names, _), remaining = json.loads(text), iter(tensors)
    values = [next(remaining) if x == [] else x for x in values]
    count = len(values) - len(names)
    result = _functions[name](*values[:count], **dict(zip(names, values[count:], strict=True)))
    return [result] if isinstance(result, Tensor) else list(result)


_library.impl("call", _call, "CompositeImplicitAutograd")
_OP, _NUMBERS = torch.ops.capsroute.call.default, (bool, int, float)
