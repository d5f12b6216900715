"""Fused kernels for context-guided dynamic routing between capsules."""

from capsroute.agreement import dynamic_routing, squash
from capsroute.attention import RoutingAttention
from capsroute.backends import available_backends
from capsroute.dispatch import calls_by_plan
from capsroute.functional import context_routing
from capsroute.layer import DynamicRouting
from capsroute.modules import ContextRouting
from capsroute.prepare import PreparedCapsules
from capsroute.version import __version__ as __version__

__all__ = [
    "ContextRouting",
    "DynamicRouting",
    "PreparedCapsules",
    "RoutingAttention",
    "available_backends",
    "calls_by_plan",
    "context_routing",
    "dynamic_routing",
    "squash",
]
