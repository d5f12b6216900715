"""The table of back ends, and the rule for "auto"."""

import warnings
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from capsroute.backends.base import Backend
from capsroute.backends.cpu import CpuBackend
from capsroute.backends.cuda import CudaBackend
from capsroute.backends.triton import TritonBackend

FUSED: dict[str, Backend] = {b.name: b for b in (CpuBackend(), TritonBackend(), CudaBackend())}

MAX_WIDTH, MAX_OUTPUTS, MAX_ITERATIONS = 512, 8, 8
MAX_AGREEMENT_OUTPUTS = 64
# Each of cuda's tiles reads all the weights and all of a picture's capsules, in every iteration.
# Past these sizes Triton is faster: it shares both out among its programs.
CUDA_FIRST_WIDTH, CUDA_FIRST_CAPSULES = 256, 1_024

_warned: set[str] = set()


class Request(NamedTuple):
    """All that decides the back end."""

    device: torch.device
    dtype: torch.dtype
    width: int
    outputs: int
    iterations: int
    softmax_over: str
    is_transformed: bool
    by_agreement: bool = False
    has_many_capsules: bool = False


def available_backends() -> list[str]:
    """The names that `backend=` can take in this process, besides "auto"."""
    return ["reference", *(name for name, backend in FUSED.items() if not backend.missing())]


def under_transform() -> bool:
    """In torch.func or forward-mode AD, where a custom operator fails or drops the tangent."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def are_many(capsules: int) -> bool:
    """Never while tracing, so that the trace suits any N."""
    return not torch.compiler.is_compiling() and capsules > CUDA_FIRST_CAPSULES


def choose(name: str, *fields: Any) -> str:
    """The back end for a `Request`. A named one is returned or raises."""
    if name == "reference":
        return name
    request = Request(*fields)
    return _fastest(request) if name == "auto" else _insist_on(FUSED[name], request)


# torch.compile runs `choose` once while tracing, warning and all. This is the mark that
# torch.compiler.assume_constant_result sets; calling that would import Dynamo, which takes seconds.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fastest(request: Request) -> str:
    device, dtype = request.device, request.dtype
    candidates = [
        backend
        for backend in FUSED.values()
        if backend.device_type == device.type and not _objection(backend, request)
        if backend.agreement or not request.by_agreement
    ]
    if candidates and (excess := _excess(request)):
        _warn_once(excess[0], "reference", excess[1])
        return "reference"
    if request.width <= CUDA_FIRST_WIDTH and not request.has_many_capsules:
        candidates.reverse()

    chosen, absences, doubts = "reference", [], []
    for backend in candidates:
        if missing := backend.missing(device):
            absences.append(f'The "{backend.name}" back end is missing. {missing}')
        elif backend.is_unchecked(device, dtype, request.by_agreement):
            absences.append(
                f'The "{backend.name}" back end cannot check itself during graph capture. '
                "Make one call before capturing."
            )
        elif doubt := backend.doubt(device, dtype, request.by_agreement):
            doubts.append(f'The "{backend.name}" back end is not used. {doubt}')
        else:
            chosen, absences = backend.name, []
            break
    if reason := " ".join(doubts + absences):
        _warn_once(reason, chosen, reason)
    return chosen


def _insist_on(backend: Backend, request: Request) -> str:
    named, device = f'backend="{backend.name}"', request.device
    if request.by_agreement and not backend.agreement:
        raise ValueError(f'{named} has no kernel for routing by agreement. On a GPU, "triton" has.')
    if missing := backend.missing(device if backend.accepts(device) else None):
        raise RuntimeError(f"{named} is missing. {missing}")
    if not backend.accepts(device):
        raise ValueError(f"{named} takes tensors on {backend.device_type}, got {device}")
    if objection := _objection(backend, request):
        raise objection[0](f"{named} {objection[1]}")
    if excess := _excess(request):
        raise ValueError(f"{named} does not cover this call. {excess[1]}")
    if doubt := backend.doubt(device, request.dtype, request.by_agreement):
        raise RuntimeError(f"{named} cannot be used. {doubt}")
    return backend.name


def _objection(backend: Backend, request: Request) -> tuple[type[Exception], str] | None:
    """What this back end leaves to another by design."""
    if request.dtype not in backend.dtypes:
        return TypeError, f"takes {', '.join(map(str, backend.dtypes))}, got {request.dtype}"
    if request.softmax_over == "outputs" and request.outputs > 1 and not backend.couples_outputs:
        return ValueError, 'takes softmax_over="outputs" with J = 1 only; "triton" takes any J'
    if request.is_transformed:
        return RuntimeError, 'does not run under torch.func or forward-mode AD; "reference" does'
    return None


def _excess(request: Request) -> tuple[str, str] | None:
    """Which size is beyond all the fused kernels, and what to say of it."""
    if request.by_agreement and (
        request.width > MAX_WIDTH or request.outputs > MAX_AGREEMENT_OUTPUTS
    ):
        return "votes", (
            f"The fused kernels take votes with J up to {MAX_AGREEMENT_OUTPUTS} and D up to "
            f"{MAX_WIDTH}, got {request.outputs} and {request.width}. Use smaller ones."
        )
    if request.width > MAX_WIDTH:
        return "width", (
            f"The fused kernels take a context and capsules up to {MAX_WIDTH} wide, got "
            f"{request.width}. Project them first, as ContextRouting(..., route_dim=256) does."
        )
    if request.outputs > MAX_OUTPUTS and not request.by_agreement:
        return "outputs", (
            f"The fused kernels take up to {MAX_OUTPUTS} output capsules (vote_weight's J, or "
            f"num_outputs), got {request.outputs}. Use fewer."
        )
    if request.iterations > MAX_ITERATIONS:
        return "iterations", (
            f"The fused kernels take up to {MAX_ITERATIONS} iterations, got {request.iterations}. "
            "Use fewer."
        )
    return None


def _warn_once(subject: str, chosen: str, reason: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        which = "slower reference" if chosen == "reference" else chosen
        warnings.warn(
            f"capsroute is using its {which} back end. {reason} "
            f'Pass backend="{chosen}" to choose it without this warning.',
            stacklevel=2,
        )
