"""Fused kernels for context-guided dynamic routing between capsules."""

from capsroute.attention import RoutingAttention
from capsroute.backends import available_backends
from capsroute.functional import context_routing, dynamic_routing
from capsroute.modules import ContextRouting, DynamicRouting
from capsroute.prepare import PreparedCapsules

__all__ = [
    "ContextRouting",
    "DynamicRouting",
    "PreparedCapsules",
    "RoutingAttention",
    "available_backends",
    "context_routing",
    "dynamic_routing",
]
