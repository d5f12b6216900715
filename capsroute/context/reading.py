"""One `with adapters.reading(...)` block, and how a recomputed pass finds its own again.

Autograd numbers its nodes in the order in which they are made. A checkpointed pass is recomputed
on behalf of one of its own nodes, so that node's number tells in which block the pass ran.
"""

import math
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from capsroute.context.prepared import PreparedCapsules

# A block is held by what its checkpoints hold, and so lives just as long as their graph.
_checkpointed: "weakref.WeakSet[Reading]" = weakref.WeakSet()
_held: "weakref.WeakKeyDictionary[Any, dict[int, Reading]]" = weakref.WeakKeyDictionary()


class Reading:
    def __init__(self, owner: object, capsules: Tensor, mask: Tensor | None) -> None:
        self.owner, self.capsules, self.mask = owner, capsules, mask
        self.prepared: dict[int, PreparedCapsules] = {}
        self.backward, self.thread, self.around = -1, 0, None
        self.first, self.end, self.versions = 0, math.inf, [0]

    def open(self, outer: "Reading | None") -> None:
        self.backward, self.thread, self.around = _backward(), threading.get_ident(), _checkpoint()
        self.first, self.versions = torch.autograd._get_sequence_nr(), self._versions()
        if outer is not None and outer.thread != self.thread and self.backward < 0:
            raise RuntimeError("Another thread is reading with these adapters. Take turns.")

    def close(self) -> None:
        self.end, self.around, self.prepared = torch.autograd._get_sequence_nr(), None, {}

    def keep_for_recomputation(self, out: Tensor) -> None:
        """A checkpoint around the whole block needs nothing, as it will open the block again."""
        if self.end == math.inf and (holder := _checkpoint()) not in (None, self.around):
            _checkpointed.add(self)
            with suppress(TypeError):  # a hook that takes no weak reference, so no checkpoint's
                _held.setdefault(holder, {})[id(self.owner)] = self
            if out.grad_fn is not None:  # The holder may be a hook that serves many passes.
                out.grad_fn.metadata[id(self.owner)] = self  # type: ignore[index]

    def _versions(self) -> list[int]:
        given = self.capsules, self.mask
        return [x._version for x in given if x is not None and not x.is_inference()]


def current(owner: object, innermost: Reading | None) -> Reading | None:
    """The block that a pass belongs to. `innermost` is the one that is open now."""
    if (backward := _backward()) == (-1 if innermost is None else innermost.backward):
        return innermost
    node = _outermost_function() or torch._C._current_autograd_node()
    if node is None or backward < 0:
        return None
    number = node._sequence_nr()
    found = [x for x in _checkpointed if x.owner is owner and x.first <= number < x.end]
    if len({x.thread for x in found}) > 1:
        raise RuntimeError("Checkpointed passes that await their backward must share a thread.")
    reading = max(found, key=lambda x: (x.first, -x.end), default=None)
    if reading is not None and reading.versions != reading._versions():
        raise RuntimeError("The capsules or their mask were changed in place before backward.")
    return reading


def may_be_recomputed() -> bool:
    return _backward() >= 0 or _checkpoint() is not None


def __getattr__(name: str) -> bool:
    """The same as an attribute, which a compiled graph checks again before each of its runs."""
    if name != "is_graph_recomputed":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return torch.compiler.disable(may_be_recomputed)()


def _backward() -> int:
    """The number of the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def _checkpoint() -> Any:
    """The node of a reentrant checkpoint around this call, or the hook of any other."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return _outermost_function()  # PyTorch turns that off in an autograd function.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def _outermost_function() -> Any:
    """The `ctx` of the first autograd function on the stack."""
    found, frame = None, sys._getframe().f_back
    while frame is not None:
        if (code := frame.f_code).co_name in ("forward", "backward") and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            found = first if isinstance(first, BackwardCFunction) else found
        frame = frame.f_back
    return found
