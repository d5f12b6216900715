"""Notices that prepared capsules no longer belong to a module's weights, without reading any."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

_alive: "weakref.WeakValueDictionary[int, Origin]" = weakref.WeakValueDictionary()


class Origin:
    """A module, with its settings and weights as they were at some time."""

    def __init__(self, module: nn.Module | None = None, settings: tuple = ()) -> None:
        self.module = weakref.ref(module) if module is not None else lambda: None
        self.settings, self.is_outdated = settings, False
        # The parameters are held so that no new one can get the id of one that it replaces.
        self.parameters = [] if module is None else list(module.parameters())
        self.versions = [] if module is None else _versions(module)
        _alive[id(self)] = self
        _watch_optimizers()

    def difference(self, module: nn.Module, settings: tuple) -> str | None:
        """Finishes the sentence "The capsules were prepared ...", if they do not fit any more."""
        if module is not self.module():
            return "by another module"
        if settings != self.settings:
            return "before the module's options changed"
        if self.is_outdated or _versions(module) != self.versions:
            return "before the module's weights changed"
        return None

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple:
        """What was saved belongs to no module."""
        return Origin, ()


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    """Inference tensors and fused optimizers count no versions, so the hooks below are needed.

    `Module.parameters` would take a tenth of a decoding step.
    """
    own = [p for p in module._parameters.values() if p is not None]
    found = [(id(p), 0 if p.is_inference() else getattr(p, "_version", 0)) for p in own]
    return sum([_versions(child) for child in module._modules.values() if child is not None], found)


def _origins() -> list[Origin]:
    return [origin for reference in _alive.valuerefs() if (origin := reference()) is not None]


def after_loading(module: nn.Module, _: Any) -> None:
    for origin in _origins():
        origin.is_outdated |= origin.module() is module


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not (origins := _origins()):
        return
    groups = optimizer.param_groups
    updated = {id(p) for group in groups for p in group["params"] if p.grad is not None}
    for origin in origins:
        if (module := origin.module()) is not None:
            origin.is_outdated |= not updated.isdisjoint(map(id, module.parameters()))


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
