"""An operator's plans as a forward and a backward op of torch.library, with their autograd.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo. An eager call
goes round both ops, since the dispatcher would cost the host more than a launch does.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NoReturn

import torch
from torch import Tensor

from capsroute.runtime import dispatch, shortcuts
from capsroute.runtime.dispatch import Choice
from capsroute.runtime.oracle import SAMPLES, Sample
from capsroute.runtime.plan import PADDED, PLANS, C, Plan, plans_for
from capsroute.runtime.tensors import crop, padded
from capsroute.runtime.tracing import (
    is_autocasting,
    is_exporting,
    is_plain_backward,
    without_autocast,
)

LONGEST_TAPE = 12
_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "int", bool: "bool", float: "float"}
_KEYS = torch._C.DispatchKey
_library = torch.library.Library("capsroute", "DEF")


class Operator(Generic[C]):
    """Both ops take a call's fields, the back end that was named, and the layout of the tape."""

    def __init__(
        self, name: str, call: type[C], leaves: int, plans: Sequence[Plan], sample: type[Sample]
    ):
        self.call, PLANS[name], SAMPLES[name] = call, plans, sample
        types = {field: _TYPES[kind] for field, kind in call.__annotations__.items()}
        self.fields, self.tensors = len(types), sum("Tensor" in kind for kind in types.values())
        first = ", ".join(f"{kind} {field}" for field, kind in types.items())
        first += ", str backend, str layout, bool with_second"
        schema = f"({first}, bool with_tape) -> (Tensor, Tensor[])"
        self.forward_op = self._define(name, schema, self._forward, self._forward_shapes)
        # Without lists in its schema, PyTorch can loop this op over a batch of gradients.
        slots = ", ".join(f"Tensor? tape{i}=None" for i in range(LONGEST_TAPE))
        schema = f"({first}, Tensor d_out, {slots}) -> ({', '.join(['Tensor'] * leaves)})"
        self.backward_op = self._define(
            f"{name}_backward", schema, self._backward, _backward_shapes
        )
        register = partial(torch.library.register_autograd, lib=_library)
        register(self.forward_op, self._differentiate, setup_context=self._save)
        register(self.backward_op, _refuse_second_derivative)
        torch.library.register_vmap(self.backward_op, self._backward_batch, lib=_library)
        self._add_shortcut(self.forward_op, self._forward)
        self._add_shortcut(self.backward_op, self._backward)
        self._tell_flop_counters()

    def __call__(self, call: C, choice: Choice, kept: list[Tensor] | None = None) -> Tensor:
        """If a list is given as `kept`, the tape is added to it."""
        # An exported program is seldom trained, and then makes its tape in backward.
        learns = torch.is_grad_enabled() and (choice.mode == "eager" or not is_exporting())
        leaves = call.leaves if learns else ()
        wanted = [x is not None and x.requires_grad for x in leaves]
        with_tape, with_second = kept is not None or any(wanted), any(wanted[1:2])
        if choice.mode not in ("eager", "compiled"):
            if not torch.compiler.is_compiling():
                self._tell_flop_counters()
            request = type(choice.request), tuple(choice.request)
            layout = dispatch.choose_layout(choice.named, *request, with_tape, with_second)
            out, tape = self.forward_op(*call, choice.named, layout, with_second, with_tape)
        elif any(wanted):
            out, tape = _EagerCall.apply((self, call, choice, with_second, kept), *leaves), ()
        else:
            out, tape, _ = run_forward(call, choice, None, False, with_tape)
        if kept is not None:
            kept.extend(tape)
        elif choice.mode == "eager" and (runs := shortcuts.runs.get()) is not None:
            runs.append((self, call, choice, out))
        return out

    def _define(self, name: str, schema: str, run: Callable, shapes: Callable) -> Any:
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, self._taking_fields(run), "CompositeExplicitAutograd")
        op = getattr(torch.ops.capsroute, name).default
        torch.library.register_fake(op, self._taking_fields(shapes), lib=_library)
        return op

    def _add_shortcut(self, op: Any, run: Callable) -> None:
        """A graph's run that autograd does not record needs no second crossing into Python."""
        general, fields = torch.library.get_kernel(op, "AutogradCPU"), self.fields
        ordinary: dict[int, bool] = {}

        def kernel(keys: Any, *x: Any) -> Any:
            if (is_ordinary := ordinary.get(bits := keys.raw_repr())) is None:
                below = keys.remove(_KEYS.AutogradCPU).highestPriorityTypeId()
                is_ordinary = ordinary[bits] = below == _KEYS.CPU
            if not is_ordinary or (torch.is_grad_enabled() and any(map(_requires_grad, x))):
                return general.call_boxed(keys, *x)
            return run(self.call(*x[:fields]), *x[fields:])

        _library.impl(op, kernel, "AutogradCPU", with_keyset=True)

    def _taking_fields(self, function: Callable) -> Callable:
        return lambda *x, **named: function(
            self.call(*x[: self.fields]), *x[self.fields :], **named
        )

    def _forward_shapes(
        self, call: C, backend: str, layout: str, with_second: bool, with_tape: bool
    ) -> tuple[Tensor, list[Tensor]]:
        return call.leaves[0].new_empty(call.out_shape), _new_tape(call, layout) * with_tape

    def _forward(
        self, call: C, backend: str, layout: str, with_second: bool, with_tape: bool
    ) -> tuple[Tensor, list[Tensor]]:
        if (request := call.request()).is_empty:
            out, empty = self._forward_shapes(call, backend, layout, with_second, with_tape)
            return out, [part.zero_() for part in empty]
        choice = dispatch.choose(backend, request)
        out, tape, _ = run_forward(call, choice, layout, with_second, with_tape)
        return out.contiguous(), list(tape)

    def _backward(
        self, call: C, backend: str, layout: str, with_second: bool, d_out: Tensor, *tape: Tensor
    ) -> tuple[Tensor, ...]:
        if d_out.numel() == 0:
            return tuple(x.zero_() for x in _backward_shapes(call, backend, layout, with_second))
        choice = dispatch.choose(backend, call.request())
        gradients = run_backward(call, choice, layout, with_second, d_out, tape)
        # A trace expects the strides of a new tensor, on axes of one element too, and no aliases.
        return tuple(
            x.contiguous().view(-1).view(x.shape) if x.numel() else x.new_empty(x.shape)
            for x in gradients
        )

    def _backward_batch(self, info: object, axes: tuple, *arguments: Any) -> tuple[tuple, int]:
        """Under torch.vmap. Forward has run outside it, so only `d_out` is batched."""
        at = next(i for i, axis in enumerate(axes) if axis is not None)
        before, d_outs, after = arguments[:at], arguments[at].unbind(axes[at]), arguments[at + 1 :]
        each = [self.backward_op(*before, d_out, *after) for d_out in d_outs]
        return tuple(map(torch.stack, zip(*each, strict=True))), 0

    def _save(self, ctx: Any, inputs: tuple, output: tuple[Tensor, list[Tensor]]) -> None:
        (*options, ctx.backend, ctx.layout, _, _), (_, tape) = inputs[self.tensors :], output
        ctx.options = options
        ctx.save_for_backward(*inputs[: self.tensors], *tape)
        ctx.mark_non_differentiable(*tape)
        ctx.set_materialize_grads(False)  # Or autograd would fill a tape's worth of zeros.

    def restore(self, ctx: Any) -> tuple[C, Sequence[Tensor]]:
        saved = ctx.saved_tensors
        return self.call(*saved[: self.tensors], *ctx.options), saved[self.tensors :]

    def _differentiate(self, ctx: Any, d_out: Tensor | None, _: object) -> tuple:
        (call, tape), wanted, found = self.restore(ctx), ctx.needs_input_grad, ()
        if d_out is not None:
            arguments = *call, ctx.backend, ctx.layout, wanted[1]
            if not tape:  # The call was exported, or traced without gradients.
                with torch.no_grad():
                    _, tape = self.forward_op(*arguments, True)
            found = self.backward_op(*arguments, d_out, *tape)
        return tuple(
            found[i] if found and is_wanted else None for i, is_wanted in enumerate(wanted)
        )

    def _tell_flop_counters(self) -> None:
        """Does nothing until the user has imported the counter, because that imports Triton."""
        module: Any = sys.modules.get("torch.utils.flop_counter")
        with suppress(ImportError, AttributeError):  # These names are private.
            from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

            # A counter that is running has its own copy of the formulas.
            running = [getattr(mode, "counter", None) for mode in modes()]
            for owner in (module, *[x for x in running if isinstance(x, module.FlopCounterMode)]):
                for op, passes in ((self.forward_op, 1), (self.backward_op, 2)):
                    formula = self._taking_fields(partial(_count_flops, passes))
                    owner.flop_registry.setdefault(op.overloadpacket, formula)


