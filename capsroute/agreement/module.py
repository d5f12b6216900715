"""`DynamicRouting`: routing by agreement with the weights that make its votes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from capsroute.agreement.call import Call, Form, Request
from capsroute.agreement.functional import CHECKS, Similarity, checked, route
from capsroute.runtime import checks, dispatch, fx, tracing
from capsroute.runtime.checks import BackendName, SoftmaxOver, check_count, check_flag, result_dtype
from capsroute.runtime.entry import entry_point


class RoutingLayer(checks.CheckedModule):
    """The options and the bias of a module that routes by agreement."""

    _checks = CHECKS
    bias: Tensor  # or None
    iterations: int
    softmax_over: SoftmaxOver
    detach: bool
    squash_output: bool
    squash_constant: float
    accumulate: bool
    similarity: Similarity
    backend: BackendName

    def _add_bias(self, bias: bool, J: int, D: int, factory: dict[str, Any]) -> None:
        check_flag("bias", bias)
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(J, D, **factory)) if bias else None
        )

    def _options(self) -> tuple[int, bool, bool, bool, float, bool, bool]:
        """As a `Call` ends."""
        return (
            self.iterations, self.softmax_over == "outputs", self.detach, self.squash_output,
            float(self.squash_constant), self.accumulate, self.similarity == "cosine",
        )  # fmt: skip

    def _describe(self, *names: str) -> str:
        names += "iterations", "softmax_over", "detach", "squash_output", "squash_constant"
        names += "accumulate", "similarity", "backend"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        sizes = f"{self.input_dim}, {self.output_dim}, {self.num_outputs}"
        return f"{sizes}, {settings}, bias={self.bias is not None}"


class DynamicRouting(RoutingLayer):
    """A capsule layer: each input capsule votes for each output, and the votes are routed.

    Args:
        input_dim: K, the width of an input capsule.
        output_dim: D, the width of an output capsule.
        num_outputs: J.
        num_inputs: I, for a matrix for each pair, as in CapsNet. With None, all inputs share an
            output's matrix, and there may be any number of them.
        one_matrix: True gives all outputs one matrix, as in MIND. Only the `initial_logits` of a
            call then tell the outputs apart.
        learn_logits: True makes `initial_logits` a parameter. It needs `num_inputs`.
        bias: True adds a parameter `bias`, [J, D], which starts at 0.

    The other arguments are those of `dynamic_routing`.

    Example:
        >>> digits = capsroute.DynamicRouting(8, 16, num_outputs=10, num_inputs=1152)
        >>> digits(torch.randn(32, 1152, 8)).shape
        torch.Size([32, 10, 16])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_outputs: int,
        num_inputs: int | None = None,
        *,
        one_matrix: bool = False,
        learn_logits: bool = False,
        iterations: int = 3,
        softmax_over: SoftmaxOver = "outputs",
        detach: bool = False,
        squash_output: bool = True,
        squash_constant: float = 1.0,
        bias: bool = False,
        accumulate: bool = True,
        similarity: Similarity = "dot",
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("input_dim", input_dim)
        check_count("output_dim", output_dim)
        check_count("num_outputs", num_outputs)
        check_flag("one_matrix", one_matrix)
        if num_inputs is not None:
            check_count("num_inputs", num_inputs)
            if one_matrix:
                raise ValueError(
                    f"num_inputs must be None with one_matrix=True, got {num_inputs}: it asks for "
                    "a matrix for each pair"
                )
        elif learn_logits:
            raise ValueError("learn_logits needs num_inputs, got None")
        self.input_dim, self.output_dim = input_dim, output_dim
        self.num_outputs, self.num_inputs, self.one_matrix = num_outputs, num_inputs, one_matrix
        self.iterations, self.softmax_over, self.backend = iterations, softmax_over, backend
        self.detach, self.squash_output = detach, squash_output
        self.squash_constant = squash_constant
        self.accumulate, self.similarity = accumulate, similarity

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        shared = (1 if one_matrix else num_outputs,)
        pairs = shared if num_inputs is None else (num_inputs, num_outputs)
        self.vote_weight = nn.Parameter(torch.empty(*pairs, output_dim, input_dim, **factory))
        self.initial_logits = nn.Parameter(torch.empty(pairs, **factory)) if learn_logits else None
        self._add_bias(bias, num_outputs, output_dim, factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A Xavier matrix for each output. With one for each pair, I independent votes add up.
        spread = (2 / (self.input_dim + self.output_dim) / (self.num_inputs or 1)) ** 0.5
        nn.init.normal_(self.vote_weight, std=spread)
        for parameter in (self.initial_logits, self.bias):
            if isinstance(parameter, Tensor):
                nn.init.zeros_(parameter)

    def forward(
        self,
        capsules: Tensor,
        mask: Tensor | None = None,
        initial_logits: Tensor | None = None,
        output_mask: Tensor | None = None,
        input_weights: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Any:
        """[B, J, output_dim], from [B, I, input_dim] capsules; with the couplings, a pair.

        `initial_logits` are added to the learnt ones.
        """
        if isinstance(capsules, Proxy):
            given = mask, initial_logits, output_mask, input_weights, return_couplings
            return fx.record(self, capsules, *given)
        W, learnt = checks.parameter(self, "vote_weight"), checks.parameter(self, "initial_logits")
        return _route(
            self.num_inputs, self.input_dim, self.num_outputs, self.one_matrix, self.backend,
            return_couplings, learnt, capsules, initial_logits, input_weights, W,
            checks.parameter(self, "bias"), mask, output_mask, *self._options(),
        )  # fmt: skip

    def chosen_backend(self) -> str:
        """The back end that a call would now take. On a GPU, the tuner may find a faster one."""
        W, sizes = self.vote_weight, (0, 0, self.num_outputs, self.output_dim, self.input_dim)
        form: Form = "shared" if self.num_inputs is None else "pairs"
        request = Request(W.device, result_dtype("vote_weight", W), form, *sizes, self.iterations)
        request = request._replace(
            matrices=len(W) if form == "shared" else 0, has_bias=self.bias is not None,
            accumulate=self.accumulate, cosine=self.similarity == "cosine",
        )  # fmt: skip
        return dispatch.choose(self.backend, request, tracing.mode_of((W,))).backend

    def extra_repr(self) -> str:
        return self._describe("num_inputs", "one_matrix")


@entry_point({})
def _route(
    count: int | None, K: int, J: int, one_matrix: bool, backend: str, return_couplings: bool,
    learnt: Tensor | None, *fields: Any,
) -> Any:  # fmt: skip
    """The module's call, from its settings and the fields of a `Call` that is not yet checked."""
    call = Call(*fields)
    capsules, logits, W = call.inputs, call.initial_logits, call.weight
    assert W is not None
    with tracing.quiet_jit():
        checks.check_shape("capsules", capsules, "B I input_dim", None, count, K)
        dtype = result_dtype("vote_weight", W)
        checks.check_like("capsules", capsules, "the module's weights", W.device, dtype)
        call = checked(call, "capsules", J, dtype)
        if one_matrix and J > 1 and logits is None:
            raise ValueError(
                "initial_logits must be given with one_matrix=True, or all outputs would be "
                f"equal. MIND draws them at random: torch.randn(B, I, {J})"
            )
        if learnt is not None:
            call = call._replace(initial_logits=learnt if logits is None else learnt + logits)
        return route(call, backend, dtype, tracing.read_flag(return_couplings))
