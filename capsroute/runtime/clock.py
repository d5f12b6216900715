"""All that the tuner asks of a GPU. Tests put a stand-in in its place."""

import importlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

CALLS = 3
CYCLES_PER_SECOND = 3e9  # more than any card's


class Timing(NamedTuple):
    """The seconds that one call takes of the host, and of the device."""

    host: float
    device: float


class Clock:
    device_type = "cuda"

    def identify(self, device: torch.device) -> str:
        """The card and the versions, on which timings depend."""
        card = torch.cuda.get_device_properties(device)
        try:
            triton = importlib.import_module("triton").__version__
        except ImportError:
            triton = "none"
        return (
            f"{card.name} {card.multi_processor_count} SMs "
            f"torch {torch.__version__} triton {triton} cuda {torch.version.cuda}"
        )

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def on(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.cuda.device(device)

    def wait(self) -> None:
        """For this stream alone: the device also runs NCCL, and other threads' captures."""
        torch.cuda.current_stream().synchronize()

    def time(self, run: Callable[[], object]) -> Timing:
        """The calls queue up behind a spinning kernel, so the device never waits for the host."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.wait()
        once = _seconds(run, 1)
        if spin := getattr(torch.cuda, "_sleep", None):
            spin(int(1.5 * CALLS * once * CYCLES_PER_SECOND))
        start.record()
        host = _seconds(run, CALLS)
        end.record()
        end.synchronize()
        return Timing(host, start.elapsed_time(end) / 1e3 / CALLS)


def _seconds(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
