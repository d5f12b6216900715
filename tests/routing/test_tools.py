"""The default back end under PyTorch's tools: ONNX, TorchScript, the FLOP counter and vmap."""

import copy
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.flop_counter import FlopCounterMode

import capsroute
from capsroute import ContextRouting, DynamicRouting, RoutingAttention
from capsroute.runtime import tracing
from tests.routing.cases import agree_on, assert_close, is_near, make_module, with_gradients
from tests.routing.test_module import make_data


class Attending(nn.Module):
    """Its key and its value are two views of one tensor."""

    def __init__(self):
        super().__init__()
        self.attention = make_module("auto", kind=RoutingAttention).cpu()

    def forward(self, x, memory, mask):
        x, key, value = (part.transpose(0, 1) for part in (x, memory, memory))
        return self.attention(x, key, value, ~mask, need_weights=False)[0]


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer = DynamicRouting(12, 8, 3, **options)

    def forward(self, x, capsules, mask):
        return self.layer(capsules, mask) * x[:, :1, :8]


MODELS = {
    "context": lambda: make_module("auto", num_outputs=2, route_dim=8).cpu(),
    "readout": lambda: make_module("auto", readout_dim=4).cpu(),
    "attention": Attending,
    "shared": Layer,
    "paired": partial(Layer, num_inputs=7),
}
each_model = pytest.mark.parametrize("kind", MODELS)


def other_data(kind):
    """Of other sizes than those that were traced."""
    return make_data("cpu", B=2, T=9, N=7 if kind == "paired" else 30)


@each_model
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.compiles
def test_onnx_runtime_agrees(kind, dynamo, tmp_path):
    model, names = MODELS[kind]().eval(), ["x", "capsules", "mask"]
    pictures = {0: "B"} if kind == "paired" else {0: "B", 1: "N"}
    axes = [{0: "B", 1: "T"}, pictures, pictures]
    sizes = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    sizes = {"dynamic_shapes": axes} if dynamo else sizes
    path, data = tmp_path / "model.onnx", make_data("cpu", T=4)
    torch.onnx.export(model, data, path, input_names=names, dynamo=dynamo, verbose=False, **sizes)
    data = other_data(kind)
    feed = {name: x.numpy() for name, x in zip(names, data, strict=True)}
    (found,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert is_near(torch.from_numpy(found), model(*data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.compiles
def test_the_older_exporter_takes_each_module_on_its_own(tmp_path):
    x, capsules, _ = make_data("cpu")
    attention = make_module("auto", kind=RoutingAttention, batch_first=True).cpu()
    for model, data in ((Layer().layer, [capsules]), (attention, [x, capsules, capsules])):
        torch.onnx.export(model.eval(), tuple(data), tmp_path / "model.onnx", dynamo=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), data, strict=False)}
        wanted = model(*data)[0] if model is attention else model(*data)
        assert is_near(torch.from_numpy(session.run(None, feed)[0]), wanted)


@each_model
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_trace_needs_no_python_and_takes_other_sizes(kind):
    model, data = MODELS[kind]().eval(), other_data(kind)
    traced = torch.jit.trace(model, make_data("cpu"))
    assert is_near(traced(*data), model(*data))
    kinds = {node.kind() for node in traced.inlined_graph.nodes()}
    assert "prim::PythonOp" not in kinds and not any("capsroute" in name for name in kinds)


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.routing = make_module("auto").cpu()

    def forward(self, x, capsules, mask):
        m = capsroute.context_routing(
            x, capsules, *self.routing.parameters(recurse=False), mask=mask
        )
        v, c = capsroute.dynamic_routing(m.transpose(1, 2), return_couplings=True)
        prepared = self.routing.prepare(capsules, mask)
        weights = self.routing.trace(x, prepared).weights
        return capsroute.squash(v) * c.sum() + self.routing(x, prepared) * weights.std()


@pytest.mark.parametrize("kind", [*MODELS, "functions"])
def test_a_symbolic_trace_calls_the_kernels_for_any_sizes(kind):
    model, data = MODELS.get(kind, Functions)(), other_data(kind)
    traced = torch.fx.symbolic_trace(model)
    assert torch.equal(traced(*data), model(*data))
    assert torch.equal(copy.deepcopy(traced)(*data), model(*data))


def test_a_symbolic_trace_never_applies_a_hook_twice():
    class WithLeaves(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, DynamicRouting)

    model, data = Layer(), make_data("cpu")
    model.layer.register_forward_hook(lambda _, __, out: 2 * out)
    with pytest.raises(RuntimeError, match="is_leaf_module"):
        torch.fx.symbolic_trace(model)
    assert torch.equal(torch.fx.GraphModule(model, WithLeaves().trace(model))(*data), model(*data))


@pytest.mark.compiles
def test_exported_attention_takes_two_views_of_its_key():
    model, data = Attending(), make_data("cpu")
    assert is_near(torch.export.export(model, data).module()(*data), model(*data))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (partial(ContextRouting, 64, 48, 2), [(8, 16, 64), (8, 100, 48)]),
        (partial(ContextRouting, 64, 48), [(8, 16, 64), (8, 5, 48)]),  # few capsules
        (partial(ContextRouting, 64, 48), [(1, 2, 64), (1, 100, 48)]),  # few rows
        (partial(DynamicRouting, 32, 16, 4), [(8, 100, 32)]),
        (partial(DynamicRouting, 8, 16, 4, 100), [(8, 100, 8)]),
        (lambda backend: agree_on(backend, mask=torch.ones(4, 100).bool()), [(4, 100, 10, 16)]),
    ],
)
def test_the_flop_counter_counts_the_kernels_as_it_counts_the_reference(require, make, shapes):
    require("cpu")
    counts = []
    for backend in ("reference", "cpu"):
        with FlopCounterMode(display=False) as counter:
            out = make(backend=backend)(*(torch.randn(x, requires_grad=True) for x in shapes))
            forward = counter.get_total_flops()
            out.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[1] == pytest.approx(counts[0], rel=0.15)


def by_vmap(function, x):
    out = function(x := x.requires_grad_())
    basis = torch.eye(out.numel()).view(-1, *out.shape)
    return torch.vmap(lambda d: torch.autograd.grad(out, x, d, retain_graph=True)[0])(basis)


def by_flag(function, x):
    out = function(x := x.requires_grad_())
    basis = torch.eye(out.numel()).view(-1, *out.shape)
    return torch.autograd.grad(out, x, basis, is_grads_batched=True)[0]


@each_model
@pytest.mark.parametrize(
    "batched",
    [by_vmap, by_flag, partial(jacobian, vectorize=True), lambda f, x: torch.func.jacrev(f)(x)],
    ids=["vmap", "is_grads_batched", "vectorize", "jacrev"],
)
def test_batched_gradients(kind, batched):
    model, (x, capsules, mask) = MODELS[kind](), make_data("cpu", B=1, T=1)
    function = partial(model, x, mask=mask)
    wanted = jacobian(function, capsules)
    assert is_near(batched(function, capsules).view_as(wanted), wanted)


@each_model
def test_without_pytorchs_private_names_only_speed_is_lost(kind, monkeypatch):
    model, (*data, mask) = MODELS[kind](), make_data("cpu")
    function = partial(model, mask=mask)
    wanted = with_gradients(function, data)
    monkeypatch.setattr(tracing, "_count_dispatch_modes", lambda: 1)
    assert_close(with_gradients(function, data), wanted)
    monkeypatch.setattr(tracing, "_is_in_torch_func", None)
    monkeypatch.setattr(tracing, "_assert_async", None)
    assert_close(with_gradients(function, data), wanted)
