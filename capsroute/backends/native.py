"""Loading the compiled kernels, and laying a call out as csrc/problem.h describes."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsroute.backends.calls import DIFFERENTIABLE, Call


def load_library(name: str) -> Any:
    """Raises ImportError, whose text finishes the sentence "Its kernels ..."."""
    try:
        return importlib.import_module(f"capsroute._native.{name}")
    except ModuleNotFoundError:
        log = Path(__file__).parents[1] / "_native" / f"{name}.log"
        raise ImportError(
            f"failed to build (see {log})" if log.exists() else "were not built"
        ) from None
    except ImportError as error:
        raise ImportError(f"did not load ({error})") from None


class Problem:
    """A call with its widths padded to Dm and Du. It owns the copies that its addresses lead to.

    Every row that the kernels read starts at a multiple of `alignment` bytes.
    """

    def __init__(self, call: Call, Dm: int, Du: int, alignment: int = 1) -> None:
        B, T, N, J, _, features = call.sizes
        self.call, self.alignment = call, alignment
        self.out_shape = (B, T, J, Dm)
        self.shapes = [(B, T, Dm), (B, N, Du), (Du, Dm), (Du,), (J, Dm, Du), (Dm,), (J, Du, Du)]

        # The kernels follow the capsules' strides, so a slice or an expanded picture is not copied.
        U = call.capsules
        strides = U.stride()
        starts = U.data_ptr() | (strides[0] | strides[1]) * U.element_size()
        if features != Du or strides[2] != 1 or starts % alignment:
            U = self.lay_out(U, self.shapes[1])
            strides = U.stride()
        self.tensors = [
            self.lay_out(call.context, self.shapes[0]),
            U,
            *map(self.lay_out, call[2:DIFFERENTIABLE], self.shapes[2:]),
            None if call.mask is None else call.mask.contiguous(),
            None if call.statistics is None else call.statistics.contiguous(),
            None if call.keep is None else self.lay_out(call.keep, (call.iterations, B, T, J, Dm)),
        ]
        context, capsules, *others = map(address, self.tensors)
        self.sizes = (B, T, N, J, Dm, Du, features, call.iterations)
        self.arguments = (
            self.sizes,
            (
                call.softmax_over_outputs,
                call.alpha_power,
                call.beta_power,
                call.keep_scale,
                call.eps,
            ),
            (context, capsules, strides[0], strides[1], *others),
        )

    def lay_out(self, x: Any, shape: tuple[int, ...]) -> Tensor:
        """Dense and aligned, with zeros that bring it to `shape`."""
        if x.shape != shape:
            ends = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
            x = pad(x, sum(reversed(ends), ()))
        x = x.contiguous()
        return x.clone() if self.alignment > 1 and x.data_ptr() % self.alignment else x

    def crop_output(self, out: Tensor) -> Tensor:
        return crop(out, (*out.shape[:3], self.call.context.shape[2]))

    def crop_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """The capsules' may be the empty vector that stands for no gradient."""
        inputs: Any = self.call
        return [
            crop(gradient, x.shape) if gradient.dim() == x.dim() else gradient
            for gradient, x in zip(gradients, inputs, strict=False)
        ]


def crop(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape == shape:
        return x
    return x[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)


def address(x: Tensor | None) -> int:
    """0 for None, and for an empty tensor."""
    return 0 if x is None else x.data_ptr()
