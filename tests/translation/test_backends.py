"""The log names the back ends that really routed."""

import re

import pytest
import torch

from capsroute.runtime import dispatch
from tests.simulated_gpu import simulate_gpu


def backends_in(outcome):
    assert outcome.status == 0, outcome.err
    lines = re.findall(r"Routing back end: (.*)", outcome.err)
    return {name for line in lines for name in re.findall(r"(\S+) \(", line)}


def test_training_and_testing_on_the_cpu(require, mmt, command, run):
    require("cpu")
    assert backends_in(command("dccn-global", "grid", backend="reference")) == {"reference"}
    assert backends_in(mmt("test", run, "--split=test")) == {"cpu"}


def test_a_model_that_does_not_route_names_none(command):
    assert not backends_in(command("transformer"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU plays the part of a GPU")
def test_the_tuners_winner_is_named_and_not_the_default(require, mmt, command, run, monkeypatch):
    require("triton")
    simulate_gpu(monkeypatch)

    def plain_pytorch_wins(key, plans, *_):
        assert plans[0].name == "triton.two_pass"
        return next(plan for plan in plans if plan.name == "torch"), "scores"

    monkeypatch.setattr(dispatch.tuner, "choose", plain_pytorch_wins)
    assert backends_in(command("dccn-global", "grid")) == {"torch"}
    assert backends_in(mmt("test", run, "--split=test")) == {"torch"}
