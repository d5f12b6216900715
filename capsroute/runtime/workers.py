"""Tries plans in processes of their own, for `python -m capsroute tune`."""

import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from capsroute.runtime import dispatch
from capsroute.runtime.cache import Key, Record
from capsroute.runtime.clock import Clock
from capsroute.runtime.plan import Call, Plan, plans_for
from capsroute.runtime.trial import CrashError, Trial, failure
from capsroute.runtime.tuner import Tuner

Result = TypeVar("Result")


class Kind(NamedTuple):
    """All that a worker needs to know of a call."""

    key: Key
    like: Call  # the call, on the meta device
    plans: list[str]  # the default, and those that can beat it


class _Reached(Exception):
    pass


class _Listener(Tuner):
    def choose(
        self, key: Key, plans: Sequence[Plan], _: str, __: str | None, call: Any
    ) -> NoReturn:
        like = call._make(x.detach().to("meta") if isinstance(x, Tensor) else x for x in call)
        rivals = [plan.name for plan in plans[1:] if plan.can_beat(plans[0])]
        raise _Reached(Kind(key, like, [plans[0].name, *rivals]))


def kind_of(call: Callable[[], object]) -> Kind | None:
    """Stops the call before any kernel runs. None is for a call that no kernel takes."""
    tuner, dispatch.tuner = dispatch.tuner, _Listener(dispatch.tuner.clock)
    try:
        call()
    except _Reached as reached:
        return reached.args[0]
    finally:
        dispatch.tuner = tuner
    return None


def try_every_plan(kinds: list[Kind], timeout: float) -> dict[Key, Record]:
    """Tries each plan alone, times those that are left in turns, and writes the cache."""
    records = {kind.key: Record({}, {}) for kind in kinds}
    crashed: dict[Key, dict[str, str]] = {key: {} for key in records}

    def add(found: dict[Key, Record]) -> None:
        for key, record in found.items():
            records[key].passed.update(record.passed)
            records[key].failed.update(record.failed)

    for name in dict.fromkeys(name for kind in kinds for name in kind.plans):
        alone = [kind._replace(plans=[name]) for kind in kinds if name in kind.plans]
        try:
            add(in_process(timeout, try_plans, alone))
        except ChildProcessError as fate:
            for key, _, _ in alone:
                records[key].failed[name] = crashed[key][name] = failure(name, key, str(fate))

    # The host's speed differs between processes. Should this one fail, their times must do.
    left = [kind._replace(plans=list(records[kind.key].passed)) for kind in kinds]
    if left := [kind for kind in left if len(kind.plans) > 1]:
        with suppress(ChildProcessError):
            add(in_process(timeout, partial(try_plans, checks=False), left))
    for key, record in records.items():
        dispatch.tuner.cache.write(key, record.passed, crashed[key])
    return records


def try_plans(kinds: list[Kind], checks: bool = True) -> dict[Key, Record]:
    """Raises ChildProcessError for what a plan has done, and any other error as it is."""
    clock, records = dispatch.tuner.clock, {}
    for key, like, names in kinds:
        trial = Trial(clock, key, like)
        plans = [plan for plan in plans_for(key.request) if plan.name in names]
        torch.backends.cuda.matmul.fp32_precision = "tf32" if key.allows_tf32 else "ieee"
        try:
            with clock.on(key.request.device):
                timings = trial.time([plan for plan in plans if not checks or trial.passes(plan)])
            records[key] = Record(timings, {name: why for name, why in trial.faults.items() if why})
        except torch.OutOfMemoryError:
            faults = {name: failure(name, key, "ran out of memory") for name in names if checks}
            records[key] = Record({}, faults)
        except CrashError as crash:
            raise ChildProcessError(f"crashed, with {crash.__cause__!r:.300}") from crash
    return records


def in_process(timeout: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """The function's result or error. ChildProcessError says what else became of the process."""
    # A fork server has imported PyTorch once for all, and has never touched the GPU.
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload([__name__])
    answers, pipe = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(pipe, dispatch.tuner.clock, function, *arguments))
    worker.start()
    pipe.close()
    try:
        if not answers.poll(timeout):
            raise ChildProcessError(f"did not end within {timeout} s")
        answer = answers.recv()
    except EOFError:
        worker.join()
        raise ChildProcessError(f"ended its process, with status {worker.exitcode}") from None
    finally:
        worker.kill()
        worker.join()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _work(pipe: Connection, clock: Clock, function: Callable[..., Any], *arguments: Any) -> None:
    dispatch.tuner = Tuner(clock)
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        pipe.send(error)
