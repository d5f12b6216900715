"""`torch.fx.symbolic_trace` cannot follow checks of sizes, so a call becomes one node."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Proxy


def record(target: Callable, *arguments: Any, **options: Any) -> Any:
    """The node for a call of this module or public function. Some argument is a `Proxy`."""
    tracer: Any = next(x for x in (*arguments, *options.values()) if isinstance(x, Proxy)).tracer
    if not isinstance(target, nn.Module):
        return tracer.create_proxy("call_function", target, arguments, options)
    if target is tracer.root:  # A graph can only call a module inside its root.
        tracer.root = nn.ModuleDict({"routing": target})
        return tracer.create_proxy("call_module", "routing", arguments, options)
    if target._forward_hooks or target._forward_pre_hooks:
        raise RuntimeError(
            f"This {type(target).__name__} has forward hooks, which its graph would apply twice. "
            "Trace it with a torch.fx.Tracer whose is_leaf_module is True for it."
        )
    return tracer.create_proxy("call_module", tracer.path_of_module(target), arguments, options)
