"""Votes that many outputs share, which on a CPU have a kernel with a lane for each output."""

from functools import partial

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from tests.routing import test_layer
from tests.routing.cases import (
    agree_on,
    assert_close,
    by_procedure,
    in_float64,
    is_near,
    with_gradients,
)
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401

PLAN = "cpu.across_outputs"
SIZES = [  # B, I, K, J, D
    (3, 7, 8, 2, 5),
    (2, 150, 5, 70, 1),  # several blocks of inputs
    (1, 301, 9, 90, 17),  # The threads share the one sample.
    (5, 1, 20, 1_024, 3),
    (2, 30, 6, 33, 140),  # Backward makes these votes again.
]
OPTIONS = [
    {},
    {"iterations": 1},
    {"iterations": 4, "accumulate": False, "squash_constant": 0.5},
    {"detach": True, "squash_output": False},
    {"detach": True, "accumulate": False},
]


@pytest.fixture(autouse=True)
def forced():
    torch.set_num_threads(2)
    with dispatch.force_plan(PLAN):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_one_matrix(sizes, dtype):
    U, W, logits, _ = test_layer.make_layer_inputs("cpu", "one", *sizes, dtype)
    for options in OPTIONS:
        test_layer.check("cpu", [U, W, logits], **options)
    test_layer.check("cpu", [U, W, logits[0]])
    assert set(capsroute.calls_by_plan()) == {PLAN}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("accumulate", [True, False])
def test_given_votes_of_which_some_are_absent(accumulate, dtype):
    U, _, logits, _ = test_layer.make_layer_inputs("cpu", "one", 3, 40, 7, 21, dtype=dtype)
    mask = torch.rand(3, 40) < 0.7
    mask[1], logits[:, 3], logits[:, :, 5] = False, -torch.inf, -torch.inf
    inputs, options = [U[:, :, None, 1:], logits], {"mask": mask, "accumulate": accumulate}
    wanted = with_gradients(agree_on("reference", **options), in_float64(inputs))
    U[~mask], logits[~mask] = torch.nan, torch.nan
    assert_close(with_gradients(agree_on("cpu", **options), inputs), wanted)


def test_couplings_no_inputs_and_nan():
    U, _, logits, _ = test_layer.make_layer_inputs("cpu", "one", 4, 9, 3, 20)
    votes, route = U[:, :, None], partial(agree_on, return_couplings=True)
    assert is_near(route("cpu")(votes, logits)[1], route("reference")(votes, logits)[1])
    out, d_votes, _ = with_gradients(agree_on("cpu"), [votes[:, :0], logits[:, :0]])
    assert not out.any() and d_votes.shape == (4, 0, 1, 3)
    wanted = by_procedure(*in_float64([votes[2:], logits[2:]]))
    votes[0, 0], logits[1, 0, 0] = torch.nan, torch.nan
    out = agree_on("cpu")(votes, logits)
    assert out[:2].isnan().all() and is_near(out[2:], wanted)
