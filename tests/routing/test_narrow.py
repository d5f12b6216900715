"""Narrow votes and capsules, for which the CPU's kernels put the inputs in their lanes."""

import pytest
import torch

from capsroute.runtime import dispatch
from tests.routing import test_layer
from tests.routing.cases import assert_matches_procedure, make_votes
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
OPTIONS = [{}, {"iterations": 1}, {"iterations": 2, "softmax_over": "inputs", "accumulate": False}]


@DTYPES
@pytest.mark.parametrize(
    "sizes", [(3, 8, 2, 1), (2, 37, 7, 3), (2, 19, 3, 8), (1, 701, 19, 5)], ids=str
)
def test_given_votes(sizes, dtype):
    torch.set_num_threads(2)
    B, count, J, D = sizes
    votes, logits = make_votes("cpu", *sizes, dtype)
    votes = votes / count**0.5
    sliced = torch.cat([votes, torch.full_like(votes, torch.nan)], 3)[..., :D]
    mask, output_mask = torch.rand(B, count) > 0.3, torch.ones(B, J, dtype=torch.bool)
    mask[1:2], output_mask[0, 1] = False, False
    absent = ~(mask[:, :, None] & output_mask[:, None])
    hidden = votes.masked_fill(absent[..., None], torch.nan)
    with dispatch.force_plan("cpu"):
        for options in OPTIONS:
            assert_matches_procedure("cpu", [votes, logits.repeat(B, 1, 1)], **options)
            assert_matches_procedure("cpu", [sliced, None], **options)
            masks = {"mask": mask, "output_mask": output_mask}
            assert_matches_procedure("cpu", [hidden, logits], **masks, **options)


@DTYPES
@pytest.mark.parametrize("plan", ["cpu", "cpu.across_samples"])
@pytest.mark.parametrize("width", range(1, 10))
def test_dense_rows_of_every_narrow_width(width, plan, dtype):
    with dispatch.force_plan(plan):
        for sizes in (37, 1, width, 1), (2, 37, width, 1), (37, 2, 1, width):
            votes, logits = make_votes("cpu", *sizes, dtype)
            assert_matches_procedure("cpu", [votes, logits.repeat(len(votes), 1, 1)])


@DTYPES
@pytest.mark.parametrize("plan", ["cpu", "cpu.with_votes"])
@pytest.mark.parametrize("sizes", [(3, 37, 1, 2, 3), (3, 70, 7, 19, 5), (5, 9, 4, 3, 67)], ids=str)
def test_one_matrix(sizes, plan, dtype):
    U, W, logits, input_weights = test_layer.make_layer_inputs("cpu", "one", *sizes, dtype)
    U, mask = U / sizes[1] ** 0.5, torch.rand(sizes[:2]) > 0.3
    mask[1] = False
    hidden = U.masked_fill(~mask[..., None], torch.nan)
    with dispatch.force_plan(plan):
        for options in OPTIONS:
            test_layer.check("cpu", [U, W, logits], **options)
            test_layer.check("cpu", [hidden, W, logits, input_weights], mask=mask, **options)
