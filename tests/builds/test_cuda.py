"""The CUDA kernels compile for real cards, and run on the host under the sanitizers."""

import re
import shutil

import pytest

from tests.builds.test_cpu import KERNEL_TESTS, SANITIZERS, sanitizer_environment
from tests.builds.test_triton import SHARED_MEMORY_KB
from tests.programs import python, run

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
    assert report.count("Compiling entry function") == 4 * 4 * 2  # kernels, widths, dtypes
    shared = [int(size) for size in re.findall(r"(\d+) bytes smem", report)]
    assert 0 < max(shared) <= SHARED_MEMORY_KB[capability] * 1024


@pytest.mark.slow
def test_on_the_host_under_address_and_undefined_behaviour_sanitizers():
    environment = {
        "HOST_CUDA_FLAGS": SANITIZERS,
        "CUDA_VISIBLE_DEVICES": "",
    } | sanitizer_environment()
    python("-m", "pytest", "-qx", "--backends=cuda", *KERNEL_TESTS, **environment)
