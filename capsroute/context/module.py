"""`ContextRouting`: context-guided routing with its parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.functional import pad

from capsroute.context import origin
from capsroute.context.call import Call, Request
from capsroute.context.functional import CHECKS, Scale, make_call, route, route_fields, with_dropout
from capsroute.context.hooked import Wanted, check_at_hand, is_hooked, needs_call
from capsroute.context.linear import Linear, MeanLinear, XavierLinear, ZeroLinear, zero_last_columns
from capsroute.context.prepared import PreparedCapsules, prepare
from capsroute.context.reference import Iteration
from capsroute.runtime import checks, dispatch, fx, tracing
from capsroute.runtime.checks import BackendName, SoftmaxOver, check_like, check_shape, result_dtype
from capsroute.runtime.tensors import at_least_float32, cast, zero_absent

WEIGHT_NAMES = "vote_weight", "query_weight", "gate_weight", "query_bias", "gate_bias"
WEIGHTS = "the module's weights"


class _Pair(NamedTuple):
    c: Tensor
    rho: Tensor


class Trace(_Pair):
    """What each iteration aggregated with, as [iterations, B, T, J, N]; 0 at masked capsules.

    It unpacks as `c, rho`. `weights` is alpha c + beta rho, by which the votes were summed.
    """

    weights: Tensor


class ContextRouting(checks.CheckedModule):
    """Changes each context vector by what it finds among its sample's capsules.

    A fresh module returns its context, so it can join a trained model. With `bias=False`, that
    holds only for the read-out.

    Args:
        context_dim: the width of the context and of the result.
        capsule_dim: the width of the capsules.
        num_outputs: J. One linear layer fuses the J results.
        readout_dim: if given, so many ones are routed beside the context, and a linear map of their
            change is added to it. That learns much better than the default, which can only
            multiply the context by gates.
        route_dim: if given, both inputs are projected to this width and routed there.
        bias: False leaves out every bias, as in the printed algorithm.
        fuse: False leaves out the fusing layer, so the result is [B, T, J, context_dim].
        dropout: `dropout_p` of `context_routing`, applied in training mode only.

    The other arguments are those of `context_routing`.

    Example:
        >>> routing = capsroute.ContextRouting(context_dim=256, capsule_dim=128, readout_dim=64)
        >>> words, regions = torch.randn(8, 16, 256), torch.randn(8, 196, 128)
        >>> torch.allclose(routing(words, regions), words)
        True
    """

    _checks = CHECKS | {"dropout": CHECKS["dropout_p"]}

    def __init__(
        self,
        context_dim: int,
        capsule_dim: int,
        num_outputs: int = 1,
        *,
        readout_dim: int | None = None,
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
        checks.check_count("context_dim", context_dim)
        checks.check_count("capsule_dim", capsule_dim)
        checks.check_count("num_outputs", num_outputs)
        if route_dim is not None:
            checks.check_count("route_dim", route_dim)
        checks.check_flag("fuse", fuse)
        if readout_dim is not None:
            checks.check_count("readout_dim", readout_dim)
            if not fuse:
                raise ValueError("fuse must be True with readout_dim, which joins the J results")
        self.context_dim, self.capsule_dim = context_dim, capsule_dim
        self.num_outputs, self.readout_dim, self.route_dim = num_outputs, readout_dim, route_dim
        self.iterations, self.softmax_over, self.scale = iterations, softmax_over, scale
        self.dropout, self.eps, self.backend = dropout, eps, backend

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        Dm, Du = (route_dim or context_dim) + (readout_dim or 0), route_dim or capsule_dim
        self.vote_weight = nn.Parameter(torch.empty(num_outputs, Dm, Du, **factory))
        self.query_weight = nn.Parameter(torch.empty(Du, Dm, **factory))
        self.gate_weight = nn.Parameter(torch.empty(Dm, Dm, **factory))
        self.query_bias = nn.Parameter(torch.empty(Du, **factory)) if bias else None
        self.gate_bias = nn.Parameter(torch.empty(Dm, **factory)) if bias else None
        fuse = fuse and not readout_dim
        self.fuse = MeanLinear(num_outputs * Dm, Dm, bias=bias, **factory) if fuse else None
        if route_dim is not None:
            self.context_in = XavierLinear(context_dim, route_dim, bias=False, **factory)
            self.capsule_in = XavierLinear(capsule_dim, route_dim, bias=False, **factory)
            if not readout_dim:
                self.context_out = XavierLinear(route_dim, context_dim, bias=False, **factory)
        self.register_load_state_dict_post_hook(origin.after_loading)
        self.reset_parameters()
        if readout_dim:  # Without biases the gates do not start at 1, so this must start at 0.
            kind = Linear if bias else ZeroLinear
            self.readout = kind(num_outputs * readout_dim, context_dim, bias=False, **factory)

    def reset_parameters(self) -> None:
        """Makes the module fresh, with the layers inside it."""
        # Only `nn.init` is used, and on whole parameters: Hugging Face patches it to spare loaded
        # weights, and FSDP shards their first axis.
        bound = (6 / sum(self.query_weight.shape)) ** 0.5  # Xavier's, for each W_j
        nn.init.uniform_(self.vote_weight, -bound, bound)
        nn.init.xavier_uniform_(self.query_weight)
        if self.readout_dim:
            zero_last_columns(self.query_weight, self.readout_dim)
        if self.query_bias is None or self.gate_bias is None:
            nn.init.xavier_uniform_(self.gate_weight)
        else:
            nn.init.zeros_(self.gate_weight)
            nn.init.zeros_(self.query_bias)
            nn.init.ones_(self.gate_bias)
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(
        self,
        context: Tensor,
        capsules: Tensor | PreparedCapsules,
        mask: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Any:
        """[B, T, context_dim], from a context of that shape and [B, N, capsule_dim] capsules.

        The result has the context's dtype, under autocast too. Over B prepared samples the
        context may have k B rows, with k neighbouring rows for each sample. `return_couplings`
        adds the last c of `trace`, [B, T, J, N], which passes no gradient.
        """
        if isinstance(context, Proxy) or isinstance(capsules, Proxy):
            return fx.record(self, context, capsules, mask, return_couplings)
        with tracing.quiet_jit():
            if return_couplings is not False:
                return self._more(context, capsules, mask, return_couplings)
            return self._result(context, capsules, mask)

    def prepare(self, capsules: Tensor, mask: Tensor | None = None) -> PreparedCapsules:
        """Does once all that depends only on the capsules and the weights as they now are.

        Example:
            >>> routing = capsroute.ContextRouting(64, 32).eval()
            >>> prepared = routing.prepare(torch.randn(2, 49, 32))
            >>> routing(torch.randn(2 * 5, 1, 64), prepared).shape  # five beams for each sample
            torch.Size([10, 1, 64])
        """
        if not needs_call(self, capsules):
            return self._prepare(capsules, mask)
        empty = capsules.new_empty(0, 0, self.context_dim) if torch.is_tensor(capsules) else None
        return origin.after_call(self(empty, capsules, mask, return_couplings=Wanted.PREPARED))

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
        if needs_call(self, capsules):
            c, rho, w = self(context, capsules, mask, return_couplings=Wanted.ITERATIONS)
        else:
            c, rho, w = self._more(context, capsules, mask, Wanted.ITERATIONS)
        trace = Trace(c, rho)
        trace.weights = w
        return trace

    def chosen_backend(self) -> str:
        """The back end that a call would now take. On a GPU, the tuner may find a faster one."""
        (J, Dm, Du), W = self.vote_weight.shape, self.vote_weight
        options = self.iterations, self.softmax_over == "outputs"
        request = Request(
            W.device, result_dtype("vote_weight", W), 0, 0, 0, J, Dm, Du, Dm, *options
        )
        return dispatch.choose(self.backend, request, tracing.mode_of((W,))).backend

    def extra_repr(self) -> str:
        names = "num_outputs readout_dim route_dim iterations softmax_over scale dropout backend"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names.split())
        return f"{self.context_dim}, {self.capsule_dim}, {settings}"

    def _options(self) -> tuple:
        return self.iterations, self.softmax_over, self.scale, self.dropout, self.eps, self.backend

    def _result(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None
    ) -> Tensor:
        call, dtype, prepared_for = self._read(context, capsules, mask)
        if context.dtype == dtype:
            out = self._route(call, dtype, prepared_for)
        else:  # Autocast would round the residual stream.
            call = call._replace(context=call.context.float())
            with tracing.without_autocast(context):
                out = cast(self._route(call, dtype, prepared_for), context.dtype)
        if prepared_for and out.shape[0] != context.shape[0]:
            return out.reshape(*context.shape[:2], *out.shape[2:])
        return out

    def _more(self, context: Tensor, capsules: Any, mask: Tensor | None, wanted: Any) -> Any:
        """What `forward` gives beside its result, or instead of it."""
        if wanted is Wanted.PREPARED:
            return self._prepare(capsules, mask)
        if wanted is Wanted.ITERATIONS:
            record = self._iterations(context, capsules, mask)
            return tuple(map(torch.stack, zip(*record, strict=True)))
        if wanted is not Wanted.WEIGHTS:
            checks.check_flag("return_couplings", wanted)
        out = self._result(context, capsules, mask)
        if wanted is Wanted.WEIGHTS:
            return out, self._iterations(context, capsules, mask)[-1].w
        if not wanted:
            return out
        with torch.no_grad():
            c = self._iterations(context, capsules, mask)[-1].c
            return out, cast(c, out.dtype).contiguous()

    def _prepare(self, capsules: Tensor, mask: Tensor | None) -> PreparedCapsules:
        with tracing.quiet_jit():
            check_at_hand(W_m := self.query_weight, capsules)
            call, dtype = self._call(W_m.new_empty(0, 0, W_m.shape[1]), None, capsules, mask)
            now = None if tracing.is_traced() else origin.Origin(self, self._options())
            return prepare(call, self.backend, dtype, now, is_hooked(self))

    def _routed(self, context: Tensor) -> Tensor:
        """What the algorithm takes as its context."""
        if self.route_dim is not None:
            context = self.context_in(context)
        return pad(context, (0, self.readout_dim), value=1.0) if self.readout_dim else context

    def _route(self, call: Call, dtype: torch.dtype, prepared_for: str) -> Tensor:
        context = narrow = call.context
        if (ones := self.readout_dim) or self.route_dim is not None:
            call = call._replace(context=(narrow := self._routed(context)))
        if self.training:
            call = with_dropout(call, self.dropout)
        m = route_fields(self.backend, str(dtype), prepared_for, *call)
        if ones:
            return context + self.readout((m[..., -ones:] - 1).flatten(2))
        if (fuse := self.fuse) is not None:
            m = fuse(m.flatten(2))
        elif self.route_dim is not None:
            context, narrow = context[:, :, None], narrow[:, :, None]
        return m if self.route_dim is None else context + self.context_out(m - narrow)

    def _iterations(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None
    ) -> list[Iteration]:
        record: list[Iteration] = []
        with tracing.quiet_jit():
            check_at_hand(self.query_weight, context)
            call, dtype, prepared_for = self._read(context, capsules, mask)
            with tracing.without_autocast(context):
                wide = cast(call.context, at_least_float32(dtype))
                call = call._replace(context=self._routed(wide))
            route(call, "reference", dtype, dtype, prepared_for, record)
        B, T = context.shape[:2]
        return [Iteration(*[x.reshape(B, T, *x.shape[2:]) for x in parts]) for parts in record]

    def _read(
        self, context: Tensor, capsules: Tensor | PreparedCapsules, mask: Tensor | None
    ) -> tuple[Call, torch.dtype, str]:
        """The call, with a row for each sample; its dtype; and any back end it was prepared for."""
        check_shape("context", context, "B T context_dim", None, None, self.context_dim)
        if not isinstance(capsules, PreparedCapsules):
            call, dtype = self._call(context, context.shape[0], capsules, mask)
            check_like("context", context, WEIGHTS, call.query_weight.device, dtype)
            return call, dtype, ""

        if mask is not None:
            raise ValueError("mask must be None with prepared capsules; give it to prepare()")
        source = None if torch.compiler.is_compiling() else capsules._origin
        if source is not None and (cause := source.difference(self, self._options())):
            raise ValueError(f"capsules were prepared {cause}; prepare them again")
        W_m, U = checks.parameter(self, "query_weight"), capsules._fields["capsules"]
        check_like("context", context, WEIGHTS, W_m.device, result_dtype("query_weight", W_m))
        check_like("context", context, "the prepared capsules", U.device, capsules._dtype)
        (rows, T, width), B = context.shape, U.shape[0]
        if rows != B:
            if B == 0 or rows % B:
                raise ValueError(
                    f"context must have B={B} rows, one for each prepared sample, or a multiple "
                    f"of that, got {list(context.shape)}"
                )
            context = context.reshape(B, rows // B * T, width)
        return capsules._call(context), capsules._dtype, capsules.backend

    def _call(
        self, context: Tensor, B: int | None, capsules: Tensor, mask: Tensor | None
    ) -> tuple[Call, torch.dtype]:
        _, W_m, *_ = weights = [checks.parameter(self, name) for name in WEIGHT_NAMES]
        dtype = result_dtype("query_weight", W_m)
        check_shape("capsules", capsules, "B N capsule_dim", B, None, self.capsule_dim)
        check_like("capsules", capsules, WEIGHTS, W_m.device, dtype)
        if mask is not None:
            mask = checks.read_mask("mask", mask, "capsules", capsules, "N", capsules.shape[1])
        if self.route_dim is not None:
            capsules = self.capsule_in(zero_absent(capsules, mask))
        options = self.iterations, self.softmax_over, self.scale, self.eps
        return make_call(context, capsules, weights, mask, *options), dtype
