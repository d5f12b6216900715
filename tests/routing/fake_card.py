"""A table of stand-in plans, which all compute as plain PyTorch does, and a clock that is told."""

from collections import defaultdict

import pytest
import torch

from capsroute.context.torch import TorchPlan
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS, Backend, TorchBackend
from capsroute.runtime.clock import Timing
from capsroute.runtime.plan import PLANS
from capsroute.runtime.tuner import Tuner
from tests.simulated_gpu import HostClock


def illegal_access(*_):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


class Card(HostClock):
    """A first call tries "default" and "rival". No card has run "light" and "extra"."""

    def __init__(self, patch):
        self.patch, self.capturing, self.name, self.has_crashed = patch, False, "a card", False
        # By plan, or by (plan, direction): a Timing, or one number for the host and the device.
        self.seconds = {"default": 10, "rival": 10, "light": 10, "extra": 10, "torch": 50}
        self.faults = {}  # by plan: what is done to its last result
        self.ran, self.timed = [], defaultdict(int)
        backend, plain = Fake(), TorchBackend()
        plain.device_type = "cpu"
        self.plans = {label: Watched(self, label) for label in self.seconds}
        patch.setitem(PLANS, "context_routing", list(self.plans.values()))
        for name in list(BACKENDS):
            patch.delitem(BACKENDS, name)
        patch.setitem(BACKENDS, backend.name, backend)
        patch.setitem(BACKENDS, plain.name, plain)
        self.restart()

    def __getstate__(self):
        """A worker of `python -m capsroute tune` gets the table with its clock."""
        return {"name": self.name, "seconds": self.seconds, "faults": self.faults}

    def __setstate__(self, state):
        self.__init__(pytest.MonkeyPatch())
        vars(self).update(state)

    def restart(self):
        """As a new process finds things."""
        dispatch.forget()
        self.patch.setattr(dispatch, "tuner", Tuner(self))
        self.has_crashed = False
        self.ran.clear()
        self.timed.clear()

    def identify(self, device):
        return self.name

    def is_capturing(self):
        return self.capturing

    def wait(self):
        if self.has_crashed:
            illegal_access()

    def time(self, run):
        assert not self.capturing
        run()
        name, _ = case = self.ran[-1]
        self.timed[name] += 1
        seconds = self.seconds.get(case, self.seconds[name])
        if isinstance(seconds, list):
            seconds = seconds.pop()
        return seconds if isinstance(seconds, Timing) else Timing(seconds, seconds)


class Fake(Backend):
    name, device_type = "cpu", "cpu"

    def missing(self, device=None):
        return None

    def describe(self):
        return "a stand-in"


class Watched(TorchPlan):
    def __init__(self, card, label):
        super().__init__(label if label == "torch" else f"cpu.{label}")
        self.card, self.label, self.is_oracle = card, label, label == "torch"
        self.can_be_default, self.is_tried_first = label == "default", label == "rival"

    def can_beat(self, default):
        return not self.is_oracle

    def layout(self, request):
        return "light" if self.label == "light" else "scores"

    def new_tape(self, call):
        """One part more for the light one, so that a tape given to the wrong plan raises."""
        return list(super().new_tape(call)) + [call.context.new_zeros(1)] * (self.label == "light")

    def finish(self, direction, results):
        self.card.ran.append((self.label, direction))
        self.card.wait()
        fault = self.card.faults.get((self.label, direction), self.card.faults.get(self.label))
        try:
            return [*results[:-1], fault(results[-1])] if fault else results
        except torch.AcceleratorError:
            self.card.has_crashed = True
            raise

    def forward(self, call, tape):
        tape = tape[:-1] if self.label == "light" else tape
        return self.finish("forward", [super().forward(call, tape)])[0]

    def backward(self, call, tape, d_out, with_capsules):
        tape = tape[:-1] if self.label == "light" else tape
        return self.finish("backward", super().backward(call, tape, d_out, with_capsules))
