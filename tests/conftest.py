import gc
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

# With PyTorch's millions of objects, the collector would take an eighth of the suite's time.
gc.set_threshold(20_000)

if not torch.cuda.is_available():
    BACKENDS["cuda"] = HostCuda()
    # Triton reads this when it is imported, which PyTorch may do at any time.
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        speed_up_interpreter()


def marks_of(plan, test):
    """Which cases of this test `make test` runs on this plan. The reference's plan is None."""
    has, marks = {mark.name for mark in test.iter_markers()}, []
    if plan and plan.backend.name in ("triton", "cuda") and not torch.cuda.is_available():
        only_adds_products = hasattr(plan, "routing")
        is_long = "long_in_emulation" in has
        if only_adds_products:
            is_run = "makes_votes" in has
        else:
            is_run = "kernel" in has and (plan.can_be_default or not is_long)
        if not is_run:
            return [pytest.mark.slow]
        marks.append(pytest.mark.long if is_long else pytest.mark.first_case(plan.name))
    if "compiles" in has and not (plan and plan.name == "cpu"):
        marks.append(pytest.mark.long)
    return marks


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    """Leaves the long tests, and the later cases of some others, to `make test-slow`."""
    if config.getoption("--long") or torch.cuda.is_available():
        return
    seen = set()
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("slow") and (mark := item.get_closest_marker("first_case")):
            if (group := (item.path, item.originalname, *mark.args)) in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(group)


def pytest_collection_finish():
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="reference,torch" + ",cpu,triton,cuda" * (sys.platform == "linux"),
        help="the back ends that this machine must have; a missing one fails (%(default)s)",
    )
    parser.addoption(
        "--long",
        action="store_true",
        help="also run the tests marked long, and every case of those marked first_case",
    )


def pytest_generate_tests(metafunc):
    """A test that takes one of these fixtures runs once for each plan in the table."""
    names = metafunc.config.getoption("--backends").split(",")

    def cases(form, label=lambda name: name):
        reference = pytest.param(
            label("reference"), id="reference", marks=marks_of(None, metafunc.definition)
        )
        found = [reference] * ("reference" in names)
        for plan in plans_of(form, **{"Dv": 1} if form == CONTEXT else {}):
            marks = marks_of(plan, metafunc.definition)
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
