"""A single iteration from even couplings, which on a CPU has a kernel of its own."""

from functools import partial

import pytest
import torch

import capsroute
from tests.routing import test_layer
from tests.routing.cases import (
    agree_on,
    assert_close,
    by_procedure,
    in_float64,
    is_near,
    make_votes,
    with_gradients,
)
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
OPTIONS = [{}, {"softmax_over": "inputs", "squash_constant": 0.5}, {"squash_output": False}]


def check(ours, definition, inputs):
    wanted = with_gradients(definition, in_float64(inputs))
    found = with_gradients(ours, inputs)
    assert_close(found, wanted)
    out = ours(*inputs)
    assert is_near(out, wanted[0])
    has_samples_last = inputs[0].dim() == 4 and inputs[0].stride(0) == 1
    assert (out.permute(1, 2, 0) if has_samples_last else out).is_contiguous()
    assert all(x.dtype == inputs[0].dtype for x in (out, *found))


@DTYPES
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1, 2, 3, 0), (3, 1, 0, 2)], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (3, 301, 2, 1),
        (37, 5, 3, 20),
        (1, 70, 33, 65),
        (3, 130, 9, 21),  # Two threads share each sample's inputs.
        (2, 3, 1, 1_024),
        (700, 2, 9, 3),
    ],
    ids=str,
)
def test_given_votes(sizes, axes, dtype):
    torch.set_num_threads(2)
    votes = (
        make_votes("cpu", *sizes, dtype)[0].permute(axes).contiguous().movedim((0, 1, 2, 3), axes)
    )
    for options in OPTIONS:
        options = options | {"iterations": 1}
        check(
            agree_on("auto", **options),
            partial(by_procedure, initial_logits=None, **options),
            [votes],
        )
    assert set(capsroute.calls_by_plan()) == {"cpu.one_iteration"}


@DTYPES
@pytest.mark.parametrize("weights", ["output", "pair"])
@pytest.mark.parametrize(
    "sizes",
    [(2, 7, 8, 3, 16), (21, 1, 5, 3, 4), (30, 9, 4, 2, 3), (30, 20, 5, 4, 7), (3, 20, 8, 2, 5)],
    ids=str,
)
def test_the_layer(weights, sizes, dtype):
    U, W, *_ = test_layer.make_layer_inputs("cpu", weights, *sizes, dtype)
    for bias in (None, torch.randn(sizes[3:]).to(dtype)):
        ours, theirs = partial(test_layer.layer_on, "auto"), test_layer.by_votes
        check(partial(ours, iterations=1), partial(theirs, iterations=1), [U, W, None, None, bias])


def test_one_output_needs_one_iteration_and_no_inputs_give_zeros():
    votes = make_votes("cpu", J=1)[0]
    check(agree_on("auto"), partial(by_procedure, initial_logits=None), [votes])
    assert set(capsroute.calls_by_plan()) == {"cpu.one_iteration"}
    for empty in (votes[:0], votes[:, :0]):
        out, d_votes = with_gradients(agree_on("auto"), [empty])
        assert out.shape == (len(empty), 1, 16) and not out.any() and d_votes.shape == empty.shape


def test_a_float16_sum_may_pass_its_largest_number():
    votes = torch.full((1, 1_000, 2, 4), 100.0, dtype=torch.float16)
    s = agree_on("auto", iterations=1, softmax_over="inputs", squash_output=False)(votes)
    assert s.eq(100).all()


@pytest.mark.parametrize("D", [1, 2, 4, 64])
def test_float16_is_read_exactly_and_rounded_to_the_nearest(D):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    for other in (every, every.roll(1), every[torch.randperm(2**16)]):
        votes = torch.stack([every, other]).view(2, -1, 1, D).transpose(0, 1)
        for over, c in ("outputs", 1), ("inputs", 0.5):
            s = agree_on("cpu", iterations=1, softmax_over=over, squash_output=False)(votes)
            wanted = (c * votes.float().sum(1)).half()
            torch.testing.assert_close(s, wanted, rtol=0, atol=0, equal_nan=True)


