"""The plans as torch.library operators, with their fake shapes and autograd.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo. A plain eager
call goes round the forward op, since the dispatcher would cost the host more than a launch does.
"""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any, NoReturn

import torch
from torch import Tensor

from capsroute import dispatch, flops
from capsroute.backends import calls, plans_of
from capsroute.backends.calls import DIFFERENTIABLE, AgreementCall, Call, UnfoldedCall
from capsroute.backends.native import crop, padded
from capsroute.dtypes import without_autocast
from capsroute.tracing import is_eager

_library = torch.library.Library("capsroute", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    float: "float",
}
LONGEST_TAPE = 12


class Operator:
    """A forward and a backward op. Their arguments: a call's fields, a back end and a layout.

    A call starts with its tensors, and those with its `differentiable` ones. The gradient of the
    second is computed only if it is wanted.
    """

    def __init__(self, name: str, call: Any, differentiable: int) -> None:
        self.name, self.call, self.differentiable = name, call, differentiable
        types = {field: _SCHEMA_TYPES[kind] for field, kind in call.__annotations__.items()}
        self.fields = len(types)
        self.tensors = sum(kind.startswith("Tensor") for kind in types.values())
        fields = ", ".join(f"{kind} {field}" for field, kind in types.items())
        fields += ", str backend, str layout"
        self.forward_op = _define(
            name,
            f"({fields}, bool with_tape, bool with_second=True) -> (Tensor, Tensor[])",
            self.forward,
            self.forward_shapes,
        )
        # Without lists in its schema, PyTorch can loop this op over a batch of gradients.
        slots = ", ".join(f"Tensor? tape{i}=None" for i in range(LONGEST_TAPE))
        gradients = ", ".join(["Tensor"] * differentiable)
        self.backward_op = _define(
            f"{name}_backward",
            f"({fields}, Tensor d_out, bool with_second, {slots}) -> ({gradients})",
            self.backward,
            self.backward_shapes,
        )
        torch.library.register_autograd(
            self.forward_op, self.differentiate, setup_context=self.setup_context, lib=_library
        )
        torch.library.register_autograd(self.backward_op, _refuse_second_derivative, lib=_library)
        torch.library.register_vmap(self.backward_op, self.backward_batch, lib=_library)

    def __call__(self, fields: tuple, backend: str, kept: list[Tensor] | None = None) -> Tensor:
        """If a list is given as `kept`, the tape is added to it."""
        call, leaves = self.call(*fields), fields[: self.differentiable]
        with_tape = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in leaves
        )
        if is_eager(fields[: self.tensors]) and 0 not in call.out_shape:
            if with_tape:
                return _EagerCall.apply(self, call, backend, kept, *leaves)
            out, tape, _ = self.run(call, backend, None, kept is not None, False)
        else:
            if not torch.compiler.is_compiling():
                flops.tell_counters(OPERATORS)
            with_second = with_tape and leaves[1] is not None and leaves[1].requires_grad
            with_tape = with_tape or kept is not None
            sizes = _without_dynamic_sizes(call.describe())
            layout = dispatch.choose_layout(backend, sizes, with_tape, with_second)
            out, tape = self.forward_op(*fields, backend, layout, with_tape, with_second)
        if kept is not None:
            kept.extend(tape)
        return out

    def run(
        self, call: Any, backend: str, layout: str | None, with_tape: bool, with_second: bool = True
    ) -> tuple[Tensor, list[Tensor], str]:
        """The dispatcher leaves out an argument that has its default."""
        direction, layout = ("forward", layout) if with_tape else ("inference", None)
        plan, layout, is_padded = dispatch.choose_plan(
            call, backend, direction, layout, with_second
        )
        dispatch.counts[plan.name] += 1
        tape = plan.new_tape(call) if with_tape else []
        with without_autocast(call[0].device):
            out = plan.forward(call, tape)
        if is_padded:
            wide = self.new_tape(call, layout)
            tape = [padded(x, like.shape) for x, like in zip(tape, wide, strict=True)]
        return out, tape, layout

    def new_tape(self, call: Any, layout: str) -> list[Tensor]:
        request = calls.Request._make((*call.describe()[:8], 0, 0, 0, ()))
        plan = next(plan for plan in plans_of(self.name) if plan.layout(request) == layout)
        return plan.new_tape(call)

    def forward_shapes(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        call = self.call(*arguments[: self.fields])
        _, layout, with_tape, *_ = arguments[self.fields :]
        return call[0].new_empty(call.out_shape), self.new_tape(call, layout) if with_tape else []

    def forward(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        call = self.call(*arguments[: self.fields])
        if 0 in call.out_shape:
            out, tape = self.forward_shapes(*arguments)
            return out, [part.zero_() for part in tape]
        return self.run(call, *arguments[self.fields :])[:2]

    def backward_shapes(self, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, with_second = arguments[: self.differentiable], arguments[self.fields + 3]
        return tuple(
            inputs[0].new_empty(0)
            if x is None
            else x.new_empty(x.shape if i != 1 or with_second else 0)
            for i, x in enumerate(inputs)
        )

    def backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        backend, layout, d_out, with_second, *slots = arguments[self.fields :]
        if d_out.numel() == 0:
            return tuple(gradient.zero_() for gradient in self.backward_shapes(*arguments))
        call, tape = self.call(*arguments[: self.fields]), [x for x in slots if x is not None]
        plan, _, is_padded = dispatch.choose_plan(call, backend, "backward", layout, with_second)
        if is_padded:
            tape = [crop(x, like.shape) for x, like in zip(tape, plan.new_tape(call), strict=True)]
        with without_autocast(d_out.device):
            return tuple(plan.backward(call, tape, d_out, with_second))

    def backward_batch(self, info: Any, axes: tuple, *arguments: Any) -> tuple[tuple, tuple]:
        """Under torch.vmap. Forward has run outside it, so only `d_out` is batched."""
        at = self.fields + 2
        before, d_outs, after = arguments[:at], arguments[at].unbind(axes[at]), arguments[at + 1 :]
        each = [self.backward_op(*before, d_out, *after) for d_out in d_outs]
        stacked = tuple(map(torch.stack, zip(*each, strict=True)))
        return stacked, (0,) * len(stacked)

    def setup_context(
        self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]
    ) -> None:
        _, tape = output
        ctx.save_for_backward(*inputs[: self.tensors], *tape)
        ctx.settings = inputs[self.tensors : self.fields + 2]
        ctx.mark_non_differentiable(*tape)
        ctx.set_materialize_grads(False)  # Or autograd would fill a tape's worth of zeros.

    def differentiate(self, ctx: Any, d_out: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        gradients = [] if d_out is None else self.gradients(ctx, d_out, wanted)
        return (*gradients, *[None] * (len(wanted) - len(gradients)))

    def gradients(self, ctx: Any, d_out: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        arguments, tape = (*saved[: self.tensors], *ctx.settings), list(saved[self.tensors :])
        if not tape:  # The call was traced without gradients, as by torch.export under no_grad.
            with torch.no_grad():
                _, tape = self.forward_op(*arguments, True, wanted[1])
        found = self.backward_op(*arguments, d_out, wanted[1], *tape)
        return [gradient if wanted[i] else None for i, gradient in enumerate(found)]


class _EagerCall(torch.autograd.Function):
    """Here the tape's layout is still free, so every plan can compete."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, call: Any, backend: str, kept: list | None, *_: Tensor
    ) -> Tensor:
        with_second = ctx.needs_input_grad[4:][1]
        out, tape, layout = operator.run(call, backend, None, True, with_second)
        if kept is not None:
            kept.extend(tape)
        ctx.save_for_backward(*call[: operator.tensors], *tape)
        ctx.operator, ctx.settings = operator, (*call[operator.tensors :], backend, layout)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * 4 + tuple(ctx.operator.gradients(ctx, d_out, ctx.needs_input_grad[4:]))


def _without_dynamic_sizes(fields: tuple) -> tuple:
    """B, T and N become 0 where they are dynamic. On the other sizes a trace specialises."""
    is_static: Callable[[Any], bool] = lambda size: isinstance(size, int)  # noqa: E731
    if torch.compiler.is_compiling():  # To Dynamo, a dynamic size is an int too.
        from torch.fx.experimental.symbolic_shapes import has_static_value as is_static
    fixed = [index(size) for size in fields[3:7]]
    sizes = [index(size) if is_static(size) else 0 for size in fields[8:11]]
    return (*fields[:3], *fixed, fields[7], *sizes, fields[11])


def _define(name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.capsroute, name).default
    torch.library.register_fake(op, shapes, lib=_library)
    return op


def _refuse_second_derivative(ctx: Any, *_: Any) -> NoReturn:
    raise RuntimeError(
        'The fused kernels of capsroute have no second derivative. Use backend="reference".'
    )


CONTEXT = Operator(calls.CONTEXT, Call, DIFFERENTIABLE)
UNFOLDED = Operator(calls.UNFOLDED, UnfoldedCall, DIFFERENTIABLE)
AGREEMENT = Operator(calls.AGREEMENT, AgreementCall, 4)
SHARED = Operator(calls.SHARED, AgreementCall, 4)
PAIRED = Operator(calls.PAIRED, AgreementCall, 4)
OPERATORS = CONTEXT, UNFOLDED, AGREEMENT, SHARED, PAIRED
flops.tell_counters(OPERATORS)
