"""Routing by agreement: its results on every back end that has it."""

from functools import partial
from statistics import median

import pytest
import torch

from tests.routing.cases import (
    agree_on,
    assert_close,
    assert_matches_procedure,
    by_procedure,
    device_of,
    error,
    in_float64,
    is_near,
    is_simulated,
    make_votes,
    with_gradients,
)

pytestmark = pytest.mark.kernel


def present(votes, share=0.7):
    return (torch.rand(votes.shape[:2]) < share).to(votes.device)


def test_a_case_worked_by_hand(agreeing):
    """Two inputs vote 1 for the first output, and 1 and -1 for the second."""
    votes = torch.tensor([[[[1.0], [1.0]], [[1.0], [-1.0]]]], device=device_of(agreeing))
    # First c = 1/2, so s = (1, 0) and v = (1/2, 0). Then both inputs have b = (1/2, 0).
    s = 2 * torch.tensor(0.5).sigmoid().item()
    for options, wanted in (
        ({"iterations": 1}, 0.5),
        ({"iterations": 2}, s**2 / (1 + s**2)),
        ({"iterations": 2, "squash_output": False}, s),
        ({"iterations": 2, "softmax_over": "inputs"}, 0.5),
    ):
        found = agree_on(agreeing, **options)(votes).flatten().tolist()
        assert found == pytest.approx([wanted, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("over", "detach", "squash_output", "iterations", "with_mask", "with_logits", "sizes"),
    [
        ("outputs", False, True, 3, False, False, (2, 197, 10, 16)),
        ("outputs", True, False, 3, True, True, (3, 49, 3, 8)),
        ("outputs", False, False, 8, True, True, (2, 20, 5, 100)),
        ("outputs", True, True, 1, False, True, (1, 1, 1, 1)),
        ("outputs", False, True, 2, True, False, (1, 3, 64, 512)),
        ("inputs", False, True, 3, True, True, (2, 197, 3, 96)),
        ("inputs", True, True, 2, False, False, (2, 17, 33, 20)),
        ("inputs", False, False, 1, False, True, (5, 10, 2, 3)),
        ("inputs", True, False, 8, True, True, (1, 300, 1, 32)),
    ],
)
def test_every_option(
    agreeing, over, detach, squash_output, iterations, with_mask, with_logits, sizes
):
    votes, logits = make_votes(agreeing, *sizes)
    assert_matches_procedure(
        agreeing,
        [votes, logits if with_logits else None],
        mask=present(votes) if with_mask else None,
        softmax_over=over,
        detach=detach,
        squash_output=squash_output,
        iterations=iterations,
    )


@pytest.mark.parametrize("over", ["inputs", "outputs"])
@pytest.mark.parametrize("detach", [False, True])
def test_logits_for_each_sample_weights_and_both_masks(agreeing, over, detach):
    votes, _ = make_votes(agreeing, B=3, count=21, J=5, D=6)
    logits, weights = torch.randn_like(votes[..., 0]), torch.rand_like(votes[..., 0, 0])
    mask, output_mask = present(votes), torch.rand_like(votes[:, 0, :, 0]) < 0.7
    output_mask[2], weights[:, 0] = False, 0
    votes[~mask] = logits[~mask] = weights[~mask] = votes.transpose(1, 2)[~output_mask] = torch.nan
    options = {"mask": mask, "output_mask": output_mask, "softmax_over": over, "detach": detach}

    def route(function, votes, logits, weights, **more):
        return function(
            votes, logits, input_weights=weights, squash_constant=0.5, **options, **more
        )

    inputs = [votes, logits, weights]
    found = with_gradients(partial(route, agree_on(agreeing)), inputs)
    assert_close(found, with_gradients(partial(route, by_procedure), in_float64(inputs)))
    assert not found[0][~output_mask].any()
    ours, wanted = (
        route(f, *inputs, return_couplings=True) for f in (agree_on(agreeing), by_procedure)
    )
    assert is_near(ours[1], wanted[1])


@pytest.mark.long_in_emulation
def test_256_outputs(agreeing):
    assert_matches_procedure(agreeing, make_votes(agreeing, B=1, count=3, J=256, D=2), iterations=2)


@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_threads_share_one_samples_inputs(require, over):
    require("cpu")
    (votes, logits), before = make_votes("cpu", B=1, count=700, J=10), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_matches_procedure("cpu", [votes, logits], mask=present(votes), softmax_over=over)
    finally:
        torch.set_num_threads(before)


def test_the_definitions_gradient_is_its_derivative():
    inputs = [x.requires_grad_() for x in make_votes("cpu", D=3, dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(agree_on("reference"), inputs)


def test_detach_is_the_loop_of_public_code(agreeing):
    def loop(votes):
        b = torch.zeros_like(votes[..., :1])
        for iteration in range(3):
            s = (b.softmax(2) * (votes if iteration == 2 else votes.detach())).sum(1, keepdim=True)
            squares = s.square().sum(-1, keepdim=True)
            v = squares / (1 + squares) * s / squares.sqrt()
            b = b + (votes.detach() * v).sum(-1, keepdim=True)
        return v[:, 0]

    votes = make_votes(agreeing)[:1]
    found = with_gradients(agree_on(agreeing, detach=True), votes)
    assert_close(found, with_gradients(loop, in_float64(votes)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.long_in_emulation
def test_half_precision_beside_the_definition_in_that_dtype(agreeing, dtype):
    ours, theirs = [], []
    for _ in range(10):
        inputs = make_votes(agreeing, B=1, count=40, dtype=dtype)
        exact = with_gradients(by_procedure, in_float64(inputs))
        found = with_gradients(agree_on(agreeing), inputs)
        ours.append(list(map(error, found, exact)))
        theirs.append(list(map(error, with_gradients(by_procedure, inputs), exact)))
    assert all(x.dtype == dtype for x in found)
    for i, factor in enumerate((2, 3, 3)):
        assert median(e[i] for e in ours) <= factor * median(e[i] for e in theirs)


@pytest.mark.parametrize("over", ["inputs", "outputs"])
@pytest.mark.long_in_emulation
def test_a_masked_input_is_as_if_absent(agreeing, over):
    votes, logits = make_votes(agreeing, count=196)
    mask = torch.ones_like(votes[:, :, 0, 0], dtype=torch.bool)
    mask[0, :128] = mask[1] = False
    votes[~mask] = float("nan")
    route = partial(agree_on, agreeing, softmax_over=over)
    d_out = torch.randn(2, 3, 16)
    out, d_votes, d_logits = with_gradients(route(mask=mask), [votes, logits], d_out)
    alone = with_gradients(route(), [votes[:1, 128:], logits[128:]], d_out[:1])
    assert_close([out[:1], d_votes[:1, 128:], d_logits[128:]], alone)
    assert not out[1].any() and not d_votes[~mask].any() and not d_logits[:128].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_votes_and_sharp_couplings_stay_finite(agreeing, dtype):
    votes, logits = make_votes(agreeing, dtype=dtype)
    votes[0], votes[1] = 0, votes[1] * 1_000
    for over in ("inputs", "outputs"):
        found = with_gradients(agree_on(agreeing, softmax_over=over), [votes, logits])
        assert all(x.isfinite().all() for x in found) and not found[0][0].any()


@pytest.mark.parametrize(("B", "count"), [(0, 5), (2, 0), (0, 0)])
@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_nothing_to_route(agreeing, B, count, over):
    found = assert_matches_procedure(agreeing, make_votes(agreeing, B, count), softmax_over=over)
    assert found[0].shape == (B, 3, 16) and not any(x.any() for x in found)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (2, 1, 0, 3), (3, 2, 1, 0)])
def test_any_strides_and_no_input_is_written(agreeing, order):
    votes, logits = make_votes(agreeing)
    wanted = with_gradients(agree_on(agreeing), [votes, logits], torch.ones(2, 3, 16))
    moved = [votes.permute(order).contiguous().permute(order), logits.T.contiguous().T]
    d_out = votes.new_ones(()).expand(2, 3, 16)
    assert_close(with_gradients(agree_on(agreeing), moved, d_out), wanted)
    assert torch.equal(moved[0], votes) and torch.equal(moved[1], logits) and d_out.eq(1).all()
    assert_matches_procedure(agreeing, [votes[:1].expand(4, -1, -1, -1), logits])


def test_a_sample_does_not_depend_on_the_others(agreeing):
    votes, _ = make_votes(agreeing, B=5)
    votes[:4] = float("inf")
    assert is_near(agree_on(agreeing)(votes)[4:], agree_on(agreeing)(votes[4:]))


@pytest.mark.long_in_emulation
def test_the_same_bits_every_time(agreeing):
    is_slow = is_simulated(agreeing)
    inputs = make_votes(agreeing, B=2 if is_slow else 33, count=70)
    first, *others = (
        with_gradients(agree_on(agreeing), inputs) for _ in range(2 if is_slow else 100)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("over", ["outputs", "inputs"])
@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -torch.inf])
def test_padding_that_is_given_as_logits(agreeing, fill, over):
    votes, _ = make_votes(agreeing, count=6)
    logits, mask = torch.randn_like(votes[..., 0]), torch.ones_like(votes[..., 0, 0]).bool()
    logits[0, 4:], logits[1, :, 0], logits[1, 2, 1], mask[1, 5] = fill, fill, fill, False
    options = {"mask": mask, "softmax_over": over, "squash_output": False}
    assert_matches_procedure(agreeing, [votes, logits], **options)
    s, c = agree_on(agreeing, return_couplings=True, **options)(votes, logits)
    assert is_near(torch.einsum("bij,bijd->bjd", c, votes), s)
    even = c[0, 4:] if over == "outputs" else c[1, :5, 0]
    wanted = 0 if fill == -torch.inf else 1 / 3 if over == "outputs" else 1 / 5
    assert torch.allclose(even, torch.full_like(even, wanted))
