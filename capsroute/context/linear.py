"""The linear layers of `ContextRouting`, which reset themselves rightly in any order."""

import torch
from torch import Tensor, nn

from capsroute.runtime.checks import parameter
from capsroute.runtime.products import linear
from capsroute.runtime.tensors import cast
from capsroute.runtime.tracing import is_autocasting, is_exporting, is_static

HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """A float32 residual stream is not rounded, even by 16-bit weights."""
        weight, bias = parameter(self, "weight"), parameter(self, "bias")
        dtype = torch.float32 if input.dtype.itemsize == 2 and _is_slow(input) else input.dtype
        if weight.dtype == input.dtype == dtype or is_autocasting(input):
            return linear(input, weight, bias)
        bias = None if bias is None else cast(bias, dtype)
        return cast(linear(cast(input, dtype), cast(weight, dtype), bias), input.dtype)


def _is_slow(x: Tensor) -> bool:
    """With AVX2 alone, PyTorch's 16-bit products of several rows take up to ten times as long."""
    is_here = x.is_cpu and HAS_ONLY_AVX2 and not is_exporting()
    return is_here and (not is_static(x.numel()) or x.numel() > 4 * x.shape[-1])


class XavierLinear(Linear):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)


class ZeroLinear(Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class MeanLinear(Linear):
    """Starts as the mean of the vectors that its input holds side by side."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        # Hugging Face patches `nn.init` to spare loaded weights, so only what it marks is filled.
        weight, width = self.weight, self.out_features
        nn.init.constant_(weight, torch.nan)
        ones = torch.ones_like(weight, dtype=torch.int32)  # as sharded as the weight
        is_diagonal = (ones.cumsum(1) - ones.cumsum(0)) % width == 0
        mean = is_diagonal.to(weight.dtype) / (self.in_features // width)
        weight.copy_(torch.where(weight.isnan(), mean, weight))


@torch.no_grad()
def zero_last_columns(weight: Tensor, count: int) -> None:
    """Of a weight that may be sharded, and unless Hugging Face has loaded it."""
    drawn = weight.clone()
    nn.init.constant_(weight, torch.nan)
    is_last = torch.ones_like(weight, dtype=torch.int32).cumsum(1) > weight.shape[1] - count
    weight.copy_(drawn.masked_fill(is_last & weight.isnan(), 0))
