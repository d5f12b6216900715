"""Masks, degenerate inputs, strides, independence and repeatability."""

import pytest
import torch

from tests.routing.cases import (
    assert_close,
    assert_matches_definition,
    is_near,
    is_simulated,
    make_inputs,
    make_mask,
    on,
    outputs_for,
    with_gradients,
)

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("softmax_over", ["inputs", "outputs"])
@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 6e4])
def test_a_masked_capsule_is_as_if_absent(backend, softmax_over, junk):
    inputs = make_inputs(backend, B=1, N=9, J=outputs_for(backend, 2, softmax_over))
    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0, 0]], device=inputs[0].device).bool()
    function = on(backend, softmax_over=softmax_over)
    wanted = with_gradients(function, [inputs[0], inputs[1][:, mask[0]], *inputs[2:]])
    inputs[1][~mask] = junk
    found = with_gradients(lambda *x: function(*x, mask=mask), inputs)
    assert not found[2][~mask].any()
    found[2] = found[2][:, mask[0]]
    assert_close(found, wanted)


@pytest.mark.parametrize("softmax_over", ["inputs", "outputs"])
def test_all_masked_and_the_first_128_masked(backend, softmax_over):
    inputs = make_inputs(backend, N=196, J=outputs_for(backend, 2, softmax_over))
    mask = make_mask(inputs, share=1)
    mask[0], mask[1, :128] = False, False
    out, *_ = assert_matches_definition(backend, inputs, mask=mask, softmax_over=softmax_over)
    assert is_near(out[0, :, -1], inputs[0][0] * inputs[6] ** 3)


@pytest.mark.parametrize("eps", [1e-6, 0.0])
def test_constant_vectors_correlate_with_nothing(backend, eps):
    inputs = make_inputs(backend, Dm=20, Du=100)
    inputs[1][:, 0], inputs[1][:, 1], inputs[0][:, 0] = 0, 2.7, 0
    inputs[5] = torch.full_like(inputs[5], 0.3)
    assert_matches_definition(backend, inputs, eps=eps)


def test_a_large_constant_capsule_is_still_constant(backend):
    inputs = make_inputs(backend, Du=100)
    inputs[1][:, 1], inputs[2] = 10_000.1, inputs[2] / 1_000
    assert_matches_definition(backend, inputs, iterations=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.long_in_emulation
def test_constant_vectors_in_half_precision(backend, dtype):
    inputs = [*make_inputs(backend, dtype=dtype)[:5], None, None]
    inputs[1][:, 0], inputs[1][:, 1], inputs[0][:, 0] = 0, 0.7, 0
    assert all(x.isfinite().all() for x in with_gradients(on(backend), inputs))


@pytest.mark.parametrize("sizes", [{"B": 0}, {"T": 0}, {"N": 0}, {"B": 0, "T": 0, "N": 0}])
@pytest.mark.parametrize("masked", [False, True])
def test_empty_axes(backend, sizes, masked):
    inputs = make_inputs(backend, J=2, Dm=10, Du=20, **sizes)
    mask = make_mask(inputs) if masked else None
    assert_matches_definition(backend, inputs, mask=mask, dropout_p=0.1)


def test_a_gradient_of_stride_zero_and_one_picture_for_all(backend):
    context, capsules, *weights = make_inputs(backend, B=3, Du=64)

    def total(name):
        return lambda c, u, *w: on(name)(c, u.expand(3, -1, -1), *w).sum()

    inputs, one = [context, capsules[:1], *weights], torch.ones(())
    assert_close(*(with_gradients(total(name), inputs, one) for name in (backend, "reference")))


def reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def every_other(x):
    return torch.stack([torch.zeros_like(x), x], dim=-1)[..., 1]


def half_of_a_pair(x):
    return torch.cat([torch.zeros_like(x), x], dim=-1).chunk(2, dim=-1)[1]


def inside_a_wider_tensor(x):
    return torch.cat([x[..., :1], x, x[..., :1]], dim=-1)[..., 1:-1]


@pytest.mark.parametrize(
    "restride", [reversed_axes, every_other, inside_a_wider_tensor, half_of_a_pair]
)
def test_any_strides_and_nothing_is_written(backend, restride):
    inputs = make_inputs(backend, J=2, Dm=64, Du=64)  # At this width nothing is copied to pad it.
    mask, d_out = make_mask(inputs), torch.randn(2, 3, 2, 64).to(inputs[0])
    wanted = with_gradients(on(backend, mask=mask), inputs, d_out)
    *strided, strided_mask, strided_d_out = given = [restride(x) for x in (*inputs, mask, d_out)]
    assert_close(with_gradients(on(backend, mask=strided_mask), strided, strided_d_out), wanted)
    assert all(map(torch.equal, given, (*inputs, mask, d_out)))


def test_contiguous_inputs_are_not_written(backend):
    inputs = make_inputs(backend, Dm=64, Du=64)
    given = [*inputs, torch.randn(2, 3, 1, 64).to(inputs[0])]
    before = [x.clone() for x in given]
    with_gradients(on(backend, dropout_p=0.2), inputs, given[-1])
    assert all(map(torch.equal, given, before))


def test_samples_and_tokens_are_independent_even_of_nan(backend):
    context, capsules, *weights = make_inputs(
        backend, B=3, T=5, J=outputs_for(backend, 2, "outputs")
    )
    function = on(backend, softmax_over="outputs")
    alone = function(context[1:2, 2:3], capsules[1:2], *weights)
    context[1, 1] = capsules[0, 3] = float("nan")
    out = function(context, capsules, *weights)
    assert is_near(out[1:2, 2:3], alone)
    assert out[0].isnan().all() and out[1, 1].isnan().all() and out[2].isfinite().all()


@pytest.mark.long_in_emulation
def test_repeated_calls_give_the_same_bits(backend):
    inputs = make_inputs(backend, B=3, T=50, N=30, J=2, Dm=32, Du=32)
    function = on(backend, mask=make_mask(inputs), dropout_p=0.2)
    results = []
    for _ in range(2 if is_simulated(backend) else 100):
        torch.manual_seed(3)
        results.append(with_gradients(function, inputs))
        assert all(map(torch.equal, results[0], results[-1]))


@pytest.mark.parametrize("wanted", [[0], [1], [2, 6]])
def test_only_some_inputs_need_gradients(backend, wanted):
    inputs = make_inputs(backend)
    out, *gradients = with_gradients(on(backend), inputs, torch.ones(2, 3, 1, 16))
    for i in wanted:
        inputs[i].requires_grad_()
    on(backend)(*inputs).sum().backward()
    assert_close([out, *(inputs[i].grad for i in wanted)], [out, *(gradients[i] for i in wanted)])


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize(("B", "T"), [(1, 1), (1, 200), (2, 5), (5, 70), (40, 3)])
def test_any_number_of_threads(require, threads, B, T):
    require("cpu")
    inputs, before = make_inputs("cpu", B=B, T=T, N=21, J=2), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches_definition("cpu", inputs, mask=make_mask(inputs))
    finally:
        torch.set_num_threads(before)


def test_the_cpu_kernel_leaves_denormals_as_they_were(require):
    require("cpu")
    on("cpu")(*make_inputs("cpu", B=8))
    assert (torch.full((100_000,), 1e-39) * 0.5).count_nonzero() == 100_000
