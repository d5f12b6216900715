"""Random shapes, strides, masks, dtypes and options."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.routing.cases import (
    assert_matches_definition,
    by_definition,
    in_float64,
    is_near,
    is_simulated,
    make_inputs,
    make_mask,
    on,
    outputs_for,
)
from tests.routing.test_edges import every_other, inside_a_wider_tensor, reversed_axes

pytestmark = pytest.mark.kernel

SIZES = st.fixed_dictionaries(
    {
        "B": st.integers(0, 4),
        "T": st.integers(0, 20),
        "N": st.integers(0, 70),
        "J": st.integers(1, 8),
        "Dm": st.integers(4, 70),
        "Du": st.integers(4, 70),
        "Dv": st.integers(1, 20),
    }
)
OPTIONS = st.fixed_dictionaries(
    {
        "iterations": st.integers(1, 3),
        "softmax_over": st.sampled_from(["inputs", "outputs"]),
        "scale": st.sampled_from(["mean", "sqrt"]),
    }
)
LAYOUTS = st.lists(
    st.sampled_from([torch.clone, reversed_axes, every_other, inside_a_wider_tensor]),
    min_size=7,
    max_size=7,
)
SHARES = st.sampled_from([None, 0.0, 0.1, 0.7, 1.0])


def examples(backend):
    return settings(
        max_examples=8 if is_simulated(backend) else 60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.long_in_emulation
def test_results_and_gradients_match_the_definition(backend):
    @examples(backend)
    @given(SIZES, OPTIONS, LAYOUTS, SHARES, st.sampled_from([0.0, 0.3]))
    def check(sizes, options, layouts, share, dropout_p):
        torch.manual_seed(0)
        sizes["J"] = outputs_for(backend, sizes["J"], options["softmax_over"])
        inputs = [lay(x) for lay, x in zip(layouts, make_inputs(backend, **sizes), strict=True)]
        mask = None if share is None else make_mask(inputs, share)
        assert_matches_definition(backend, inputs, mask=mask, dropout_p=dropout_p, **options)

    check()


@pytest.mark.long_in_emulation
def test_half_precision_stays_within_a_few_roundings(backend):
    @examples(backend)
    @given(SIZES, OPTIONS, LAYOUTS, SHARES, st.sampled_from([torch.float16, torch.bfloat16]))
    def check(sizes, options, layouts, share, dtype):
        torch.manual_seed(0)
        sizes["J"] = outputs_for(backend, sizes["J"], options["softmax_over"])
        inputs = make_inputs(backend, dtype=dtype, **sizes)
        inputs = [lay(x) for lay, x in zip(layouts, inputs, strict=True)]
        mask = None if share is None else make_mask(inputs, share)
        found = on(backend, mask=mask, **options)(*inputs)
        wanted = partial(by_definition, mask=mask, **options)(*in_float64(inputs))
        assert found.dtype == dtype and is_near(found, wanted)

    check()
