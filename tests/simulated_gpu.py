"""The CPU in the part of a GPU: "auto" and the tuner see the GPU back ends, and no other."""

import os
import time
from contextlib import nullcontext

import pytest

import tests.conftest  # noqa: F401  (It sets up the interpreter and the emulator.)
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS
from capsroute.runtime.clock import Clock, Timing
from capsroute.runtime.plan import PLANS
from capsroute.runtime.tuner import Tuner


class HostClock(Clock):
    device_type = "cpu"

    def identify(self, device):
        return "no card"

    def is_capturing(self):
        return False

    def on(self, device):
        return nullcontext()

    def wait(self):
        pass

    def time(self, run):
        start = time.perf_counter()
        run()
        return Timing(*[time.perf_counter() - start] * 2)


class SimulatedCard(HostClock):
    def __init__(self, faults):
        self.faults = faults

    def __reduce__(self):
        """A worker of `python -m capsroute tune` gets the whole simulation with its clock."""
        return simulate_gpu, (None, self.faults)


def crash(*_):
    os._exit(134)  # as after an abort, but without a core dump


def hang(*_):
    time.sleep(3_600)


def simulate_gpu(patch=None, faults=()):
    """`patch` is a pytest.MonkeyPatch. `faults` has pairs of a plan's name and its new forward."""
    patch = patch or pytest.MonkeyPatch()
    dispatch.forget()
    patch.delitem(BACKENDS, "cpu")
    for backend in BACKENDS.values():
        patch.setattr(backend, "device_type", "cpu")
    for operator, plans in PLANS.items():
        patch.setitem(PLANS, operator, [plan for plan in plans if not plan.name.startswith("cpu")])
        for plan in plans:
            patch.setattr(plan, "forward", dict(faults).get(plan.name, plan.forward))
    patch.setattr(dispatch, "tuner", Tuner(SimulatedCard(faults)))
    patch.setattr("capsroute.runtime.trial.ROUNDS", 1)
    return dispatch.tuner.clock
