"""`ConvRouting`: it equals Procedure 1 at each place of a convolution's result."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import capsroute
from benchmarks.measure import peak_bytes
from capsroute import ConvRouting
from capsroute.agreement import conv
from capsroute.agreement.call import Call
from capsroute.agreement.op import OPERATOR
from tests.routing.cases import (
    assert_close,
    by_procedure,
    check_ops,
    device_of,
    error,
    in_float64,
    is_near,
    with_gradients,
)

GEOMETRIES = [
    ((13,), {"kernel_size": (3,), "stride": 2, "dilation": 2}),
    ((9, 8), {"kernel_size": 5, "padding": 2}),
    ((7, 5), {"kernel_size": (1, 2), "stride": (3, 1), "padding": (4, 0)}),
    ((1, 1), {"kernel_size": 1}),
    ((4, 3, 5), {"kernel_size": (3, 2, 3), "padding": 1, "stride": (1, 2, 1)}),
    ((6,), {"kernel_size": (2,), "stride": 4, "transposed": True}),
    ((5, 4), {"kernel_size": 4, "stride": 2, "padding": 1, "transposed": True}),
    (
        (4, 3, 2),
        {"kernel_size": (3, 1, 2), "dilation": 2, "padding": (3, 0, 1), "transposed": True},
    ),
]


def channels_last(x):
    return x.movedim(2, -1).contiguous().movedim(-1, 2)


def by_definition(layer, x, W, bias=None):
    name = f"conv{'_transpose' * layer.transposed}{x.dim() - 3}d"
    geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation")}
    each = [getattr(functional, name)(one, W, **geometry) for one in x.unbind(1)]
    votes = torch.stack(each, -1).unflatten(1, (layer.num_outputs, -1)).movedim((1, 2), (-2, -1))
    options = {name: getattr(layer, name) for name in ("similarity", "accumulate", "softmax_over")}
    v = by_procedure(votes.flatten(0, -4), None, bias=bias, **options)
    return v.view(*votes.shape[:-3], *v.shape[1:]).movedim((-2, -1), (1, 2))


def check(layer, x):
    names = [name for name, _ in layer.named_parameters()]
    inputs = [x, *(p.detach() + torch.randn_like(p) / 10 for p in layer.parameters())]

    def ours(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    found = with_gradients(ours, inputs)
    wanted = with_gradients(partial(by_definition, layer), in_float64(inputs))
    errors = [error(*pair) for pair in zip(found, wanted, strict=True)]
    assert max(errors) < 1e-5, errors
    with torch.no_grad():
        out = ours(*inputs)
    assert is_near(out, wanted[0])
    return found[0], out


@pytest.mark.parametrize(("places", "geometry"), GEOMETRIES)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("slab", [1, 700, 1 << 20])
def test_every_geometry_in_slabs_of_any_size(places, geometry, layout, slab, monkeypatch):
    monkeypatch.setattr(conv, "SLAB_ON_CPU", slab)
    layer = ConvRouting(3, 5, 2, bias=True, **geometry)
    for out in check(layer, layout(torch.randn(3, 2, 3, *places))):
        assert (
            out.is_contiguous() if layout != channels_last else out.movedim(2, -1).is_contiguous()
        )


@pytest.mark.parametrize("name", ["reference", "torch", "cpu", "triton"])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_every_back_end(require, name, layout):
    require(name)
    layer = ConvRouting(3, 4, 2, 2, backend=name, device=device_of(name))
    check(layer, layout(torch.randn(1, 2, 3, 3, 2, device=device_of(name))))


@pytest.mark.parametrize(
    "options", [{"similarity": "cosine"}, {"accumulate": False, "softmax_over": "inputs"}]
)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_the_options_of_routing(options, layout):
    layer = ConvRouting(4, 17, 3, (3, 3, 3), padding=1, bias=True, **options)
    check(layer, layout(torch.randn(2, 3, 4, 6, 7, 8)))


@pytest.mark.parametrize(("B", "count"), [(0, 2), (2, 0)])
def test_nothing_to_route(B, count):
    out, d_x = with_gradients(ConvRouting(3, 4, 2, 3), [torch.randn(B, count, 3, 5, 5)])
    assert out.shape == (B, 2, 4, 3, 3) and not out.any() and d_x.shape == (B, count, 3, 5, 5)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_the_votes_are_not_copied(require, layout, monkeypatch):
    require("cpu")
    x, seen = layout(torch.randn(2, 2, 3, 9, 9)), []
    layer = ConvRouting(3, 4, 2, 3, backend="cpu")
    monkeypatch.setattr(conv, "PLAIN", [None, partial(convolve_and_keep, made := [])])
    with torch.autograd.graph.saved_tensors_hooks(lambda y: seen.append(y) or y, lambda y: y):
        layer(x)
    assert [y.data_ptr() for y in seen if y.dim() == 5] == [made[0].data_ptr()]


def convolve_and_keep(made, *arguments, **options):
    made.append(functional.conv2d(*arguments, **options))
    return made[-1]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(16, 16, 1, 32, 32), (1, 16, 1, 512, 32)])
def test_inference_does_not_hold_all_the_votes(require, shape, transposed, monkeypatch):
    require("cpu")
    monkeypatch.setattr(conv, "SLAB_ON_CPU", 1 << 16)
    layer, x = ConvRouting(1, 4, 4, 3, padding=1, transposed=transposed), torch.randn(shape)
    votes = x.nbytes * 4 * 4
    assert peak_bytes(torch.no_grad()(partial(layer, x)), x.device) < votes / 4
    assert peak_bytes(partial(layer.requires_grad_(False), x), x.device) < votes / 4


def test_autocast():
    layer, x = ConvRouting(4, 8, 3, 3, bias=True), torch.randn(2, 2, 4, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x)
    found.sum().backward()
    assert found.dtype == torch.bfloat16 and is_near(found, layer(x))
    assert layer.bias.grad.dtype == layer.vote_weight.grad.dtype == torch.float32


@pytest.mark.compiles
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.first_case
def test_one_compiled_graph_for_all_sizes(transposed):
    torch.compiler.reset()
    layer = ConvRouting(3, 4, 2, 3, stride=2, bias=True, transposed=transposed)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (5, 6, 3, 9, 11)), ("fail_on_recompile", (2, 4, 3, 12, 7))):
        x = [torch.randn(shape)]
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, x), with_gradients(layer, x))


@pytest.mark.compiles
@pytest.mark.long
def test_export_fx_and_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    layer = ConvRouting(3, 4, 2, 3, bias=True, similarity="cosine").eval()
    x, other = torch.randn(5, 2, 3, 6, 7), channels_last(torch.randn(4, 2, 3, 6, 7))
    dynamic = ({0: torch.export.Dim("B")},)
    assert is_near(
        torch.export.export(layer, (x,), dynamic_shapes=dynamic).module()(other), layer(other)
    )
    assert is_near(torch.fx.symbolic_trace(layer)(x), layer(x))
    torch.onnx.export(layer, (x,), tmp_path / "layer.onnx", dynamic_shapes=dynamic, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    (found,) = session.run(None, {"capsules": other.contiguous().numpy()})
    assert is_near(torch.from_numpy(found), layer(other))


@pytest.mark.compiles
@pytest.mark.parametrize("is_last", [False, True])
def test_opcheck(require, is_last):
    require("cpu")
    votes, bias = torch.randn(2, 3, 4, 4, 5), torch.randn(4, 5 if is_last else 4)
    options = 2, True, False, True, 1.0, True, True, is_last
    check_ops(OPERATOR, Call(votes, None, None, None, bias, None, None, *options), "cpu")


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (2, 3, 5, 5), r"capsules must have shape \[B, I, input_dim=3, height, width\]"),
        ({}, (1, 2, 4, 5, 5), "capsules must have shape"),
        ({}, (1, 2, 3, 0, 5), "capsules must have places"),
        ({"dilation": 3}, (1, 2, 3, 6, 9), r"kernel_size exceeds the capsules' places \[6, 9\]"),
        ({"transposed": True, "padding": 2}, (1, 2, 3, 1, 9), "padding leaves no place"),
        ({"kernel_size": (1, 1, 1, 1)}, None, "kernel_size must have one to three axes"),
        ({"kernel_size": 0}, None, "kernel_size must be at least 1"),
        ({"stride": (1, 1, 1)}, None, "stride must have 2 axes"),
        ({"padding": -1}, None, "padding must be at least 0"),
        ({"padding": "same"}, None, "padding must be an integer"),
    ],
)
def test_errors_name_the_argument(options, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capsroute.ConvRouting(3, 4, 2, **{"kernel_size": 3} | options)(torch.randn(shape))
