"""Every way into a module sees the weights that hooks make: pruning, FSDP and offloading."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import prune

from capsroute import RoutingAttention
from tests.routing.cases import error, is_near, make_module
from tests.routing.test_module import make_data

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|returned a view)")


def make():
    options = {"batch_first": True, "readout_dim": 4, "route_dim": 8}
    return make_module("auto", kind=RoutingAttention, **options).cpu()


WAYS = {
    "prepare": lambda m, c, u, mask: m.routing(c, m.routing.prepare(u, mask)) - c,
    "trace": lambda m, c, u, mask: m.routing.trace(c, u, mask).weights,
    "couplings": lambda m, c, u, mask: m.routing(c, u, mask, return_couplings=True)[1],
    "weights": lambda m, c, u, mask: m(c, u, u, ~mask)[1],
    "prepared key": lambda m, c, u, mask: m(c, *[m.prepare(u, ~mask)] * 2)[0],
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def offload(module):
    """As accelerate does: each call gets new parameters, and between calls they have no data."""
    kept, forward = dict(module.named_parameters(recurse=False)), module.forward

    def place(device):
        for name, x in kept.items():
            module._parameters[name] = nn.Parameter(x.detach().to(device, copy=True))

    def with_weights(*arguments, **options):
        place("cpu")
        out = forward(*arguments, **options)
        place("meta")
        return out

    module.forward = with_weights
    place("meta")


@each_way
@pytest.mark.parametrize("hook", [lambda *x: prune.l1_unstructured(*x, 0.3), nn.utils.weight_norm])
def test_weights_that_a_hook_computes(way, hook):
    saved, loaded, data = make(), make(), make_data("cpu")
    for module in (saved, loaded):
        hook(module.routing, "gate_weight"), hook(module.routing, "query_weight")
    loaded.load_state_dict(saved.state_dict())
    assert is_near(way(loaded, *data), way(saved, *data))


@each_way
def test_offloaded_weights(way):
    module, data = make(), make_data("cpu")
    wanted = way(module, *data)
    for part in module.modules():
        offload(part)
    assert is_near(way(module, *data), wanted)


class Caller(nn.Module):
    def __init__(self, module, way):
        super().__init__()
        self.module, self.way = module, way

    def forward(self, *data):
        return self.way(self.module, *data)


@each_way
@pytest.mark.parametrize("unit", ["module.routing", ""])
def test_results_and_gradients_under_fsdp(mesh, way, unit):
    plain, data = Caller(make(), way), make_data("cpu")
    sharded = copy.deepcopy(plain)
    for name in dict.fromkeys([unit, ""]):
        fully_shard(sharded.get_submodule(name), mesh=mesh)
    for _ in range(2):
        found, wanted = sharded(*data), plain(*data)
        assert is_near(found, wanted)
        if wanted.requires_grad:
            found.square().sum().backward(), wanted.square().sum().backward()
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert theirs.grad is None or is_near(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.parametrize("unit", ["routing", ""])
def test_prepared_capsules_under_the_casts_of_fsdp(mesh, unit):
    module, data = make(), make_data("cpu")
    wanted, policy = WAYS["prepared key"](module, *data), MixedPrecisionPolicy(torch.bfloat16)
    fully_shard(module.get_submodule(unit), mesh=mesh, mp_policy=policy)
    assert error(WAYS["prepared key"](module, *data), wanted) < 8 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("way", ["prepare", "trace"])
def test_outside_the_module_that_fsdp_shards_the_remedy_works(mesh, way):
    module, data = make(), make_data("cpu")
    wanted, remedied = WAYS[way](module, *data), copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=r"FSDP.* apply fully_shard to the routing module"):
        WAYS[way](fully_shard(module, mesh=mesh), *data)
    fully_shard(remedied.routing, mesh=mesh)
    assert is_near(WAYS[way](fully_shard(remedied, mesh=mesh), *data), wanted)


def test_weights_without_data_are_named():
    with pytest.raises(RuntimeError, match=r"meta device.* offloaded"):
        make().to("meta").routing.prepare(make_data("cpu")[1])


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, nn.Linear(base.in_features, base.out_features)
        self.is_off, self.scaling = False, {"default": 1.0}

    def forward(self, x):
        return self.base(x) + (not self.is_off) * self.scaling["default"] * self.change(x)


@pytest.mark.parametrize(
    "switch",
    [
        lambda m: setattr(m.capsule_in, "is_off", True),
        lambda m: m.capsule_in.scaling.update(default=0.5),
        lambda m: prune.l1_unstructured(m, "gate_weight", 0.3),
    ],
)
def test_a_switch_that_leaves_the_parameters_alone_outdates_prepared_capsules(switch):
    module, (context, capsules, _) = make().routing, make_data("cpu")
    module.capsule_in = LoRA(module.capsule_in)
    prepared = prune.l1_unstructured(module, "gate_weight", 0.3).prepare(capsules)
    assert is_near(module.eval()(context, prepared), module(context, capsules))
    switch(module)
    with pytest.raises(ValueError, match="LoRA or a mask, was switched; prepare them again"):
        module(context, prepared)


def test_a_hook_that_watches_results_sees_no_other_call():
    module, (context, capsules, _), seen = make().routing, make_data("cpu"), []
    module.register_forward_hook(lambda _, __, out: seen.append(out.shape))
    module.trace(context, capsules), module(context, module.prepare(capsules))
    assert seen == [context.shape]


def test_a_hook_may_trace_its_own_module():
    module, data, seen = make().routing, make_data("cpu"), []
    module.register_forward_pre_hook(lambda m, given: seen.append(m.trace(*given).c))
    _, c = module(*data, return_couplings=True)
    assert len(seen) == 1 and torch.equal(seen[0][-1], c)
