"""How a GPU call's plan is chosen. The card, its clock and the plans are stand-ins."""

import gc
import json
import multiprocessing
import threading
import warnings
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import capsroute
from capsroute.__main__ import main
from capsroute.runtime import dispatch, entry
from capsroute.runtime.cache import source_digest
from capsroute.runtime.clock import Timing
from capsroute.runtime.workers import in_process
from tests.programs import python
from tests.routing.cases import (
    assert_close,
    by_definition,
    in_float64,
    is_near,
    make_inputs,
    on,
    with_gradients,
)
from tests.routing.fake_card import Card, illegal_access
from tests.simulated_gpu import crash, hang

pytestmark = pytest.mark.filterwarnings("error:.*capsroute")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def card(cache, monkeypatch):
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()
    monkeypatch.setattr(entry, "_record", lambda *_: None)  # as for tensors on a GPU
    return Card(monkeypatch)


def infer(card, function=None, **sizes):
    """Which plan ran a call, whose result must be right."""
    inputs = make_inputs("cpu", **sizes)
    assert is_near((function or on("auto"))(*inputs), by_definition(*in_float64(inputs)))
    return card.ran[-1][0]


def train(card, function=None, **sizes):
    """Which plans ran forward and backward."""
    inputs = make_inputs("cpu", **sizes)
    found = with_gradients(function or on("auto"), inputs)
    assert_close(found, with_gradients(by_definition, in_float64(inputs)))
    return card.ran[-2][0], card.ran[-1][0]


