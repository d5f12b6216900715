"""Notices that prepared capsules no longer belong to a module's weights, without reading any."""

import weakref
from functools import cache
from types import FunctionType, MethodType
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
        self.parameters = [] if module is None else _parameters(module)
        self.versions: list | None = [] if module is None else _versions(module)
        self.additions = [] if module is None else [(x, _state(x)) for x in _additions(module)]
        _alive[id(self)] = self
        _watch_optimizers()

    def difference(self, module: nn.Module, settings: tuple) -> str | None:
        """Finishes the sentence "The capsules were prepared ...", if they do not fit any more."""
        if module is not self.module():
            return "by another module"
        if settings != self.settings:
            return "before the module's options changed"
        if self.is_outdated or (self.versions is not None and _versions(module) != self.versions):
            return "before the module's weights changed"
        for reference, state in self.additions:
            if _state(reference) != state:
                return "before an addition to the module, such as a LoRA or a mask, was switched"
        return None

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple:
        """What was saved belongs to no module."""
        return Origin, ()


def _parameters(module: nn.Module) -> list[nn.Parameter]:
    """`Module.parameters` would take a tenth of a decoding step."""
    modules = [module]
    for each in modules:
        if each._modules:
            modules += [child for child in each._modules.values() if child is not None]
    return [p for each in modules for p in each._parameters.values() if p is not None]


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    """Inference tensors and fused optimizers count no versions, so the hooks below are needed."""
    return [
        (id(p), 0 if p.is_inference() else getattr(p, "_version", 0)) for p in _parameters(module)
    ]


def _additions(module: nn.Module) -> list[weakref.ref]:
    """What others have put between the parameters and the prepared capsules."""
    children = [module._modules.get(name) for name in ("capsule_in", "parametrizations")]
    found = [x for child in children if child is not None for x in child.modules()]
    return [weakref.ref(x) for x in (module, *found) if x._buffers or not _is_ours(x)]


def _is_ours(module: nn.Module) -> bool:
    return any(kind.__module__ == "capsroute" for kind in type(module).__mro__)


def _state(reference: weakref.ref) -> list:
    """Its buffers and its plain attributes, among which libraries keep their switches."""
    if (module := reference()) is None:
        return []
    plain = bool, int, float, str
    found: list = [id(x) for x in module._buffers.values()]
    for name, x in () if _is_ours(module) else vars(module).items():
        if isinstance(x, (FunctionType, MethodType)):
            found.append(x.__code__)
        elif name != "training":
            each = x.values() if type(x) is dict else x if type(x) is list else [x]
            found += [value for value in each if isinstance(value, plain)]
    return found


def after_call(prepared: Any) -> Any:
    """Offloaded weights are new tensors in each call, so their versions tell nothing."""
    origin = None if isinstance(prepared, torch.fx.Proxy) else prepared._origin
    module = origin and origin.module()
    if origin and module is not None and any(p.is_meta for p in module.parameters()):
        origin.versions, origin.parameters, origin.additions = None, [], []
    return prepared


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
