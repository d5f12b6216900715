"""A short pass of the GPU kernels under NVIDIA's checkers of memory accesses and races."""

import shutil
import sys

import pytest

from tests.programs import run
from tests.routing.cases import needs_gpu

PROGRAM = """
import sys, torch, capsroute
from tests.routing.cases import make_inputs, make_mask, on, with_gradients
for name in sys.argv[1:]:
    inputs = make_inputs(name, T=17, N=197, J=2, Dm=100, Du=96)
    results = with_gradients(on(name, mask=make_mask(inputs), dropout_p=0.1), inputs)
    assert all(x.isfinite().all() for x in results)
if "triton" in sys.argv:
    inputs = torch.randn(3, 197, 10, 20).cuda(), torch.randn(197, 10).cuda()
    results = with_gradients(lambda *x: capsroute.dynamic_routing(*x, backend="triton"), inputs)
    assert all(x.isfinite().all() for x in results)
"""


@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_no_fault(request, tool):
    names = {"triton", "cuda"} & set(request.config.getoption("--backends").split(","))
    ours = "regex=measure_capsules|route|update|capsule_gradient|agree|vote_gradient"
    sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--kernel-name", ours
    # Without PyTorch's cache each tensor is an allocation of its own, with bounds to check.
    environment = {"check": False, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = run(*sanitizer, sys.executable, "-c", PROGRAM, *names, **environment)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer refuses this machine")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
