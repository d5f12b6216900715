"""Who runs a call: a back end, chosen outside the op, and then one of the table's plans."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, TypeVar

import torch

from capsroute import tracing
from capsroute.backends import BACKENDS, plans_of
from capsroute.backends.base import Plan
from capsroute.backends.calls import Key, Request, make_request
from capsroute.clock import Clock
from capsroute.tuner import Tuner

Function = TypeVar("Function", bound=Callable[..., Any])

tuner = Tuner(Clock())
counts: Counter[str] = Counter()
_warned: set[str] = set()
forced: dict[str, str] = {}  # the name of a plan, by direction


def calls_by_plan() -> Counter[str]:
    """How many forward calls each plan has run in this process.

    A plan's name starts with its back end's: "cpu", "cuda.streamed", "reference". Replays of a
    CUDA graph are not counted, and neither is the reference inside a compiled graph.

    Example:
        >>> before = capsroute.calls_by_plan()
        >>> _ = capsroute.dynamic_routing(torch.randn(2, 9, 3, 8), backend="reference")
        >>> capsroute.calls_by_plan() - before
        Counter({'reference': 1})
    """
    return counts.copy()


def count_reference() -> None:
    if not torch.compiler.is_compiling():
        counts["reference"] += 1


def run_while_tracing(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which would import Dynamo and so take seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def choose_backend(name: str, is_transformed: bool, **request: Any) -> str:
    """The default plan's back end for a `Request`, or "reference". A named one may raise."""
    if name == "reference" or tracing.is_exporting_to_onnx():
        return "reference"
    is_plain = name == "auto" and (is_transformed or tracing.prefers_plain_pytorch())
    chosen = "reference" if is_plain else _choose_backend(name, is_transformed, **request)
    if forced and chosen == "reference" != forced["forward"]:
        raise _not_forced(forced["forward"], Request(**request))
    return chosen


@cache
def _choose_backend(name: str, is_transformed: bool, **fields: Any) -> str:
    request = Request(**fields)
    if name != "auto":
        _insist_on(name, request, is_transformed)
        return name
    plans = covering("auto", request)
    if defaults := [plan for plan in plans if plan.can_be_default]:
        return defaults[0].backend.name
    # The reference computes in float32, which on a GPU would forgo the tensor cores.
    fallback = "torch" if plans and request.dtype.itemsize == 2 else "reference"
    _explain_fallback(request, fallback)
    return fallback


def _insist_on(name: str, request: Request, is_transformed: bool) -> None:
    backend, named, device = BACKENDS[name], f'backend="{name}"', request.device
    if not (plans := [plan for plan in backend.plans if plan.operator == request.operator]):
        raise ValueError(f'{named} has no kernel for routing by agreement. On a GPU, "triton" has.')
    if missing := backend.missing(device if backend.accepts(device) else None):
        raise RuntimeError(f"{named} is missing. {missing}")
    if not backend.accepts(device):
        raise ValueError(f"{named} takes tensors on {backend.device_type}, got {device}")
    refusals = [refusal for plan in plans if (refusal := plan.unsupported(request))]
    if len(refusals) == len(plans):
        raise refusals[0].error(f"{named} {refusals[0].reason}")
    if is_transformed:
        raise RuntimeError(
            f'{named} does not run under torch.func or forward-mode AD; "reference" does'
        )


def _explain_fallback(request: Request, fallback: str) -> None:
    """Warns if a size or a missing back end is the cause. What no kernel is for needs no word."""
    reasons: dict[str, str] = {}
    for plan in plans_of(request.operator):
        if plan.can_be_default and plan.backend.device_type == request.device.type:
            named, refusal = f'The "{plan.backend.name}" back end', plan.unsupported(request)
            if refusal is None:
                reasons[named] = f"{named} is missing. {plan.backend.missing(request.device)}"
            elif refusal.limit:
                reasons.setdefault(refusal.limit, f"{named} {refusal.reason}")
    if reasons and (subject := " ".join(reasons)) not in _warned:
        _warned.add(subject)
        warnings.warn(
            f"capsroute is using its slower {fallback} back end. {' '.join(reasons.values())} "
            f'Pass backend="{fallback}" to choose it without this warning.',
            stacklevel=2,
        )


