"""Lets an eager call on a CPU skip the checks and choices that an earlier one like it has made.

They take longer than a small kernel, and follow from the call's signature alone: its options, and
its tensors' shapes, strides and dtypes. A call leaves a shortcut only if it came down to one run
of an operator on the very tensors that were given. No tensor is kept.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from capsroute.runtime import dispatch
from capsroute.runtime.backends import CPU
from capsroute.runtime.dispatch import Choice, shortcuts
from capsroute.runtime.tensors import needs_gradient
from capsroute.runtime.tracing import is_plainly_eager

MOST_SHORTCUTS = 4_096

# Of the call that is under way: each operator that has run, with its call, choice and result.
runs: ContextVar[list[tuple[Any, Any, Choice, Tensor]] | None] = ContextVar("runs", default=None)


def call_with_shortcut(function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
    if not is_plainly_eager():
        return function(*arguments, **options)
    items = *arguments, *options.values(), *options, len(options), torch.is_grad_enabled()
    key = function, _signer()(items)
    if shortcut := shortcuts.get(key):
        return shortcut(items)
    if key[1] is None or key in shortcuts:
        return function(*arguments, **options)
    seen: list[tuple[Any, Any, Choice, Tensor]] = []
    token = runs.set(seen)
    try:
        result = function(*arguments, **options)
    finally:
        runs.reset(token)
    tensors = [id(x) for x in items if isinstance(x, Tensor)]
    if len(set(tensors)) == len(tensors):  # Else it is not known which of two went where.
        if len(shortcuts) >= MOST_SHORTCUTS:
            shortcuts.clear()
        is_one_run = len(seen) == 1 and seen[0][3] is result
        shortcuts[key] = _shortcut(items, *seen[0][:3]) if is_one_run else None
    return result


@cache
def _signer() -> Callable[[tuple], bytes | None]:
    return (lambda _: None) if CPU.missing() else CPU.library.signature


def _shortcut(items: tuple, operator: Any, call: Any, choice: Choice) -> Callable | None:
    places = {id(x): n for n, x in enumerate(items) if isinstance(x, Tensor)}
    are_given = all(id(x) in places for x in call if isinstance(x, Tensor))
    if choice.backend != CPU.name or not are_given:
        return None
    constants = [None if isinstance(x, Tensor) else x for x in call]
    fields = itemgetter(*[places.get(id(x), len(items) + n) for n, x in enumerate(call)])
    make = type(call)._make
    if needs_gradient(*call.leaves):
        return lambda items: operator(make(fields((*items, *constants))), choice)
    plan, _ = dispatch.choose_plan(choice, call, "inference", None, False)

    def infer(items: tuple) -> Tensor:
        dispatch.counts[plan.name] += 1
        return plan.forward(make(fields((*items, *constants))), ())

    return infer
