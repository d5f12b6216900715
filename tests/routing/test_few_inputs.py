"""Few inputs and many outputs, which on a CPU get a lane each."""

from functools import partial

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from tests.routing import test_layer
from tests.routing.cases import (
    agree_on,
    assert_matches_procedure,
    by_procedure,
    is_near,
    make_votes,
    with_gradients,
)
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401

PLAN = "cpu.few_inputs"
SIZES = [
    (1, 1, 2, 1),
    (3, 2, 16, 3),
    (2, 5, 33, 8),
    (1, 9, 70, 13),
    (5, 3, 1_024, 2),
    (2, 2, 21, 40),
]
OPTIONS = [
    {},
    {"softmax_over": "inputs"},
    {"similarity": "cosine"},
    {"iterations": 4, "accumulate": False, "squash_constant": 0.5},
    {"detach": True, "squash_output": False},
]


@pytest.fixture(autouse=True)
def forced():
    torch.set_num_threads(2)
    with dispatch.force_plan(PLAN):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_given_votes(sizes, dtype):
    votes, _ = make_votes("cpu", *sizes, dtype)
    for options in OPTIONS:
        assert_matches_procedure("cpu", [3 * votes, None], **options)
    assert set(capsroute.calls_by_plan()) == {PLAN}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("matrices", ["output", "one"])
def test_every_optional_tensor(matrices, options, dtype):
    inputs = test_layer.make_layer_inputs("cpu", matrices, 5, 4, 6, 37, 3, dtype)
    (U, _, logits, weights), masks = inputs, test_layer.random_masks(inputs, 37)
    logits[:, :, 20] = -torch.inf
    for x in U, logits, weights:
        x[~masks["mask"]] = torch.nan
    test_layer.check("cpu", [*inputs, torch.randn(37, 3).to(dtype)], **masks, **options)
    assert set(capsroute.calls_by_plan()) == {PLAN}


@pytest.mark.parametrize("D", [2, 7, 20])
def test_votes_of_any_strides(D):
    votes, _ = make_votes("cpu", 4, 6, 75, D + 1)
    shared = votes[:, :, :1, :D].expand(-1, -1, 40, -1)
    turned = [votes.transpose(0, n).contiguous().transpose(0, n) for n in (2, 3)]
    for view in votes[::2, 1::2, ::2, 1:], shared, *turned:
        assert is_near(agree_on("cpu")(view), by_procedure(view.double(), None))
        found, wanted = (
            torch.autograd.grad(agree_on("cpu")(x).sum(), x)[0]
            for x in (view.detach().requires_grad_(), view.contiguous().requires_grad_())
        )
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weights", ["pair", "output"])
@pytest.mark.parametrize("K", [4, 20])
def test_the_layer(K, weights, dtype):
    test_layer.check("cpu", test_layer.make_layer_inputs("cpu", weights, 3, 4, K, 37, 6, dtype)[:2])
    assert set(capsroute.calls_by_plan()) == {PLAN}


def test_couplings_no_inputs_and_nan():
    votes, route = make_votes("cpu", 3, 4, 20, 5)[0], partial(agree_on, return_couplings=True)
    assert is_near(route("cpu")(votes)[1], route("reference")(votes)[1])
    out, d_votes = with_gradients(agree_on("cpu"), [votes[:, :0]])
    assert not out.any() and d_votes.shape == (3, 0, 20, 5)
    wanted = by_procedure(votes[1:].double(), None)
    votes[0, 0, 0] = torch.nan
    out = agree_on("cpu")(votes)
    assert out[0].isnan().all() and is_near(out[1:], wanted)
