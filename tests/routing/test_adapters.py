"""`add_adapters` on PyTorch's own layers. test_hugging_face.py has whole models."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import capsroute
from tests.routing.cases import GRADIENT_TOLERANCE, error, is_near
from tests.routing.test_module import make_data


def trained(adapters):
    with torch.no_grad():
        for parameter in adapters.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    return adapters


@pytest.fixture
def model():
    """Two layers, whose adapters are `model.adapters`."""
    return Stack()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.adapters = trained(capsroute.add_adapters(self.layers, 16, 12, readout_dim=4))

    def forward(self, x):
        return self.layers(x)

    def by_hand(self, x, *capsules):
        for layer, routing in zip(self.layers, self.adapters, strict=True):
            x = routing(layer.forward(x), *capsules)
        return x


def read(model, x, *capsules):
    with model.adapters.reading(*capsules):
        return model(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_result_is_routed_and_beams_share_their_capsules(model, mode):
    with mode():
        (x, *capsules), beams = make_data("cpu"), make_data("cpu", B=6)[0]
        assert is_near(read(model, x, *capsules), model.by_hand(x, *capsules))
        repeated = [each.repeat_interleave(2, 0) for each in capsules]
        assert is_near(read(model, beams, *capsules), model.by_hand(beams, *repeated))


def test_blocks_nest_and_outside_them_the_model_is_the_original(model):
    x, capsules, _ = make_data("cpu")
    original = model.layers[1].forward(model.layers[0].forward(x))
    with pytest.raises(KeyError), model.adapters.reading(capsules):
        assert is_near(read(model, x, -capsules), model.by_hand(x, -capsules))
        assert is_near(model(x), model.by_hand(x, capsules))
        raise KeyError
    assert torch.equal(model(x), original)
    with model.adapters.reading(capsules):
        model.adapters.remove()
        assert torch.equal(model(x), original)
    with pytest.raises(RuntimeError, match="on no layers"):
        read(model, x, capsules)


@torch.no_grad()
def test_decoding_prepares_once_and_again_when_the_weights_change(model, monkeypatch):
    (x, capsules, _), calls, prepare = make_data("cpu"), [], model.adapters[0].prepare
    monkeypatch.setattr(model.adapters[0], "prepare", lambda *a: calls.append(1) or prepare(*a))
    with model.adapters.reading(capsules):
        model(x), model(x)
        assert len(calls) == 1
        trained(model.adapters)
        assert is_near(model(x), model.by_hand(x, capsules))


def keeping(function, x):
    return checkpoint(function, x, use_reentrant=False)


def reentering(function, x):
    return checkpoint(function, x, use_reentrant=True)


def each_layer(how, layers, x):
    return how(layers[1], how(layers[0], x))


CHECKPOINTS = {
    "each layer": partial(each_layer, keeping),
    "each layer, reentrant": partial(each_layer, reentering),
    "all layers": lambda layers, x: keeping(lambda y: layers(y * 1) * 1, x),
    "all layers, reentrant": reentering,
    **{
        f"{inner.__name__} in {outer.__name__}": partial(
            lambda outer, inner, layers, x: outer(partial(each_layer, inner, layers), x),
            outer,
            inner,
        )
        for outer in (keeping, reentering)
        for inner in (keeping, reentering)
    },
}


def gradients(model, run, around_backward=nullcontext):
    """Of three passes on one input: with two sets of capsules, and with none."""
    torch.manual_seed(1)
    x, capsules, mask = make_data("cpu")
    model.zero_grad()
    with model.adapters.reading(capsules, mask):
        loss = run(model.layers, x.requires_grad_()).square().sum()
    loss = loss + run(model.layers, x).square().sum()
    with model.adapters.reading(capsules.flip(0)):
        loss = loss - run(model.layers, x).square().sum() / 2
    gc.collect(0)
    with around_backward():
        loss.backward()
    return torch.cat([y.grad.flatten() for y in (x, *model.parameters()) if y.requires_grad])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_each_pass_is_recomputed_with_its_own_capsules(model, run, is_frozen):
    model.adapters.requires_grad_(not is_frozen)
    wanted = gradients(model, nn.Sequential.__call__)
    for around in (nullcontext, partial(model.adapters.reading, torch.randn(3, 2, 12))):
        assert error(gradients(model, run, around), wanted) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("how", [keeping, reentering])
def test_a_checkpoint_around_the_whole_block(model, how):
    x, capsules, _ = make_data("cpu")
    (wanted,) = torch.autograd.grad(model.by_hand(x.requires_grad_(), capsules).sum(), x)
    how(lambda y: read(model, y, capsules), x).sum().backward()
    assert is_near(x.grad, wanted)


@pytest.mark.parametrize("how", [keeping, reentering])
@pytest.mark.parametrize("has_backward", [False, True])
def test_the_capsules_are_freed_with_the_graph(model, how, has_backward):
    x, capsules, _ = make_data("cpu")
    with model.adapters.reading(capsules):
        out = each_layer(how, model.layers, x.requires_grad_())
    if has_backward:
        out.sum().backward()
    alive = weakref.ref(capsules)
    del capsules, out
    gc.collect()
    assert alive() is None


def test_capsules_that_were_overwritten_before_backward_are_refused(model):
    x, capsules, _ = make_data("cpu")
    with model.adapters.reading(capsules):
        out = keeping(model, x)
    capsules.normal_()
    with pytest.raises(RuntimeError, match="changed in place"):
        out.sum().backward()


@pytest.mark.compiles
def test_compiled(model):
    (x, capsules, mask), compiled = make_data("cpu"), partial(torch.compile, backend="aot_eager")
    whole, around = compiled(model, fullgraph=True), compiled(read, fullgraph=True)
    for given in (capsules, -capsules):
        with model.adapters.reading(given, mask):
            assert is_near(whole(x), model.by_hand(x, given, mask))
        assert is_near(around(model, x, given, mask), model.by_hand(x, given, mask))
    assert is_near(whole(x), model(x))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "how", [keeping, *(pytest.param(x, marks=pytest.mark.slow) for x in (reentering, "inside"))]
)
def test_compiled_and_checkpointed(model, how):
    torch.compiler.reset()
    wanted, compiled = (
        gradients(model, nn.Sequential.__call__),
        partial(torch.compile, backend="aot_eager"),
    )
    if how == "inside":
        found = gradients(model, compiled(partial(each_layer, keeping), fullgraph=True))
    else:
        layers = compiled(model.layers)
        found = gradients(model, lambda _, x: how(layers, x))
    assert error(found, wanted) < GRADIENT_TOLERANCE


@pytest.mark.compiles
@pytest.mark.parametrize("how", [keeping, reentering])
@pytest.mark.long
def test_layers_that_were_compiled_outside_a_checkpoint_keep_their_capsules_in_it(model, how):
    torch.compiler.reset()
    (x, capsules, _), layers = make_data("cpu"), torch.compile(model.layers, backend="eager")
    (wanted,) = torch.autograd.grad(model.by_hand(x.requires_grad_(), capsules).sum(), x)
    for around in (partial(model.adapters.reading, -capsules), nullcontext):
        with model.adapters.reading(capsules):
            layers(x), torch.no_grad()(layers)(x)
            out, x.grad = how(layers, x), None
        with around():
            out.sum().backward()
        assert is_near(x.grad, wanted)


@pytest.mark.filterwarnings("ignore:.*returned a view")
@pytest.mark.parametrize("tool", ["DDP", "FSDP", "FSDP on each adapter"])
def test_data_parallel(model, mesh, tool):
    x, capsules, mask = make_data("cpu")
    plain = copy.deepcopy(model)
    (wanted := read(plain, x, capsules, mask)).square().sum().backward()
    if tool == "DDP":
        parallel = nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model.layers, *list(model.adapters) * ("each" in tool), model):
            parallel = fully_shard(part, mesh=mesh)
    with model.adapters.reading(capsules, mask):
        parallel(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert is_near(ours.grad if tool == "DDP" else ours.grad.full_tensor(), theirs.grad)
    with model.adapters.reading(capsules, mask), torch.no_grad():
        assert is_near(parallel(x), wanted) and is_near(parallel(x), wanted)


def test_a_copy_of_the_model_has_adapters_of_its_own(model):
    x, capsules, _ = make_data("cpu")
    with model.adapters.reading(capsules):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert not any(is_near(other(x), model(x)) for other in copies)
    assert all(is_near(read(other, x, capsules), read(model, x, capsules)) for other in copies)
    alone = copy.deepcopy(model.adapters)
    with pytest.raises(RuntimeError, match="copied without their model"), alone.reading(capsules):
        pass


def test_a_stock_layer_that_has_time_first():
    layer, (x, capsules, _) = nn.TransformerDecoderLayer(16, 2, 8, 0.0), make_data("cpu", T=6)
    adapters, turned = trained(capsroute.add_adapters([layer], 16, 12)), x.transpose(0, 1)
    wanted = adapters[0](layer(turned, turned).transpose(0, 1), capsules)
    with adapters.reading(capsules):
        assert is_near(layer(turned, turned).transpose(0, 1), wanted)


def test_dtypes_follow_the_layer_and_may_be_widened():
    layer, (x, capsules, _) = nn.Linear(16, 16, dtype=torch.bfloat16), make_data("cpu")
    adapters, wanted = capsroute.add_adapters([layer], 16, 12), layer(x := x.bfloat16())
    assert {p.dtype for p in adapters.parameters()} == {torch.bfloat16}
    for dtype in (torch.bfloat16, torch.float32):
        with adapters.to(dtype).reading(capsules):
            assert layer(x).dtype == torch.bfloat16 and torch.equal(layer(x), wanted)


def test_another_thread_may_run_the_model_but_not_open_a_block(model):
    x, capsules, _ = make_data("cpu")
    with model.adapters.reading(capsules), ThreadPoolExecutor(1) as pool:
        assert is_near(pool.submit(model, x).result(), model(x))
        with pytest.raises(RuntimeError, match="Another thread"):
            pool.submit(read, model, x, -capsules).result()


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (torch.ones(3, 2, 8), r"context_dim=16\], got \[3, 2, 8\]"),
        ((torch.ones(3, 16), None), r"must have shape \[B, T, context_dim=16\], got \[3, 16\]"),
        ({"states": torch.ones(3, 2, 16)}, "must be a tensor, got dict"),
        (torch.ones(7, 2, 16), "batch of 7 is no multiple of the 3 samples"),
    ],
)
def test_a_bad_result_names_its_layer(result, cause):
    layers = [nn.Linear(16, 16), nn.Identity()]
    with (
        capsroute.add_adapters(layers, 16, 12).reading(torch.ones(3, 7, 12)),
        pytest.raises((TypeError, ValueError), match=rf"layer 1 \(Identity\): .*{cause}"),
    ):
        layers[1](result)


def test_bad_arguments(model):
    layer, capsules = nn.Linear(16, 16), torch.ones(3, 7, 12)
    for attempt, message in [
        (lambda: capsroute.add_adapters(layer, 16, 12), "list of modules, got one Linear"),
        (lambda: capsroute.add_adapters([], 16, 12), "at least one"),
        (lambda: capsroute.add_adapters([layer, nn.ModuleList()], 16, 12), "layer 1 must be"),
        (lambda: capsroute.add_adapters([layer], 16, 12, fuse=False), "fuse must be True"),
        (lambda: read(model, None, capsules[..., :5]), "capsule_dim=12"),
        (lambda: read(model, None, capsules.long()), "capsules must be float32"),
        (lambda: read(model, None, capsules, torch.ones(3, 7)), "mask must be torch.bool"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    assert not layer._forward_hooks


def test_a_layer_whose_weights_came_later_is_named():
    layer, (x, capsules, _) = nn.Linear(16, 16, device="meta"), make_data("cpu")
    lost, placed = (capsroute.add_adapters([layer], 16, 12, **x) for x in ({}, {"device": "cpu"}))
    layer.to_empty(device="cpu").reset_parameters()
    with lost.reading(capsules), pytest.raises(ValueError, match="Give add_adapters a device"):
        layer(x)
    with placed.reading(capsules):
        assert torch.equal(layer(x), layer.forward(x))
