"""`PreparedCapsules`: when they are refused, beams, moves, transforms and exports."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from capsroute import ContextRouting
from tests.routing.cases import assert_close, error, is_near, make_module, with_gradients
from tests.routing.test_module import make_data


@pytest.fixture
def module():
    return make_module("auto", num_outputs=2).cpu()


def step_with(kind, **options):
    def step(module):
        module(*make_data("cpu")).sum().backward()
        kind(module.parameters(), lr=0.1, **options).step()

    return step


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.load_state_dict(make_module("cpu", num_outputs=2).state_dict()), "weights"),
        (lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True), "weights"),
        (lambda m: torch.nn.Sequential(m).load_state_dict({}, strict=False), "weights"),
        (step_with(torch.optim.SGD), "weights"),
        (step_with(torch.optim.Adam, fused=True), "weights"),
        (lambda m: m.reset_parameters(), "weights"),
        (lambda m: setattr(m, "scale", "sqrt"), "options"),
    ],
)
def test_they_are_refused_once_the_module_has_changed(module, change, cause):
    context, capsules, _ = make_data("cpu")
    prepared = module.prepare(capsules)
    change(module)
    for stale in (prepared, prepared[:], prepared.to("cpu")):
        with pytest.raises(ValueError, match=f"before the module's {cause} changed"):
            module(context, stale)
    assert is_near(module(context, module.prepare(capsules)), module(context, capsules))


def test_another_layer_refuses_them(module):
    context, capsules, _ = make_data("cpu")
    with pytest.raises(ValueError, match="prepared by another module"):
        copy.deepcopy(module)(context, module.prepare(capsules))


@torch.inference_mode()
def test_weights_made_in_inference_mode():
    module, (context, capsules, _) = make_module("auto").cpu(), make_data("cpu")
    prepared = module.prepare(capsules)
    assert is_near(module(context, prepared), module(context, capsules))
    module.load_state_dict(make_module("cpu").state_dict())
    with pytest.raises(ValueError, match="weights changed"):
        module(context, prepared)


def test_what_keeps_them_valid(module):
    context, capsules, _ = make_data("cpu")
    module.dropout = 0.5
    prepared = module.train().prepare(capsules)
    step_with(torch.optim.Adam, fused=True)(copy.deepcopy(module))
    assert is_near(module.eval()(context, prepared), module(context, capsules))


@pytest.mark.parametrize("options", [{"num_outputs": 2}, {"route_dim": 8, "fuse": False}])
@pytest.mark.folded
@pytest.mark.kernel
@pytest.mark.long_in_emulation
def test_beams_on_the_batch_axis(backend, options):
    module, (_, capsules, mask) = make_module(backend, **options), make_data(backend)
    context = make_data(backend, B=3 * 4, T=2)[0]

    def repeated(c, u):
        return module(c, u.repeat_interleave(4, 0), mask.repeat_interleave(4, 0))

    found = with_gradients(lambda c, u: module(c, module.prepare(u, mask)), [context, capsules])
    assert_close(found, with_gradients(repeated, [context, capsules]))
    prepared = module.prepare(capsules, mask)
    c, _ = module.trace(context, prepared)
    assert is_near(c[:, 4:8], module.trace(context[4:8], prepared[[1] * 4]).c)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_they_follow_their_module_to_another_dtype(module, dtype):
    context, capsules, mask = make_data("cpu")
    wanted, prepared = module(context, capsules, mask), module.prepare(capsules, mask)
    found = module.to(dtype)(context.to(dtype), prepared.to(dtype))
    assert found.dtype == dtype and error(found, wanted) < max(8 * torch.finfo(dtype).eps, 2e-5)


def test_they_move_to_another_device(module):
    moved = module.prepare(*make_data("cpu")[1:]).to("meta")
    assert all(x.is_meta for x in tree_flatten(moved)[0]) and moved.backend == "reference"


def test_they_are_a_pytree(module):
    context, capsules, mask = make_data("cpu")
    prepared = module.prepare(capsules, mask)
    leaves, structure = tree_flatten(prepared)
    assert all(isinstance(x, torch.Tensor) for x in leaves)
    for same in (tree_unflatten(leaves, structure), tree_map(torch.clone, prepared)):
        assert torch.equal(module(context, same), module(context, prepared))


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
@pytest.mark.compiles
def test_they_are_an_input_of_a_saved_program(module, strict):
    context, capsules, mask = make_data("cpu")
    program = torch.export.export(module, (context, module.prepare(capsules, mask)), strict=strict)
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    context, capsules, mask = make_data("cpu")
    found = torch.export.load(saved).module()(context, module.prepare(capsules, mask))
    assert is_near(found, module(context, capsules, mask))


def test_a_forward_derivative_through_them(module):
    context, capsules, mask = make_data("cpu")
    prepared, direction = module.prepare(capsules, mask), torch.randn_like(context)
    found = torch.func.jvp(lambda c: module(c, prepared), (context,), (direction,))[1]
    module.double()
    ends = [
        module(context.double() + h * direction, capsules.double(), mask) for h in (1e-6, -1e-6)
    ]
    assert error(found, (ends[0] - ends[1]) / 2e-6) < 2e-5


def test_a_context_that_is_no_multiple_of_the_pictures_is_refused():
    module = ContextRouting(16, 12)
    with pytest.raises(ValueError, match=r"B=3 rows.* or a multiple"):
        module(torch.randn(7, 1, 16), module.prepare(torch.randn(3, 5, 12)))
