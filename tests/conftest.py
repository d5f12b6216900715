import os
import sys
from contextlib import suppress

import pytest
import torch

from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS
from tests.host_cuda import HostCuda
from tests.interpreter import speed_up_interpreter
from tests.plans import CONTEXT, PAIRS, SHARED, VOTES, plans_of

if not torch.cuda.is_available():
    BACKENDS["cuda"] = HostCuda()
    # Triton reads this when it is imported, which PyTorch may do at any time.
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        speed_up_interpreter()


def is_quick(plan, test):
    """Whether `make test` runs this test on this plan. `make test-slow` runs the others."""
    if torch.cuda.is_available() or plan.backend.name in ("cpu", "torch"):
        return True
    if hasattr(plan, "routing"):  # It only adds two products to another plan.
        return bool(test.get_closest_marker("makes_votes"))
    is_short = plan.can_be_default or not test.get_closest_marker("long_in_emulation")
    return bool(test.get_closest_marker("kernel")) and is_short


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="reference,torch" + ",cpu,triton,cuda" * (sys.platform == "linux"),
        help="the back ends that this machine must have; a missing one fails (%(default)s)",
    )


def pytest_generate_tests(metafunc):
    """A test that takes one of these fixtures runs once for each plan in the table."""
    names = metafunc.config.getoption("--backends").split(",")

    def cases(form, label=lambda name: name):
        found = [pytest.param(label("reference"), id="reference")] * ("reference" in names)
        for plan in plans_of(form, **{"Dv": 1} if form == CONTEXT else {}):
            marks = () if is_quick(plan, metafunc.definition) else pytest.mark.slow
            case = pytest.param(label(plan.name), id=plan.name, marks=marks)
            found += [case] * (plan.backend.name in names)
        return found

    for fixture, found in {
        "backend": cases(CONTEXT),
        "fused": [case for case in cases(CONTEXT) if case.id != "reference"],
        "agreeing": cases(VOTES),
        "sharing": cases(SHARED),
        "pairing": cases(PAIRS),
        "any_layer": cases(SHARED, label=lambda name: (name, "output"))
        + cases(PAIRS, label=lambda name: (name, "pair")),
    }.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, found, indirect=True)


def forced_backend(request):
    """Forces a plan, and gives its back end's name."""
    if "unfolded" in request.param and request.node.get_closest_marker("folded"):
        pytest.skip("prepared calls and traces of dynamic sizes always fold the weights")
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
