"""Each order of products and each way of sharing work, on every instruction set that runs here."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import pytest
import torch

import capsroute
from capsroute import calls_by_plan
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS
from tests.routing import test_layer
from tests.routing.cases import (
    assert_close,
    assert_matches_definition,
    assert_matches_procedure,
    by_definition,
    error,
    in_float64,
    make_inputs,
    make_mask,
    make_module,
    make_votes,
    on,
    with_gradients,
)

CPU = BACKENDS["cpu"]
SETS = {} if CPU.missing() else {x.name: x for x in CPU.library.instruction_sets()}
if name := os.environ.get("CAPSROUTE_CPU_ISA"):
    SETS = {name: SETS[name]}
CASES = [pytest.param(x, marks=() if x == CPU.kernels.name else pytest.mark.long) for x in SETS]


@pytest.fixture(autouse=True, params=CASES)
def instruction_set(request, require, monkeypatch):
    require("cpu")
    monkeypatch.setattr(CPU, "kernels", SETS[request.param])
    monkeypatch.setattr(CPU, "has_bfloat16_products", CPU.kernels.has_bfloat16_products)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))


@pytest.fixture(params=["cpu", "cpu.unfolded"])
def order(request):
    with dispatch.force_plan(request.param):
        yield


CASES = [
    # Few capsules: the weights are applied to each capsule once.
    (2, {"B": 9, "T": 16, "N": 10, "Dm": 48, "Du": 32}, {}),
    (2, {"B": 5, "T": 11, "N": 7, "J": 3, "Dm": 20, "Du": 37}, {"softmax_over": "outputs"}),
    (3, {"B": 1, "T": 230, "N": 33, "J": 2, "Dv": 70}, {"iterations": 2, "dropout_p": 0.3}),
    # One iteration, whose first rows the outputs share; over few capsules it has no z.
    (2, {"B": 5, "T": 21, "N": 7, "J": 3, "Dm": 20, "Du": 37}, {"iterations": 1}),
    (2, {"B": 2, "T": 60, "N": 70, "J": 2, "Dm": 40, "Du": 21}, {"iterations": 1}),
    # Few by these widths, but not once they are padded.
    (2, {"B": 3, "T": 7, "N": 10, "Dm": 33, "Du": 32}, {}),
    # Few rows: threads share the weights and a picture's capsules.
    (2, {"B": 1, "T": 5, "N": 196, "Dm": 256, "Du": 256, "Dv": 256}, {}),
    (3, {"B": 1, "T": 1, "N": 901, "J": 2, "Dm": 70, "Du": 90}, {"softmax_over": "outputs"}),
    (2, {"B": 3, "T": 2, "N": 40, "Dm": 200, "Du": 190, "Dv": 50}, {"dropout_p": 0.3}),
    (2, {"B": 1, "T": 12, "N": 4, "Dm": 200, "Du": 190}, {}),
    # A single iteration's backward shares them for more rows.
    (2, {"B": 3, "T": 47, "N": 60, "Dm": 200, "Du": 190}, {"iterations": 1}),
    (2, {"B": 2, "T": 69, "N": 9, "Dm": 200, "Du": 190}, {"iterations": 1}),
    # Many rows: the weights are packed.
    (2, {"B": 7, "T": 19, "N": 50, "J": 2, "Dm": 150, "Du": 272, "Dv": 33}, {}),
    (1, {"B": 2, "T": 65, "N": 130, "Dm": 16, "Du": 16}, {"iterations": 1}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("threads", "sizes", "options"), CASES)
def test_every_order(order, threads, sizes, options, dtype):
    torch.set_num_threads(threads)
    inputs = make_inputs("cpu", **sizes, dtype=dtype)
    mask = make_mask(inputs)
    mask[1:2] = False
    assert_matches_definition("cpu", inputs, **options)
    assert_matches_definition("cpu", inputs, mask=mask, **options)


@pytest.mark.parametrize("weights", ["output", "one", "pair"])
@pytest.mark.parametrize(
    ("sizes", "extras", "options"),
    [
        *test_layer.CASES,
        ({"B": 21, "count": 531}, "", {}),
        ({"B": 131, "count": 37, "K": 3, "J": 16}, "masks", {"softmax_over": "inputs"}),
    ],
)
def test_the_capsule_layer(weights, sizes, extras, options):
    torch.set_num_threads(2)
    with dispatch.force_plan("cpu"):
        test_layer.check_case("cpu", weights, sizes, extras, options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("threads", "weights", "sizes", "options"),
    [  # B, I, K, J, D
        (2, "output", (1, 40, 70, 35, 21), {"softmax_over": "inputs"}),  # They share the sample,
        (3, "output", (5, 9, 150, 7, 53), {"accumulate": False}),  # or take one each,
        (2, "output", (9, 5, 131, 99, 7), {}),  # over several tiles.
        (2, "output", (3, 9, 5, 210, 17), {"detach": True}),
        (2, "one", (1, 150, 37, 60, 50), {}),
        (3, "one", (1, 190, 5, 130, 3), {"iterations": 1}),
    ],
)
def test_threads_that_share_a_tile_of_the_layer(threads, weights, sizes, options, dtype):
    torch.set_num_threads(threads)
    inputs = test_layer.make_layer_inputs("cpu", weights, *sizes, dtype)
    masks = test_layer.random_masks(inputs, sizes[3])
    bias = torch.randn(sizes[3:]).to(dtype) / 10
    with dispatch.force_plan("cpu"):
        test_layer.check("cpu", inputs[: 2 + (weights == "one")], **options)
        inputs[0][~masks["mask"]] = torch.nan
        test_layer.check("cpu", [*inputs, bias], **masks, **options)


@pytest.mark.parametrize("detach", [False, True])
def test_many_outputs_make_their_probes_again_in_backward(detach):
    torch.set_num_threads(2)
    inputs = test_layer.make_layer_inputs("cpu", "output", 7, 9, 20, 130, 3)
    with dispatch.force_plan("cpu"):
        test_layer.check("cpu", inputs, detach=detach)


def test_capsnet_makes_the_votes_only_for_few_samples():
    for B in (1, 64):
        inputs = test_layer.make_layer_inputs("cpu", "pair", B, count=1_152, J=10)
        test_layer.layer_on("auto", *inputs[:2])
    assert calls_by_plan() == {"cpu.with_votes": 1, "cpu": 1}


@pytest.mark.parametrize("weights", ["output", "pair"])
def test_masked_nan_where_the_first_couplings_are_even(weights):
    U, W, *_ = test_layer.make_layer_inputs("cpu", weights, B=21, count=40)
    mask = torch.rand(21, 40) < 0.7
    U[~mask] = torch.nan
    test_layer.check("cpu", [U, W], mask=mask)


@pytest.mark.parametrize("plan", ["cpu", "cpu.across_samples"])
@pytest.mark.parametrize(
    ("B", "count", "J", "D"), [(3, 37, 3, 20), (1, 1_500, 3, 16), (531, 2, 2, 1), (37, 3, 1_024, 5)]
)
def test_given_votes(plan, B, count, J, D):
    torch.set_num_threads(2)
    votes, logits = make_votes("cpu", B, count, J, D)
    with dispatch.force_plan(plan):
        assert_matches_procedure("cpu", [votes, logits], mask=torch.rand(B, count) < 0.7)
        assert_matches_procedure("cpu", [votes, None], softmax_over="inputs")


@pytest.mark.parametrize("axes", list(permutations(range(4))), ids=lambda x: "".join(map(str, x)))
def test_lanes_across_samples_read_any_order_of_axes_in_place(axes):
    votes = (
        make_votes("cpu", 35, 3, 2, 20)[0].permute(axes).contiguous().movedim((0, 1, 2, 3), axes)
    )
    assert_matches_procedure("auto", [votes, None])
    assert calls_by_plan() == {"cpu.across_samples": 1}


@pytest.mark.parametrize(
    ("sizes", "plan"),
    [
        ({"B": 64, "count": 6, "K": 512, "J": 128, "D": 4}, "cpu.few_votes"),
        ({"B": 2, "count": 10, "K": 133, "J": 40, "D": 94}, "cpu.few_inputs"),
        ({"B": 2, "count": 8, "K": 512, "J": 3, "D": 100}, "cpu.with_votes"),
        ({"B": 8, "count": 50, "K": 32, "J": 300, "D": 32}, "cpu"),
    ],
)
@pytest.mark.long
def test_shared_weights_make_the_votes_where_that_is_cheaper(sizes, plan):
    test_layer.check("auto", test_layer.make_layer_inputs("cpu", "output", **sizes)[:2])
    assert calls_by_plan() == {plan: 1}


@pytest.mark.parametrize(("J", "takes_it"), [(4, False), (400, True)])
def test_only_many_outputs_of_one_matrix_get_a_lane_each(J, takes_it):
    test_layer.check("auto", test_layer.make_layer_inputs("cpu", "one", 7, 20, 16, J, 4)[:3])
    assert ("cpu.across_outputs" in calls_by_plan()) == takes_it


@pytest.mark.parametrize(("count", "J", "takes_it"), [(3, 400, True), (400, 3, False)])
def test_only_few_inputs_leave_the_lanes_to_their_outputs(count, J, takes_it):
    assert_matches_procedure("auto", [make_votes("cpu", 2, count, J, 7)[0], None])
    assert ("cpu.few_inputs" in calls_by_plan()) == takes_it


def test_few_rows_take_the_weights_in_turn_and_many_fold_them():
    for B in (1, 200):
        on("auto")(*make_inputs("cpu", B=B, Dm=64, Du=64, Dv=64))
    assert calls_by_plan() == {"cpu.unfolded": 1, "cpu": 1}


def test_products_are_in_bfloat16_only_where_the_processor_has_them():
    inputs = make_inputs("cpu", B=4, T=40, N=100, Dm=64, Du=64, dtype=torch.bfloat16)
    found, exact = on("cpu")(*inputs), by_definition(*in_float64(inputs))
    is_only_rounded = error(found, exact) < 1.01 * error(exact.bfloat16(), exact)
    assert is_only_rounded != CPU.has_bfloat16_products


def test_prepared_capsules_in_bfloat16():
    module = make_module("cpu", 40, 50).bfloat16()
    data = make_inputs("cpu", Dm=40, Du=50, N=30, dtype=torch.bfloat16)[:2]
    found = with_gradients(lambda c, u: module(c, module.prepare(u)), data)
    assert_close(found, with_gradients(module, data))


def test_prepare_sees_the_least_change_of_weights_in_bfloat16():
    module = make_module("cpu", 300, 300).bfloat16().requires_grad_(False)
    capsules = torch.randn(1, 5, 300).bfloat16()

    def folded():
        return module.prepare(capsules)._fields["gate_weight"]

    first = folded()
    assert first.dtype == torch.float32 and folded().data_ptr() == first.data_ptr()
    module.vote_weight.data.view(torch.int16).view(-1)[module.vote_weight.argmax()] += 1
    wanted = module.gate_weight.double() @ module.vote_weight.double()
    assert not torch.equal(folded(), first) and error(folded(), wanted) < 1e-6


@pytest.mark.parametrize("D", [1, 2, 4])
@pytest.mark.parametrize("count", [32, 77, 174])
def test_one_sum_of_one_narrow_output(count, D):
    assert_matches_procedure("cpu", [make_votes("cpu", 5, count, 1, D)[0], None], iterations=1)


@pytest.mark.parametrize(("Dv", "plan"), [(4_096, "cpu.unfolded"), (16_384, "cpu")])
def test_very_wide_votes(Dv, plan):
    inputs = make_inputs("cpu", B=1, T=1, Dm=32, Du=32, Dv=Dv, dtype=torch.bfloat16)
    assert_matches_definition("auto", inputs)
    assert calls_by_plan() == {plan: 1}


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="it enlarges each frame")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_thread_with_a_stack_of_128_kb(order, dtype, request):
    inputs = make_inputs("cpu", B=4, T=30, N=40, Dm=64, Du=64, dtype=dtype)
    wanted = with_gradients(on("cpu"), inputs)
    request.addfinalizer(partial(threading.stack_size, threading.stack_size(128 << 10)))
    with ThreadPoolExecutor() as thread:
        assert_close(thread.submit(with_gradients, on("cpu"), inputs).result(), wanted)


def test_nan_in_a_capsule_does_not_reach_the_one_that_runs_on_into_it():
    context, capsules, *weights = make_inputs("cpu", B=3, T=2, N=30, Du=21)
    mask = torch.ones(3, 30, dtype=torch.bool)
    mask[0, 4], capsules[0, 4], capsules[2, 0] = False, torch.nan, torch.nan
    out = on("cpu", mask=mask)(context, capsules, *weights)
    assert out.isnan().flatten(1).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("B", [3, 19])
def test_what_lies_past_the_last_sample_in_memory_reaches_nothing(B):
    votes = torch.full((5, 2, 3, B + 2), torch.nan)[..., :B].normal_().permute(3, 0, 1, 2)
    inputs = [votes, torch.randn(2, 3)]

    def route(backend, votes, bias):
        return capsroute.dynamic_routing(votes, bias=bias, backend=backend)

    with dispatch.force_plan("cpu.across_samples"):
        leaves = [x.requires_grad_() for x in inputs]
        found, wanted = (route(name, *leaves) for name in ("cpu", "reference"))
        assert_close(*[[x, *torch.autograd.grad(x.sum(), leaves)] for x in (found, wanted)])
