"""Fused kernels for dynamic routing between capsules, guided by a context or by agreement."""

import torch

from capsroute.agreement.conv import ConvRouting
from capsroute.agreement.functional import dynamic_routing, squash
from capsroute.agreement.module import DynamicRouting
from capsroute.context.adapters import Adapters, add_adapters
from capsroute.context.attention import RoutingAttention
from capsroute.context.functional import context_routing
from capsroute.context.hooked import Wanted as _Wanted
from capsroute.context.linear import Linear as _Linear
from capsroute.context.linear import MeanLinear as _MeanLinear
from capsroute.context.linear import XavierLinear as _XavierLinear
from capsroute.context.linear import ZeroLinear as _ZeroLinear
from capsroute.context.module import ContextRouting
from capsroute.context.module import Trace as _Trace
from capsroute.context.origin import Origin as _Origin
from capsroute.context.origin import after_loading as _after_loading
from capsroute.context.prepared import PreparedCapsules
from capsroute.runtime.backends import available_backends
from capsroute.runtime.dispatch import calls_by_plan

__version__ = "0.3.0"
__all__ = [
    "Adapters",
    "ContextRouting",
    "ConvRouting",
    "DynamicRouting",
    "PreparedCapsules",
    "RoutingAttention",
    "add_adapters",
    "available_backends",
    "calls_by_plan",
    "context_routing",
    "dynamic_routing",
    "squash",
]

# A pickle names these here, and not in their files, which may move.
_PICKLED = _Linear, _MeanLinear, _XavierLinear, _ZeroLinear, _Trace, _Wanted, _Origin
for _name in [*__all__, *(f"_{each.__name__}" for each in (*_PICKLED, _after_loading))]:
    globals()[_name].__module__, globals()[_name].__qualname__ = __name__, _name
# A saved program holds its example inputs, and these classes run no code of their own on loading.
torch.serialization.add_safe_globals([PreparedCapsules, _Origin])
