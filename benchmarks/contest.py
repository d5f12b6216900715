"""One shape and mode: its inputs, the right answer, and every way of computing it."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import capsroute
from benchmarks import baselines
from benchmarks.measure import DTYPES, Timed, fastest, peak_bytes
from benchmarks.shapes import (
    ANSWER,
    PREPARED,
    SHAPES,
    STEPS,
    WITH_BACKWARD,
    AnyShape,
    Conv,
    Layer,
    SamplesLast,
    Shape,
    Votes,
)
from capsroute.runtime.backends import BACKENDS

Results = Callable[[], Sequence[Tensor]]  # The output, then any gradients.
FOR_SCALE = {"broadcast": baselines.broadcast, "attention": baselines.attention}

# The relative L2 distance from float64 that is allowed to the output, and to a gradient.
TOLERANCES = {
    torch.float32: (2e-5, 2e-4),
    torch.float16: (5e-3, 2e-2),
    torch.bfloat16: (3e-2, 1e-1),
}


COMPILE = partial(torch.compile, fullgraph=True, dynamic=False)


class Trial(NamedTuple):
    results: Results
    seconds: float
    peak_bytes: int


class Function(nn.Module):
    """What `torch.export` takes."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class PlainLayer(Function):
    """A baseline that holds its weights, and is called as `DynamicRouting` is."""

    vote_weight: Tensor

    def forward(self, U: Tensor, mask: None, *logits: Tensor) -> Tensor:  # type: ignore[override]
        return self.function(U, self.vote_weight, *logits)


