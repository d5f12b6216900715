"""The table of back ends, and the rule for "auto"."""

import warnings

import torch
from torch.autograd import forward_ad

from capsroute.backends.base import Backend
from capsroute.backends.cpu import CpuBackend
from capsroute.backends.triton import TritonBackend

FUSED: dict[str, Backend] = {backend.name: backend for backend in (CpuBackend(), TritonBackend())}
NO_CUDA = 'This version has no CUDA C++ kernels. Use "triton" on a GPU.'

MAX_WIDTH, MAX_OUTPUTS, MAX_ITERATIONS = 512, 8, 8

_warned: set[str] = set()


def available_backends() -> list[str]:
    """The names that `backend=` can take in this process, besides "auto"."""
    return ["reference", *(name for name, backend in FUSED.items() if not backend.missing())]


def choose(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    outputs: int,
    iterations: int,
    is_transformed: bool,
) -> str:
    """The back end for a call. B, T and N play no part, so a traced call suits any of them."""
    if requested == "reference":
        return requested
    if requested == "cuda":
        raise RuntimeError(f'backend="cuda" is missing. {NO_CUDA}')
    excess = _excess(width, outputs, iterations)
    if requested != "auto":
        _insist_on(FUSED[requested], device, dtype, excess)
        if is_transformed:
            raise RuntimeError(
                f'backend="{requested}" does not run under torch.func or forward-mode '
                'differentiation; "reference" does'
            )
        return requested

    native = next((b for b in FUSED.values() if b.device_type == device.type), None)
    if native is None or dtype == torch.float64 or is_transformed:
        return "reference"
    if missing := native.missing(device):
        _warn_once(native.name, f'The "{native.name}" back end is missing. {missing}')
    elif excess:
        _warn_once(*excess)
    else:
        return native.name
    return "reference"


# torch.compile runs `choose` once while tracing, warning and all. This is the mark that
# torch.compiler.assume_constant_result sets; calling that would import Dynamo, which takes seconds.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def under_transform() -> bool:
    """In torch.func or forward-mode AD, where a custom operator fails or drops the tangent."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _excess(width: int, outputs: int, iterations: int) -> tuple[str, str] | None:
    """Which size is beyond the fused kernels, and what to say of it."""
    if width > MAX_WIDTH:
        return "width", (
            f"The fused kernels take a context and capsules up to {MAX_WIDTH} wide, got {width}. "
            f"Project them first, as ContextRouting(..., route_dim={MAX_WIDTH}) does."
        )
    if outputs > MAX_OUTPUTS:
        return "outputs", (
            f"The fused kernels take up to {MAX_OUTPUTS} output capsules (vote_weight's J, or "
            f"num_outputs), got {outputs}. Use fewer."
        )
    if iterations > MAX_ITERATIONS:
        return "iterations", (
            f"The fused kernels take up to {MAX_ITERATIONS} iterations, got {iterations}. Use fewer."
        )
    return None


def _insist_on(
    backend: Backend, device: torch.device, dtype: torch.dtype, excess: tuple[str, str] | None
) -> None:
    named = f'backend="{backend.name}"'
    if missing := backend.missing(device if backend.accepts(device) else None):
        raise RuntimeError(f"{named} is missing. {missing}")
    if not backend.accepts(device):
        raise ValueError(f"{named} takes tensors on {backend.device_type}, got {device}")
    if dtype == torch.float64:
        raise TypeError(f'{named} takes float32, float16 or bfloat16, got {dtype}; "reference" does')
    if excess:
        raise ValueError(f"{named} does not cover this call. {excess[1]}")


def _warn_once(subject: str, reason: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(
            f"capsroute is using its slower reference back end. {reason} "
            'Pass backend="reference" to choose it without this warning.',
            stacklevel=2,
        )
