import os
import sys

import pytest
import torch

from capsroute.backends import FUSED
from tests.host_cuda import HostCuda

if not torch.cuda.is_available():
    FUSED["cuda"] = HostCuda()
    # Triton reads this when it is imported, which PyTorch may do at any time.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="reference,cpu,triton,cuda" if sys.platform == "linux" else "reference",
        help="the back ends that this machine must have; a missing one fails (%(default)s)",
    )


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--backends").split(",")
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", names)
    if "agreeing" in metafunc.fixturenames:  # those that route by agreement
        metafunc.parametrize("agreeing", [name for name in names if name != "cuda"])
    if "fused" in metafunc.fixturenames:
        metafunc.parametrize("fused", [name for name in names if name != "reference"])


@pytest.fixture
def require(request):
    """Skips the test where the machine is not meant to have the named back end."""

    def check(name):
        if name not in request.config.getoption("--backends").split(","):
            pytest.skip(f"--backends does not list {name}")

    return check


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
