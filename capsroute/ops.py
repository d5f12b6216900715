"""The fused back ends as two torch.library operators, with their fake shapes and autograd.

`Library.define` is used rather than `custom_op`, whose first call imports Dynamo.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from capsroute.backends import FUSED
from capsroute.backends.base import DIFFERENTIABLE, TENSORS, Call
from capsroute.options import is_autocasting

_CALL = (
    "Tensor context, Tensor capsules, Tensor query_weight, Tensor query_bias, Tensor gate_weight, "
    "Tensor gate_bias, Tensor gram_weight, Tensor? mask, Tensor? statistics, Tensor? keep, "
    "int iterations, bool softmax_over_outputs, float alpha_power, float beta_power, "
    "float keep_scale, float eps, str backend"
)
_library = torch.library.Library("capsroute", "DEF")
_library.define(
    f"context_routing({_CALL}, bool with_tape) -> (Tensor, Tensor[])",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    f"context_routing_backward({_CALL}, Tensor[] tape, Tensor d_out, bool with_capsules)"
    " -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
forward_op = torch.ops.capsroute.context_routing.default
backward_op = torch.ops.capsroute.context_routing_backward.default


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def _forward_shapes(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    *fields, backend, with_tape = arguments
    call = Call(*fields)
    B, T, _, J, Dm, _ = call.sizes
    return call.context.new_empty(B, T, J, Dm), FUSED[backend].new_tape(call) if with_tape else []


def _forward(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    *fields, backend, with_tape = arguments
    call = Call(*fields)
    if call.context.numel() == 0:
        out, tape = _forward_shapes(*arguments)
        return out, [part.zero_() for part in tape]
    tape = FUSED[backend].new_tape(call) if with_tape else []
    with without_autocast(call.context.device):
        return FUSED[backend].forward(call, tape), tape


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    with_capsules = arguments[-1]
    return [
        x.new_empty(x.shape if i != 1 or with_capsules else 0)
        for i, x in enumerate(arguments[:DIFFERENTIABLE])
    ]


def _backward(*arguments: Any) -> list[Tensor]:
    *fields, backend, tape, d_out, with_capsules = arguments
    if d_out.numel() == 0:
        return [gradient.zero_() for gradient in _backward_shapes(*arguments)]
    with without_autocast(d_out.device):
        return FUSED[backend].backward(Call(*fields), tape, d_out, with_capsules)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]) -> None:
    _, tape = output
    ctx.save_for_backward(*inputs[:TENSORS], *tape)
    ctx.settings = inputs[TENSORS:-1]
    ctx.mark_non_differentiable(*tape)
    ctx.set_materialize_grads(False)  # Or autograd would fill a tape's worth of zeros.


def _differentiate(ctx: Any, d_out: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    call, tape = (*saved[:TENSORS], *ctx.settings), list(saved[TENSORS:])
    gradients: list[Tensor | None] = [None] * (len(call) + 1)
    if d_out is None:
        return tuple(gradients)
    if not tape:  # The call was traced without gradients, as by torch.export under no_grad.
        with torch.no_grad():
            _, tape = forward_op(*call, True)
    wanted = ctx.needs_input_grad
    for i, gradient in enumerate(backward_op(*call, tape, d_out, wanted[1])):
        gradients[i] = gradient if wanted[i] else None
    return tuple(gradients)


def _refuse_second_derivative(ctx: Any, _: Any) -> NoReturn:
    raise RuntimeError(
        'The fused kernels of capsroute have no second derivative. Use backend="reference".'
    )


_library.impl("context_routing", _forward, "CompositeExplicitAutograd")
_library.impl("context_routing_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _forward_shapes, lib=_library)
torch.library.register_fake(backward_op, _backward_shapes, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_remember, lib=_library)
torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
