"""A short pass of the GPU kernels under NVIDIA's checkers of memory accesses and races."""

import shutil
import sys

import pytest

from tests.plans import FORMS, plans_of
from tests.programs import run
from tests.routing.cases import needs_gpu

PROGRAM = """
import sys, torch, capsroute
from tests.routing.cases import make_inputs, make_mask, on, with_gradients
plan, form = sys.argv[1:]
name = plan.partition(".")[0]
if form == "context":
    dtype = torch.float16 if "one_pass" in plan else None
    inputs = make_inputs(name, T=17, N=297, J=2, Dm=100, Du=96, dtype=dtype)
    function = on(name, mask=make_mask(inputs), dropout_p=0.1)
elif form != "votes":
    count = 197 if form == "pairs" else None
    function = capsroute.DynamicRouting(8, 20, 10, count, backend=name).cuda()
    inputs = [torch.randn(19, 197, 8).cuda()]
else:
    inputs = torch.randn(3, 197, 10, 20).cuda(), torch.randn(197, 10).cuda()
    function = lambda *x: capsroute.dynamic_routing(*x, backend=name)
with capsroute.runtime.dispatch.force_plan(plan):
    assert all(x.isfinite().all() for x in with_gradients(function, inputs))
assert set(capsroute.calls_by_plan()) == {plan}
"""
PLANS = [
    (p.name, form) for form in FORMS for p in plans_of(form) if p.backend.name in ("cuda", "triton")
]
KERNELS = "capsule|route|update|attend|comb|couple|standard|_grad|add_up|agree|vote|pair|through"


@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(("plan", "form"), PLANS)
def test_no_fault(require, tool, plan, form):
    require(plan.partition(".")[0])
    ours = f"regex={KERNELS}"
    sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--kernel-name", ours
    # Without PyTorch's cache each tensor is an allocation of its own, with bounds to check.
    environment = {"check": False, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["CUDA_LAUNCH_BLOCKING"] = "1"  # A fault's traceback then names its launch.
    result = run(*sanitizer, sys.executable, "-c", PROGRAM, plan, form, **environment)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer refuses this machine")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
