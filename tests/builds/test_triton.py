"""The Triton kernels compile for real cards, whether or not one is here."""

import json

import pytest

from tests.plans import CONTEXT, VOTES, plans_of
from tests.programs import python

# The most that one block may have.
SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
PLANS = {
    form: [p.name.partition(".")[2] for p in plans_of(form) if p.backend.name == "triton"]
    for form in (CONTEXT, VOTES)
} | {"layers": ["shared", "paired"]}


@pytest.fixture(autouse=True)
def needs_triton(require):
    require("triton")


def compile_kernels(plans, options):
    arguments = "-m", "tests.builds.compile_triton", *plans, *options.split()
    return json.loads(python(*arguments, TRITON_INTERPRET=None).stdout)


def assert_fit(plans, capability, options):
    kernels = compile_kernels(plans, f"--capability {capability} {options}")
    assert kernels
    assert not [k for k in kernels if k["shared_bytes"] > SHARED_MEMORY_KB[capability] * 1024]
    return kernels


def test_the_default_plan_fits_sm_86_at_its_largest():
    assert_fit(["two_pass"], 86, "--dtype float32 --width 1024 --outputs 8")


@pytest.mark.slow
def test_the_largest_variants_fit_sm_86():
    assert_fit(["one_pass", "bmm"], 86, "--width 512 --outputs 8 --capsules 600 --tokens 4 16")
    assert_fit(PLANS[VOTES], 86, "--dtype float32 --width 512 --outputs 64 --tokens 1")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (CONTEXT, "--width 512 --capsules 600 --tokens 16 64"),  # The widest tiles need the most.
        (VOTES, "--width 16 --outputs 10"),
        ("layers", "--width 16 --outputs 9"),
    ],
)
def test_every_architecture(capability, form, options):
    assert_fit(PLANS[form], capability, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "options"),
    [
        (86, "--dtype float32 --width 512 --outputs 8"),
        (90, "--dtype float16 --width 100 --outputs 3 --tokens 1 --inference"),
    ],
)
def test_other_dtypes_and_few_rows(capability, options):
    assert_fit(PLANS[CONTEXT], capability, options)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
def test_width_1024(capability):
    assert_fit(["two_pass", "bmm"], capability, "--width 1024")
    assert_fit(PLANS[VOTES], capability, "--width 1024 --outputs 4 --tokens 1")


@pytest.mark.slow
def test_the_largest_layers_fit_sm_86():
    assert_fit(["shared"], 86, "--dtype float32 --width 512 --outputs 4")
    assert_fit(["paired"], 86, "--dtype float32 --width 32 --outputs 16")


@pytest.mark.slow
def test_one_pass_loads_ahead_into_hoppers_products_and_hardly_spills():
    kernels = [k for k in assert_fit(["one_pass"], 90, "") if k["name"].startswith("attend")]
    assert len(kernels) == 6
    assert all(k["copies_ahead"] and k["uses_wgmma"] and k["spilled_bytes"] < 512 for k in kernels)


@pytest.mark.parametrize(
    ("sizes", "plans", "kernels"),
    [
        ("232 --tokens 16 --capsules 196 --width 256", ["cuda.streamed"], 0),
        ("64 --tokens 128 --capsules 576 --width 512", ["triton.two_pass", "cuda.streamed"], 12),
    ],
    ids=["grid", "large"],
)
@pytest.mark.first_case
def test_a_first_call_compiles_only_its_default(sizes, plans, kernels):
    assert compile_kernels([], f"--first-call {sizes}") == {"plans": plans, "kernels": kernels}


@pytest.mark.slow
def test_a_width_of_200_is_loaded_in_vectors():
    kernels = assert_fit(["two_pass", "one_pass"], 90, "--width 200 --capsules 197")
    assert not [k for k in kernels if k["two_byte_loads"] or k["spilled_bytes"] > 256]


@pytest.mark.slow
def test_two_blocks_of_capsnets_layer_fit_a_multiprocessor():
    forward, *_, last = assert_fit(["paired"], 90, "--width 16 --outputs 10 --capsules 1152")
    assert (forward["name"], last["name"]) == ("pass_over_pairs", "pair_gradients")
    assert max(forward["registers"], last["registers"]) <= 128


@pytest.mark.parametrize(
    "options",
    [
        "--dtype float32 --width 20 --outputs 9",
        pytest.param("--width 16 --outputs 10", marks=pytest.mark.slow),
        pytest.param("--dtype float32 --width 16 --outputs 9", marks=pytest.mark.slow),
    ],
)
def test_lanes_that_share_a_sum_round_it_alike(options):
    """Otherwise they race to store it, which racecheck reports."""
    kernels = assert_fit(PLANS[VOTES], 90, options)
    assert "vote_gradient" in {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["fused_shuffle_sums"]]


@pytest.mark.long
def test_a_new_b_t_or_n_compiles_nothing_but_a_few_tiles():
    plans = [*PLANS[CONTEXT], *PLANS[VOTES], *PLANS["layers"]]
    counts = compile_kernels(plans, "--sweep --dtype float32 --width 16")
    assert all(0 < at_first == in_the_end for at_first, in_the_end in counts.values()), counts


@pytest.mark.long
def test_without_triton_only_that_back_end_is_missing():
    program = """
import sys; sys.modules["triton"] = None
import capsroute.__main__
capsroute.__main__.main([])
print(capsroute.available_backends())
"""
    out = python("-c", program, TRITON_INTERPRET="1").stdout
    assert "Triton did not load" in out and "'triton'" not in out and "'reference'" in out
