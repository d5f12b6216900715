"""`readout_dim`: ones that are routed beside the context, and added to it."""

import pytest
import torch
from torch.nn.functional import linear, pad

from capsroute import ContextRouting, RoutingAttention
from capsroute.definition import algorithm_1
from tests.routing.cases import assert_close, is_near, make_module, placed_for, with_gradients
from tests.routing.test_module import make_data

each_form = pytest.mark.parametrize("options", [{}, {"num_outputs": 2, "route_dim": 8}])


def by_definition(module, context, capsules, mask):
    W = {name: x.double() for name, x in module.named_parameters()}
    routed = context
    if module.route_dim:
        routed, capsules = context @ W["context_in.weight"].T, capsules @ W["capsule_in.weight"].T
    names = "vote_weight", "query_weight", "gate_weight", "query_bias", "gate_bias"
    m = algorithm_1(pad(routed, (0, 5), value=1), capsules, *map(W.get, names), mask=mask)
    return context + linear(
        torch.cat([g[..., -5:] - 1 for g in m.unbind(2)], 2), W["readout.weight"]
    )


@each_form
def test_it_is_the_definition(backend, options):
    module, (*inputs, mask) = make_module(backend, readout_dim=5, **options), make_data(backend)
    found = with_gradients(lambda c, u: module(c, u, mask), inputs)
    exact = [x.double() for x in inputs]
    assert_close(found, with_gradients(lambda c, u: by_definition(module, c, u, mask), exact))


@each_form
@pytest.mark.parametrize("bias", [True, False])
def test_a_fresh_one_returns_exactly_its_context(backend, options, bias):
    context, capsules, mask = make_data(backend)
    module = ContextRouting(16, 12, readout_dim=5, bias=bias, **placed_for(backend), **options)
    assert torch.equal(module(context, capsules, mask), context)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 1
    module.reset_parameters()
    assert torch.equal(module(context, capsules, mask), context)
    assert not module.query_weight[:, -5:].any() and module.query_weight[:, :-5].all()


@each_form
@pytest.mark.folded
def test_prepared_beams_and_traces(backend, options):
    module, (_, capsules, mask) = make_module(backend, readout_dim=5, **options), make_data(backend)
    context, prepared = make_data(backend, B=6)[0], module.prepare(capsules, mask)
    repeated = capsules.repeat_interleave(2, 0), mask.repeat_interleave(2, 0)
    out, c = module(context, prepared, return_couplings=True)
    assert is_near(out, module(context, *repeated))
    assert is_near(c, module.trace(context, *repeated).c[-1])


@each_form
def test_every_parameter_gets_a_gradient(options):
    module = make_module("auto", readout_dim=5, **options).cpu()
    module(*make_data("cpu")).sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_residual_stream(dtype):
    context, capsules, mask = make_data("cpu")
    with torch.autocast("cpu", dtype):
        assert torch.equal(ContextRouting(16, 12, readout_dim=5)(context, capsules, mask), context)


def test_a_context_of_zeros_can_still_read():
    """Gates alone would leave it at 0."""
    attention = make_module("auto", kind=RoutingAttention, batch_first=True, readout_dim=5).cpu()
    query, key, _ = make_data("cpu")
    assert attention(torch.zeros_like(query), key, key)[0].all()


def test_route_dim_keeps_a_wide_context_on_the_kernels(require):
    require("cpu")
    assert ContextRouting(4_096, 8, readout_dim=64, route_dim=64).chosen_backend() == "cpu"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"readout_dim": 0}, "readout_dim must"), ({"readout_dim": 4, "fuse": False}, "fuse must")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ContextRouting(4, 4, **options)