def run_forward(
    call: C, choice: Choice, layout: str | None, with_second: bool, with_tape: bool
) -> tuple[Tensor, Sequence[Tensor], str]:
    if is_autocasting(x := call.leaves[0]):
        with without_autocast(x):
            return run_forward(call, choice, layout, with_second, with_tape)
    if with_tape:
        plan, layout = dispatch.choose_plan(choice, call, "forward", layout, with_second)
    else:
        plan, layout = dispatch.choose_plan(choice, call, "inference", None, False)
    if choice.mode != "compiled":
        dispatch.counts[plan.name] += 1
    tape = plan.new_tape(call) if with_tape else ()
    out = plan.forward(call, tape)
    if layout.startswith(PADDED) and layout != plan.layout(choice.request):
        tape = [padded(x, y.shape) for x, y in zip(tape, _new_tape(call, layout), strict=True)]
    return out, tape, layout


def run_backward(
    call: C, choice: Choice, layout: str, with_second: bool, d_out: Tensor, tape: Sequence[Tensor]
) -> list[Tensor]:
    plan, _ = dispatch.choose_plan(choice, call, "backward", layout, with_second)
    if layout.startswith(PADDED) and layout != plan.layout(choice.request):
        tape = [crop(x, like.shape) for x, like in zip(tape, plan.new_tape(call), strict=True)]
    with without_autocast(d_out):
        return plan.backward(call, tape, d_out, with_second)


