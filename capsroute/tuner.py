"""Chooses among a GPU call's plans: checks each, times it, and keeps the times in a cache."""

import hashlib
import json
import os
import re
import threading
import uuid
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from capsroute.backends import plans_of
from capsroute.backends.base import Plan
from capsroute.backends.calls import Request
from capsroute.clock import Clock, Timing
from capsroute.samples import Sample

CHALLENGERS = 2  # tried at first use, besides the default and plain PyTorch
ROUNDS = 5
DIRECTIONS = "forward", "backward"
MARGIN = 0.95  # The default gives way only to a plan that takes at most this share of its time.

Timings = dict[str, dict[str, Timing]]  # by plan, then by direction


class Key(NamedTuple):
    backend: str
    request: Request
    with_backward: bool
    allows_tf32: bool


class Record(NamedTuple):
    passed: Timings  # Where the plan is fixed, a plan that has passed has no timings.
    failed: dict[str, str]  # what went wrong with each of the others


class Tuner:
    def __init__(self, clock: Clock) -> None:
        self.clock, self.tries_everything = clock, False
        self.records: dict[tuple[Key, bool], Record] = {}
        self.write_error: Exception | None = None
        self._chosen: dict[tuple, Plan] = {}
        self._failed: set[str] = set()
        self._lock = threading.Lock()

    def choose(
        self,
        backend: str,
        request: Request,
        plans: list[Plan],
        direction: str,
        layout: str | None,
        call: Any,
    ) -> Plan:
        """One of `plans`, whose first is the default. Nothing runs without a `call` to imitate."""
        tf32 = (
            request.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        is_fixed = (
            torch.are_deterministic_algorithms_enabled() or os.environ.get("CAPSROUTE_TUNE") == "0"
        )
        is_capturing = self.clock.is_capturing()
        situation = backend, request, tf32, direction, layout, is_fixed, is_capturing
        if plan := self._chosen.get(situation):
            return plan

        key = Key(backend, request, direction != "inference", tf32)
        pick = partial(self._pick, request, plans, direction, layout, is_capturing)
        with self._lock:
            if (key, is_fixed) not in self.records:
                # Backward may run beside an all-reduce, so forward times both.
                if call is None or is_capturing or direction == "backward":
                    return pick(Record({} if is_fixed else self._read(key), {}))
                self.records[key, is_fixed] = self._tune(key, plans, call, is_fixed)
            plan = self._chosen[situation] = pick(self.records[key, is_fixed])
        return plan

    def _pick(
        self,
        request: Request,
        plans: list[Plan],
        direction: str,
        layout: str | None,
        is_capturing: bool,
        record: Record,
    ) -> Plan:
        fitting = [plan for plan in plans if layout in (None, plan.layout(request))]
        if not (passed := [plan for plan in fitting if plan.name in record.passed]):
            if failures := [record.failed[p.name] for p in fitting if p.name in record.failed]:
                raise RuntimeError(" ".join(failures))
            return min(fitting, key=lambda plan: plan.name in self._failed)
        if not record.passed[passed[0].name]:
            return passed[0]

        def seconds(direction: str, plan: Plan) -> float:
            timing = record.passed[plan.name][direction]
            return timing.device if is_capturing else max(timing)  # A graph has no host's share.

        def fastest(plans: list[Plan], cost: Callable[[Plan], float]) -> Plan:
            best = min(plans, key=cost)
            return best if cost(best) <= MARGIN * cost(plans[0]) else plans[0]

        def alike(plan: Plan) -> list[Plan]:
            return [other for other in passed if other.layout(request) == plan.layout(request)]

        def both_ways(plan: Plan) -> float:
            return sum(min(seconds(way, other) for other in alike(plan)) for way in DIRECTIONS)

        if direction == "forward":  # Its tape binds backward, so first choose the layout.
            passed = alike(fastest(passed, both_ways))
        return fastest(passed, partial(seconds, DIRECTIONS[direction == "backward"]))

    def _tune(self, key: Key, plans: list[Plan], call: Any, is_fixed: bool) -> Record:
        record = Record({}, {})
        # A thread of its own is free of the caller's autocast, modes and memory pool.
        with ThreadPoolExecutor(max_workers=1) as thread:
            error = thread.submit(self._measure, record, key, plans, call, is_fixed).exception()
        # The call itself may well run where tuning it could not.
        if error and not isinstance(error, torch.OutOfMemoryError):
            warnings.warn(f"capsroute could not tune its kernels: {error!r:.300}", stacklevel=2)
        for name, reason in record.failed.items():
            if name not in self._failed and record.passed:
                warnings.warn(f"{reason} capsroute is using another.", stacklevel=2)
            self._failed.add(name)
        return record

    def _measure(
        self, record: Record, key: Key, plans: list[Plan], call: Any, is_fixed: bool
    ) -> None:
        request, stored = key.request, {} if is_fixed else self._read(key)
        with self.clock.on(request.device):
            sample = Sample(call, key.with_backward)
            oracle = next(plan for plan in plans_of(request.operator) if plan.is_oracle)
            wanted = sample.results(oracle)
            for plan in self.candidates(request, plans, stored, is_fixed):
                with suppress(torch.OutOfMemoryError):
                    if plan is not oracle and (fault := sample.fault(plan, wanted)):
                        record.failed[plan.name] = (
                            f'The plan "{plan.name}" of {request.operator} failed its check on '
                            f"{request.device} in {request.dtype}, with {fault}."
                        )
                    else:
                        record.passed[plan.name] = {}
                        if is_fixed:
                            return
            del wanted
            if stored.keys() != record.passed.keys() or self.tries_everything:
                stored = self._time(sample, [plan for plan in plans if plan.name in record.passed])
                self._write(key, stored)
            record.passed.update(stored)

    def candidates(
        self, request: Request, plans: list[Plan], stored: Timings, is_fixed: bool
    ) -> list[Plan]:
        if is_fixed:
            return [plan for plan in plans if plan.can_be_default or plan.is_oracle] or plans[:1]
        others = [plan for plan in plans[1:] if plan.priority(request) and not plan.is_oracle]
        others.sort(key=lambda plan: plan.priority(request), reverse=True)
        first = [plans[0], *others[:CHALLENGERS]]
        return [
            plan
            for plan in plans
            if plan in first or plan.is_oracle or plan.name in stored or self.tries_everything
        ]

    def _time(self, sample: Sample, plans: list[Plan]) -> Timings:
        """Medians of rounds in which the plans take turns, so that all meet the same noise."""

        def once(plan: Plan) -> dict[str, Timing]:
            timings = {"forward": self.clock.time(partial(sample.forward, plan))}
            if sample.with_backward:
                _, tape = sample.forward(plan)
                timings["backward"] = self.clock.time(partial(sample.backward, plan, tape))
            return timings

        rounds = [[once(plan) for plan in plans] for _ in range(ROUNDS)]
        return {
            plan.name: {
                direction: Timing(*map(median, zip(*(t[direction] for t in each), strict=True)))
                for direction in each[0]
            }
            for plan, *each in zip(plans, *rounds, strict=True)
        }

    def folder(self, device: torch.device) -> Path:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        cache = Path(os.environ.get("CAPSROUTE_CACHE") or Path(home, "capsroute")).expanduser()
        return cache / re.sub(r"[^\w.+]+", "-", self.clock.identify(device))

    def _path(self, key: Key) -> Path:
        same_on_each_card = key._replace(request=key.request._replace(device=torch.device("meta")))
        digest = hashlib.sha256(repr(same_on_each_card).encode()).hexdigest()
        return self.folder(key.request.device) / f"{digest[:24]}.json"

    def _read(self, key: Key) -> Timings:
        """A file that is missing, unreadable or damaged counts as no file."""
        directions = DIRECTIONS[: 1 + key.with_backward]
        with suppress(OSError, RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            plans = json.loads(self._path(key).read_bytes())["plans"]
            return {
                name: {direction: Timing(*map(float, t[direction])) for direction in directions}
                for name, t in plans.items()
            }
        return {}

    def _write(self, key: Key, timings: Timings) -> None:
        """By renaming, so that no other process reads half a file. A failure costs no more."""
        try:
            path = self._path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                draft.write_text(json.dumps({"key": repr(key), "plans": timings}), encoding="utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except (OSError, RuntimeError) as error:  # The second is for a user without a home.
            self.write_error = error
