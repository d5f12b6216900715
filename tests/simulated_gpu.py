"""The CPU in the part of a GPU: "auto" and the tuner see the GPU back ends, and no other."""

import time
from contextlib import nullcontext

import tests.conftest  # noqa: F401  (It sets up the interpreter and the emulator.)
from capsroute import dispatch
from capsroute.backends import BACKENDS
from capsroute.clock import Clock, Timing
from capsroute.tuner import Tuner


class HostClock(Clock):
    device_type = "cpu"

    def identify(self, device):
        return "no card"

    def is_capturing(self):
        return False

    def on(self, device):
        return nullcontext()

    def time(self, run):
        start = time.perf_counter()
        run()
        return Timing(*[time.perf_counter() - start] * 2)


def simulate_gpu(patch):
    """`patch` is a pytest.MonkeyPatch."""
    dispatch.forget()
    patch.delitem(BACKENDS, "cpu")
    for backend in BACKENDS.values():
        patch.setattr(backend, "device_type", "cpu")
    patch.setattr(dispatch, "tuner", Tuner(HostClock()))
    patch.setattr("capsroute.tuner.ROUNDS", 1)
