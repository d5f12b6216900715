"""Inputs for the operator, and the comparison of a back end with the float64 definition."""

from functools import partial

import pytest
import torch

import capsroute
from capsroute.context import folding
from capsroute.context.functional import make_call, with_dropout
from capsroute.definition import algorithm_1, procedure_1
from capsroute.runtime import dispatch

NAMES = "context capsules vote_weight query_weight gate_weight query_bias gate_bias".split()  # noqa: SIM905
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE, HARD_GRADIENT_TOLERANCE = 2e-5, 2e-4, 5e-3
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def device_of(backend):
    return "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"


def is_simulated(backend):
    return backend in ("triton", "cuda") and not torch.cuda.is_available()


def dtype_of(backend):
    """The most exact dtype that the back end and any forced plan take, short of float64."""
    is_one_pass = backend == "triton" and dispatch.forced.get("forward") == "triton.one_pass"
    return torch.float16 if backend == "cuda" or is_one_pass else torch.float32


def covers(backend, J, softmax_over):
    return not (backend == "cuda" and softmax_over == "outputs" and J > 1)


def outputs_for(backend, J, softmax_over):
    """J, or 1 where the back end leaves that J to another."""
    return J if covers(backend, J, softmax_over) else 1


def make_inputs(backend, B=2, T=3, N=7, J=1, Dm=16, Du=16, Dv=12, mean=0.0, dtype=None):
    """The seven tensors, in the function's order. W_v is not zero, so the picture matters."""
    tensors = [
        torch.randn(B, T, Dm) + mean,
        torch.randn(B, N, Du) + mean,
        torch.randn(J, Dv, Du) / Du**0.5 / max(1.0, mean),
        torch.randn(Du, Dm) / Dm**0.5,
        torch.randn(Dm, Dv) / Dv**0.5,
        torch.randn(Du) * 0.3,
        1 + torch.randn(Dm) * 0.3,
    ]
    return [x.to(device_of(backend), dtype or dtype_of(backend)) for x in tensors]


def make_mask(inputs, share=0.7):
    return (torch.rand(inputs[1].shape[:2]) < share).to(inputs[1].device)


def placed_for(backend):
    return {"backend": backend, "device": device_of(backend), "dtype": dtype_of(backend)}


def make_module(backend, context_dim=16, capsule_dim=12, kind=capsroute.ContextRouting, **options):
    """A module as after some training: a fresh one ignores the picture."""
    module = kind(context_dim, capsule_dim, backend=backend, **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * 0.2
    return module.to(device_of(backend), dtype_of(backend))


def by_definition(*inputs, dropout_p=0.0, **options):
    """`keep` must come with any dropout."""
    keep_p = (1 - dropout_p) ** (1 / options.get("iterations", 3))
    return algorithm_1(*inputs, keep_scale=1 / keep_p if keep_p else 0.0, **options)


def as_call(inputs, mask=None, iterations=3):
    return make_call(*inputs[:2], inputs[2:], mask, iterations, "inputs", "mean", 1e-6)


def folded(call):
    return folding.folded(call, is_eager=False)


def check_ops(operator, call, backend, with_tape=True):
    request = call.request()
    layout = dispatch.choose_layout(backend, type(request), request, True, True)
    tensors, rest = call.leaves, (*call[len(call.leaves) :], backend, layout)
    leaves = [x if x is None else x.clone().requires_grad_(with_tape) for x in tensors]
    with_second = with_tape and tensors[1] is not None
    torch.library.opcheck(operator.forward_op, (*leaves, *rest, with_second, with_tape))
    out, tape = operator.forward_op(*tensors, *rest, True, True)
    d_out = torch.randn_like(out)
    torch.library.opcheck(operator.backward_op, (*tensors, *rest, with_second, d_out, *tape))


def with_gradients(function, inputs, d_out=None):
    """The output, then each input's gradient. Without `d_out`, a fixed one is used."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    if d_out is None:  # Exact in every dtype.
        d_out = (
            torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).mul(8).round() / 8
        )
    given = [x for x in leaves if x is not None]
    return [out.detach(), *torch.autograd.grad(out, given, d_out.to(out), materialize_grads=True)]


def on(backend, **options):
    return partial(capsroute.context_routing, backend=backend, **options)


def in_float64(inputs):
    return [None if x is None else x.double() for x in inputs]


def error(found, wanted):
    """The relative L2 distance, or the absolute one from a tensor of zeros."""
    assert found.shape == wanted.shape
    distance, size = (found.double() - wanted.double()).norm(), wanted.double().norm()
    return (distance / size if size > 0 else distance).item()


def is_near(found, wanted, roundings=8):
    """By the promise for a float32 output, or within a few roundings of a 16-bit one."""
    is_half = found.dtype.itemsize == 2
    return error(found, wanted) <= (
        roundings * torch.finfo(found.dtype).eps if is_half else OUTPUT_TOLERANCE
    )


def assert_close(found, wanted, gradient_tolerance=GRADIENT_TOLERANCE):
    """Compares two results of `with_gradients`."""
    errors = [error(a, b) for a, b in zip(found, wanted, strict=True)]
    if found[0].dtype.itemsize == 2:
        gradient_tolerance = 12 * torch.finfo(found[0].dtype).eps
    assert is_near(found[0], wanted[0]) and all(e <= gradient_tolerance for e in errors[1:]), errors


def assert_matches_definition(backend, inputs, tolerance=GRADIENT_TOLERANCE, mask=None, **options):
    torch.manual_seed(7)
    call = as_call([*inputs, None, None][:7], iterations=options.get("iterations", 3))
    keep = with_dropout(call, options.get("dropout_p", 0)).keep
    definition = partial(by_definition, mask=mask, keep=keep, **options)
    wanted = with_gradients(definition, in_float64(inputs))
    torch.manual_seed(7)
    found = with_gradients(on(backend, mask=mask, **options), inputs)
    if inputs[0].dtype == torch.float32:
        assert_close(found, wanted, tolerance)
        return found
    # The promise is of a median. A single draw gets a floor of two roundings beside it.
    floor, rounded = 2 * torch.finfo(inputs[0].dtype).eps, with_gradients(definition, inputs)
    for i, (ours, theirs, exact) in enumerate(zip(found, rounded, wanted, strict=True)):
        their_error = error(theirs, exact) if theirs.isfinite().all() else 0
        assert error(ours, exact) <= (3 if i else 2) * their_error + floor, (i, their_error)
    return found


def make_votes(backend, B=2, count=7, J=3, D=16, dtype=None):
    """The votes and the initial logits of routing by agreement."""
    tensors = torch.randn(B, count, J, D) / D**0.5, torch.randn(count, J)
    return [x.to(device_of(backend), dtype or dtype_of(backend)) for x in tensors]


def agree_on(backend, **options):
    return partial(capsroute.dynamic_routing, backend=backend, **options)


def by_procedure(votes, initial_logits, return_couplings=False, **options):
    results = procedure_1(votes, initial_logits, **options)
    return results if return_couplings else results[0]


def assert_matches_procedure(backend, inputs, **options):
    found = with_gradients(agree_on(backend, **options), inputs)
    tolerance = HARD_GRADIENT_TOLERANCE if options.get("iterations", 3) > 3 else GRADIENT_TOLERANCE
    assert_close(
        found, with_gradients(partial(by_procedure, **options), in_float64(inputs)), tolerance
    )
    return found
