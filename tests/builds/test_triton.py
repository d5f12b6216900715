"""The Triton kernels compile for real cards, whether or not one is here."""

import json

import pytest

from tests.programs import python

SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may have
KERNELS = {"measure_capsules", "route", "update", "undo_update", "undo_route", "capsule_gradient"}


@pytest.fixture(autouse=True)
def needs_triton(require):
    require("triton")


def compile_kernels(*options):
    result = python("-m", "tests.builds.compile_triton", *options, TRITON_INTERPRET=None)
    return json.loads(result.stdout)


def assert_fit(capability, dtype, width, outputs):
    kernels = compile_kernels(
        "--capability", capability, "--dtype", dtype, "--width", width, "--outputs", outputs
    )
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY_KB[capability] * 1024


def test_the_largest_variant_fits_sm_86():
    assert_fit(86, "float32", 512, outputs=8)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
@pytest.mark.parametrize(("dtype", "width", "outputs"), [("bfloat16", 512, 1), ("float16", 100, 3)])
def test_every_architecture(capability, dtype, width, outputs):
    assert_fit(capability, dtype, width, outputs)


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "outputs"),
    [
        (86, "float32", 512, 64),
        *(
            pytest.param(capability, *case, marks=pytest.mark.slow)
            for capability in SHARED_MEMORY_KB
            for case in (("bfloat16", 16, 10), ("float16", 100, 3))
        ),
    ],
)
def test_routing_by_agreement_fits(capability, dtype, width, outputs):
    sizes = "--dtype", dtype, "--width", width, "--outputs", outputs
    kernels = compile_kernels("--agreement", "--capability", capability, *sizes)
    assert {kernel["name"] for kernel in kernels} == {"agree", "undo_agreement", "vote_gradient"}
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY_KB[capability] * 1024


def test_a_new_b_or_i_compiles_nothing():
    variants_so_far = compile_kernels("--agreement", "--sweep", "--width", 16, "--outputs", 10)
    assert variants_so_far[0] == variants_so_far[-1] == 3


def test_a_new_t_or_n_compiles_nothing():
    variants_so_far = compile_kernels(
        "--sweep", "--dtype", "bfloat16", "--width", 64, "--outputs", 1
    )
    assert variants_so_far[0] == variants_so_far[-1] == 12


def test_without_triton_only_that_back_end_is_missing():
    program = """
import sys; sys.modules["triton"] = None
import capsroute.__main__
capsroute.__main__.main()
print(capsroute.available_backends())
"""
    out = python("-c", program, TRITON_INTERPRET="1").stdout
    assert "Triton did not load" in out and "'triton'" not in out and "'reference'" in out
