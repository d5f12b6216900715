"""The CUDA kernels compile for real cards, and run on the host under the sanitizers."""

import re
import shutil

import pytest

from capsroute.context.tape import weight_gradients
from tests.builds.test_cpu import KERNEL_TESTS, SANITIZERS, sanitizer_environment
from tests.builds.test_triton import SHARED_MEMORY_KB
from tests.programs import python, run
from tests.routing.test_cuda_plans import PLANS, make_call, on_the_host, plan_named

MOST_SPILLED_BYTES = 256
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(autouse=True)
def needs_cuda(require):
    require("cuda")


@needs_nvcc
def test_setup_py_has_built_it_and_it_loads_without_a_gpu():
    out = python("-c", "from capsroute._native import cuda; print(cuda.probe(10_000))").stdout
    assert re.search("driver|device", out), out


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
def test_every_architecture(capability, tmp_path):
    flags = "-std=c++17", "-O3", "-ftz=true", f"-arch=sm_{capability}", "-Xptxas=-v", "-cubin"
    report = run("nvcc", *flags, "csrc/cuda/kernels.cu", "-o", tmp_path / "kernels.cubin").stderr
    kernels = report.split("Compiling entry function")[1:]
    # The enum's value is part of a kernel's mangled name, and 0 is the streamed plan.
    resident = [kernel for kernel in kernels if re.search("PlanE[12]E", kernel)]
    assert len(resident) == 2 * 2 * 3 * 2  # plans, kernels, widths, dtypes
    assert len(kernels) - len(resident) == 4 * 4 * 2  # kernels, widths, dtypes
    shared = [int(size) for size in re.findall(r"(\d+) bytes smem", report)]
    assert 0 < max(shared) <= SHARED_MEMORY_KB[capability] * 1024
    for kernel in resident:  # Their launch counts on all of the card's memory being dynamic.
        assert "bytes smem" not in kernel
        assert int(re.search(r"(\d+) bytes stack frame", kernel)[1]) <= MOST_SPILLED_BYTES


@on_the_host
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("kilobytes", sorted(set(SHARED_MEMORY_KB.values())))
def test_resident_capsules_fill_each_cards_shared_memory(monkeypatch, name, width, kilobytes):
    plan, most, slab = plan_named(name), kilobytes * 1024, 32 * width * 2
    call = make_call(T=1, N=32 * (most // slab), Dm=width, Du=width)._replace(iterations=1)
    tape = plan.new_tape(call)
    monkeypatch.setattr(plan, "weight_gradients", weight_gradients)  # Triton's interpreter is slow.
    with plan.backend.shared_memory(most) as asked:
        out = plan.forward(call, tape)
        assert most - slab < asked.value <= most
    with plan.backend.shared_memory(most) as asked:
        plan.backward(call, tape, out, False)
        assert most - slab < asked.value <= most


@pytest.mark.slow
def test_on_the_host_under_address_and_undefined_behaviour_sanitizers():
    environment = {
        "HOST_CUDA_FLAGS": SANITIZERS,
        "CUDA_VISIBLE_DEVICES": "",
    } | sanitizer_environment()
    files = *KERNEL_TESTS, "tests/routing/test_cuda_plans.py"
    python("-m", "pytest", "-qx", "--backends=cuda", "--long", *files, **environment)