def covering(backend: str, request: Request) -> list[Plan]:
    """The plans that can run the request, with the default first."""
    plans = [
        plan
        for plan in plans_of(request.operator)
        if backend == plan.backend.name
        or (backend == "auto" and plan.backend.device_type == request.device.type)
        if not plan.unsupported(request) and not plan.backend.missing(request.device)
    ]
    return sorted(plans, key=lambda p: (p.can_be_default, p.is_oracle, p.priority(request)))[::-1]


@lru_cache(maxsize=4_096)
def _candidates(backend: str, fields: tuple) -> tuple[Request, list[Plan]]:
    request = make_request(fields)
    if not (plans := covering(backend, request)):
        if backend != "auto":
            _insist_on(backend, request, False)
        raise RuntimeError(
            f"No kernel of capsroute here covers this call of {request.operator}. If its capsules "
            "were prepared, or its program exported, under other options, do that again."
        )
    return request, plans


def choose_plan(
    call: Any, backend: str, direction: str, layout: str | None, with_second: bool
) -> tuple[Plan, str, bool]:
    """The plan that runs a call, the layout of its tape, and whether that pads the plan's own.

    `direction` is "inference" (forward without a tape), "forward" or "backward". A `layout` binds
    the choice to a tape whose shapes are settled.
    """
    request, plans = _candidates(backend, call.describe())
    plan, layout = _choose(backend, request, plans, direction, layout, with_second, call)
    return plan, layout, layout != plan.layout(request)


@run_while_tracing
def choose_layout(
    backend: str, fields: tuple, with_tape: bool = True, with_second: bool = True
) -> str:
    """The tape of a traced call: the stored winner's for static sizes, or else the default's."""
    request, plans = _candidates(backend, fields)
    if not with_tape and not forced:  # It is only for a gradient that is asked for after all.
        return plans[0].layout(request)
    return _choose(backend, request, plans, "forward", None, with_second, None)[1]


def _choose(
    backend: str,
    request: Request,
    plans: list[Plan],
    direction: str,
    layout: str | None,
    with_second: bool,
    call: Any,
) -> tuple[Plan, str]:
    fitting = plans if layout is None else [plan for plan in plans if plan.fits(request, layout)]
    if forced and not (fitting := [plan for plan in fitting if plan.name == forced[direction]]):
        raise _not_forced(forced[direction], request)
    if not fitting:
        raise RuntimeError(
            f"This call of {request.operator} was traced for a kernel that is missing here. "
            "Compile or export it again on this machine."
        )
    is_tuned = request.device.type == tuner.clock.device_type and not forced
    if not is_tuned or all(plan.is_oracle for plan in plans):
        return fitting[0], layout or fitting[0].layout(request)
    tf32 = request.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    key = Key(backend, request, direction != "inference", with_second, tf32)
    return tuner.choose(key, plans, direction, layout, call)


def _not_forced(name: str, request: Request) -> RuntimeError:
    named = [plan for plan in plans_of(request.operator) if plan.name == name]
    refusal = named[0].unsupported(request) if named else None
    why = refusal.reason if refusal else f"cannot run this call of {request.operator}."
    return RuntimeError(f'The forced plan "{name}" {why}')


@contextmanager
def force_plan(forward: str, backward: str | None = None) -> Iterator[None]:
    """For tests and benchmarks: a call takes these plans, unchecked and untimed, or raises.

    Only a call that names the reference is left to it.
    """
    before = dict(forced)
    forced.update(inference=forward, forward=forward, backward=backward or forward)
    try:
        yield
    finally:
        forced.clear()
        forced.update(before)


def forget() -> None:
    """Drops every choice made in this process, for tests that change the table."""
    global tuner
    tuner = Tuner(Clock())
    counts.clear()
    _warned.clear()
    _choose_backend.cache_clear()
    _candidates.cache_clear()
