import os
import sys
from contextlib import suppress

import pytest
import torch

from capsroute import dispatch, folding
from capsroute.backends import BACKENDS, plans_of
from capsroute.backends.calls import AGREEMENT, CONTEXT, PAIRED, SHARED, UNFOLDED
from capsroute.backends.with_votes import WithVotes
from tests.host_cuda import HostCuda
from tests.interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    BACKENDS["cuda"] = HostCuda()
    # Triton reads this when it is imported, which PyTorch may do at any time.
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        speed_up_interpreter()

# These test the kernels themselves. The other files test what all plans of a back end share.
KERNEL_TESTS = "test_results", "test_edges", "test_agreement", "test_layer", "test_plans"
LONG_IN_EMULATION = "half_precision", "same_bits", "many_iterations", "opcheck", "compiled"
LONG_IN_EMULATION += ("large_sizes",)


def is_quick(plan, test):
    """Whether `make test` runs this test on this plan. `make test-slow` runs the others."""
    if isinstance(plan, WithVotes) and plan.backend.name == "triton":  # It adds two products.
        return torch.cuda.is_available() or "each_pair" in test.name
    if plan.can_be_default or torch.cuda.is_available():
        return True
    is_long = any(word in test.name for word in LONG_IN_EMULATION)
    return test.path.stem in KERNEL_TESTS and (plan.is_oracle or not is_long)


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="reference,torch" + ",cpu,triton,cuda" * (sys.platform == "linux"),
        help="the back ends that this machine must have; a missing one fails (%(default)s)",
    )


def pytest_generate_tests(metafunc):
    """A test that takes one of these fixtures runs once for each plan in the table."""
    names = metafunc.config.getoption("--backends").split(",")

    def cases(*operators, label=lambda name: name):
        found = [pytest.param(label("reference"), id="reference")] * ("reference" in names)
        for plan in [plan for operator in operators for plan in plans_of(operator)]:
            marks = () if is_quick(plan, metafunc.definition) else pytest.mark.slow
            case = pytest.param(label(plan.name), id=plan.name, marks=marks)
            found += [case] * (plan.backend.name in names)
        return found

    for fixture, found in {
        "backend": cases(CONTEXT, UNFOLDED),
        "fused": [case for case in cases(CONTEXT, UNFOLDED) if case.id != "reference"],
        "agreeing": cases(AGREEMENT),
        "sharing": cases(SHARED),
        "pairing": cases(PAIRED),
        "any_layer": cases(SHARED, label=lambda name: (name, "output"))
        + cases(PAIRED, label=lambda name: (name, "pair")),
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, found, indirect=True)


def forced_backend(request, monkeypatch):
    """Forces a plan, and gives its back end's name."""
    if "unfolded" in request.param and request.node.get_closest_marker("folded"):
        pytest.skip("prepared and traced calls always fold the weights")
    if request.param.startswith("cpu"):
        monkeypatch.setattr(folding, "is_cheaper_unfolded", lambda *_: "unfolded" in request.param)
    with dispatch.force_plan(request.param):
        yield request.param.partition(".")[0]


backend = pytest.fixture(forced_backend, name="backend")
fused = pytest.fixture(forced_backend, name="fused")  # all but the reference
agreeing = pytest.fixture(forced_backend, name="agreeing")  # those that route by agreement
sharing = pytest.fixture(forced_backend, name="sharing")  # the layer with shared weights
pairing = pytest.fixture(forced_backend, name="pairing")  # and with a matrix for each pair


@pytest.fixture
def any_layer(request):
    """A back end's name, and the kind of weights that its forced plan is for."""
    plan, weights = request.param
    with dispatch.force_plan(plan):
        yield plan.partition(".")[0], weights


@pytest.fixture
def require(request):
    """Skips the test where the machine is not meant to have the named back end."""

    def check(name):
        if name not in request.config.getoption("--backends").split(","):
            pytest.skip(f"--backends does not list {name}")

    return check


@pytest.fixture(autouse=True)
def seeded_and_nothing_chosen_yet(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path_factory.getbasetemp() / "plans"))
    torch.manual_seed(0)
    dispatch.forget()
