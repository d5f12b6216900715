"""Context-guided routing with its parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from capsroute import functional
from capsroute.definition import Trace
from capsroute.options import (
    Options,
    Weights,
    check_count,
    check_like,
    check_mask,
    check_number,
    check_shape,
    result_dtype,
)
from capsroute.prepare import PreparedCapsules


class ContextRouting(nn.Module):
    """Gates each context vector by what it finds among its sample's capsules.

    A fresh module returns its context (unless `bias=False`), so it can join a trained model.

    Args:
        context_dim: the width of the context and of the result.
        capsule_dim: the width of the capsules.
        num_outputs: J. One linear layer fuses the J results.
        route_dim: if given, both inputs are projected to this width and routed there.
        bias: False leaves out every bias, as in the printed algorithm.
        dropout: `dropout_p` of `context_routing`, applied in training mode only.

    The other arguments are those of `context_routing`.
    """

    def __init__(
        self,
        context_dim: int,
        capsule_dim: int,
        num_outputs: int = 1,
        *,
        route_dim: int | None = None,
        bias: bool = True,
        iterations: int = 3,
        softmax_over: str = "inputs",
        scale: str = "mean",
        dropout: float = 0.0,
        eps: float = 1e-6,
        backend: str = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("context_dim", context_dim)
        check_count("capsule_dim", capsule_dim)
        check_count("num_outputs", num_outputs)
        if route_dim is not None:
            check_count("route_dim", route_dim)
        check_number("dropout", dropout, most=1.0)
        Options(iterations, softmax_over, scale, dropout, eps, backend)
        self.context_dim, self.capsule_dim = context_dim, capsule_dim
        self.num_outputs, self.route_dim = num_outputs, route_dim
        self.iterations, self.softmax_over, self.scale = iterations, softmax_over, scale
        self.dropout, self.eps, self.backend = dropout, eps, backend

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        Dm, Du = route_dim or context_dim, route_dim or capsule_dim
        self.vote_weight = nn.Parameter(torch.empty(num_outputs, Dm, Du, **factory))
        self.query_weight = nn.Parameter(torch.empty(Du, Dm, **factory))
        self.gate_weight = nn.Parameter(torch.empty(Dm, Dm, **factory))
        self.query_bias = nn.Parameter(torch.empty(Du, **factory)) if bias else None
        self.gate_bias = nn.Parameter(torch.empty(Dm, **factory)) if bias else None
        self.fuse = nn.Linear(num_outputs * Dm, Dm, bias=bias, **factory)
        if route_dim is not None:
            self.context_in = nn.Linear(context_dim, route_dim, bias=False, **factory)
            self.capsule_in = nn.Linear(capsule_dim, route_dim, bias=False, **factory)
            self.context_out = nn.Linear(route_dim, context_dim, bias=False, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for matrix in (*self.vote_weight, self.query_weight):
            nn.init.xavier_uniform_(matrix)
        if self.query_bias is None or self.gate_bias is None:
            nn.init.xavier_uniform_(self.gate_weight)
        else:
            for zero in (self.gate_weight, self.query_bias, self.fuse.bias):
                zero.zero_()
            self.gate_bias.fill_(1)
        for block in self.fuse.weight.chunk(self.num_outputs, dim=1):
            block.zero_().diagonal().fill_(1 / self.num_outputs)
        if self.route_dim is not None:
            for projection in (self.context_in, self.capsule_in, self.context_out):
                nn.init.xavier_uniform_(projection.weight)

    def forward(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None = None
    ) -> Tensor:
        """[B, T, context_dim], from a context of that shape and [B, N, capsule_dim] capsules."""
        options = self._options()
        if isinstance(capsules, PreparedCapsules):
            self._check_prepared(context, capsules, mask)
            prepared = capsules
        else:
            self._check_context(context)
            prepared = self._prepare(capsules, mask, options, for_reuse=False, B=context.shape[0])
        if self.route_dim is None:
            return self.fuse(functional.route(context, prepared, options).flatten(2))
        narrow = self.context_in(context)
        m = self.fuse(functional.route(narrow, prepared, options).flatten(2))
        change = self.context_out(m - narrow)
        return context.to(change.dtype) + change

    def prepare(self, capsules: Tensor, mask: Tensor | None = None) -> PreparedCapsules:
        """Does once all that depends only on the pictures and the weights as they now are."""
        return self._prepare(capsules, mask, self._options(), for_reuse=True)

    def trace(self, context: Tensor, capsules: Tensor, mask: Tensor | None = None) -> Trace:
        """Each iteration's `c` and `rho`, both [iterations, B, T, J, N], without dropout."""
        self._check_context(context)
        capsules = self._read_capsules(capsules, mask, B=context.shape[0])
        if self.route_dim is not None:
            context = self.context_in(context)
        _, trace = functional.run_definition(
            context, capsules, self._weights(), mask, self._options()
        )
        return trace

    def extra_repr(self) -> str:
        names = "num_outputs route_dim iterations softmax_over scale dropout backend"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names.split())
        return f"{self.context_dim}, {self.capsule_dim}, {settings}"

    def _options(self) -> Options:
        dropout = self.dropout if self.training else 0.0
        return Options(
            self.iterations, self.softmax_over, self.scale, dropout, self.eps, self.backend
        )

    def _weights(self) -> Weights:
        return Weights(
            self.vote_weight, self.query_weight, self.gate_weight, self.query_bias, self.gate_bias
        )

    def _prepare(
        self, capsules: Tensor, mask: Tensor | None, options: Options, for_reuse: bool, **known: int
    ) -> PreparedCapsules:
        capsules = self._read_capsules(capsules, mask, **known)
        dtype = result_dtype("capsules", capsules)
        return functional.prepare(capsules, self._weights(), mask, options, dtype, for_reuse)

    def _read_capsules(self, capsules: Tensor, mask: Tensor | None, **known: int) -> Tensor:
        axes = ("B", "N", "capsule_dim")
        check_shape("capsules", capsules, axes, capsule_dim=self.capsule_dim, **known)
        self._check_like_weights("capsules", capsules)
        check_mask(mask, capsules)
        if self.route_dim is None:
            return capsules
        if mask is not None:  # A masked NaN would otherwise reach the projection's gradient.
            capsules = capsules.masked_fill(~mask[..., None], 0)
        return self.capsule_in(capsules)

    def _check_context(self, context: Tensor, **known: int) -> None:
        axes = ("B", "T", "context_dim")
        check_shape("context", context, axes, context_dim=self.context_dim, **known)
        self._check_like_weights("context", context)

    def _check_like_weights(self, name: str, tensor: Tensor) -> None:
        weight = self.query_weight
        dtype = result_dtype("query_weight", weight)
        check_like(name, tensor, "the module's weights", dtype, weight.device)

    def _check_prepared(
        self, context: Tensor, prepared: PreparedCapsules, mask: Tensor | None
    ) -> None:
        if mask is not None:
            raise ValueError("mask must be None with prepared capsules; give it to prepare()")
        capsules, gate_weight = prepared._capsules, prepared._weights.gate_weight
        self._check_context(context, B=capsules.shape[0])
        check_like("context", context, "the prepared capsules", prepared._dtype, capsules.device)
        fits = gate_weight.shape == self.vote_weight.shape
        if not fits or self.backend not in ("auto", prepared.backend):
            raise ValueError(
                f'capsules were prepared for back end "{prepared.backend}" and vote weights of '
                f"shape {list(gate_weight.shape)}, which are not this module's; prepare them again"
            )
