"""The one decision of a call: which back end, which order of products, and which plan."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import index
from typing import Any, NamedTuple

import torch

from capsroute.runtime.backends import BACKENDS
from capsroute.runtime.cache import Key
from capsroute.runtime.clock import Clock
from capsroute.runtime.plan import Call, Order, Plan, Request, plans_for
from capsroute.runtime.tensors import at_least_float32
from capsroute.runtime.tracing import Mode, is_static, run_while_tracing
from capsroute.runtime.tuner import Direction, Tuner

tuner = Tuner(Clock())
counts: Counter[str] = Counter()
forced: dict[str, str] = {}  # the name of a plan, by direction
shortcuts: dict[tuple, Callable | None] = {}  # See shortcuts.py.
_warned: set[str] = set()


class Choice(NamedTuple):
    named: str  # what the caller gave as `backend`
    request: Request
    mode: Mode
    backend: str  # the default plan's, or "reference"
    dtype: torch.dtype  # in which it computes
    order: Order
    plans: Sequence[Plan] = ()  # with the default first; none outside an eager call
    rounded: Request | None = None  # where the tuner chooses among them


def choose(named: str, request: Request, mode: Mode = "eager") -> Choice:
    """A named back end that does not cover the request raises, and "auto" may warn."""
    if mode == "eager":
        return _choose(named, request, mode)
    # The plan is settled now if it is the CPU's and the sizes are static. Else the op chooses it.
    if mode == "compiled" and not any(isinstance(x, torch.SymInt) for x in request):
        choice = _choose(named, request, mode)
        if choice.backend == "cpu":
            return choice
    mode = "observed" if mode == "compiled" else mode
    fields = [_constant(x, name in ("B", "T", "N")) for name, x in request._asdict().items()]
    backend, dtype, *order = _choose_in_trace(named, type(request), tuple(fields), mode)
    return Choice(named, type(request)(*fields), mode, backend, dtype, Order(*order))


def _constant(x: Any, may_be_dynamic: bool) -> Any:
    if isinstance(x, (bool, str, torch.device, torch.dtype)):
        return x
    return 0 if may_be_dynamic and not is_static(x) else index(x)  # A trace specialises on it.


@run_while_tracing
def _choose_in_trace(named: str, kind: type, fields: tuple, mode: Mode) -> tuple:
    choice = _choose(named, kind(*fields), mode)
    return choice.backend, choice.dtype, *choice.order


@lru_cache(maxsize=4_096)
def _choose(named: str, request: Request, mode: Mode) -> Choice:
    plans: list[Plan] = []
    if named != "reference" and mode != "onnx":
        plans = _automatic(request, mode) if named == "auto" else _insist_on(named, request, mode)
        if forced and forced["forward"] not in ([plan.name for plan in plans] or ["reference"]):
            raise _not_forced(forced["forward"], request)
    if not plans:
        dtype = at_least_float32(request.dtype)
        return Choice(named, request, mode, "reference", dtype, request.cheapest_order())
    default = next((plan for plan in plans if plan.name == forced.get("forward")), plans[0])
    backend, dtype = default.backend.name, default.compute_dtype(request)
    has_kernels = not all(plan.is_oracle for plan in plans)
    is_tuned = request.device.type == tuner.clock.device_type and has_kernels and not forced
    rounded = request.rounded() if is_tuned else None
    mode = "observed" if request.is_empty else mode  # Only the op takes a call without a result.
    return Choice(named, request, mode, backend, dtype, default.order(request), plans, rounded)


def covering(named: str, request: Request) -> list[Plan]:
    """The plans that can run the request, with the default first."""
    plans = [
        plan
        for plan in plans_for(request)
        if named == plan.backend.name
        or (named == "auto" and plan.backend.device_type == request.device.type)
        if not plan.unsupported(request) and not plan.backend.missing(request.device)
    ]
    return sorted(plans, key=lambda p: (p.can_be_default, p.priority(request)), reverse=True)


def _automatic(request: Request, mode: Mode) -> list[Plan]:
    """Warns if a size or a missing back end costs speed. What no kernel is for needs no word."""
    if mode in ("transformed", "scripted"):
        return []
    if (plans := covering("auto", request)) and plans[0].can_be_default:
        return plans
    # The reference computes in float32, which on a GPU would forgo the tensor cores.
    fallback = "torch" if plans and request.dtype.itemsize == 2 else "reference"
    reasons: dict[str, str] = {}
    for plan in plans_for(request):
        if plan.can_be_default and plan.backend.device_type == request.device.type:
            name, refusal = f'The "{plan.backend.name}" back end', plan.unsupported(request)
            if refusal is None:
                reasons[name] = f"{name} is missing. {plan.backend.missing(request.device)}"
            elif refusal.limit:
                reasons[refusal.limit] = f"{name} {refusal.reason}"
    if reasons and (subject := " ".join(reasons)) not in _warned:
        _warned.add(subject)
        warnings.warn(
            f"capsroute is using its slower {fallback} back end. {' '.join(reasons.values())} "
            f'Pass backend="{fallback}" to choose it without this warning.',
            stacklevel=2,
        )
    return plans if fallback == "torch" else []


def _insist_on(name: str, request: Request, mode: Mode) -> list[Plan]:
    backend, named, device = BACKENDS[name], f'backend="{name}"', request.device
    if not (plans := [plan for plan in plans_for(request) if plan.backend is backend]):
        raise ValueError(f'{named} has no kernel for {request.operator}. On a GPU, "triton" has.')
    if missing := backend.missing(device if backend.accepts(device) else None):
        raise RuntimeError(f"{named} is missing. {missing}")
    if not backend.accepts(device):
        raise ValueError(f"{named} takes tensors on {backend.device_type}, got {device}")
    refusals = [refusal for plan in plans if (refusal := plan.unsupported(request))]
    if len(refusals) == len(plans):
        raise refusals[0].error(f"{named} {refusals[0].reason}")
    if mode == "transformed":
        raise RuntimeError(
            f'{named} does not run under torch.func, forward-mode AD or DTensor; "reference" does'
        )
    return covering(name, request)


def choose_plan(
    choice: Choice, call: Call | None, direction: Direction, layout: str | None, with_second: bool
) -> tuple[Plan, str]:
    """The plan, and the layout of its tape. A given `layout` is that of a tape that is settled."""
    request = choice.request
    for plan in choice.plans:
        if (not forced or plan.name == forced[direction]) and plan.fits(request, layout):
            if choice.rounded is None:
                return plan, layout or plan.layout(request)
            tf32 = (
                request.dtype == torch.float32
                and torch.backends.cuda.matmul.fp32_precision == "tf32"
            )
            key = Key(choice.named, choice.rounded, direction != "inference", with_second, tf32)
            return tuner.choose(key, choice.plans, direction, layout, call)
    if forced:
        raise _not_forced(forced[direction], request)
    raise RuntimeError(
        f"This call of {request.operator} was traced for a kernel that is missing here. "
        "Compile or export it again on this machine."
    )


@run_while_tracing
def choose_layout(named: str, kind: type, fields: tuple, with_tape: bool, with_second: bool) -> str:
    """The tape of a traced call: the stored winner's for static sizes, or else the default's."""
    choice = choose(named, kind(*fields))
    if not with_tape and not forced:  # It is only for a gradient that is asked for after all.
        return choice.plans[0].layout(choice.request)
    return choose_plan(choice, None, "forward", None, with_second)[1]


def _not_forced(name: str, request: Request) -> RuntimeError:
    refusals = [plan.unsupported(request) for plan in plans_for(request) if plan.name == name]
    why = next((x.reason for x in refusals if x), f"cannot run this call of {request.operator}.")
    return RuntimeError(f'The forced plan "{name}" {why}')


@contextmanager
def force_plan(forward: str, backward: str | None = None) -> Iterator[None]:
    """For tests and benchmarks: a call takes these plans, unchecked and untimed, or raises.

    Only a call that names the reference is left to it.
    """
    before = dict(forced)
    forced.update(inference=forward, forward=forward, backward=backward or forward)
    _forget_choices()
    try:
        yield
    finally:
        forced.clear()
        forced.update(before)
        _forget_choices()


def _forget_choices() -> None:
    _choose.cache_clear()
    shortcuts.clear()


def forget() -> None:
    """Drops every choice made in this process, for tests that change the table."""
    global tuner
    tuner = Tuner(Clock())
    calls_by_plan()
    counts.clear()
    _warned.clear()
    _forget_choices()


def count(name: str) -> None:
    """For what runs outside an op."""
    if not torch.compiler.is_compiling():
        counts[name] += 1


def calls_by_plan() -> Counter[str]:
    """How many forward calls each plan has run in this process.

    A plan's name starts with its back end's: "cpu", "cuda.streamed", "reference". Replays of a
    CUDA graph are not counted, and neither is plain PyTorch inside a compiled graph.

    Example:
        >>> before = capsroute.calls_by_plan()
        >>> _ = capsroute.dynamic_routing(torch.randn(2, 9, 3, 8), backend="reference")
        >>> capsroute.calls_by_plan() - before
        Counter({'reference': 1})
    """
    return counts.copy()