def files(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


def fail(error):
    def fault(_):
        raise error

    return fault


@pytest.mark.parametrize(("seconds", "winner"), [(11, "default"), (9.6, "default"), (9.4, "rival")])
def test_the_default_gives_way_only_for_five_per_cent(card, seconds, winner):
    card.seconds["rival"] = seconds
    assert infer(card) == winner
    assert capsroute.calls_by_plan() == {f"cpu.{winner}": 1}


def test_a_first_call_runs_no_plan_that_no_card_has_run(card):
    card.seconds |= {"light": 1, "extra": 1}
    card.faults = dict.fromkeys(["light", "extra"], illegal_access)
    assert train(card) == ("default", "default") and set(card.timed) == {"default", "rival"}


def test_a_default_without_a_rival_is_checked_but_not_timed(card, cache):
    card.plans["rival"].is_tried_first = False
    assert train(card) == ("default", "default") and ("torch", "backward") in card.ran
    assert not card.timed and not cache.exists()


@pytest.mark.parametrize(("plan", "left"), [("rival", "default"), ("default", "torch")])
def test_a_crash_is_not_repeated_by_the_next_process(card, plan, left):
    card.seconds["rival"], card.faults[plan] = 99, illegal_access
    with pytest.raises(RuntimeError, match=rf'"cpu\.{plan}".*illegal.*leave that plan out'):
        infer(card)
    for _ in range(2):
        card.restart()
        with pytest.warns(match="crashed.*Delete") if plan == "default" else nullcontext():
            assert infer(card) == left
        assert plan not in dict(card.ran)


def test_an_earlier_crash_is_not_held_against_a_plan(card, cache):
    card.has_crashed = True
    with pytest.raises(torch.AcceleratorError), pytest.warns(match="could not tune"):
        infer(card)
    assert not cache.exists()


def test_a_slow_first_call_says_so_once(card, monkeypatch, capsys):
    monkeypatch.setattr("logging.root.handlers", [])
    monkeypatch.setattr("capsroute.runtime.tuner.PATIENCE", 600)
    infer(card)
    assert not capsys.readouterr().err
    monkeypatch.setattr("capsroute.runtime.tuner.PATIENCE", 0)
    card.faults["default"] = lambda x: threading.Event().wait(0.02) or x
    with monkeypatch.context() as patch:
        patch.setenv("CAPSROUTE_TUNE", "0")
        infer(card, B=9)
    assert not capsys.readouterr().err
    infer(card, B=9), infer(card, B=20)
    (line,) = capsys.readouterr().err.splitlines()
    assert "checking its GPU kernels" in line and "CAPSROUTE_TUNE=0" in line


@pytest.mark.long
def test_a_first_call_in_a_thread_that_outlives_the_main_one(cache):
    program = """
import threading, pytest, torch, capsroute
from tests.routing.fake_card import Card
card = Card(pytest.MonkeyPatch())
card.seconds["rival"] = 1
def serve():
    threading.main_thread().join()
    capsroute.ContextRouting(16, 16)(torch.randn(8, 3, 16), torch.randn(8, 20, 16))
    print(*capsroute.calls_by_plan())
threading.Thread(target=serve).start()
"""
    assert python("-c", program).stdout == "cpu.rival\n"


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("how", ["plain", "default device", "selective"])
def test_checkpointing_recomputes_on_the_tape_of_its_forward(card, how, is_tuned):
    card.seconds["light"], card.plans["light"].is_tried_first = 1, True
    if is_tuned:
        train(card)
        card.restart()

    def checkpointed(*inputs):
        options = {"context_fn": SELECTIVE} if how == "selective" else {}
        with torch.device("cpu") if how == "default device" else nullcontext():
            return checkpoint(on("auto"), *inputs, use_reentrant=False, **options)

    wanted = "light" if is_tuned or how == "plain" else "default"
    assert train(card, checkpointed) == train(card, checkpointed) == (wanted, wanted)
    assert capsroute.calls_by_plan() == {f"cpu.{wanted}": 4}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_frozen_capsules_are_timed_without_their_gradient(card, cache, is_compiled, monkeypatch):
    plan, asked = card.plans["rival"], set()
    backward = plan.backward
    monkeypatch.setattr(plan, "backward", lambda *x: asked.add(x[-1]) or backward(*x))
    function = torch.compile(on("auto"), backend="aot_eager") if is_compiled else on("auto")
    inputs = [x.requires_grad_() for x in make_inputs("cpu")]
    for with_capsules in (False, True):
        asked.clear()
        inputs[1].requires_grad_(with_capsules)
        function(*inputs).sum().backward()
        assert asked == {with_capsules}
    assert len(files(cache)) == 2


def test_one_lucky_round_does_not_win(card):
    card.seconds["rival"] = [12, 0.1, 12]
    assert infer(card) == "default"


def test_forward_and_backward_have_their_own_winners_on_one_tape(card):
    card.plans["light"].is_tried_first = True
    card.seconds |= {("rival", "backward"): 5, ("light", "forward"): 7}
    assert train(card) == ("default", "rival")
    card.seconds["light", "forward"] = 2
    assert train(card, B=40) == ("light", "light")


def test_calls_of_about_one_size_are_tuned_once(card, cache):
    infer(card, B=5, T=5, N=9)
    card.timed.clear()
    infer(card, B=6, T=8, N=16)
    assert not card.timed and len(files(cache)) == 1
    for sizes in ({"B": 7}, {"T": 9}, {"N": 17}, {"J": 2}, {"Du": 17}):
        infer(card, **{"B": 6, "T": 8, "N": 16} | sizes)
    assert len(files(cache)) == 6


@pytest.mark.parametrize(
    ("case", "fault", "words"),
    [
        ("rival", lambda x: x * 1.2, "a relative error of 0.2 in its result"),
        (("rival", "backward"), lambda x: x * 1.2, "a relative error of 0.2 in a gradient"),
        ("rival", torch.empty_like, "a relative error of nan"),
        ("rival", fail(RuntimeError("out of shared memory")), "out of shared memory"),
    ],
)
def test_a_wrong_or_failing_plan_is_dropped_with_one_warning(card, case, fault, words):
    card.seconds["rival"], card.faults[case] = 1, fault
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert train(card) == train(card, B=9) == ("default", "default")
    (warning,) = caught
    assert '"cpu.rival"' in str(warning.message) and words in str(warning.message)
    assert "rival" not in card.timed


def test_a_named_back_end_raises_when_all_its_plans_fail(card):
    card.faults = dict.fromkeys(["default", "rival", "light"], torch.zeros_like)
    with pytest.raises(
        RuntimeError, match=r'"cpu\.default" of context_routing .* failed its check'
    ):
        infer(card, on("cpu"))
    card.restart()
    with pytest.warns(UserWarning, match="failed its check"):
        assert infer(card) == "torch"


@pytest.mark.parametrize("plan", ["rival", "torch"])
def test_tuning_that_runs_out_of_memory_does_not_stop_the_call(card, plan):
    card.seconds["rival"], card.faults[plan] = 1, fail(torch.OutOfMemoryError())
    assert infer(card) == "default"
    card.faults.clear()
    card.restart()
    assert infer(card) == "rival"  # The cache does not hold it against the plan.


def test_tuning_that_runs_out_of_memory_gives_all_of_it_back(card, request):
    held = []

    def run_out(result):
        held.append(weakref.ref(result))
        raise torch.OutOfMemoryError

    request.addfinalizer(gc.enable)
    gc.disable()
    card.faults["torch"] = run_out
    assert infer(card) == "default" and [ref() for ref in held] == [None]


def test_where_nothing_can_be_checked_the_default_runs(card):
    card.seconds["rival"], card.faults["torch"] = 1, fail(NotImplementedError("no such product"))
    with pytest.warns(UserWarning, match="could not tune.*no such product"):
        assert train(card) == ("default", "default")


def test_tuning_leaves_the_callers_state_alone(card):
    inputs = make_inputs("cpu")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert on("auto")(*inputs).dtype == torch.bfloat16
    assert card.timed and torch.equal(torch.get_rng_state(), state)


def test_the_users_nan_is_not_held_against_a_plan(card):
    inputs = [x * torch.nan for x in make_inputs("cpu")]
    card.seconds["rival"] = 1
    assert on("auto")(*inputs).isnan().all() and card.ran[-1][0] == "rival"


def test_a_graph_takes_the_least_device_time_and_an_eager_call_minds_the_host(card):
    card.seconds["rival"] = Timing(host=20, device=2)
    assert train(card) == ("default", "default")
    card.capturing = True
    assert train(card) == ("rival", "rival")


def test_nothing_is_run_written_or_settled_during_capture(card, cache):
    card.seconds["rival"], card.capturing = 1, True
    assert train(card) == ("default", "default")
    assert len(card.ran) == 2 and not cache.exists()
    card.capturing = False
    assert train(card) == ("rival", "rival")
    card.restart()
    card.capturing = True
    assert train(card) == ("rival", "rival") and len(card.ran) == 2  # from the cache


def test_a_default_that_has_failed_is_not_captured_at_another_size(card):
    card.faults["default"] = torch.zeros_like
    with pytest.warns(UserWarning, match="failed its check"):
        infer(card)
    card.capturing = True
    assert infer(card, B=50) == "torch"


@pytest.mark.parametrize("how", ["deterministic", "variable"])
def test_a_fixed_plan_is_checked_but_ignores_clock_and_cache(card, cache, how, monkeypatch):
    card.seconds["rival"] = 1
    assert train(card) == ("rival", "rival")
    before = {path: path.read_bytes() for path in files(cache)}
    card.timed.clear()
    if how == "variable":
        monkeypatch.setenv("CAPSROUTE_TUNE", "0")
    else:
        torch.use_deterministic_algorithms(True)
    assert train(card) == train(card, B=9) == ("default", "default")
    card.faults["default"] = torch.zeros_like
    with pytest.warns(UserWarning, match="failed its check"):
        assert infer(card) == "torch"
    assert not card.timed and before == {path: path.read_bytes() for path in files(cache)}


def test_backward_keeps_to_its_tape_when_the_mode_changes(card):
    card.seconds["light"], card.plans["light"].is_tried_first = 1, True
    inputs = [x.requires_grad_() for x in make_inputs("cpu")]
    out = on("auto")(*inputs)
    torch.use_deterministic_algorithms(True)
    out.sum().backward()
    assert card.ran[-2:] == [("light", "forward"), ("light", "backward")]


def test_a_later_process_checks_again_but_does_not_time(card):
    card.seconds["rival"] = 1
    infer(card)
    card.seconds["rival"] = 99
    card.restart()
    assert infer(card) == "rival" and not card.timed
    card.faults["rival"] = torch.zeros_like
    card.restart()
    with pytest.warns(UserWarning, match="failed its check"):
        assert infer(card) == "default"


def test_another_card_or_version_has_a_cache_of_its_own(card):
    card.seconds["rival"] = 1
    infer(card)
    card.seconds["rival"], card.name = 99, "../another card"
    card.restart()
    assert infer(card) == "default"


def test_changed_kernels_have_a_cache_of_their_own(card, tmp_path):
    assert source_digest() in dispatch.tuner.cache.folder(torch.device("cpu")).name
    digests = set()
    for name in ("context/triton/update.py", "_native/cuda.cpython-311.so"):
        path = tmp_path / "package" / name
        path.parent.mkdir(parents=True)
        for content in ("old", "new"):
            path.write_text(content)
            digests.add(source_digest.__wrapped__(tmp_path / "package"))
    assert len(digests) == 4


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"plans": {"cpu.def',
        b"\xff\xfe\x00",
        b"[" * 100_000,
        b"[1, 2]",
        b'{"plans": {"cpu.default": null}, "crashed": {}}',
        b'{"plans": {"cpu.default": {"forward": ["fast", 1]}}, "crashed": {}}',
        b'{"plans": {"cpu.gone": {"forward": [0, 0]}}, "crashed": {}}',
    ],
    ids=range(8),
)
def test_a_corrupt_file_is_made_anew(card, cache, content):
    card.seconds["rival"] = 1
    infer(card)
    (path,) = files(cache)
    good = path.read_bytes()
    path.write_bytes(content)
    card.restart()
    card.capturing = True
    assert infer(card) == "default"
    card.capturing = False
    assert infer(card) == "rival" and path.read_bytes() == good


