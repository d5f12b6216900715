"""`ContextRouting`, with `prepare` and `trace`."""

import copy
import pickle

import pytest
import torch

import capsroute
from capsroute import ContextRouting
from tests.routing.cases import (
    assert_close,
    device_of,
    is_near,
    make_inputs,
    make_mask,
    make_module,
    outputs_for,
    placed_for,
    with_gradients,
)


def make_data(backend, **sizes):
    inputs = make_inputs(backend, **{"B": 3, "Du": 12} | sizes)
    return inputs[0], inputs[1], make_mask(inputs)


@pytest.mark.parametrize("options", [{}, {"num_outputs": 3}, {"route_dim": 8}])
def test_a_fresh_module_returns_its_context(backend, options):
    context, capsules, mask = make_data(backend)
    module = ContextRouting(16, 12, **placed_for(backend), **options)
    assert is_near(module(context, capsules, mask), context)


def test_the_picture_gets_its_first_gradient_at_the_second_step(backend):
    context, capsules, _ = make_data(backend)
    module = ContextRouting(16, 12, **placed_for(backend))
    optimizer, has_gradient = torch.optim.SGD(module.parameters(), lr=0.01), []
    for _ in range(2):
        module(context, capsules.requires_grad_()).square().sum().backward()
        has_gradient.append(bool(capsules.grad.any()))
        optimizer.step()
    assert has_gradient == [False, True]


def test_without_biases_the_gate_starts_as_a_xavier_matrix():
    module = ContextRouting(64, 32, 2, bias=False)
    assert not any("bias" in name for name in module.state_dict())
    assert module.gate_weight.std().item() == pytest.approx((2 / 128) ** 0.5, rel=0.1)
    assert module.vote_weight.std().item() == pytest.approx((2 / 96) ** 0.5, rel=0.1)


def test_it_is_the_function_and_one_linear_layer(backend):
    options = {"iterations": 2, "softmax_over": "outputs", "scale": "sqrt", "eps": 0.1}
    module = make_module(backend, num_outputs=outputs_for(backend, 2, "outputs"), **options)
    context, capsules, mask = make_data(backend)
    weights = dict(module.named_parameters(recurse=False))
    m = capsroute.context_routing(
        context, capsules, **weights, mask=mask, backend=backend, **options
    )
    assert torch.equal(module(context, capsules, mask), module.fuse(m.flatten(2)))


def test_route_dim_keeps_masked_nan_out_of_every_gradient(backend):
    module = make_module(backend, route_dim=8)
    context, capsules, mask = make_data(backend)
    capsules[~mask] = float("nan")
    module(context, capsules, mask).sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in module.parameters())


def test_dropout_is_for_training_only(backend):
    module, data = make_module(backend, dropout=0.5), make_data(backend)
    assert not torch.equal(module(*data), module(*data))
    module.eval()
    assert torch.equal(module(*data), module(*data))


@pytest.mark.parametrize("options", [{"num_outputs": 2}, {"route_dim": 10}])
@pytest.mark.folded
def test_prepared_capsules_give_the_same_results_and_gradients(backend, options):
    module = make_module(backend, **options)
    context, capsules, mask = make_data(backend)
    capsules[~mask] = float("nan")
    wanted = with_gradients(lambda c, u: module(c, u, mask), [context, capsules])
    found = with_gradients(lambda c, u: module(c, module.prepare(u, mask)), [context, capsules])
    assert_close(found, wanted)
    assert module.prepare(capsules).backend == backend


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        (slice(1, None), [1, 2]),
        ([2, 0, 0], [2, 0, 0]),
        (torch.tensor([1, 1]), [1, 1]),
        (torch.tensor([True, False, True]), [0, 2]),
        (torch.tensor([False] * 3), []),
        (-1, [2]),
    ],
)
@pytest.mark.folded
def test_prepared_rows(backend, rows, kept):
    module = make_module(backend)
    context, capsules, mask = make_data(backend)
    prepared = module.prepare(capsules, mask)[rows]
    assert len(prepared) == len(kept)
    assert is_near(module(context[kept], prepared), module(context, capsules, mask)[kept])


def test_the_trace_rebuilds_the_result(backend):
    module = make_module(backend, num_outputs=2)
    context, capsules, mask = make_data(backend)
    c, rho = module.trace(context, capsules, mask)
    assert c.shape == rho.shape == (3, 3, 3, 2, 7)
    present = mask[:, None, None].expand_as(c)
    assert not c[~present].any() and not rho[~present].any()
    assert is_near(c.sum(-1), torch.ones_like(c[..., 0]))

    m = context[:, :, None]
    for w in (c + rho / mask.sum(1).view(3, 1, 1, 1)).to(m):
        v = torch.einsum("btji,biu,jvu->btjv", w, capsules, module.vote_weight)
        m = m * (v @ module.gate_weight.T + module.gate_bias)
    assert is_near(module(context, capsules, mask), module.fuse(m.flatten(2)))


