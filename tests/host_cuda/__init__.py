"""The CUDA kernels' own source, built for the host. A test device, never a back end of users."""

import ctypes
import hashlib
import importlib.util
import os
import sysconfig
from contextlib import contextmanager
from functools import cached_property

import pybind11
from filelock import FileLock

from capsroute.runtime.backends import CudaBackend
from tests.programs import ROOT, run


def build():
    """Builds the module once for each state of its sources, and returns its path."""
    twin = ROOT / "tests/host_cuda/device.h"
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-march=native", "-shared", "-fPIC"]
    flags += ["-fvisibility=hidden", f'-DCAPSROUTE_HOST_TWIN="{twin}"']
    flags += ["-U_FORTIFY_SOURCE"]  # Its longjmp refuses to go to another fibre's stack.
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    flags += os.environ.get("HOST_CUDA_FLAGS", "").split()
    sources = [twin, *sorted(ROOT.glob("csrc/*.h")), *sorted(ROOT.glob("csrc/cuda/*"))]
    processor = run("c++", "-march=native", "-dM", "-E", "-xc++", os.devnull).stdout
    state = "".join([processor, *flags, *(source.read_text() for source in sources)])
    library = ROOT / "build/host_cuda" / f"{hashlib.sha256(state.encode()).hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            units = "-xc++", "csrc/cuda/kernels.cu", "csrc/cuda/binding.cpp"
            run("c++", *flags, *units, "-o", partial, LD_PRELOAD=None)
            partial.rename(library)
    return library


class HostCuda(CudaBackend):
    @cached_property
    def library(self):
        spec = importlib.util.spec_from_file_location("cuda", build())
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    @contextmanager
    def shared_memory(self, size):
        """A card that gives a block `size` bytes. Yields what the last launch that took any did."""
        variables = ctypes.CDLL(self.library.__file__)
        most = ctypes.c_int.in_dll(variables, "most_shared_bytes")
        asked = ctypes.c_int.in_dll(variables, "asked_shared_bytes")
        before, most.value, asked.value = most.value, size, 0
        try:
            yield asked
        finally:
            most.value = before

    def missing(self, device=None):
        return None

    def accepts(self, device):
        return device.type == "cpu"
