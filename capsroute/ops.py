"""The fused back ends as torch.library operators, with their fake shapes and autograd.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from capsroute.backends import FUSED
from capsroute.backends.base import DIFFERENTIABLE, AgreementCall, Backend, Call
from capsroute.options import is_autocasting

_library = torch.library.Library("capsroute", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    bool: "bool",
    float: "float",
}


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


class Operator:
    """A forward and a backward op, whose arguments are a call's fields and then a back end's name.

    A call starts with its tensors, and those with its `differentiable` ones. The gradient of the
    second is computed only if it is wanted.
    """

    def __init__(
        self, name: str, call: Any, differentiable: int, kernels: Callable[[Backend], Any]
    ) -> None:
        self.call, self.differentiable, self.kernels = call, differentiable, kernels
        types = {field: _SCHEMA_TYPES[kind] for field, kind in call.__annotations__.items()}
        self.tensors = sum(kind.startswith("Tensor") for kind in types.values())
        fields = ", ".join(f"{kind} {field}" for field, kind in types.items()) + ", str backend"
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
            self.forward_op, self.differentiate, setup_context=self.remember, lib=_library
        )
        torch.library.register_autograd(self.backward_op, _refuse_second_derivative, lib=_library)

    def forward_shapes(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        *fields, backend, with_tape = arguments
        call = self.call(*fields)
        tape = self.kernels(FUSED[backend]).new_tape(call) if with_tape else []
        return call[0].new_empty(call.out_shape), tape

    def forward(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        *fields, backend, with_tape = arguments
        call, kernels = self.call(*fields), self.kernels(FUSED[backend])
        if 0 in call.out_shape:
            out, tape = self.forward_shapes(*arguments)
            return out, [part.zero_() for part in tape]
        tape = kernels.new_tape(call) if with_tape else []
        with without_autocast(call[0].device):
            return kernels.forward(call, tape), tape

    def backward_shapes(self, *arguments: Any) -> list[Tensor]:
        with_second = arguments[-1]
        return [
            x.new_empty(x.shape if i != 1 or with_second else 0)
            for i, x in enumerate(arguments[: self.differentiable])
        ]

    def backward(self, *arguments: Any) -> list[Tensor]:
        *fields, backend, tape, d_out, with_second = arguments
        if d_out.numel() == 0:
            return [gradient.zero_() for gradient in self.backward_shapes(*arguments)]
        with without_autocast(d_out.device):
            return self.kernels(FUSED[backend]).backward(
                self.call(*fields), tape, d_out, with_second
            )

    def remember(
        self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]
    ) -> None:
        _, tape = output
        ctx.save_for_backward(*inputs[: self.tensors], *tape)
        ctx.settings = inputs[self.tensors : -1]
        ctx.mark_non_differentiable(*tape)
        ctx.set_materialize_grads(False)  # Or autograd would fill a tape's worth of zeros.

    def differentiate(self, ctx: Any, d_out: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        call, tape = (*saved[: self.tensors], *ctx.settings), list(saved[self.tensors :])
        gradients: list[Tensor | None] = [None] * (len(call) + 1)
        if d_out is None:
            return tuple(gradients)
        if not tape:  # The call was traced without gradients, as by torch.export under no_grad.
            with torch.no_grad():
                _, tape = self.forward_op(*call, True)
        wanted = ctx.needs_input_grad
        for i, gradient in enumerate(self.backward_op(*call, tape, d_out, wanted[1])):
            gradients[i] = gradient if wanted[i] else None
        return tuple(gradients)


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


CONTEXT = Operator("context_routing", Call, DIFFERENTIABLE, lambda backend: backend)
AGREEMENT = Operator("dynamic_routing", AgreementCall, 2, lambda backend: backend.agreement)
context_op, agreement_op = CONTEXT.forward_op, AGREEMENT.forward_op
