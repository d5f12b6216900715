"""Loading the compiled kernels, and laying a call out as csrc/problem.h describes."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsroute.backends.calls import Call, UnfoldedCall

PADDING = 16  # The CPU library's own, which a trace needs even where the library is missing.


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


# A struct of csrc, by its members' names. A pointer is a tensor, an address or None.
Struct = dict[str, Any]


class Problem:
    """A call with its widths padded to Dm and Du, as `Sizes`, `Options` and `InputsOf`.

    Every row that the kernels read starts at a multiple of `alignment` bytes.
    """

    def __init__(self, call: Call | UnfoldedCall, Dm: int, Du: int, alignment: int = 1) -> None:
        B, T, N, J, width, features = call.sizes
        self.call, self.alignment = call, alignment
        self.is_padded, self.out_shape = width != Dm or features != Du, (B, T, J, Dm)
        self.sizes: Struct = {
            "B": B,
            "T": T,
            "N": N,
            "J": J,
            "Dm": Dm,
            "Du": Du,
            "features": features,
            "iterations": call.iterations,
        }
        self.options: Struct = {
            "softmax_over_outputs": call.softmax_over_outputs,
            "alpha_power": call.alpha_power,
            "beta_power": call.beta_power,
            "keep_scale": call.keep_scale,
            "eps": call.eps,
        }

        # The kernels follow the capsules' strides, so a slice or an expanded picture is not copied.
        U, lay_out = call.capsules, self.lay_out
        strides = U.stride()
        starts = U.data_ptr() | (strides[0] | strides[1]) * U.element_size()
        if features != Du or strides[2] != 1 or starts % alignment:
            U = lay_out(U, (B, N, Du))
            strides = U.stride()
        mask, statistics, keep = call.mask, call.statistics, call.keep
        self.inputs: Struct = {
            "context": lay_out(call.context, (B, T, Dm)),
            "capsules": U,
            "sample_stride": strides[0],
            "capsule_stride": strides[1],
            "query_weight": lay_out(call.query_weight, (Du, Dm)),
            "query_bias": lay_out(call.query_bias, (Du,)),
            "gate_bias": lay_out(call.gate_bias, (Dm,)),
            "mask": None if mask is None else mask.contiguous(),
            "statistics": None if statistics is None else statistics.contiguous(),
            "keep": None if keep is None else lay_out(keep, (call.iterations, B, T, J, Dm)),
        }
        if isinstance(call, Call):
            self.inputs["gate_weight"] = lay_out(call.gate_weight, (J, Dm, Du))
            self.inputs["gram_weight"] = lay_out(call.gram_weight, (J, Du, Du))

    def lay_out(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Dense and aligned, with zeros that bring it to `shape`."""
        if self.is_padded:
            x = padded(x, shape)
        x = x.contiguous()
        return x.clone() if x.data_ptr() % self.alignment else x

    def crop_output(self, out: Tensor) -> Tensor:
        return crop(out, self.call.out_shape) if self.is_padded else out

    def crop_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """The capsules' may be the empty vector that stands for no gradient."""
        if not self.is_padded:
            return gradients
        inputs: Any = self.call
        return [
            crop(gradient, x.shape) if gradient.dim() == x.dim() else gradient
            for gradient, x in zip(gradients, inputs, strict=False)
        ]


def padded(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    ends = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
    return x if x.shape == shape else pad(x, sum(reversed(ends), ()))


def crop(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape == shape:
        return x
    return x[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