def test_the_first_correlation_is_pearsons():
    module = make_module("cpu")
    context, capsules, _ = make_data("cpu")
    query = module.query_weight @ context[1, 2] + module.query_bias
    pearson = torch.corrcoef(torch.cat([query[None], capsules[1]]))[0, 1:]
    assert is_near(module.trace(context, capsules).rho[0, 1, 2, 0], pearson.tanh())


def test_copies_and_late_initialisation(backend):
    module, data = make_module(backend, route_dim=8), make_data(backend)
    late = ContextRouting(16, 12, route_dim=8, **placed_for(backend) | {"device": "meta"})
    late.to_empty(device=device_of(backend)).reset_parameters()
    assert is_near(late(*data), data[0])
    late.load_state_dict(module.state_dict())
    for other in (late, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(*data), module(*data))


@pytest.mark.parametrize(
    "bad",
    [{"context_dim": 0}, {"num_outputs": 1.5}, {"route_dim": 0}, {"dropout": 2}, {"scale": "sum"}],
)
def test_a_bad_option_is_refused_at_construction(bad):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} must"):
        ContextRouting(**{"context_dim": 4, "capsule_dim": 4} | bad)


def test_bad_calls():
    module = make_module("cpu")
    module.backend = "reference"
    context, capsules, mask = make_data("cpu")
    prepared, foreign = module.prepare(capsules), ContextRouting(16, 9).prepare(capsules[..., :9])
    for arguments, message in [
        ((context[..., :8], capsules), r"context .*context_dim=16"),
        ((context, capsules[..., :8]), r"capsules .*capsule_dim=12"),
        ((context, capsules[:2]), r"capsules .*B=3"),
        ((context.half(), capsules), r"context must be torch.float32"),
        ((context, capsules, mask.float()), r"mask must be torch.bool"),
        ((context, prepared, mask), r"mask must be None"),
        ((context[:2], prepared), r"context .*B=3"),
        ((context, foreign), r"prepare them again"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            module(*arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"route_dim": 8}])
@pytest.mark.parametrize("is_prepared", [False, pytest.param(True, marks=pytest.mark.folded)])
def test_autocast_does_not_round_the_residual_stream(backend, dtype, options, is_prepared):
    context, capsules, mask = make_data(backend, dtype=torch.float32)
    context[0, 0, 0], device = 1e5, device_of(backend)
    module = ContextRouting(16, 12, backend=backend, device=device, **options)
    attention = capsroute.RoutingAttention(16, 12, batch_first=True, backend=backend, device=device)
    with torch.autocast(device, dtype):
        given = [module.prepare(capsules, mask)] if is_prepared else [capsules, mask]
        out = module(context, *given)
        change, _ = attention(context, capsules, capsules)
    assert out.dtype == torch.float32 and torch.equal(out, context)
    assert change.dtype == dtype and not change.any()


@pytest.mark.folded
def test_a_tokenizers_mask(backend):
    module, (context, capsules, mask) = make_module(backend), make_data(backend)
    wanted = module(context, capsules, mask)
    assert torch.equal(module(context, capsules, mask.long()), wanted)
    assert is_near(module(context, module.prepare(capsules, mask.int())), wanted)


def test_without_the_fusing_layer_each_output_is_returned():
    module, data = make_module("auto", num_outputs=3), make_data("auto")
    bare = ContextRouting(16, 12, 3, fuse=False, **placed_for("auto"))
    assert not bare.load_state_dict(module.state_dict(), strict=False).missing_keys
    assert torch.equal(module.fuse(bare(*data).flatten(2)), module(*data))


def test_the_couplings_and_the_chosen_back_end(backend):
    module, data = make_module(backend), make_data(backend)
    (out, c), trace = module(*data, return_couplings=True), module.trace(*data)
    assert torch.equal(out, module(*data)) and not c.requires_grad
    assert is_near(c, trace.c[-1]) and module.chosen_backend() == backend
    assert is_near(trace.weights, trace.c + trace.rho / data[2].sum(1).view(3, 1, 1, 1))


@pytest.mark.parametrize(
    ("name", "value"), [("iterations", 0), ("scale", "men"), ("dropout", 2), ("backend", "gpu")]
)
def test_an_option_is_checked_when_it_is_set(name, value):
    module = ContextRouting(4, 4)
    before = getattr(module, name)
    with pytest.raises(ValueError, match=f"{name} must be"):
        setattr(module, name, value)
    assert getattr(module, name) == before


def test_a_parametrized_weight_is_read_through_its_parametrization():
    module, data = make_module("auto").cpu(), make_data("cpu")
    wanted = module(*data)
    for owner, name in ((module, "gate_weight"), (module.fuse, "weight")):
        torch.nn.utils.parametrizations.weight_norm(owner, name)
    assert is_near(module(*data), wanted)
    module(*data).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
