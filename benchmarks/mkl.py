"""Gives PyTorch the faster of MKL's kernels, so that the baseline is as fast as it can be.

MKL asks once who made the processor, and on AMD's it takes kernels that can be half as fast as
those for Intel's. A library that is loaded before PyTorch can answer in its place.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VARIABLE = "BENCHMARK_MKL_KERNELS"  # "intel" or "default"; child processes inherit the choice
ANSWER = 'extern "C" int mkl_serv_intel_cpu_true() { return 1; }'
PROBE = """
import benchmarks, timeit, torch
x, W, U = torch.randn(64, 16, 256), torch.randn(256, 256), torch.randn(64, 196, 256)
print(min(timeit.repeat(lambda: x @ W @ U.mT @ U, number=1, repeat=50)))
"""


def _seconds_with(kernels: str) -> float:
    command, root = [sys.executable, "-c", PROBE], Path(__file__).parents[1]
    return float(subprocess.check_output(command, cwd=root, env=os.environ | {VARIABLE: kernels}))


def choose_kernels() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    if not is_amd or not shutil.which("c++") or "torch" in sys.modules:
        os.environ[VARIABLE] = "default"
    elif VARIABLE not in os.environ:
        os.environ[VARIABLE] = min("default", "intel", key=_seconds_with)
    if os.environ[VARIABLE] == "intel":
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "intel.so")
            command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
            subprocess.run(command, input=ANSWER, text=True, check=True)
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
