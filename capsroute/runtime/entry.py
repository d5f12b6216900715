"""The way into a function: its options' checks, and how it appears in a graph.

Dynamo guards on every function and setting that it meets, and tests the guards before each run.
For our checks and choices, that takes as long as a small call does. So on a CPU it sees only the
op `capsroute::call`, and the compiler behind it traces the function.
"""

import hashlib
import json
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from capsroute.runtime import dispatch, fx
from capsroute.runtime.backends import BACKENDS, CPU
from capsroute.runtime.checks import Checks
from capsroute.runtime.shortcuts import call_with_shortcut
from capsroute.runtime.tracing import Function, may_be_transformed, run_while_tracing

_functions: dict[str, Callable] = {}
_library = torch.library.Library("capsroute", "FRAGMENT")
_library.define("call(Tensor[] tensors, str text) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


def entry_point(checks: Checks) -> Callable[[Function], Function]:
    """The checks are for the options that a call gives by name."""

    def decorate(function: Function) -> Function:
        name = function.__name__

        def checked(*arguments: Any, **options: Any) -> Any:
            for x in (*arguments[:2], *options.values()):
                if isinstance(x, Proxy):
                    return fx.record(wrapper, *arguments, **options)
            for option, value in options.items():
                if option in checks:
                    checks[option](option, value)
            return function(*arguments, **options)

        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not is_dynamo_compiling():
                return call_with_shortcut(checked, arguments, options)
            result = _record(name, arguments, options)
            return checked(*arguments, **options) if result is None else result

        # Dynamo keeps its graphs, and the sizes that it has seen, with the code of a function.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # type: ignore[attr-defined]
        _functions[name] = wrapper
        return cast(Function, wrapper)

    return decorate


def _record(name: str, arguments: tuple, options: dict[str, Any]) -> Any:
    """The function's result, or None if Dynamo must trace the function itself.

    Each global or built-in name here costs every run a guard.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    tensors, values = [], []
    for x in (*arguments, *options.values()):
        if isinstance(x, Tensor) and type(x).__name__ in ("Tensor", "Parameter") and x.is_cpu:
            tensors.append(x)
            x = ...
        elif not (
            x is None or isinstance(x, str) or (isinstance(x, (int, float)) and has_static_value(x))
        ):
            return None
        values.append(x)
    if not (text := _describe(name, (*values,), (*options,))):
        return None
    results = _OP(tensors, text)
    return (*results,) if results[1:] else results[0] if results else None


@run_while_tracing
def _describe(name: str, values: tuple, names: tuple[str, ...]) -> str:
    """PyTorch finds a compiled graph again by this text, so it names all that shapes the trace."""
    # An older PyTorch would not tell the function that it is being compiled.
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting() or may_be_transformed():
        return ""
    if any(x in BACKENDS and x != CPU.name for x in values):  # These follow the tuner's times.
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
    try:
        result = _functions[name](*values[:count], **dict(zip(names, values[count:], strict=True)))
    except (TypeError, ValueError):
        if not torch.compiler.is_compiling():
            raise
        return []  # Dynamo would wrap the error, unless it meets it in the function itself.
    return [result] if isinstance(result, Tensor) else list(result)


_library.impl("call", _call, "CompositeImplicitAutograd")
_OP = torch.ops.capsroute.call.default
