"""A pickle names nothing but `capsroute` itself, so no move inside the package can break it."""

import io
import pickle
import pickletools

import pytest
import torch

import capsroute
from tests.routing.cases import make_module
from tests.routing.test_module import make_data


def everything():
    routing, (context, capsules, mask) = make_module("auto", route_dim=8).cpu(), make_data("cpu")
    with torch.no_grad():
        results = routing.prepare(capsules, mask), routing.trace(context, capsules, mask)
    public = [getattr(capsroute, name) for name in capsroute.__all__]
    return [
        routing,
        [capsroute.RoutingAttention(4, readout_dim=2, bias=bias) for bias in (True, False)],
        [capsroute.DynamicRouting(4, 4, 2), capsroute.ConvRouting(4, 4, 2, 1, bias=True)],
        *results,
        [*public, capsroute.add_adapters([torch.nn.Linear(4, 4)], 4, 4)],
    ]


def test_only_the_package_is_named():
    steps = pickletools.genops(pickle.dumps(everything(), protocol=2))
    modules = {names.split()[0] for step, names, _ in steps if step.name == "GLOBAL"}
    assert {name for name in modules if "capsroute" in name} == {"capsroute"}


def test_a_whole_model_comes_back():
    routing, _, _, _, trace, _ = saved = everything()
    torch.save(saved, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    data = make_data("cpu")
    assert torch.equal(loaded[0](*data), routing(*data))
    assert torch.equal(loaded[4].weights, trace.weights)
    with pytest.raises(ValueError, match="prepared by another module"):
        loaded[0](data[0], loaded[3])
