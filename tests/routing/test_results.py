"""Every back end computes Algorithm 1."""

import math
from functools import partial
from statistics import median

import pytest
import torch

from capsroute.runtime import dispatch
from tests.plans import CONTEXT, plans_of
from tests.routing.cases import (
    HARD_GRADIENT_TOLERANCE,
    assert_matches_definition,
    by_definition,
    covers,
    device_of,
    dtype_of,
    error,
    in_float64,
    is_near,
    make_inputs,
    make_mask,
    on,
    outputs_for,
    with_gradients,
)

pytestmark = pytest.mark.kernel

WORKED_CASE = {
    ("inputs", "mean"): [[0.179709, -1.228184, 0.094017], [-0.017524, -8.420699, 0.006175]],
    ("inputs", "sqrt"): [[0.274137, -0.534845, 0.083576], [0.000418, -5.285724, -0.002469]],
    ("inputs", "none"): [[-0.068207, 1.212309, 0.046950], [0.031244, -3.999279, -0.031042]],
    ("outputs", "mean"): [[0.266563, -0.898894, 0.105009], [0.000519, -5.148492, 0.029619]],
    ("outputs", "sqrt"): [[0.441315, -0.270309, 0.089157], [0.010736, -3.513836, 0.003107]],
    ("outputs", "none"): [[0.005604, 0.293116, 0.002711], [0.070088, 7.848015, -0.077532]],
}


def worked_case(function, softmax_over, scale, dtype, device="cpu"):
    """How far `function` is from the worked case."""

    def f(k, *shape):
        return (torch.arange(math.prod(shape), dtype=torch.float64) + k).square().sin().view(shape)

    inputs = f(1, 1, 1, 3), f(2, 1, 5, 4), f(3, 2, 2, 4), f(4, 4, 3), f(5, 3, 2), f(6, 4)
    inputs = [x.to(device, dtype) for x in (*inputs, 1 + f(7, 3) / 2)]
    mask = torch.tensor([[True, True, False, True, True]], device=device)
    found = function(*inputs, mask=mask, softmax_over=softmax_over, scale=scale)
    wanted = torch.tensor(WORKED_CASE[softmax_over, scale], dtype=torch.float64)
    return (found[0, 0].cpu() - wanted).abs().max()


@pytest.mark.parametrize(("softmax_over", "scale"), WORKED_CASE)
def test_worked_case(backend, softmax_over, scale):
    if not covers(backend, 2, softmax_over):
        pytest.skip(f"{backend} leaves a softmax over several outputs to triton")
    case = softmax_over, scale, dtype_of(backend), device_of(backend)
    if dtype_of(backend) == torch.float32:
        assert worked_case(on(backend), *case) < 1e-4
    else:  # Rounding the inputs alone moves the result by more than that.
        assert worked_case(on(backend), *case) < 2 * worked_case(by_definition, *case) + 2**-7


@pytest.mark.parametrize("function", [by_definition, on("reference"), on("auto")])
@pytest.mark.parametrize(("softmax_over", "scale"), WORKED_CASE)
def test_worked_case_in_float64(function, softmax_over, scale):
    assert worked_case(function, softmax_over, scale, torch.float64) < 1e-6


@pytest.mark.parametrize(
    ("sizes", "masked", "options"),
    [
        ({"N": 49, "Dm": 96, "Du": 100, "T": 17}, False, {}),
        ({"N": 197, "Dm": 100, "Du": 96}, True, {"scale": "sqrt", "dropout_p": 0.3}),
        ({"N": 1, "J": 2}, False, {"scale": "none", "iterations": 2}),
        ({"J": 3, "T": 7}, True, {"softmax_over": "outputs"}),
        ({"J": 8, "N": 70}, False, {"softmax_over": "outputs", "scale": "sqrt", "dropout_p": 0.2}),
        ({"J": 1, "N": 5}, True, {"softmax_over": "outputs", "scale": "none"}),
        ({"J": 5, "Dm": 7, "Du": 33}, True, {"iterations": 1, "dropout_p": 0.5}),
        ({"B": 1, "T": 130, "N": 20}, True, {}),
        ({"B": 3, "T": 60, "N": 9, "J": 2}, False, {"iterations": 2, "eps": 0.5}),
        ({"B": 13, "T": 1, "Dm": 1, "Du": 3}, False, {"iterations": 2}),
    ],
)
def test_sizes_and_options(backend, sizes, masked, options):
    check_sizes(backend, sizes, masked, options)


