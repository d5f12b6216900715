"""The tuner on a real card, each time from an empty cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from capsroute.runtime.workers import kind_of, try_every_plan
from tests.programs import python
from tests.routing.cases import (
    agree_on,
    assert_close,
    by_definition,
    by_procedure,
    in_float64,
    make_inputs,
    make_votes,
    needs_gpu,
    on,
    with_gradients,
)

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:.*capsroute")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture(params=["context", "agreement"])
def case(request):
    """A call with gradients, and its right results."""
    if request.param == "context":
        inputs = make_inputs("auto", B=8, T=16, N=49, Dm=64, Du=64, dtype=torch.float16)
        function, definition = on("auto"), by_definition
    else:
        inputs = make_votes("auto", B=8, count=49, dtype=torch.float16)
        function, definition = agree_on("auto"), by_procedure
    d_out = torch.randn_like(definition(*inputs))
    wanted = with_gradients(definition, in_float64(inputs), d_out)
    return lambda wrap=lambda f: f: with_gradients(wrap(function), inputs, d_out), wanted


def test_a_first_call_passes_its_check(case):
    step, wanted = case
    assert_close(step(), wanted)
    (record,) = dispatch.tuner.records.values()
    assert record.passed and not record.failed


def test_every_plan_passes_its_check_and_gets_a_time(case):
    step, wanted = case
    (record,) = try_every_plan([kind_of(step)], timeout=120).values()
    assert not record.failed and len(record.passed) >= 3
    assert all(1e-6 < t.device < 1 for ways in record.passed.values() for t in ways.values())
    assert_close(step(), wanted)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_graph_capture(case, is_tuned, monkeypatch):
    (step, wanted), stream, graph = case, torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with monkeypatch.context() as patch, torch.cuda.stream(stream):
        patch.setenv("CAPSROUTE_TUNE", str(int(is_tuned)))
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    graph.replay()
    assert_close(found, wanted)
    assert [is_fixed for _, is_fixed in dispatch.tuner.records] == [not is_tuned]


def test_reduce_overhead(case):
    step, wanted = case
    compiled = {}

    def wrap(function):
        return compiled.setdefault(0, torch.compile(function, mode="reduce-overhead"))

    for _ in range(4):  # It warms up, records, and replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(wrap), wanted)
    assert "reference" not in capsroute.calls_by_plan()


def test_a_first_call_on_a_busy_side_stream(case):
    step, wanted = case
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        found = step()
    torch.cuda.synchronize()
    assert_close(found, wanted)


def test_two_processes_at_once(cache):
    command = "-m capsroute tune dynamic_routing --batch 8 --capsules 49 --outputs 3 --width 16"
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: python(*command.split()), range(2)))
    assert all("triton.split" in result.stdout for result in results)
    assert sorted(path.suffix for path in cache.glob("*/*")) == [".json"] * 2