@pytest.mark.first_case
@pytest.mark.parametrize("obstacle", ["read-only", "a file"])
def test_a_cache_that_cannot_be_written_leaves_the_choice_in_memory(
    card, cache, obstacle, monkeypatch
):
    if obstacle == "a file":
        cache.touch()
    else:  # Permissions would not stop root.
        monkeypatch.setattr(Path, "replace", lambda *_: fail(OSError(30, "Read-only"))(None))
    card.seconds["rival"] = 1
    assert infer(card) == "rival"
    card.timed.clear()
    assert infer(card) == "rival" and not card.timed and not files(cache)
    with pytest.raises(SystemExit, match="1"):
        main(TUNE)


def tune_beside_another(winner, barrier):
    card = Card(pytest.MonkeyPatch())
    card.seconds[winner], card.plans["light"].is_tried_first = 1, True
    for B in (1, 2, 3, 4):
        barrier.wait(timeout=300)
        first = infer(card, B=B)
        barrier.wait(timeout=300)  # Both have written by now.
        assert first in ("rival", "light") and infer(card, B=B) == first


@pytest.mark.long
def test_two_processes_at_once(card, cache):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    processes = [
        context.Process(target=tune_beside_another, args=(winner, barrier))
        for winner in ("rival", "light")
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert [len(json.loads(path.read_bytes())["plans"]) for path in files(cache)] == [3] * 4
    card.plans["light"].is_tried_first = True
    assert infer(card, B=3) in ("rival", "light") and not card.timed


@pytest.mark.compiles
def test_a_compiled_graph_is_tuned_when_it_runs_among_the_plans_of_its_tape(card):
    card.seconds |= {"rival": 5, "light": 1}
    card.plans["light"].is_tried_first = True
    graphs = []

    def keep_graph(graph, _):
        assert not card.ran
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(on("auto"), fullgraph=True, dynamic=True, backend=keep_graph)
    assert train(card, compiled, B=4, T=5) == ("rival", "rival")
    assert "'auto'" in graphs[0] and "cpu." not in graphs[0]
    card.ran.clear()
    assert infer(card, compiled, B=4, T=5) == "light"  # Without a tape, all compete.


@pytest.mark.compiles
def test_a_graph_of_static_sizes_takes_the_stored_winners_tape(card):
    card.seconds["light"], card.plans["light"].is_tried_first = 1, True
    train(card)
    card.restart()
    compiled = torch.compile(on("auto"), fullgraph=True, dynamic=False, backend="aot_eager")
    assert train(card, compiled) == ("light", "light")


TUNE = "tune context_routing --batch 2 --tokens 3 9 --capsules 7 --width 16 --dtype float32".split()  # noqa: SIM905


def test_later_calls_take_the_winners_of_tuning_ahead_of_time(card, cache, capsys):
    card.seconds["extra"] = 1
    assert infer(card) == "default"
    card.restart()
    main(TUNE)
    out = capsys.readouterr().out
    assert out.count("cpu.extra") == 8 and "B=2 T=9 N=7, prepared" in out and str(cache) in out
    assert "torch" not in out.replace(str(cache), "") and not card.ran
    assert (infer(card), *train(card, T=9)) == ("extra",) * 3 and not card.timed
    assert set(dict(card.ran)) == {"torch", "default", "extra"}  # No loser is compiled again.


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (illegal_access, "crashed, with AcceleratorError"),
        (crash, "ended its process, with status 134"),
        pytest.param(hang, "did not end within", marks=pytest.mark.slow),
    ],
)
def test_tuning_ahead_of_time_survives_a_plan_and_records_it(card, cache, capsys, fault, words):
    card.seconds |= {"rival": 1, "extra": 5}
    card.faults["rival"] = fault
    main([*TUNE[:6], *TUNE[7:], f"--timeout={30 if fault is hang else 300}"])
    assert capsys.readouterr().out.count(words) == 4
    assert all(words in json.loads(p.read_bytes())["crashed"]["cpu.rival"] for p in files(cache))
    card.faults["rival"] = illegal_access
    assert train(card) == ("extra", "extra")


def test_a_worker_that_hangs_is_ended(card):
    with pytest.raises(ChildProcessError, match="did not end within 1 s"):
        in_process(1, hang)
    assert not multiprocessing.active_children()


def test_where_the_oracle_fails_tuning_ahead_of_time_blames_no_plan(card, cache, capsys):
    card.faults["torch"] = illegal_access
    with pytest.raises(SystemExit, match="1"):
        main(TUNE)
    assert "illegal memory access" in capsys.readouterr().err and not cache.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tuning_without_a_gpu_says_so(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(TUNE)
    assert "no GPU" in capsys.readouterr().err and not dispatch.tuner.records
