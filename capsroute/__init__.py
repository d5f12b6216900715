"""Fused kernels for context-guided dynamic routing between capsules."""

from capsroute.attention import RoutingAttention
from capsroute.backends import available_backends
from capsroute.functional import context_routing
from capsroute.modules import ContextRouting
from capsroute.prepare import PreparedCapsules

__all__ = [
    "ContextRouting",
    "PreparedCapsules",
    "RoutingAttention",
    "available_backends",
    "context_routing",
]
