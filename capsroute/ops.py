"""The plans as torch.library operators, with their fake shapes and autograd.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo. A plain eager
call goes round the forward op, since the dispatcher would cost the host more than a launch does.
"""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from capsroute import dispatch
from capsroute.backends import calls, plans_of
from capsroute.backends.calls import DIFFERENTIABLE, AgreementCall, Call
from capsroute.options import without_autocast

_library = torch.library.Library("capsroute", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    float: "float",
}
# A private name. Should PyTorch drop it, every call takes the op.
_count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and no tracer or mode wants to see what is called."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _count_dispatch_modes():
        return False
    for x in tensors:
        if x is not None and (type(x) not in (Tensor, nn.Parameter) or x.is_neg()):
            return False
    return not torch.overrides.has_torch_function_unary(tensors[0])


class Operator:
    """A forward and a backward op. Their arguments: a call's fields, a back end and a layout.

    A call starts with its tensors, and those with its `differentiable` ones. The gradient of the
    second is computed only if it is wanted.
    """

    def __init__(self, name: str, call: Any, differentiable: int) -> None:
        self.name, self.call, self.differentiable = name, call, differentiable
        types = {field: _SCHEMA_TYPES[kind] for field, kind in call.__annotations__.items()}
        self.tensors = sum(kind.startswith("Tensor") for kind in types.values())
        fields = ", ".join(f"{kind} {field}" for field, kind in types.items())
        fields += ", str backend, str layout"
        self.forward_op = _define(
            name,
            f"({fields}, bool with_tape) -> (Tensor, Tensor[])",
            self.forward,
            self.forward_shapes,
        )
        self.backward_op = _define(
            f"{name}_backward",
            f"({fields}, Tensor[] tape, Tensor d_out, bool with_second) -> Tensor[]",
            self.backward,
            self.backward_shapes,
        )
        torch.library.register_autograd(
            self.forward_op, self.differentiate, setup_context=self.setup_context, lib=_library
        )
        torch.library.register_autograd(self.backward_op, _refuse_second_derivative, lib=_library)

    def __call__(self, fields: tuple, backend: str, kept: list[Tensor] | None = None) -> Tensor:
        """If a list is given as `kept`, the tape is added to it."""
        call, leaves = self.call(*fields), fields[: self.differentiable]
        with_tape = torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in leaves
        )
        if is_eager(fields[: self.tensors]) and 0 not in call.out_shape:
            if with_tape:
                return _EagerCall.apply(self, call, backend, kept, *leaves)
            out, tape, _ = self.run(call, backend, None, kept is not None)
        else:
            layout = dispatch.choose_layout(backend, _without_dynamic_sizes(call.describe()))
            out, tape = self.forward_op(*fields, backend, layout, with_tape or kept is not None)
        if kept is not None:
            kept.extend(tape)
        return out

    def run(
        self, call: Any, backend: str, layout: str | None, with_tape: bool
    ) -> tuple[Tensor, list[Tensor], str]:
        if with_tape:
            plan, layout = dispatch.choose_plan(call, backend, "forward", layout)
        else:
            plan, layout = dispatch.choose_plan(call, backend, "inference", None)
        dispatch.counts[plan.name] += 1
        tape = plan.new_tape(call) if with_tape else []
        with without_autocast(call[0].device):
            return plan.forward(call, tape), tape, layout

    def forward_shapes(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        *fields, _, layout, with_tape = arguments
        call = self.call(*fields)
        out = call[0].new_empty(call.out_shape)
        if not with_tape:
            return out, []
        request = calls.Request._make((*call.describe()[:8], 0, 0, 0, ()))
        plan = next(plan for plan in plans_of(self.name) if plan.layout(request) == layout)
        return out, plan.new_tape(call)

    def forward(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        *fields, backend, layout, with_tape = arguments
        call = self.call(*fields)
        if 0 in call.out_shape:
            out, tape = self.forward_shapes(*arguments)
            return out, [part.zero_() for part in tape]
        return self.run(call, backend, layout, with_tape)[:2]

    def backward_shapes(self, *arguments: Any) -> list[Tensor]:
        inputs, with_second = arguments[: self.differentiable], arguments[-1]
        return [
            inputs[0].new_empty(0)
            if x is None
            else x.new_empty(x.shape if i != 1 or with_second else 0)
            for i, x in enumerate(inputs)
        ]

    def backward(self, *arguments: Any) -> list[Tensor]:
        *fields, backend, layout, tape, d_out, with_second = arguments
        if d_out.numel() == 0:
            return [gradient.zero_() for gradient in self.backward_shapes(*arguments)]
        call = self.call(*fields)
        plan, _ = dispatch.choose_plan(call, backend, "backward", layout)
        with without_autocast(d_out.device):
            return plan.backward(call, tape, d_out, with_second)

    def setup_context(
        self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]
    ) -> None:
        _, tape = output
        ctx.save_for_backward(*inputs[: self.tensors], *tape)
        ctx.settings = inputs[self.tensors : -1]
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
                _, tape = self.forward_op(*arguments, True)
        found = self.backward_op(*arguments, tape, d_out, wanted[1])
        return [gradient if wanted[i] else None for i, gradient in enumerate(found)]


class _EagerCall(torch.autograd.Function):
    """Here the tape's layout is still free, so every plan can compete."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, call: Any, backend: str, kept: list | None, *_: Tensor
    ) -> Tensor:
        out, tape, layout = operator.run(call, backend, None, True)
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


def _refuse_second_derivative(ctx: Any, _: Any) -> NoReturn:
    raise RuntimeError(
        'The fused kernels of capsroute have no second derivative. Use backend="reference".'
    )


CONTEXT = Operator(calls.CONTEXT, Call, DIFFERENTIABLE)
AGREEMENT = Operator(calls.AGREEMENT, AgreementCall, 4)
SHARED = Operator(calls.SHARED, AgreementCall, 4)
PAIRED = Operator(calls.PAIRED, AgreementCall, 4)