def in_float32(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a CPU that has no products in bfloat16."""
    return lambda *inputs: form(*[x.float() for x in inputs]).to(inputs[0].dtype)


class Contest:
    def __init__(
        self, shape: AnyShape, mode: str, device: torch.device, eager: bool = False,
        dtype: torch.dtype | None = None, iterations: int = 3, tracer: str = "",
    ) -> None:  # fmt: skip
        """`eager` leaves out compiled baselines and CUDA graphs.

        With a `tracer`, "compiled" or "exported", both sides go through it.
        """
        self.shape, self.mode, self.device, self.eager = shape, mode, device, eager
        self.dtype, self.iterations, self.tracer = dtype or DTYPES[device.type], iterations, tracer
        self.inputs = shape.inputs(device, self.dtype)
        self.d_out = torch.randn(shape.out_shape).to(device, self.dtype)
        self.by_agreement = not isinstance(shape, Shape)
        self.operator: Callable[..., Tensor] = self._layer
        if isinstance(shape, Shape | Votes):
            function = capsroute.dynamic_routing if self.by_agreement else capsroute.context_routing
            self.operator = partial(function, iterations=iterations)
        else:
            self._modules = self._new_modules()
            self.inputs[1] = nn.Parameter(self.inputs[1], requires_grad=False)
        for x in self.inputs:
            x.requires_grad_(mode == WITH_BACKWARD)

    def _layer(
        self, U: Tensor, W: Tensor, logits: Tensor | None = None, *, backend: str, **options: Tensor
    ) -> Tensor:
        """The module's call, with W for its parameter."""
        module = self._modules[backend]
        module._parameters["vote_weight"] = W  # type: ignore[assignment]
        return module(U, **options, **({} if logits is None else {"initial_logits": logits}))

    def _new_modules(self) -> dict[str, nn.Module]:
        shape, options = self.shape, {"iterations": self.iterations, "device": "meta"}

        def new(backend: str) -> nn.Module:
            if isinstance(shape, Conv):
                return capsroute.ConvRouting(
                    shape.D, shape.D, shape.J, 5, padding=2, backend=backend, **options
                )
            _, count, K, J, D, weights, _ = shape
            count, is_one = count if weights == "pair" else None, weights == "one"
            return capsroute.DynamicRouting(
                K, D, J, count, one_matrix=is_one, backend=backend, **options
            )

        return {name: new(name) for name in ("auto", "reference", *BACKENDS)}

    def contender(self, name: str) -> Results:
        if name in FOR_SCALE:
            return self._results_of(FOR_SCALE[name], self.inputs)
        if self.tracer and isinstance(self.shape, Layer):
            return self._results_of(self._traced(self._modules[name]), self.inputs)
        if self.mode not in (PREPARED, ANSWER):
            return self._results_of(self._traced(partial(self.operator, backend=name)), self.inputs)
        (context, capsules, *weights), (*_, J, D) = self.inputs, self.shape.out_shape
        options = {"backend": name, "device": self.device, "dtype": self.dtype}
        module = capsroute.ContextRouting(
            D, D, J, fuse=self.mode == PREPARED, iterations=self.iterations, **options
        )
        names = "vote_weight", "query_weight", "gate_weight", "query_bias", "gate_bias"
        module.load_state_dict(dict(zip(names, weights, strict=True)), strict=False)
        module.requires_grad_(False)
        if self.mode == ANSWER:
            return self._answer(partial(module.prepare, capsules), partial(module, context))
        prepared = module.prepare(capsules)
        return lambda: [module(context, prepared)[:, :, None]]

    def as_module(self, name: str) -> tuple[nn.Module, tuple]:
        """Our call and its arguments. A layer holds its weights."""
        if not isinstance(self.shape, Layer):
            return Function(partial(self.operator, backend=name)), tuple(self.inputs)
        module, (U, module.vote_weight, *logits) = self._modules[name], self.inputs
        return module, (U, *[None] * len(logits), *logits)

    def timed(self, results: Results) -> Timed:
        return Timed.of(results, self.device, graphed=not self.eager)

    def check(self, name: str, results: Results) -> None:
        errors = self._errors(results())
        assert not errors, (name, errors)

    def _errors(self, results: Sequence[Tensor]) -> dict[int, float]:
        """Those that are too large, by the number of the result."""
        errors = {}
        for i, (found, wanted) in enumerate(zip(results, self._right_answer, strict=True)):
            # With one output, the logits' gradient is 0.
            error = (found.double() - wanted).norm().item() / (wanted.norm().item() or 1)
            if not error <= TOLERANCES[self.dtype][i > 0]:
                errors[i] = error
        return errors

    @cached_property
    def _eager_trials(self) -> dict[str, Trial]:
        """One run of each eager form. In 16 bits, a form may be too inexact to count."""
        trials = {}
        for name, results in self._baselines("eager").items():
            found: list[Tensor] = []
            start = time.perf_counter()
            peak = peak_bytes(lambda: found.extend(results()), self.device)  # noqa: B023
            seconds, errors = time.perf_counter() - start, self._errors(found)
            assert not errors or self.dtype != torch.float32, (name, errors)
            trials |= {} if errors else {name: Trial(results, seconds, peak)}
        return trials

    @cached_property
    def baseline(self) -> tuple[str, Timed]:
        """The fastest that plain PyTorch does."""
        torch.compiler.reset()
        # On a CPU, a first run shows which forms are hopeless. On a GPU it loads libraries.
        least = min(trial.seconds for trial in self._eager_trials.values())
        most = 5 * least + 0.02 if self.device.type == "cpu" else math.inf
        ways = {name: x.results for name, x in self._eager_trials.items() if x.seconds <= most}
        if not self.eager:
            compiled = self._baselines("compiled", COMPILE)
            for name, results in compiled.items():
                self.check(name, results)
            ways |= compiled
        candidates = {name: self.timed(results) for name, results in ways.items()}
        name = fastest(candidates, rounds=5)
        if not self.tracer:
            return name, candidates[name]
        name = name.replace("eager", self.tracer)
        self.check(name, results := self._baselines(self.tracer, self._traced, only=name)[name])
        return name, self.timed(results)

    @cached_property
    def baseline_bytes(self) -> int:
        """Of the leanest eager baseline; for a named layer, of those that make the votes."""
        trials, is_named = self._eager_trials.items(), self.shape in SHAPES.values()
        return min(x.peak_bytes for name, x in trials if not (is_named and "no votes" in name))

    def _traced(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """On both sides, a layer is traced as a module that holds its weights."""
        if not self.tracer:
            return function
        if not isinstance(self.shape, Layer):
            return self._trace(function, *self.inputs)
        U, W, *logits = self.inputs
        layer = function if isinstance(function, nn.Module) else PlainLayer(function)
        layer.vote_weight = W
        traced = self._trace(layer, U, None, *logits)
        return lambda U, _, *logits: traced(U, None, *logits)

    def _trace(self, function: Callable, *inputs: Tensor | None) -> Callable[..., Tensor]:
        if self.tracer == "compiled":
            return COMPILE(function)
        module = function if isinstance(function, nn.Module) else Function(function)
        return torch.export.export(module, inputs).module()

    @property
    def _may_widen(self) -> bool:
        return self.device.type == "cpu" and self.dtype != torch.float32

    def _forms(self) -> dict[str, Callable[..., Tensor]]:
        shape = self.shape
        routings = {
            "products": baselines.agreement_by_products,
            "sums": baselines.agreement_by_sums,
        }
        if isinstance(shape, Shape):
            forms = {"folded": baselines.factored(True), "in turn": baselines.factored(False)}
            has_few = shape.N <= 2 * shape.T and shape.J == 1
            return forms | ({"few capsules": baselines.few_capsules} if has_few else {})
        if isinstance(shape, Conv):
            forms = {f"channels last, {name}": f for name, f in routings.items()}
            return {
                name: baselines.conv_layer(shape.J, f)
                for name, f in (forms | {"channels first": None}).items()
            }
        if shape.D < 16 or isinstance(shape, SamplesLast):
            routings["samples last"] = baselines.agreement_samples_last
        if isinstance(shape, Votes):
            return routings
        forms = {f"votes, {name}": baselines.layer_by_votes(f) for name, f in routings.items()}
        if shape.weights == "one":
            forms = {"votes": baselines.one_matrix_by_votes}
        return forms | {"no votes": baselines.layer_without_votes}

    def _baselines(
        self, style: str, wrap: Callable = lambda f: f, only: str = ""
    ) -> dict[str, Results]:
        if self.mode == ANSWER:
            return self._answers(self.dtype) | (
                self._answers(torch.float32) if self._may_widen else {}
            )
        if self.mode != PREPARED:
            forms = {
                f"{style}, {name}": partial(f, R=self.iterations)
                for name, f in self._forms().items()
            }
            if self._may_widen:
                forms |= {f"{name}, in float32": in_float32(f) for name, f in forms.items()}
            return {
                name: self._results_of(wrap(f), self.inputs)
                for name, f in forms.items()
                if only in ("", name)
            }
        context, U, W, W_m, W_v, *biases = self.inputs
        prepared = baselines.prepare(U, W, W_v, folded=True)
        fuse = torch.eye(self.shape.D).to(W), torch.zeros_like(W[0, 0])

        @wrap
        def step(context: Tensor) -> Tensor:  # As the module does, it ends in the fusing layer.
            m = baselines.step(context, U, W_m, *biases, prepared, folded=True)
            return torch.nn.functional.linear(m, *fuse)

        return {f"{style}, folded": lambda: [step(context)]}

    def _answers(self, dtype: torch.dtype) -> dict[str, Results]:
        """The weights are converted and folded ahead, and only the capsules are new."""
        (context, capsules, *weights), R = self.inputs, self.iterations
        W, W_m, W_v, *biases = [x.to(dtype) for x in weights]
        folded, suffix = baselines.matrices(W, W_v, True, R), ", in float32" * (dtype != self.dtype)

        def answer(prepare: Callable, step: Callable) -> Results:
            return self._answer(
                lambda: (U := capsules.to(dtype), prepare(U)),
                lambda x: step(context.to(dtype), x[0], W_m, *biases, x[1], R=R).to(self.dtype),
            )

        ways = {
            "folded": answer(
                lambda U: (baselines.centre(U)[1].mT, *folded), partial(baselines.step, folded=True)
            )
        }
        if len(W) == 1:
            ways["few capsules"] = answer(
                lambda U: baselines.project(U, *folded, R), baselines.step_over_few
            )
        return {f"eager, {name}{suffix}": way for name, way in ways.items()}

    @staticmethod
    def _answer(prepare: Callable, step: Callable) -> Results:
        def results() -> list[Tensor]:
            prepared = prepare()
            for _ in range(STEPS - 1):
                step(prepared)
            return [step(prepared)]

        return results

    @cached_property
    def _right_answer(self) -> Sequence[Tensor]:
        reference = partial(self.operator, backend="reference")
        wide = [x.detach().double().requires_grad_(x.requires_grad) for x in self.inputs]
        return self._results_of(reference, wide)()

    def _results_of(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> Results:
        if self.mode != WITH_BACKWARD:
            return lambda: [function(*inputs)]
        d_out = self.d_out.to(inputs[0])

        def results() -> list[Tensor]:
            out = function(*inputs)
            return [out.detach(), *torch.autograd.grad(out, inputs, d_out, allow_unused=True)]

        return results
