"""What the GPU back ends share: which cards they take, and the check of their own results."""

from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor

import torch

from capsroute import reference
from capsroute.backends.base import AgreementCall, Backend, Call
from capsroute.definition import procedure_1
from capsroute.options import AgreementOptions, Options
from capsroute.prepare import FoldedWeights, capsule_statistics

OLDEST_CAPABILITY = (8, 0)
SELF_CHECK_TOLERANCE = 0.05  # Several times bfloat16's error; a wrong kernel is off by about 1.


class GpuBackend(Backend):
    device_type = "cuda"
    # The compute capabilities on which all of `make gpu-check` has passed.
    proven_on: tuple[tuple[int, int], ...] = ()

    def __init__(self) -> None:
        self._missing: dict[int, str | None] = {}
        self._doubts: dict[tuple[torch.device, torch.dtype, bool], str | None] = {}

    @abstractmethod
    def missing_kernels(self, index: int) -> str | None:
        """Why the kernels cannot be had for a card that is new enough."""

    def missing(self, device: torch.device | None = None) -> str | None:
        index = None if device is None else device.index
        if index is None or index not in self._missing:
            if not torch.cuda.is_available() or torch.version.hip:
                return "PyTorch finds no NVIDIA GPU."
            index = torch.cuda.current_device() if index is None else index
            major, minor = torch.cuda.get_device_capability(index)
            self._missing[index] = (
                f"It needs a card of sm_80 or newer, and this one is sm_{major}{minor}."
                if (major, minor) < OLDEST_CAPABILITY
                else self.missing_kernels(index)
            )
        return self._missing[index]

    def describe(self) -> str:
        major, minor = torch.cuda.get_device_capability()
        return f"{torch.cuda.get_device_name()}, sm_{major}{minor}"

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def is_unchecked(
        self, device: torch.device, dtype: torch.dtype, by_agreement: bool = False
    ) -> bool:
        if (device, dtype, by_agreement) in self._doubts or device.type != "cuda":
            return False
        return not self._is_proven(device) and torch.cuda.is_current_stream_capturing()

    def doubt(
        self, device: torch.device, dtype: torch.dtype, by_agreement: bool = False
    ) -> str | None:
        case = device, dtype, by_agreement
        if case not in self._doubts:
            if device.type != "cuda" or self.is_unchecked(*case):
                return None
            self._doubts[case] = None if self._is_proven(device) else self_check(self, *case)
        return self._doubts[case]

    def _is_proven(self, device: torch.device) -> bool:
        return torch.cuda.get_device_capability(device) in self.proven_on


def self_check(
    backend: Backend, device: torch.device, dtype: torch.dtype, by_agreement: bool = False
) -> str | None:
    """Compares a small call with the reference. Returns what went wrong, if anything did."""
    check = _agreement_error if by_agreement else _context_error
    # A thread of its own is free of the caller's autocast, no_grad and tracing modes.
    with ThreadPoolExecutor(max_workers=1) as thread:
        try:
            error = thread.submit(check, backend, device, dtype).result()
        except Exception as failure:  # Whatever a compiler or a driver may raise.
            return f"It failed its self-check on {device} in {dtype}: {failure!r:.300}."
    if error <= SELF_CHECK_TOLERANCE:
        return None
    return f"It failed its self-check on {device} in {dtype}, with a relative error of {error:.2g}."


def _context_error(backend: Backend, device: torch.device, dtype: torch.dtype) -> float:
    B, T, N, J, D = 2, 5, 70, 2, 64
    generator, options = torch.Generator().manual_seed(0), Options(scale="sqrt")

    def draw(*shape: int, size: float = 1) -> torch.Tensor:
        return (torch.randn(shape, generator=generator, dtype=torch.float32) * size).to(dtype)

    size, d_out, mask = D**-0.5, draw(B, T, J, D), draw(B, N) < 0.5
    inputs = [draw(B, T, D), draw(B, N, D), draw(D, D, size=size), draw(D)]
    inputs += [draw(J, D, D, size=size), 1 + draw(D, size=0.1), draw(J, D, D, size=size)]

    context, U, *weights = leaves = [x.double().requires_grad_() for x in inputs]
    U = U * mask[..., None]
    statistics = capsule_statistics(U, options.eps)
    out = reference.route(context, U, FoldedWeights(*weights), mask, statistics, None, options)
    wanted = [out.detach(), *torch.autograd.grad(out, leaves, d_out.double())]

    tensors = [x.to(device) for x in (*inputs, mask)]
    call = Call._make([*tensors, None, None, *options.for_kernels()])
    tape = backend.new_tape(call)
    found = [backend.forward(call, tape), *backend.backward(call, tape, d_out.to(device), True)]
    return _largest_error(found, wanted)


def _agreement_error(backend: Backend, device: torch.device, dtype: torch.dtype) -> float:
    assert backend.agreement
    generator, options = torch.Generator().manual_seed(0), AgreementOptions()
    votes, logits, d_out, draws = (
        torch.randn(shape, generator=generator, dtype=torch.float32)
        for shape in ((2, 70, 10, 16), (70, 10), (2, 10, 16), (2, 70))
    )
    votes, d_out, mask = (votes / 4).to(dtype), d_out.to(dtype), draws < 0.5
    leaves = [x.double().requires_grad_() for x in (votes, logits)]
    out = procedure_1(leaves[0], leaves[1], mask, options)
    wanted = [out.detach(), *torch.autograd.grad(out, leaves, d_out.double())]

    call = AgreementCall(
        votes.to(device), logits.to(device), mask.to(device), *options.for_kernels()
    )
    kernels, tape = backend.agreement, backend.agreement.new_tape(call)
    found = [kernels.forward(call, tape), *kernels.backward(call, tape, d_out.to(device), True)]
    return _largest_error(found, wanted)


def _largest_error(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)]
    return torch.stack(errors).max().item()
