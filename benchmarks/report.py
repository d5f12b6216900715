"""The table that ends a run, and the files that record it."""

import csv
import json
import os
import platform
from collections import defaultdict
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from cpuinfo import get_cpu_info

from benchmarks import mkl
from benchmarks.measure import Hardware
from capsroute.runtime.backends import BACKENDS


@dataclass(frozen=True)
class Row:
    shape: str
    mode: str
    contender: str
    plan: str  # that ran forward
    rows: int  # tokens, or in routing by agreement samples
    seconds: float  # the median
    interquartile_seconds: float
    baseline: str
    baseline_seconds: float  # timed in turn with this contender
    limit_seconds: float
    peak_bytes: int
    baseline_peak_bytes: int


def format_table(rows: list[Row]) -> list[str]:
    table = [["shape", "mode", "", "ms", "rows/s", "vs baseline", "of limit", "peak MB"]]

    def line(row: Row, name: str, seconds: float, ratio: float, peak: int) -> list[str]:
        share = "" if name == "attention" else f"{row.limit_seconds / seconds:.0%}"
        numbers = f"{seconds * 1e3:.3f}", f"{row.rows / seconds:,.0f}", f"{ratio:.2f}x"
        return [row.shape, row.mode, name, *numbers, share, f"{peak / 1e6:.1f}"]

    for previous, row in zip([None, *rows], rows, strict=False):
        if previous is None or (previous.shape, previous.mode) != (row.shape, row.mode):
            name = f"baseline ({row.baseline})"
            table.append(line(row, name, row.baseline_seconds, 1, row.baseline_peak_bytes))
        ratio = row.baseline_seconds / row.seconds
        name = row.contender + f" ({row.plan})" * (row.plan not in ("", row.contender))
        table.append(["", "", *line(row, name, row.seconds, ratio, row.peak_bytes)[2:]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if i < 3 else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        for cells in table
    ]


def describe_machine(device: torch.device, hardware: Hardware) -> dict[str, str]:
    cpu = defaultdict(lambda: "unknown", get_cpu_info())
    facts = {
        "date": date.today().isoformat(),
        "processor": "{brand_raw} (family {family}, model {model})".format_map(cpu),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "best rate": f"{hardware.operations_per_second / 1e9:,.0f} GFLOP/s",
        "large copy": f"{hardware.bytes_per_second / 1e9:,.1f} GB/s",
    }
    if device.type == "cuda":
        facts["triton"] = version("triton")
    else:
        facts["MKL's kernels"] = os.environ[mkl.VARIABLE]
    for name, backend in BACKENDS.items():
        if backend.device_type == device.type and not backend.missing():
            facts[f"back end {name}"] = backend.describe()
    return facts


def write_results(folder: Path, name: str, rows: list[Row], machine: dict[str, str]) -> None:
    write_csv(folder / f"{name}.csv", [asdict(row) for row in rows])
    (folder / f"{name}.json").write_text(json.dumps(machine, indent=1) + "\n", encoding="utf-8")


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in row.items()})
