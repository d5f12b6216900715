"""The table of back ends and of their plans."""

from capsroute.backends.base import Backend, Plan
from capsroute.backends.cpu import CpuBackend
from capsroute.backends.cuda import CudaBackend
from capsroute.backends.plain import TorchBackend
from capsroute.backends.triton import TritonBackend

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (CpuBackend(), TritonBackend(), CudaBackend(), TorchBackend())
}


def plans_of(operator: str) -> list[Plan]:
    return [plan for b in BACKENDS.values() for plan in b.plans if plan.operator == operator]


def available_backends() -> list[str]:
    """The names that `backend=` can take in this process, besides "auto".

    Example:
        >>> "reference" in capsroute.available_backends()
        True
    """
    return ["reference", *(name for name, backend in BACKENDS.items() if not backend.missing())]
