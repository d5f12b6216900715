"""A table of stand-in plans, which all compute as plain PyTorch does, and a clock that is told."""

import math
from collections import defaultdict

from capsroute import dispatch
from capsroute.backends import BACKENDS
from capsroute.backends.base import Backend
from capsroute.backends.plain import TorchAgreement, TorchBackend, TorchRouting
from capsroute.clock import Timing
from capsroute.tuner import Tuner
from tests.simulated_gpu import HostClock


class Card(HostClock):
    def __init__(self, patch):
        self.patch, self.capturing, self.name = patch, False, "a card"
        # By plan, or by (plan, direction): a Timing, or one number for the host and the device.
        self.seconds = {"default": 10, "rival": 10, "light": 10, "extra": 10, "torch": 50}
        self.faults = {}  # by plan: what is done to its results
        self.ran, self.timed = [], defaultdict(int)
        backend, plain = Fake(), TorchBackend()
        backend.plans = [
            Watched(self, backend, "default", priority=1, can_be_default=True),
            Watched(self, backend, "rival", priority=3),
            Watched(self, backend, "light", priority=2),
            Watched(self, backend, "extra", priority=0),
        ]
        plain.device_type, plain.plans = "cpu", [Watched(self, plain), TorchAgreement(plain)]
        for name in list(BACKENDS):
            patch.delitem(BACKENDS, name)
        patch.setitem(BACKENDS, backend.name, backend)
        patch.setitem(BACKENDS, plain.name, plain)
        self.restart()

    def restart(self):
        """As a new process finds things."""
        dispatch.forget()
        self.patch.setattr(dispatch, "tuner", Tuner(self))
        self.ran.clear()
        self.timed.clear()

    def identify(self, device):
        return self.name

    def is_capturing(self):
        return self.capturing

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


class Watched(TorchRouting):
    max_width = math.inf

    def __init__(self, card, backend, variant="", priority=1, can_be_default=False):
        super().__init__(backend, variant)
        self.card, self.label, self.rank = card, variant or "torch", priority
        self.can_be_default, self.is_oracle = can_be_default, not variant

    def priority(self, request):
        return self.rank

    def layout(self, request):
        return "light" if self.label == "light" else "scores"

    def new_tape(self, call):
        """One part more for the light one, so that a tape given to the wrong plan raises."""
        return super().new_tape(call) + [call.context.new_zeros(1)] * (self.label == "light")

    def finish(self, direction, results):
        self.card.ran.append((self.label, direction))
        fault = self.card.faults.get((self.label, direction), self.card.faults.get(self.label))
        return [*results[:-1], fault(results[-1])] if fault else results

    def forward(self, call, tape):
        tape = tape[:-1] if self.label == "light" else tape
        return self.finish("forward", [super().forward(call, tape)])[0]

    def backward(self, call, tape, d_out, with_capsules):
        tape = tape[:-1] if self.label == "light" else tape
        return self.finish("backward", super().backward(call, tape, d_out, with_capsules))
