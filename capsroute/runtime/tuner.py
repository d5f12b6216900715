"""Chooses the plan of a GPU call. A first call of its kind checks it, and may time a rival."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Literal

import torch

from capsroute.runtime.cache import Cache, Key, Record, Timings
from capsroute.runtime.clock import Clock
from capsroute.runtime.plan import Call, Plan
from capsroute.runtime.trial import CrashError, Trial, winner, winners

Direction = Literal["inference", "forward", "backward"]  # The first is forward without a tape.
PATIENCE = 1.0  # the seconds after which a first call says what it is doing
NOTICE = (
    "capsroute is compiling and checking its GPU kernels for a new kind of call, and timing them "
    "where it has a choice. CAPSROUTE_TUNE=0 turns off the timing and this message."
)


def is_turned_off() -> bool:
    return os.environ.get("CAPSROUTE_TUNE") == "0"


def defaults_of(plans: Sequence[Plan]) -> list[Plan]:
    """In the order in which they stand in for each other. A named back end may have no default."""
    return [plan for plan in plans if plan.can_be_default or plan.is_oracle] or [plans[0]]


class Tuner:
    def __init__(self, clock: Clock) -> None:
        self.clock, self.cache = clock, Cache(clock)
        self.records: dict[tuple[Key, bool], Record] = {}
        self._chosen: dict[tuple, tuple[Plan, str]] = {}
        self._layouts: dict[tuple, str] = {}
        self._failed: set[str] = set()
        self._has_spoken = False
        self._lock = threading.Lock()

    def choose(
        self,
        key: Key,
        plans: Sequence[Plan],
        direction: Direction,
        layout: str | None,
        call: Call | None,
    ) -> tuple[Plan, str]:
        """One of `plans`, whose first is the default, and the layout of the call's tape.

        Nothing runs without a `call` to imitate.
        """
        is_fixed = torch.are_deterministic_algorithms_enabled() or is_turned_off()
        is_capturing = self.clock.is_capturing()
        mode = key, is_fixed, is_capturing
        if choice := self._chosen.get((mode, direction, layout)):
            return choice

        with self._lock:
            # Backward may run beside an all-reduce, so forward times both.
            may_run = not is_capturing and direction != "backward"
            if call is not None and may_run and (key, is_fixed) not in self.records:
                self.records[key, is_fixed] = self._tune(key, plans, call, is_fixed)
            known = self.records.get((key, is_fixed))
            record = known or self._stored(key, is_fixed)
            bound = layout or self._layouts.get(mode)
            plan = self._pick(key, plans, record, direction, is_capturing, bound)
            choice = plan, bound or plan.layout(key.request)
            if known:
                self._chosen[mode, direction, layout] = choice
            elif call is None:
                # Checkpointing repeats this call after the tuning, and needs the same tape then.
                self._layouts[mode] = choice[1]
        return choice

    def _stored(self, key: Key, is_fixed: bool) -> Record:
        return Record({}, {}) if is_fixed else self.cache.read(key)

    def _pick(
        self,
        key: Key,
        plans: Sequence[Plan],
        record: Record,
        direction: str,
        is_capturing: bool,
        layout: str | None,
    ) -> Plan:
        fitting = [plan for plan in plans if plan.fits(key.request, layout)]
        if passed := [plan for plan in fitting if plan.name in record.passed]:
            return winner(key.request, passed, record.passed, direction, is_capturing)
        if left := [plan for plan in defaults_of(fitting) if plan.name not in record.failed]:
            return min(left, key=lambda plan: plan.name in self._failed)  # It runs unchecked.
        raise RuntimeError(" ".join(record.failed.values()))

    def _tune(self, key: Key, plans: Sequence[Plan], call: Call, is_fixed: bool) -> Record:
        stored, trial = self._stored(key, is_fixed), Trial(self.clock, key, call)
        default, crashed = plans[0].name, stored.failed
        passed: Timings = {}
        try:
            passed = self._in_thread(partial(self._measure, trial, plans, stored, is_fixed))
        except CrashError as crash:
            advice = 'In a new process, pass backend="torch".'
            if not is_fixed:
                stored.passed.pop(crash.plan, None)
                self.cache.write(key, stored.passed, crashed | {crash.plan: str(crash)})
                if not self.cache.write_error:
                    advice = "The next process will leave that plan out."
            raise RuntimeError(f"{crash} {advice}") from crash
        except Exception as error:
            warnings.warn(f"capsroute could not tune its kernels: {error!r:.300}", stacklevel=2)

        failed = {name: fault for name, fault in trial.faults.items() if fault}
        if default in crashed:
            failed[default] = f"{crashed[default]} Delete {self.cache.path(key)} to try it again."
        has_another = any(plan.name not in crashed | failed for plan in defaults_of(plans))
        for name, reason in failed.items():
            if name not in self._failed and has_another:
                warnings.warn(f"{reason} capsroute is using another.", stacklevel=2)
            self._failed.add(name)
        return Record(passed, crashed | failed)

    def _in_thread(self, work: Callable[[], Timings]) -> Timings:
        """Free of the caller's autocast, modes and memory pool.

        No executor takes work once the main thread has ended, as it has in some servers.
        """
        future: Future[Timings] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except torch.OutOfMemoryError:
                # The call may still fit. Passed on, the error would keep the samples alive.
                future.set_result({})
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=run, name="capsroute tuner")
        thread.start()
        thread.join(PATIENCE)
        if thread.is_alive() and not self._has_spoken and not is_turned_off():
            self._has_spoken = True
            logging.getLogger("capsroute").warning(NOTICE)
        return future.result()

    def _measure(
        self, trial: Trial, plans: Sequence[Plan], stored: Record, is_fixed: bool
    ) -> Timings:
        """The plans that the call may take, with their times if there are several."""
        key, timings = trial.key, stored.passed

        def is_usable(plan: Plan) -> bool:
            with suppress(torch.OutOfMemoryError):
                return plan is default or trial.passes(plan)
            return False

        with self.clock.on(key.request.device):
            defaults = [plan for plan in defaults_of(plans) if plan.name not in stored.failed]
            default = next(
                (plan for plan in defaults if plan.is_oracle or trial.passes(plan)), None
            )
            if default is None or is_fixed:
                return {default.name: {}} if default else {}
            field = [
                plan
                for plan in plans
                if plan is default
                or (
                    plan.name not in stored.failed
                    and plan.can_beat(default)
                    and (plan.name in timings or (plan.is_tried_first and is_usable(plan)))
                )
            ]
            if any(plan.name not in timings for plan in field):
                if (field := list(filter(is_usable, field))) == [default]:
                    return {default.name: {}}
                timings = trial.time(field)
                self.cache.write(key, timings, stored.failed)
            # Of the stored plans only the winners are checked again, so no loser is compiled.
            while wrong := [
                plan
                for in_graph in (False, True)
                for plan in winners(key, field, timings, in_graph)
                if not is_usable(plan)
            ]:
                field = [plan for plan in field if plan not in wrong]
        if any(map(trial.faults.get, timings)):
            right = {name: t for name, t in timings.items() if not trial.faults.get(name)}
            self.cache.write(key, right, stored.failed)
        return {plan.name: timings[plan.name] for plan in field}