class _EagerCall(torch.autograd.Function):
    """Here the tape's layout is still free, so every plan can compete."""

    @staticmethod
    def forward(
        ctx: Any, arguments: tuple[Operator, C, Choice, bool, list | None], *_: Tensor
    ) -> Tensor:
        operator, call, choice, with_second, kept = arguments
        out, tape, layout = run_forward(call, choice, None, with_second, True)
        if kept is not None:
            kept.extend(tape)
        ctx.save_for_backward(*(fields := tuple(call))[: operator.tensors], *tape)
        ctx.options = fields[operator.tensors :]
        ctx.choice = operator, choice, layout, with_second
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        operator, choice, layout, with_second = ctx.choice
        call, tape = operator.restore(ctx)
        if is_plain_backward(d_out, choice.mode):
            found = run_backward(call, choice, layout, with_second, d_out, tape)
        else:
            found = operator.backward_op(*call, choice.named, layout, with_second, d_out, *tape)
        pairs = zip((None, *found), ctx.needs_input_grad, strict=True)
        return tuple([gradient if is_wanted else None for gradient, is_wanted in pairs])


def _requires_grad(x: object) -> bool:
    return getattr(x, "requires_grad", False)


def _new_tape(call: C, layout: str) -> list[Tensor]:
    request = call.request()
    return list(next(p for p in plans_for(request) if p.layout(request) == layout).new_tape(call))


def _backward_shapes(call: C, backend: str, layout: str, with_second: bool, *_: Tensor) -> tuple:
    first, second, *others = call.leaves
    leaves = first, second if with_second else None, *others
    return tuple(first.new_empty(0) if x is None else x.new_empty(x.shape) for x in leaves)


def _count_flops(passes: int, call: C, backend: str, *_: object, **__: object) -> int:
    order = dispatch.choose(backend, call.request(), "observed").order
    return 2 * passes * call.multiply_adds(order)


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError(
        'The fused kernels of capsroute have no second derivative. Use backend="reference".'
    )
