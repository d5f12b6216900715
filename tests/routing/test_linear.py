"""The layer's own products with its weights, at sizes that take each of their ways."""

from functools import partial

import pytest
import torch

from capsroute import calls_by_plan
from capsroute.runtime import dispatch
from tests.routing import test_layer
from tests.routing.cases import with_gradients
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401

SIZES = [  # B, I, K, J, D
    (1, 3, 700, 2, 5),  # one row, read in place and in pieces
    (3, 150, 5, 3, 3),  # inputs narrower than a vector, taken in groups
    (2, 1, 3, 2, 1),  # everything narrower than a vector
    (4, 29, 14, 7, 3),  # few rows, which meet the weights of several inputs where they are
    (70, 3, 150, 5, 9),  # a panel of three vectors
    (401, 3, 31, 2, 18),  # small weights, so each thread keeps its own samples
    (210, 2, 37, 9, 31),  # packed panels, in several tiles
    (40, 1, 6, 70, 17),  # few terms, and many columns
    (60, 9, 65, 2, 2),  # many rows of dot products
    (29, 3, 301, 5, 7),  # an odd number of terms, which bfloat16 pairs in both directions
    (3, 90, 71, 3, 5),  # a small sum of many inputs, which the threads share
    (5, 7, 19, 1, 12),  # as many terms as are written in place, for several inputs at once
    (1, 5, 8, 10, 16),  # narrow capsules, for which the weights are transposed
    (3, 1, 2, 30, 71),  # the same in several runs of columns,
    (203, 2, 3, 3, 37),  # and of rows
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_products(sizes, dtype):
    torch.set_num_threads(3 if sizes[0] % 2 else 2)
    for weights in ("pair", "output", "one"):
        U, W, logits, _ = test_layer.make_layer_inputs("cpu", weights, *sizes, dtype)
        U = U / sizes[1] ** 0.5
        with dispatch.force_plan("cpu.few_votes"):
            test_layer.check("cpu", [U, W, logits], iterations=2)
        if weights != "one":
            test_layer.check("auto", [U, W], iterations=1)
    assert calls_by_plan() == {"cpu.few_votes": 3, "cpu.one_iteration": 2}


@pytest.mark.parametrize("plan", ["cpu.few_votes", "cpu.with_votes"])
@pytest.mark.parametrize("K", range(1, 10))
def test_every_narrow_width_and_backward_twice(K, plan):
    inputs = test_layer.make_layer_inputs("cpu", "pair", 19, 3, K, 5, 13)[:2]
    with dispatch.force_plan(plan):
        test_layer.check("cpu", inputs)
        loss = test_layer.layer_on("cpu", *[x.requires_grad_() for x in inputs]).sum()
        first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("weights", "plan"), [("pair", "cpu.one_iteration"), ("pair", "cpu.few_votes"), ("one", "cpu")]
)
@pytest.mark.parametrize(("B", "K"), [(3, 5), (3, 37), (40, 37)])
def test_nan_stays_in_its_own_sample(weights, plan, B, K):
    U, W, logits, _ = test_layer.make_layer_inputs("cpu", weights, B, K=K)
    U[1] = torch.nan
    with dispatch.force_plan(plan):
        out = test_layer.layer_on("cpu", U, W, logits if weights == "one" else None, iterations=1)
    assert out.isnan().flatten(1).any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("K", [3, 17, 37])
def test_capsules_that_are_read_in_place_stop_at_their_sample(K, iterations, dtype):
    U, W, logits, _ = test_layer.make_layer_inputs("cpu", "one", 3, K=K, dtype=dtype)
    route = partial(test_layer.layer_on, "cpu", iterations=iterations)
    with dispatch.force_plan("cpu"):
        test_layer.check("cpu", [U, W, logits], iterations=iterations)
        out, d_U, _, d_logits = with_gradients(route, [U, W, logits])
        U[1] = torch.nan
        found = with_gradients(route, [U, W, logits])
    for x, y in zip((found[0], found[1], found[3]), (out, d_U, d_logits), strict=True):
        assert torch.equal(x[::2], y[::2])
