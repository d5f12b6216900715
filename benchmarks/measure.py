"""Time, peak memory, and the limit that the hardware sets."""

import math
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch

from benchmarks.shapes import ANSWER, STEPS, WITH_BACKWARD, AnyShape

Call = Callable[[], object]
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
GPU_CALLS = 10


@dataclass(frozen=True)
class Timed:
    """`run` makes `calls` calls and waits for them. On a GPU it replays a CUDA graph."""

    run: Call
    calls: int
    replayed: Call | None = None  # A graph does not keep alive the tensors that it reads.

    @classmethod
    def of(
        cls, call: Call, device: torch.device, calls: int | None = None, graphed: bool = True
    ) -> "Timed":
        if device.type == "cpu":
            call()
            # A quick call is repeated, so that it is timed with its own data in the cache.
            count = calls or max(1, min(50, int(0.01 / cls(call, 1).seconds())))
            return cls(lambda: _repeat(call, count), count)
        if not graphed:
            _repeat(call, 2)
            return cls(lambda: (_repeat(call, GPU_CALLS), torch.cuda.synchronize()), GPU_CALLS)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            _repeat(call, 2)
        with torch.cuda.graph(graph, stream=stream):
            _repeat(call, calls or GPU_CALLS)
        return cls(lambda: (graph.replay(), torch.cuda.synchronize()), calls or GPU_CALLS, call)

    def seconds(self) -> float:
        """Of one call."""
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.calls


def _repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def fastest(candidates: dict[str, Timed], rounds: int) -> str:
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        least = min(min(each, default=math.inf) for each in times.values())
        for name, timed in candidates.items():
            if min(times[name], default=0) < 3 * least:  # Those far behind have had their turn.
                times[name].append(timed.seconds())
    return min(times, key=lambda name: median(times[name]))


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that the call holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@dataclass(frozen=True)
class Hardware:
    operations_per_second: float
    bytes_per_second: float  # read and written together
    launch_seconds: float
    element_bytes: int

    def limit(self, shape: AnyShape, mode: str, iterations: int = 3) -> float:
        """The longest of arithmetic, the least possible traffic, and one launch, in seconds."""
        passes = {WITH_BACKWARD: 3, ANSWER: STEPS}.get(mode, 1)
        arithmetic = shape.operations / self.operations_per_second
        traffic = shape.elements_moved * self.element_bytes / self.bytes_per_second
        return max(passes * iterations / 3 * arithmetic, passes * traffic, self.launch_seconds)


def _multiply_add_rate() -> float:
    """The processor's peak, which torch.mm can miss by far. 0 without a compiler."""
    if not shutil.which("c++"):
        return 0
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), Path(folder, "peak")
        flags = "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))


@cache
def measure_hardware(device: torch.device, dtype: torch.dtype) -> Hardware:
    def best(call: Call, calls: int | None = None) -> float:
        timed = Timed.of(call, device, calls)
        return min(timed.seconds() for _ in range(7))

    # Without instructions for them, a large product in 16 bits takes a CPU minutes.
    size = 8_192 if device.type != "cpu" else 2_048 if dtype == torch.float32 else 384
    a, b, product = torch.randn(3, size, size, device=device, dtype=dtype)
    rate = 2 * size**3 / best(lambda: torch.mm(a, b, out=product))
    if device.type == "cpu":
        rate = max(rate, _multiply_add_rate())
    source, target = torch.ones(2, 1 << 28, device=device, dtype=torch.uint8)
    return Hardware(
        rate,
        2 * len(source) / best(lambda: target.copy_(source)),
        best(target[:1].zero_, calls=200),
        dtype.itemsize,
    )