@pytest.mark.parametrize(
    ("sizes", "masked", "options"),
    [
        ({"B": 1, "Dm": 200, "Du": 200, "N": 37}, True, {}),  # Rows are aligned, but not to 16.
        ({"B": 1, "Dm": 512, "Du": 512, "Dv": 512, "N": 36}, False, {}),
        ({"B": 1, "Dm": 300, "Du": 257, "Dv": 600, "N": 300, "T": 30}, True, {"iterations": 2}),
        ({"B": 1, "Dm": 1_024, "Du": 768, "N": 20}, True, {"iterations": 2}),
        ({"B": 1, "Dm": 600, "Du": 1_024, "N": 40, "J": 2}, False, {"iterations": 2}),
        ({"N": 1_030, "T": 2}, True, {}),  # Triton shares these capsules out.
        ({"B": 1, "N": 1_300, "J": 3}, False, {"softmax_over": "outputs"}),
    ],
)
@pytest.mark.long_in_emulation
def test_large_sizes(backend, sizes, masked, options):
    for plan in plans_of(CONTEXT):
        if plan.name == dispatch.forced["forward"] and sizes.get("Dm", 0) > plan.max_width:
            pytest.skip(f"{plan.name} takes widths up to {plan.max_width}")
    check_sizes(backend, sizes, masked, options)


def check_sizes(backend, sizes, masked, options):
    J = outputs_for(backend, sizes.get("J", 1), options.get("softmax_over"))
    inputs = make_inputs(backend, **sizes | {"J": J})
    assert_matches_definition(
        backend, inputs, mask=make_mask(inputs) if masked else None, **options
    )


@pytest.mark.parametrize(("mean", "iterations"), [(3.0, 3), (30.0, 3), (0.0, 8)])
@pytest.mark.long_in_emulation
def test_large_means_and_many_iterations(backend, mean, iterations):
    dtype = torch.bfloat16 if dtype_of(backend) == torch.float16 else None  # Gradients exceed it.
    inputs = make_inputs(backend, N=49, Dm=100, Du=100, mean=mean, dtype=dtype)
    assert_matches_definition(backend, inputs, HARD_GRADIENT_TOLERANCE, iterations=iterations)


def test_the_printed_algorithm_has_no_biases(backend):
    inputs = [*make_inputs(backend, J=outputs_for(backend, 2, "outputs"))[:5], None, None]
    assert_matches_definition(backend, inputs, softmax_over="outputs", scale="none")


def test_a_sharp_softmax(backend):
    inputs = make_inputs(backend, N=40)
    inputs[2], inputs[4] = inputs[2] * 40, inputs[4] / 40  # Logits of several hundred.
    assert is_near(on(backend)(*inputs), by_definition(*in_float64(inputs)))


def test_without_a_tape_the_result_is_the_same(fused):
    inputs = make_inputs(fused, J=2, N=20)
    function = on(fused, mask=make_mask(inputs), iterations=4)
    assert torch.equal(function(*inputs), with_gradients(function, inputs)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mean", [0.0, 3.0])
@pytest.mark.long_in_emulation
def test_half_precision_is_no_worse_than_the_definition_in_it(backend, dtype, mean):
    ours, definitions = [], []
    for _ in range(10):
        inputs = make_inputs(backend, B=1, T=8, N=30, Dm=48, Du=40, mean=mean, dtype=dtype)
        mask = make_mask(inputs)
        wanted = with_gradients(partial(by_definition, mask=mask), in_float64(inputs))
        for errors, function in ((ours, on(backend)), (definitions, by_definition)):
            found = with_gradients(partial(function, mask=mask), inputs)
            assert all(x.dtype == dtype for x in found)
            errors.append([error(a, b) for a, b in zip(found, wanted, strict=True)])
    ratios = [
        median(mine) / median(theirs)
        for mine, theirs in zip(
            zip(*ours, strict=True), zip(*definitions, strict=True), strict=True
        )
    ]
    assert ratios[0] <= 2 and all(ratio <= 3 for ratio in ratios[1:]), ratios


def test_one_vote_matrix_for_each_pair():
    inputs = make_inputs("cpu", J=2, N=5)
    shared = on("reference")(*inputs)
    inputs[2] = inputs[2].expand(5, -1, -1, -1).clone()
    assert is_near(on("auto")(*inputs), shared)
    inputs[2][3] *= 2
    assert error(on("auto")(*inputs), shared) > 1e-2
    without_it = on("auto", mask=(torch.arange(5) != 3).expand(2, 5))
    assert is_near(without_it(*inputs), without_it(*inputs[:2], inputs[2][0], *inputs[3:]))


def test_the_reference_has_right_first_and_second_derivatives():
    inputs = make_inputs("cpu", B=1, T=2, N=3, J=2, Dm=3, Du=4, Dv=2, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in inputs]
    function = on("reference", mask=torch.tensor([[True, False, True]]))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_dropout_p_is_the_rate_over_all_iterations(backend):
    inputs = make_inputs(backend, T=32, Dm=128)
    inputs[4], inputs[6] = torch.zeros_like(inputs[4]), torch.ones_like(inputs[6])
    out = on(backend, dropout_p=0.27)(*inputs)[:, :, 0]
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.73, abs=0.02)
    assert is_near(out[kept], inputs[0][kept] / 0.73)
    assert not on(backend, dropout_p=1.0)(*inputs).any()
