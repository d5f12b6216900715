"""Pruning, FSDP and offloading make a module's weights in hooks, which run only around a call.

So whatever reads the weights asks for its result through `forward`, in the place of a flag.
"""

import sys
from enum import Enum
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy


class Wanted(Enum):
    PREPARED = "the prepared capsules"
    ITERATIONS = "c, rho and w of each iteration"
    WEIGHTS = "the result, and the last w"


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or "forward" in vars(module)  # as accelerate sets it


def needs_call(module: nn.Module, capsules: Any) -> bool:
    """Not without hooks, nor from one of them, as that would call itself for ever."""
    if isinstance(capsules, Proxy):
        return True
    if not is_hooked(module) or torch.compiler.is_compiling():
        return is_hooked(module)
    frames = (
        frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == "_call_impl"
    )
    return all(frame.f_locals.get("self") is not module for frame in frames)


def check_at_hand(weight: Tensor, capsules: Any) -> None:
    """Refuses weights that only the hooks of a module further out can bring."""
    if not isinstance(capsules, Tensor):
        return
    if hasattr(weight, "device_mesh") and not hasattr(capsules, "device_mesh"):
        raise RuntimeError(
            "The module's weights are sharded, and FSDP gathers them only while the module that it "
            "was applied to is called. Make this call inside that module's forward, or apply "
            "fully_shard to the routing module as well."
        )
    if weight.is_meta and not capsules.is_meta:
        raise RuntimeError(
            "The module's weights are on the meta device. Load them, or if they are offloaded with "
            "a module further out, make this call inside that module's forward."
        )
