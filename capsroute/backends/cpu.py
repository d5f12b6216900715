"""The C++ kernels of csrc/cpu. This file lays their tensors out and passes the addresses."""

import importlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsroute.backends.base import DIFFERENTIABLE, Backend, Call

PADDING = 16  # kPadding in csrc/problem.h
HUGE_PAGE_BYTES = 2 << 20
ISA_VARIABLE = "CAPSROUTE_CPU_ISA"
WIDTH_AXES = (1, 1, 2, 1, 2, 1, 2)  # How many last axes of each differentiable input are widths.


class CpuBackend(Backend):
    name = device_type = "cpu"

    @cached_property
    def library(self) -> Any:
        return importlib.import_module("capsroute._native.cpu")

    @cached_property
    def kernels(self) -> Any:
        """The fastest instruction set that the processor has, or the one that the user names."""
        sets = {kernels.name: kernels for kernels in self.library.instruction_sets()}
        name = os.environ.get(ISA_VARIABLE) or next(iter(sets))
        if name not in sets:
            raise LookupError(
                f"{ISA_VARIABLE} is {name!r}, and this processor runs {', '.join(sets)}. "
                "Unset it, or name one of those."
            )
        return sets[name]

    @cached_property
    def _failure(self) -> str | None:
        try:
            self.kernels  # noqa: B018
        except LookupError as error:
            return str(error)
        except ImportError as error:
            log = Path(__file__).parents[1] / "_native" / "cpu.log"
            cause = f"failed to build (see {log})" if log.exists() else f"did not load ({error})"
            return f"Its kernels {cause}. Install GCC or Clang, then install capsroute again."
        return None

    def missing(self, device: torch.device | None = None) -> str | None:
        return self._failure

    def describe(self) -> str:
        return f"{self.kernels.name}, {torch.get_num_threads()} threads"

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_tape(self, call: Call) -> list[Tensor]:
        """The members of `Tape` in csrc/problem.h."""
        B, T, N, J, Dm, Du = call.sizes
        steps, probes = call.iterations, 2 * call.iterations - 1
        row_sizes = probes * padded(Du), probes * padded(N), steps * padded(Du), steps * padded(Dm)
        return [call.context.new_empty(B * T * J * size) for size in (*row_sizes, steps)]

    def forward(self, call: Call, tape: list[Tensor]) -> Tensor:
        B, T, _, J, Dm, _ = call.sizes
        problem = Problem(call, tape)
        out = call.context.new_empty(B, T, J, padded(Dm))
        size = self.kernels.forward_workspace(problem.sizes, problem.threads)
        workspace = out.new_empty(size, dtype=torch.uint8)
        self._prefer_huge_pages(out, workspace, *tape)
        self.kernels.forward(*problem.arguments, out.data_ptr(), workspace.data_ptr())
        return crop(out, (B, T, J, Dm))

    def backward(
        self, call: Call, tape: list[Tensor], d_out: Tensor, with_capsules: bool
    ) -> list[Tensor]:
        problem = Problem(call, tape)
        d_out = lay_out(d_out, 1)
        shapes = [x.shape for x in problem.inputs]
        true_shapes = [x.shape for x in call[:DIFFERENTIABLE]]  # type: ignore[union-attr]
        if not with_capsules:
            shapes[1] = true_shapes[1] = torch.Size([0])
        gradients = [d_out.new_empty(shape) for shape in shapes]
        size = self.kernels.backward_workspace(problem.sizes, problem.threads)
        workspace = d_out.new_empty(size, dtype=torch.uint8)
        self._prefer_huge_pages(workspace, *gradients)
        addresses = [address(gradient) for gradient in gradients]
        self.kernels.backward(*problem.arguments, d_out.data_ptr(), addresses, workspace.data_ptr())
        return [crop(x, shape) for x, shape in zip(gradients, true_shapes, strict=True)]

    def _prefer_huge_pages(self, *fresh: Tensor) -> None:
        for tensor in fresh:
            if tensor.nbytes > HUGE_PAGE_BYTES:
                self.library.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


class Problem:
    """`Problem` of csrc/problem.h. It owns the copies that its addresses point into."""

    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        B, T, N, J, Dm, Du = call.sizes
        # The kernels follow the capsules' strides, so a slice or an expanded picture is not copied.
        in_place = call.capsules.stride(2) == 1 and Du % PADDING == 0
        self.inputs = [
            x if i == 1 and in_place else lay_out(x, axes)
            for i, (x, axes) in enumerate(zip(call, WIDTH_AXES, strict=False))  # type: ignore[arg-type]
        ]
        keep = None if call.keep is None else lay_out(call.keep, 1)
        self.extras = [x if x is None else x.contiguous() for x in (call.mask, call.statistics, keep)]
        self.tape = [part.contiguous() for part in tape] or [None] * 5

        self.sizes = (B, T, N, J, padded(Dm), padded(Du), Du, call.iterations)
        self.threads = torch.get_num_threads()
        context, capsules, *others = map(address, self.inputs + self.extras)
        self.arguments = (
            self.sizes,
            (call.softmax_over_outputs, call.alpha_power, call.beta_power, call.keep_scale, call.eps),
            (context, capsules, *self.inputs[1].stride()[:2], *others),
            [address(part) for part in self.tape],
            self.threads,
        )


def padded(size: int) -> int:
    return (size + PADDING - 1) // PADDING * PADDING


def lay_out(x: Tensor, width_axes: int) -> Tensor:
    """Dense, with zeros that bring its last axes to a multiple of the padding."""
    columns = -x.shape[-1] % PADDING
    rows = -x.shape[-2] % PADDING if width_axes == 2 else 0
    if rows or columns:
        x = pad(x, (0, columns, 0, rows)[: 2 * width_axes])
    return x.contiguous()


def crop(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape == shape:
        return x
    return x[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)


def address(x: Tensor | None) -> int:
    return 0 if x is None or x.numel() == 0 else x.data_ptr()