def test_batched_gradients_and_no_second_derivative():
    votes = make_votes("cpu", D=3)[0]
    ours, theirs = (agree_on(name, iterations=1) for name in ("auto", "reference"))
    jacobian = partial(torch.autograd.functional.jacobian, inputs=votes, vectorize=True)
    assert is_near(jacobian(ours), jacobian(theirs))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hessian(lambda x: ours(x).sum(), votes)


def samples_last(votes):
    return votes.movedim(0, 3).contiguous().movedim(3, 0)


@DTYPES
@pytest.mark.parametrize("sizes", [(3, 2, 2, 5), (21, 6, 3, 4), (2_100, 3, 2, 9)], ids=str)
@pytest.mark.parametrize("axes", [(1, 2, 3, 0), (3, 2, 1, 0)], ids=str)
def test_samples_last_with_a_bias(sizes, axes, dtype):
    torch.set_num_threads(2)
    votes = make_votes("cpu", *sizes, dtype)[0].permute(axes).contiguous()
    inputs = [votes.movedim((0, 1, 2, 3), axes), torch.randn(sizes[2:]).to(dtype)]
    for options in OPTIONS:
        options = options | {"iterations": 1}
        check(
            lambda votes, bias, o=options: capsroute.dynamic_routing(votes, bias=bias, **o),
            lambda votes, bias, o=options: by_procedure(votes, None, bias=bias, **o),
            inputs,
        )


def test_samples_last_survive_a_hook_that_saves_other_strides():
    votes = samples_last(make_votes("cpu", B=9)[0])
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        found = with_gradients(agree_on("auto", iterations=1), [votes])
    assert_close(found, with_gradients(agree_on("reference", iterations=1), in_float64([votes])))


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_compiled_samples_last_have_no_gradient_at_zero(name):
    votes = samples_last(make_votes("cpu", B=9)[0])
    votes[4] = 0
    compiled = torch.compile(agree_on(name, iterations=1), backend="aot_eager", fullgraph=True)
    found = with_gradients(compiled, [votes])
    assert_close(found, with_gradients(agree_on("reference", iterations=1), in_float64([votes])))
    assert not found[1][4].any()


@pytest.mark.compiles
def test_an_export_without_gradients_still_has_none_at_zero():
    class Routing(torch.nn.Module):
        def forward(self, votes):
            return capsroute.dynamic_routing(votes, iterations=1)

    votes = samples_last(make_votes("cpu", B=9)[0])
    votes[4] = 0
    found = with_gradients(torch.export.export(Routing(), (votes,)).module(), [votes])
    assert_close(found, with_gradients(agree_on("reference", iterations=1), in_float64([votes])))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, samples_last])
@pytest.mark.parametrize("D", [1, 3, 20])
def test_nan_stays_in_its_own_output(D, layout):
    votes = layout(make_votes("cpu", B=19, D=D)[0])
    votes[5, 0, 1] = torch.nan
    out, d_votes = with_gradients(agree_on("auto", iterations=1), [votes])
    assert out.isnan().any(2).nonzero().tolist() == [[5, 1]]
    assert d_votes.isnan().any(3).any(1).nonzero().tolist() == [[5, 1]]


@pytest.mark.compiles
@pytest.mark.parametrize("num_inputs", [5, None])
def test_a_trace_holds_plain_pytorch_for_any_number_of_samples(num_inputs):
    layer, U = capsroute.DynamicRouting(4, 3, 2, num_inputs, iterations=1), torch.randn(9, 5, 4)
    program = torch.export.export(layer, (U[:3],), dynamic_shapes=({0: torch.export.Dim("B")},))
    assert "capsroute" not in program.graph_module.code and is_near(program.module()(U), layer(U))


@pytest.mark.compiles
def test_an_export_of_many_narrow_votes_holds_the_kernel():
    class Routing(torch.nn.Module):
        def forward(self, votes):
            return capsroute.dynamic_routing(votes, iterations=1)

    votes = make_votes("cpu", 3_000, 8, 2, 3)[0]
    program = torch.export.export(Routing(), (votes,))
    wanted = by_procedure(votes.double(), None, iterations=1)
    assert "capsroute" in program.graph_module.code
    for given in (votes, samples_last(votes)):
        assert is_near(out := program.module()(given), wanted) and out.is_contiguous()
