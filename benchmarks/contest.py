"""One shape and mode: its inputs, the right answer, and every way of computing it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

import capsroute
from benchmarks import baselines
from benchmarks.measure import DTYPES, Timed, fastest, peak_bytes
from benchmarks.shapes import PREPARED, WITH_BACKWARD, Layer, Shape, Votes

Results = Callable[[], Sequence[Tensor]]  # The output, then any gradients.
FOR_SCALE = {"broadcast": baselines.broadcast, "attention": baselines.attention}

# The relative L2 distance from float64 that is allowed to the output, and to a gradient.
TOLERANCES = {
    torch.float32: (2e-5, 2e-4),
    torch.float16: (5e-3, 2e-2),
    torch.bfloat16: (3e-2, 1e-1),
}


class Contest:
    def __init__(
        self,
        shape: Shape | Votes | Layer,
        mode: str,
        device: torch.device,
        eager: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`eager` leaves out torch.compile and CUDA graphs, on both sides."""
        self.eager = eager
        self.shape, self.mode, self.device = shape, mode, device
        self.dtype = dtype or DTYPES[device.type]
        self.inputs = shape.inputs(device, self.dtype)
        self.d_out = torch.randn(shape.out_shape).to(device, self.dtype)
        self.by_agreement = isinstance(shape, Votes | Layer)
        self.operator = (
            capsroute.dynamic_routing if self.by_agreement else capsroute.context_routing
        )

        if isinstance(shape, Layer):
            self.operator = self._layer

    def _layer(
        self, U: Tensor, W: Tensor, logits: Tensor | None = None, *, backend: str, **options: Tensor
    ) -> Tensor:
        """The module's call, with W for its parameter."""
        module = self._module
        module.backend, module.vote_weight = backend, W
        return module(U, initial_logits=logits, **options)

    @cached_property
    def _module(self) -> capsroute.DynamicRouting:
        _, count, K, J, D, weights, _ = self.shape
        count = count if weights == "pair" else None
        module = capsroute.DynamicRouting(K, D, J, count, one_matrix=weights == "one")
        del module.vote_weight
        return module

    def contender(self, name: str) -> Results:
        if name in FOR_SCALE:
            return self._results_of(FOR_SCALE[name], self.inputs)
        if self.mode != PREPARED:
            return self._results_of(partial(self.operator, backend=name), self.inputs)
        context, capsules, *weights = self.inputs
        D = self.shape.D
        module = capsroute.ContextRouting(D, D, backend=name, device=self.device, dtype=self.dtype)
        names = "vote_weight", "query_weight", "gate_weight", "query_bias", "gate_bias"
        module.load_state_dict(dict(zip(names, weights, strict=True)), strict=False)
        prepared = module.requires_grad_(False).prepare(capsules)
        return lambda: [module(context, prepared)[:, :, None]]

    def timed(self, results: Results) -> Timed:
        return Timed.of(results, self.device, graphed=not self.eager)

    def check(self, name: str, results: Results) -> None:
        output_tolerance, gradient_tolerance = TOLERANCES[self.dtype]
        for i, (found, wanted) in enumerate(zip(results(), self._right_answer, strict=True)):
            # With one output, the logits' gradient is 0.
            error = (found.double() - wanted).norm().item() / (wanted.norm().item() or 1)
            assert error <= (gradient_tolerance if i else output_tolerance), (name, i, error)

    @cached_property
    def baseline(self) -> tuple[str, Timed]:
        """The fastest that plain PyTorch does."""
        torch.compiler.reset()
        compile_ = partial(torch.compile, fullgraph=True, dynamic=False)
        ways = self._baselines("eager") | (
            {} if self.eager else self._baselines("compiled", compile_)
        )
        for name, results in ways.items():
            self.check(name, results)
        candidates = {name: self.timed(results) for name, results in ways.items()}
        name = fastest(candidates, rounds=5)
        return name, candidates[name]

    @cached_property
    def baseline_bytes(self) -> int:
        """Of the leaner eager baseline; for a layer, of those that make the votes."""
        ways = self._baselines("eager")
        ways.pop("eager, no votes", None)
        return min(peak_bytes(call, self.device) for call in ways.values())

    def _forms(self) -> dict[str, Callable[..., Tensor]]:
        routings = {
            "products": baselines.agreement_by_products,
            "sums": baselines.agreement_by_sums,
        }
        if self.by_agreement and self.shape.D < 16:
            routings["samples last"] = baselines.agreement_samples_last
        if isinstance(self.shape, Shape):
            forms = {"folded": baselines.factored(True), "in turn": baselines.factored(False)}
            has_few = self.shape.N <= 2 * self.shape.T
            return forms | ({"few capsules": baselines.few_capsules} if has_few else {})
        if isinstance(self.shape, Votes):
            return routings
        forms = {f"votes, {name}": baselines.layer_by_votes(f) for name, f in routings.items()}
        if self.shape.weights == "one":
            forms = {"votes": baselines.one_matrix_by_votes}
        return forms | {"no votes": baselines.layer_without_votes}

    def _baselines(self, style: str, wrap: Callable = lambda f: f) -> dict[str, Results]:
        if self.mode != PREPARED:
            return {
                f"{style}, {name}": self._results_of(wrap(form), self.inputs)
                for name, form in self._forms().items()
            }
        context, U, W, W_m, W_v, *biases = self.inputs
        prepared = baselines.prepare(U, W, W_v, folded=True)
        fuse = torch.eye(self.shape.D).to(W), torch.zeros_like(W[0, 0])

        @wrap
        def step(context: Tensor) -> Tensor:  # As the module does, it ends in the fusing layer.
            m = baselines.step(context, U, W_m, *biases, prepared, folded=True)
            return torch.nn.functional.linear(m, *fuse)

        return {f"{style}, folded": lambda: [step(context)]}

    @cached_property
    def _right_answer(self) -> Sequence[Tensor]:
        reference = partial(self.operator, backend="reference")
        return self._results_of(reference, [x.double() for x in self.inputs])()

    def _results_of(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> Results:
        if self.mode != WITH_BACKWARD:
            return lambda: [function(*inputs)]
        leaves, d_out = [x.detach().requires_grad_() for x in inputs], self.d_out.to(inputs[0])

        def results() -> list[Tensor]:
            out = function(*leaves)
            return [out.detach(), *torch.autograd.grad(out, leaves, d_out, allow_unused=True)]

        return results
