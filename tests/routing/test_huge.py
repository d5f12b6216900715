"""Sizes at which grids and 32-bit indices run out: the last row equals that row run alone."""

import pytest
import torch

from tests.routing.cases import (
    assert_close,
    is_near,
    is_simulated,
    make_inputs,
    on,
    with_gradients,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_real_hardware(backend):
    if is_simulated(backend):
        pytest.skip(f"{backend} would take hours without a GPU")


@pytest.mark.parametrize(("B", "T"), [(65_537, 1), (1, 1_048_577)])
def test_many_samples_or_tokens(backend, B, T):
    context, capsules, *weights = make_inputs(backend, B=B, T=T, N=3)

    def last_row(c, u):
        return on(backend)(c, u, *weights)[-1:, -1:]

    out, d_context, d_capsules = with_gradients(last_row, [context, capsules])
    alone = with_gradients(last_row, [context[-1:, -1:], capsules[-1:]])
    assert_close([out, d_context[-1:, -1:], d_capsules[-1:]], alone)


def test_capsules_past_two_to_the_31_elements(backend):
    if backend in ("reference", "torch"):
        pytest.skip("its temporaries would need over 30 GB")
    context, last, *weights = make_inputs(backend, B=1, T=1, N=1_024, Du=512)
    B = 2**31 // last.numel() + 1
    torch.use_deterministic_algorithms(False)  # Spares filling 17 GB with NaN.
    capsules = last.new_zeros(B, *last.shape[1:])
    capsules[-1] = last[0]

    def last_row(u):
        return on(backend, iterations=2)(context.expand(len(u), -1, -1), u, *weights)[-1:]

    out, d_capsules = with_gradients(last_row, [capsules])
    wanted, wanted_gradient = with_gradients(last_row, [last])
    assert is_near(out, wanted) and is_near(d_capsules[-1:], wanted_gradient)
