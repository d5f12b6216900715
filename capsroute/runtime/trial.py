"""Checking and timing plans on one sample, and which of them wins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from statistics import median

import torch

from capsroute.runtime.cache import DIRECTIONS, Key, Timings
from capsroute.runtime.clock import Clock, Timing
from capsroute.runtime.oracle import SAMPLES, Oracle, Sample
from capsroute.runtime.plan import Call, Plan, Request

ROUNDS = 3
MARGIN = 0.95  # The default gives way only to a plan that takes at most this share of its time.


class CrashError(RuntimeError):
    """After an illegal access, CUDA fails every later call of the process."""

    def __init__(self, plan: str, reason: str) -> None:
        super().__init__(reason)
        self.plan = plan


def failure(plan: str, key: Key, what: str) -> str:
    request = key.request
    return f'The plan "{plan}" of {request.operator} in {request.dtype} {what}.'


class Trial:
    """Nothing is made or run before it is needed."""

    def __init__(self, clock: Clock, key: Key, like: Call) -> None:
        self.clock, self.key, self.like = clock, key, like
        self.faults: dict[str, str | None] = {}  # of each plan that has been checked

    @cached_property
    def sample(self) -> Sample:
        return SAMPLES[self.key.request.operator](self.key, self.like)

    @cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.sample)

    def passes(self, plan: Plan) -> bool:
        if plan.name not in self.faults:
            fault = self._fault(self.oracle, plan)
            self.faults[plan.name] = fault and failure(
                plan.name, self.key, f"failed its check, with {fault}"
            )
        return not self.faults[plan.name]

    def _fault(self, oracle: Oracle, plan: Plan) -> str | None:
        try:
            with self._blaming(plan):
                return oracle.fault(plan)
        except (torch.OutOfMemoryError, CrashError):
            raise
        except Exception as error:  # Whatever a compiler or a driver may raise.
            return f"{error!r:.300}"

    @contextmanager
    def _blaming(self, plan: Plan) -> Iterator[None]:
        self.clock.wait()  # Or an earlier crash would be held against this plan.
        try:
            yield
        except Exception as error:
            try:
                self.clock.wait()
            except RuntimeError:
                reason = failure(plan.name, self.key, f"crashed, with {error!r:.300}")
                raise CrashError(plan.name, reason) from error
            raise

    def time(self, plans: list[Plan]) -> Timings:
        """Medians of rounds in which the plans take turns, so that all meet the same noise."""
        sample = self.sample

        def once(plan: Plan) -> dict[str, Timing]:
            with self._blaming(plan):
                timings = {"forward": self.clock.time(partial(sample.forward, plan))}
                if self.key.with_backward:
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


def winner(
    request: Request, plans: list[Plan], timings: Timings, direction: str, in_graph: bool
) -> Plan:
    """Of `plans`, whose first is the default. `direction` may also be "inference"."""
    if len(plans) == 1:
        return plans[0]

    def seconds(direction: str, plan: Plan) -> float:
        timing = timings[plan.name][direction]
        return timing.device if in_graph else max(timing)  # A graph has no host's share.

    def fastest(plans: list[Plan], cost: Callable[[Plan], float]) -> Plan:
        best = min(plans, key=cost)
        return best if cost(best) <= MARGIN * cost(plans[0]) else plans[0]

    def alike(plan: Plan) -> list[Plan]:
        return [other for other in plans if other.layout(request) == plan.layout(request)]

    def both_ways(plan: Plan) -> float:
        return sum(min(seconds(way, other) for other in alike(plan)) for way in DIRECTIONS)

    # Forward's tape binds backward, so it first chooses the layout.
    field = alike(fastest(plans, both_ways)) if direction == "forward" else plans
    return fastest(field, partial(seconds, DIRECTIONS[direction == "backward"]))


def winners(key: Key, plans: list[Plan], timings: Timings, in_graph: bool) -> list[Plan]:
    """Those that run a whole call: forward, and then any backward."""
    request = key.request
    first = winner(
        request, plans, timings, "forward" if key.with_backward else "inference", in_graph
    )
    if not key.with_backward:
        return [first]
    fitting = [plan for plan in plans if plan.fits(request, first.layout(request))]
    return [first, winner(request, fitting, timings, "backward", in_graph)]
