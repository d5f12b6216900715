"""What makes few rows fast on a CPU: weights that are folded once, or are read as they are."""

import pytest
import torch

import capsroute
from capsroute.context import folding
from tests.routing.cases import assert_close, is_near, make_inputs, make_module, with_gradients
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401


@pytest.fixture
def folds(monkeypatch):
    calls, fold = [], folding._folded
    monkeypatch.setattr(folding, "_folded", lambda *x: calls.append(x) or fold(*x))
    return calls


@pytest.mark.parametrize("name", ["vote_weight", "gate_weight"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_weights_are_folded_once_and_again_after_any_change(folds, name, mode):
    module, (context, capsules) = make_module("cpu", 16, 16), make_inputs("cpu")[:2]
    weight = getattr(module, name).data  # A write to it changes no version.
    changes = [lambda: weight.view(-1)[-1].add_(1e-3), lambda: weight.copy_(weight.flip(-1))]
    for count, change in enumerate([lambda: None, *changes], start=1):
        change()
        with mode():
            for each in (capsules, -capsules):
                assert is_near(module(context, module.prepare(each)), module(context, each))
        assert len(folds) == count


def test_weights_folded_for_inference_serve_training_too():
    module, data = make_module("cpu", 16, 16), make_inputs("cpu")[:2]

    def gradients(prepare):
        return torch.autograd.grad(
            module(data[0], prepare(data[1])).square().sum(), [*module.parameters()]
        )

    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            module.prepare(data[1])
        assert all(map(is_near, gradients(module.prepare), gradients(lambda x: x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("J", "iterations"), [(1, 3), (3, 2), (2, 1)])
def test_few_prepared_capsules_have_the_weights_applied_ahead(J, iterations, dtype):
    module = make_module("cpu", 40, 50, num_outputs=J, iterations=iterations, fuse=False)
    module = module.to(dtype).requires_grad_(False)
    beams, capsules = torch.randn(6, 2, 40).to(dtype), torch.randn(3, 7, 50).to(dtype)
    mask = torch.arange(7) >= torch.tensor([[0], [3], [7]])
    capsules[~mask] = torch.nan
    prepared, each = module.prepare(capsules, mask), torch.arange(6) // 2
    assert prepared._projected is not None
    assert is_near(module(beams, prepared), wanted := module(beams, capsules[each], mask[each]))
    assert is_near(module(beams[2:4], prepared[1]), wanted[2:4])
    found = with_gradients(lambda x: module(x, prepared), [beams])
    assert_close(found, with_gradients(lambda x: module(x, capsules[each], mask[each]), [beams]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("B", [1, 130])
def test_nothing_is_read_past_an_unpadded_tensor(B, dtype):
    inputs = make_inputs("cpu", B=B, T=1, N=5, J=2, Dm=3, Du=21, Dv=2, dtype=dtype)
    fenced = [
        torch.cat([x.flatten(), x.new_full((64,), torch.nan)])[:-64].view_as(x) for x in inputs
    ]
    results = [with_gradients(capsroute.context_routing, each) for each in (inputs, fenced)]
    assert all(map(torch.equal, *results))


@pytest.mark.compiles
def test_an_export_of_dynamic_sizes_chooses_its_order_at_each_call(folds):
    module, (context, capsules) = (
        make_module("cpu", 32, 32),
        make_inputs("cpu", B=200, Dm=32, Du=32)[:2],
    )
    B = torch.export.Dim("B")
    program = torch.export.export(module, (context[:2], capsules[:2]), dynamic_shapes=[{0: B}] * 2)
    assert "bmm" not in program.graph_module.code
    for rows, count in ((1, 0), (200, 1)):
        with torch.no_grad():
            found = program.module()(context[:rows], capsules[:rows])
        assert len(folds) == count and is_near(found, module(context, capsules)[:rows])
        folds.clear()


@pytest.mark.parametrize(
    "options", [{"iterations": 1}, {"num_outputs": 2}, {"readout_dim": 20}, {"route_dim": 52}]
)
def test_steps_of_many_tokens_get_projections_once_the_capsules_are_used_again(options):
    module = make_module("cpu", 64, 64, **options).requires_grad_(False)
    context, capsules = torch.randn(4, 9, 64), torch.randn(4, 50, 64)
    prepared = module.prepare(capsules)
    first = module(context, prepared)
    assert prepared._projected is None
    with torch.inference_mode():
        assert is_near(module(context, prepared), first)
    assert prepared._projected is not None
    assert is_near(module(context[1:], prepared[1:]), first[1:])
    module(context.requires_grad_(), prepared).sum().backward()
    assert context.grad.any()
