from pathlib import Path

import pytest
import torch

import capsroute
from benchmarks.chart import plot
from benchmarks.contest import FOR_SCALE, Contest
from benchmarks.measure import DTYPES, measure_hardware
from benchmarks.random_shapes import draw, summarize
from benchmarks.report import Row, describe_machine, format_table, write_results
from benchmarks.requests import request_at
from benchmarks.shapes import ALL_SHAPES as SHAPES
from benchmarks.shapes import DEFAULT_SHAPES, PREPARED
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS

ROWS = pytest.StashKey[list[Row]]()


def pytest_addoption(parser):
    group = parser.getgroup("capsroute")
    group.addoption(
        "--shapes", help=f"some of {','.join(SHAPES)} (default: {','.join(DEFAULT_SHAPES)})"
    )
    group.addoption(
        "--full", action="store_true", help="every shape, with the broadcast form and attention"
    )
    group.addoption("--eager", action="store_true", help="no torch.compile and no CUDA graphs")
    group.addoption("--sweep", type=int, metavar="N", help='"auto" at N random calls')
    group.addoption("--seed", type=int, default=0, help="of the sweep (default: 0)")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    group.addoption("--device", default=default, choices=["cpu", "cuda"])
    group.addoption("--dtype", choices=["float32", "bfloat16"], help="(default: by device)")
    group.addoption("--results", type=Path, help="a folder for <device>.csv and <device>.json")


def pytest_configure(config):
    config.stash[ROWS] = []
    config.option.benchmark_quiet = True  # Our table takes the place of pytest-benchmark's.


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    if option.sweep:
        calls = draw(option.sweep, option.seed)
        cases = [(name, *shape.modes, shape, how) for name, (shape, how) in calls.items()]
        metafunc.parametrize("contest", cases, indirect=True, ids=list(calls), scope="module")
        metafunc.parametrize("contender", ["auto"])
        return
    names = (
        option.shapes.split(",")
        if option.shapes
        else list(SHAPES)
        if option.full
        else DEFAULT_SHAPES
    )
    if unknown := [name for name in names if name not in SHAPES]:
        raise pytest.UsageError(f"There is no shape {unknown[0]}. The shapes: {', '.join(SHAPES)}")
    cases = [(name, mode, SHAPES[name], {}) for name in names for mode in SHAPES[name].modes]
    ids = [f"{name}-{mode}" for name, mode, *_ in cases]
    metafunc.parametrize("contest", cases, indirect=True, ids=ids, scope="module")
    fused = [
        name
        for name in capsroute.available_backends()
        if name in BACKENDS and BACKENDS[name].device_type == option.device
    ]
    fused = ["auto"] * (option.device == "cuda") + fused  # On a CPU, it is always `cpu`.
    metafunc.parametrize("contender", [*fused, "reference", *(FOR_SCALE if option.full else ())])


@pytest.fixture(scope="module")
def contest(request):
    (name, mode, shape, how), option = request.param, request.config.option
    how = how | ({"dtype": getattr(torch, option.dtype)} if option.dtype else {})
    how = how | ({"tracer": ""} if option.eager else {})
    eager = option.eager or bool(option.sweep)
    return name, Contest(shape, mode, torch.device(option.device), eager, **how)


@pytest.fixture(autouse=True)
def skip_what_cannot_run(contest, contender):
    request = request_at(contest[1].shape, contest[1].device, contest[1].dtype)
    if contender in BACKENDS and not dispatch.covering(contender, request):
        pytest.skip(f"{contender} does not take this operator, width or dtype")
    if contender in FOR_SCALE and contest[1].by_agreement:
        pytest.skip(f"{contender} has no routing by agreement")
    if contender in FOR_SCALE and contest[1].mode == PREPARED:
        pytest.skip(f"{contender} has no prepared form")
    if contender == "broadcast" and request.B * request.T * request.N * request.Du > 1 << 30:
        pytest.skip("each of its temporaries would take several GB")


@pytest.fixture
def rows(request):
    return request.config.stash[ROWS]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(ROWS, [])
    if not rows:
        return
    device = torch.device(config.option.device)
    dtype = getattr(torch, config.option.dtype) if config.option.dtype else DTYPES[device.type]
    machine = describe_machine(device, measure_hardware(device, dtype))
    terminalreporter.section("routing")
    terminalreporter.line("; ".join(f"{key}: {value}" for key, value in machine.items()) + "\n")
    for line in format_table(rows):
        terminalreporter.line(line)
    for row in rows:
        if row.contender == "auto" and row.baseline_seconds < 0.95 * row.seconds:
            terminalreporter.line(f'"auto" is slower than PyTorch at {row.shape}, {row.mode}.')
    for line in summarize(rows) if config.option.sweep else ():
        terminalreporter.line(line)
    if config.option.results:
        option = config.option
        kind = "sweep" if option.sweep else "eager" * option.eager
        name = "-".join(filter(None, [device.type, option.dtype, kind]))
        write_results(option.results, name, rows, machine)
        if option.sweep:
            ratios = {row.shape: row.baseline_seconds / row.seconds for row in rows}
            plot(ratios, option.results / f"{name}.png")
