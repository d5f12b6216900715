"""Context-guided routing with its parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from capsroute import functional, origin, prepare, tracing
from capsroute.checks import check_like, check_shape, read_capsule_mask
from capsroute.dtypes import cast, result_dtype, without_autocast
from capsroute.linear import MeanLinear, XavierLinear
from capsroute.options import (
    BackendName,
    Options,
    Scale,
    SoftmaxOver,
    Weights,
    check_count,
    check_flag,
    check_number,
)
from capsroute.prepare import PreparedCapsules
from capsroute.reference import Iteration


class _Pair(NamedTuple):
    c: Tensor
    rho: Tensor


class Trace(_Pair):
    """What each iteration aggregated with, as [iterations, B, T, J, N]; 0 at masked capsules.

    It unpacks as `c, rho`. `weights` is alpha c + beta rho, by which the votes were summed.
    """

    weights: Tensor


class ContextRouting(nn.Module):
    """Gates each context vector by what it finds among its sample's capsules.

    A fresh module returns its context (unless `bias=False`), so it can join a trained model.

    Args:
        context_dim: the width of the context and of the result.
        capsule_dim: the width of the capsules.
        num_outputs: J. One linear layer fuses the J results.
        route_dim: if given, both inputs are projected to this width and routed there.
        bias: False leaves out every bias, as in the printed algorithm.
        fuse: False leaves out the fusing layer, so the result is [B, T, J, context_dim].
        dropout: `dropout_p` of `context_routing`, applied in training mode only.

    The other arguments are those of `context_routing`.

    Example:
        >>> routing = capsroute.ContextRouting(context_dim=256, capsule_dim=128)
        >>> words, picture = torch.randn(8, 16, 256), torch.randn(8, 196, 128)
        >>> torch.allclose(routing(words, picture), words)
        True
    """

    def __init__(
        self,
        context_dim: int,
        capsule_dim: int,
        num_outputs: int = 1,
        *,
        route_dim: int | None = None,
        bias: bool = True,
        fuse: bool = True,
        iterations: int = 3,
        softmax_over: SoftmaxOver = "inputs",
        scale: Scale = "mean",
        dropout: float = 0.0,
        eps: float = 1e-6,
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("context_dim", context_dim)
        check_count("capsule_dim", capsule_dim)
        check_count("num_outputs", num_outputs)
        if route_dim is not None:
            check_count("route_dim", route_dim)
        check_flag("fuse", fuse)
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
        self.fuse = MeanLinear(num_outputs * Dm, Dm, bias=bias, **factory) if fuse else None
        if route_dim is not None:
            self.context_in = XavierLinear(context_dim, route_dim, bias=False, **factory)
            self.capsule_in = XavierLinear(capsule_dim, route_dim, bias=False, **factory)
            self.context_out = XavierLinear(route_dim, context_dim, bias=False, **factory)
        self.register_load_state_dict_post_hook(origin.after_loading)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Makes the module fresh, with the layers inside it."""
        # Only `nn.init` is used, and on whole parameters: Hugging Face patches it to spare loaded
        # weights, and FSDP shards their first axis.
        bound = (6 / sum(self.query_weight.shape)) ** 0.5  # Xavier's, for each W_j
        nn.init.uniform_(self.vote_weight, -bound, bound)
        nn.init.xavier_uniform_(self.query_weight)
        if self.query_bias is None or self.gate_bias is None:
            nn.init.xavier_uniform_(self.gate_weight)
        else:
            nn.init.zeros_(self.gate_weight)
            nn.init.zeros_(self.query_bias)
            nn.init.ones_(self.gate_bias)
        for layer in self.modules():
            if isinstance(layer, MeanLinear | XavierLinear):
                layer.reset_parameters()

    def forward(
        self,
        context: Tensor,
        capsules: Tensor | PreparedCapsules,
        mask: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Any:
        """[B, T, context_dim], from a context of that shape and [B, N, capsule_dim] capsules.

        The result has the context's dtype, under autocast too. Over B prepared pictures the
        context may have k B rows, with k neighbouring rows for each picture. `return_couplings`
        adds the last c of `trace`, [B, T, J, N], which passes no gradient.
        """
        check_flag("return_couplings", return_couplings := tracing.read_flag(return_couplings))
        options = self._options()
        with tracing.quiet_jit():
            rows, prepared = self._read(context, capsules, mask, options)
            if rows.dtype == prepared._dtype:
                out = self._route(rows, prepared, options)
            else:  # Autocast would round the residual stream.
                with without_autocast(rows.device):
                    out = cast(self._route(rows.float(), prepared, options), rows.dtype)
            out = out if rows is context else out.reshape(*context.shape[:2], *out.shape[2:])
        if not return_couplings:
            return out
        with torch.no_grad():
            return out, cast(self.trace(context, capsules, mask).c[-1], out.dtype)

    def prepare(self, capsules: Tensor, mask: Tensor | None = None) -> PreparedCapsules:
        """Does once all that depends only on the pictures and the weights as they now are.

        Example:
            >>> routing = capsroute.ContextRouting(64, 32).eval()
            >>> prepared = routing.prepare(torch.randn(2, 49, 32))
            >>> routing(torch.randn(2 * 5, 1, 64), prepared).shape  # five beams for each picture
            torch.Size([10, 1, 64])
        """
        options = Options(
            self.iterations, self.softmax_over, self.scale, 0.0, self.eps, self.backend
        )
        with tracing.quiet_jit():
            capsules, mask = self._read_capsules(capsules, mask)
            dtype = result_dtype("capsules", capsules)
            now = None if tracing.is_traced() else origin.Origin(self, self._settings())
            return prepare.prepare(capsules, self._weights(), mask, options, dtype, origin=now)

    def trace(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None = None
    ) -> Trace:
        """Each iteration's `c` and `rho`, both [iterations, B, T, J, N], without dropout.

        Example:
            >>> routing = capsroute.ContextRouting(64, 32)
            >>> c, rho = routing.trace(torch.randn(2, 5, 64), torch.randn(2, 49, 32))
            >>> c.shape
            torch.Size([3, 2, 5, 1, 49])
        """
        c, rho, w = map(torch.stack, zip(*self._iterations(context, capsules, mask), strict=True))
        trace = Trace(c, rho)
        trace.weights = w
        return trace

    def chosen_backend(self) -> str:
        """The back end that a call would now take. On a GPU, the tuner may find a faster one."""
        (J, Dm, Du), W = self.vote_weight.shape, self.vote_weight
        dtype = result_dtype("vote_weight", W)
        return prepare.choose_backend(self._options(), W.device, dtype, (J, Dm, Du, 0))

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

    def _settings(self) -> tuple:
        return self.iterations, self.softmax_over, self.scale, self.dropout, self.eps, self.backend

    def _route(self, context: Tensor, prepared: PreparedCapsules, options: Options) -> Tensor:
        narrow = context if self.route_dim is None else self.context_in(context)
        m = functional.route_unrounded(narrow, prepared, options)
        if (fuse := self.fuse) is not None:
            m = fuse(m.flatten(2))
        elif self.route_dim is not None:
            context, narrow = context[:, :, None], narrow[:, :, None]
        return m if self.route_dim is None else context + self.context_out(m - narrow)

    def _iterations(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None
    ) -> list[Iteration]:
        options = Options(
            self.iterations, self.softmax_over, self.scale, 0.0, self.eps, "reference"
        )
        record: list[Iteration] = []
        with tracing.quiet_jit():
            rows, prepared = self._read(context, capsules, mask, options)
            with without_autocast(rows.device):
                wide = cast(rows, prepared._weights.gate_bias.dtype)
                narrow = wide if self.route_dim is None else self.context_in(wide)
                functional.route(narrow, prepared, options, record)
        if rows is context:
            return record
        B, T = context.shape[:2]
        return [Iteration(*[x.reshape(B, T, *x.shape[2:]) for x in parts]) for parts in record]

    def _read(
        self,
        context: Tensor,
        capsules: Tensor | PreparedCapsules,
        mask: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, PreparedCapsules]:
        """The context with one row for each picture, and the pictures as a back end takes them."""
        self._check_context(context)
        if not isinstance(capsules, PreparedCapsules):
            capsules, mask = self._read_capsules(capsules, mask, B=context.shape[0])
            dtype = result_dtype("capsules", capsules)
            return context, prepare.prepare(
                capsules, self._weights(), mask, options, dtype, context
            )

        self._check_prepared(context, capsules, mask)
        is_reference = options.backend == "reference"
        backend = "reference" if is_reference else prepare.rechoose(capsules, context)
        prepared = capsules if backend == capsules.backend else prepare.lay_out(capsules, backend)
        (rows, T, width), B = context.shape, prepared._capsules.shape[0]
        return context if rows == B else context.reshape(B, rows // B * T, width), prepared

    def _read_capsules(
        self, capsules: Tensor, mask: Tensor | None, **known: int
    ) -> tuple[Tensor, Tensor | None]:
        axes = ("B", "N", "capsule_dim")
        check_shape("capsules", capsules, axes, capsule_dim=self.capsule_dim, **known)
        self._check_like_weights("capsules", capsules)
        mask = read_capsule_mask(mask, capsules)
        if self.route_dim is None:
            return capsules, mask
        if mask is not None:  # A masked NaN would otherwise reach the projection's gradient.
            capsules = capsules.masked_fill(~mask[..., None], 0)
        return self.capsule_in(capsules), mask

    def _check_context(self, context: Tensor) -> None:
        check_shape("context", context, ("B", "T", "context_dim"), context_dim=self.context_dim)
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
        source = None if torch.compiler.is_compiling() else prepared._origin
        if source is not None and (cause := source.difference(self, self._settings())):
            raise ValueError(f"capsules were prepared {cause}; prepare them again")
        U = prepared._capsules
        check_like("context", context, "the prepared capsules", prepared._dtype, U.device)
        rows, B = context.shape[0], U.shape[0]
        if rows != B and (B == 0 or rows % B):
            raise ValueError(
                f"context must have B={B} rows, one for each prepared picture, or a multiple of "
                f"that, got {list(context.shape)}"
            )
