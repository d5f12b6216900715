"""With static sizes, a compiled graph launches the CPU's kernels without checks or choices."""

import enum
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from tests.routing.cases import (
    assert_close,
    is_near,
    make_inputs,
    make_module,
    make_votes,
    with_gradients,
)
from tests.routing.test_layer import make_layer_inputs

pytestmark = pytest.mark.compiles
HIDES_CALLS = hasattr(torch.compiler, "_compile_session_context")  # An older PyTorch takes the op.


@pytest.fixture(autouse=True)
def nothing_compiled_yet(require):
    require("cpu")
    torch.compiler.reset()


def our_python_in(function):
    """The names of the package's functions that this one calls."""
    names, package = [], str(Path(capsroute.__file__).parent)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def layer(weights, iterations=3):
    U, W, logits, _ = make_layer_inputs("cpu", weights)
    count = len(W) if weights == "pair" else None
    module = capsroute.DynamicRouting(
        8, 16, 3, count, one_matrix=weights == "one", iterations=iterations
    )
    return lambda U, logits: module(U, None, logits), [U, logits if weights == "one" else None]


def votes():
    return lambda *x: capsroute.dynamic_routing(*x), make_votes("cpu")


def strided_votes():
    given, logits = make_votes("cpu")
    return votes()[0], [given.mT.contiguous().mT, logits.mT.contiguous().mT]


def context_module():
    module = make_module("auto")
    return lambda *x: module(*x), [torch.randn(2, 3, 16), torch.randn(2, 5, 12)]


def context():
    return lambda *x: capsroute.context_routing(*x), make_inputs("cpu")


@pytest.mark.parametrize(
    ("make", "plan"),
    [
        (votes, "cpu.across_samples"),
        (strided_votes, "cpu"),
        (partial(layer, "pair"), "cpu"),
        (partial(layer, "one"), "cpu.with_votes"),
        (partial(layer, "output", 1), "cpu.one_iteration"),
        (context, "cpu.unfolded"),
        (context_module, "cpu"),
    ],
)
def test_a_graph_gives_the_eager_results_and_is_counted(make, plan):
    function, inputs = make()
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    with dispatch.force_plan(plan):
        assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))
        is_plain = plan == "cpu.one_iteration" and not HIDES_CALLS
        assert capsroute.calls_by_plan()[plan] == 2 - is_plain
        if HIDES_CALLS:
            called = our_python_in(lambda: with_gradients(compiled, inputs))
            assert called == ["_shortcut", "_replay"] * 2
        with torch.inference_mode():
            assert is_near(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("weights", ["pair", "output", "one"])
@pytest.mark.parametrize(
    "options",
    [
        {"iterations": 2},
        {"softmax_over": "inputs", "squash_constant": 0.5, "accumulate": False},
        {"detach": True, "squash_output": False},
    ],
)
def test_a_tiny_call_is_left_to_the_compiler(weights, options):
    U, W, logits, _ = make_layer_inputs("cpu", weights, 2, 3, 3, 2, 4)
    logits[0, 2], logits[1, :, 1] = -torch.inf, -torch.inf
    count, is_one = 3 if weights == "pair" else None, weights == "one"
    module = capsroute.DynamicRouting(3, 4, 2, count, one_matrix=is_one, bias=True, **options)
    module.load_state_dict({"vote_weight": W, "bias": torch.randn(2, 4)})
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for inputs in [[U, None, logits], [U]][: 1 if weights == "one" else 2]:
        found = with_gradients(compiled, inputs)
        assert not (HIDES_CALLS and capsroute.calls_by_plan())
        assert_close(found, with_gradients(module, inputs))
        dispatch.forget()


@pytest.mark.parametrize("weights", ["pair", "output", "one", "none"])
@pytest.mark.parametrize(
    "options",
    [{}, {"squash_constant": 0.5, "accumulate": False}, {"detach": True, "squash_output": False}],
)
def test_one_input_is_left_to_the_compiler(weights, options):
    U, W, logits, _ = make_layer_inputs("cpu", weights.replace("none", "output"), 60, 1, 6, 50, 12)
    U[2], logits[0, :, 3], logits[1] = 0, -torch.inf, -torch.inf
    count, is_one = 1 if weights == "pair" else None, weights == "one"
    route = capsroute.DynamicRouting(6, 12, 50, count, one_matrix=is_one, **options)
    route.load_state_dict({"vote_weight": W})
    if weights == "none":
        U, route = torch.einsum("jdk,bik->bijd", W, U), partial(route_votes, **options)
    for own_logits in [logits, logits[0], None][: 2 if is_one else 3]:
        torch.compiler.reset()
        inputs = [4 * U, None, own_logits]
        found = with_gradients(torch.compile(route, fullgraph=True, backend="aot_eager"), inputs)
        assert not (HIDES_CALLS and capsroute.calls_by_plan())
        assert_close(found, with_gradients(route, inputs))
        dispatch.forget()


@pytest.mark.parametrize(
    ("count", "B", "J", "D"), [(None, 9, 1, 1), (3, 9, 1, 1), (40, 200, 1, 1), (3, 1, 70, 20)]
)
def test_the_thinnest_layers_are_left_to_the_compiler(count, B, J, D):
    module = capsroute.DynamicRouting(30, D, J, count, bias=True, squash_constant=0.5)
    torch.nn.init.normal_(module.bias)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    found = with_gradients(compiled, inputs := [torch.randn(B, count or 3, 30)])
    assert not (HIDES_CALLS and capsroute.calls_by_plan())
    assert_close(found, with_gradients(module, inputs))


def test_a_softmax_over_one_input_ignores_its_logits():
    given, logits = make_votes("cpu", 60, 1, 50, 12)
    route = partial(route_votes, softmax_over="inputs")
    compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
    assert is_near(compiled(given, None, logits), capsroute.squash(given[:, 0]))


def route_votes(votes, mask, logits, **options):
    return capsroute.dynamic_routing(votes, logits, mask=mask, **options)


@pytest.mark.parametrize("shares_logits", [False, True])
def test_one_output_is_left_to_the_compiler(shares_logits):
    U, W, logits, _ = make_layer_inputs("cpu", "one", 40, 30, 20, 1, 9)
    logits[:, 2], logits[1] = -torch.inf, -torch.inf
    module = capsroute.DynamicRouting(20, 9, 1, one_matrix=True, bias=True, squash_constant=0.5)
    module.load_state_dict({"vote_weight": W, "bias": torch.randn(1, 9)})
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    inputs = [U, None, logits[0] if shares_logits else logits]
    found = with_gradients(compiled, inputs)
    assert not (HIDES_CALLS and capsroute.calls_by_plan())
    assert_close(found, with_gradients(module, inputs))
    logits[0, 0] = torch.nan
    assert torch.equal(compiled(*inputs).isnan(), module(*inputs).isnan())


@pytest.mark.parametrize(
    ("sizes", "has_samples_last", "options"),
    [
        ((5, 4, 3, 6), False, {}),
        ((5, 4, 3, 6), True, {"squash_output": False}),
        ((40, 30, 3, 9), True, {"softmax_over": "inputs", "squash_constant": 0.5}),
        ((1_000, 5, 2, 3), True, {}),
        ((2, 60, 20, 10), True, {}),
        ((300, 20, 1, 1), False, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_sum_of_votes_is_left_to_the_compiler(
    sizes, has_samples_last, options, has_bias, dtype
):
    def route(votes, bias):
        return capsroute.dynamic_routing(votes, bias=bias, iterations=1, **options)

    given = make_votes("cpu", *sizes, dtype)[0]
    given[1] = 0
    given = given.movedim(0, 3).contiguous().movedim(3, 0) if has_samples_last else given
    inputs = [given, torch.randn(sizes[2:]) if has_bias else None]
    compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
    found, out = with_gradients(compiled, inputs), compiled(*inputs)
    assert not (HIDES_CALLS and capsroute.calls_by_plan())
    assert_close(found, wanted := with_gradients(route, inputs))
    assert is_near(out, wanted[0])


@pytest.mark.parametrize("logits_for_each", [False, True])
def test_tiny_samples_that_are_last_are_left_to_the_compiler(logits_for_each):
    def route(votes, logits, bias):
        return capsroute.dynamic_routing(votes, logits, bias=bias)

    given, logits = make_votes("cpu", 40, 3, 2, 2)
    logits = torch.randn(40, 3, 2) if logits_for_each else logits
    inputs = [given.movedim(0, 3).contiguous().movedim(3, 0), logits, torch.randn(2, 2)]
    compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
    found, out = with_gradients(compiled, inputs), compiled(*inputs)
    assert not (HIDES_CALLS and capsroute.calls_by_plan()) and out.is_contiguous()
    assert_close(found, with_gradients(route, inputs))


@pytest.mark.skipif(not HIDES_CALLS, reason="an older PyTorch takes the op")
@pytest.mark.parametrize(("B", "learns"), [(1, False), (1, True), (2, False)])
def test_one_iteration_of_the_layer_takes_the_kernel_unless_it_infers_one_sample(B, learns):
    module = capsroute.DynamicRouting(64, 32, 20, iterations=1, bias=True).requires_grad_(learns)
    torch.nn.init.normal_(module.bias)
    out = torch.compile(module, fullgraph=True, backend="aot_eager")(U := torch.randn(B, 5, 64))
    assert capsroute.calls_by_plan()["cpu.one_iteration"] == (B > 1 or learns)
    torch.testing.assert_close(out, module(U))


@pytest.mark.slow
def test_a_wrapper_in_cpp_launches_through_the_dispatcher():
    function, inputs = votes()
    compiled = torch.compile(function, fullgraph=True, options={"cpp_wrapper": True})
    with dispatch.force_plan("cpu"):
        assert_close(with_gradients(compiled, inputs), with_gradients(function, inputs))
    assert capsroute.calls_by_plan() == {"cpu": 2}


def test_a_cached_graph_is_not_taken_for_another_plan():
    function, inputs = votes()
    for plan in ("cpu", "cpu.across_samples"):
        torch.compiler.reset()
        with dispatch.force_plan(plan):
            torch.compile(function, fullgraph=True)(*inputs)
    assert capsroute.calls_by_plan() == {"cpu": 1, "cpu.across_samples": 1}


def test_options_may_change_between_calls():
    def route(votes, iterations, constant):
        return capsroute.dynamic_routing(votes, iterations=iterations, squash_constant=constant)

    compiled, given = torch.compile(route, fullgraph=True, backend="aot_eager"), make_votes("cpu")
    for options in (2, 1.0), (3, 0.5), (4, 0.25):
        torch.testing.assert_close(compiled(given[0], *options), route(given[0], *options))


@pytest.mark.parametrize("two", [enum.IntEnum("Count", "one two").two, np.int64(2)])
def test_a_module_may_be_built_from_other_kinds_of_number(two):
    given = torch.randn(3, 5, 2)
    layer = capsroute.DynamicRouting(two, 4, two, iterations=two, squash_constant=np.float64(0.5))
    context = capsroute.ContextRouting(two, two, two, iterations=two, eps=np.float32(1e-6))
    for module, inputs in (layer, [given]), (context, [given, given]):
        compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*inputs), module(*inputs))


def test_a_transform_inside_a_graph_takes_the_reference():
    def route(votes):
        return torch.func.grad(lambda x: torch.vmap(capsroute.dynamic_routing)(x).sum())(votes)

    given = torch.randn(2, 3, 300, 4, 8) / 10
    compiled = torch.compile(route, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(given), route(given))


def test_samples_last_with_dynamic_sizes():
    given = torch.randn(3, 2, 4, 9).permute(3, 0, 1, 2)
    compiled = torch.compile(votes()[0], fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(given), capsroute.dynamic_routing(given))
    program = torch.export.export(
        capsroute.DynamicRouting(4, 3, 2),
        (given[:, :, 0],),
        dynamic_shapes=({0: torch.export.Dim.AUTO},),
        strict=True,
    )
    assert program.module()(given[:5, :, 0]).shape == (5, 2, 3)


def test_an_error_still_names_its_cause():
    compiled = torch.compile(capsroute.DynamicRouting(8, 16, 3), backend="aot_eager")
    with pytest.raises(ValueError, match=r"capsules must have shape \[B, I, input_dim=8\]"):
        compiled(torch.randn(2, 5, 7))
