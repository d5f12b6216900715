"""`ConvRouting`: a convolution makes the votes, and each of its places is routed on its own."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from capsroute.agreement.call import Call
from capsroute.agreement.functional import Similarity, route
from capsroute.agreement.module import RoutingLayer
from capsroute.runtime import checks, fx, tracing
from capsroute.runtime.checks import BackendName, SoftmaxOver
from capsroute.runtime.tensors import ceil_div, needs_gradient

# The votes that are made at once. A CPU's stay in its cache, and a GPU's must keep it busy.
SLAB_ON_CPU, SLAB_ELSEWHERE = 1 << 21, 1 << 25
PLAIN = functional.conv1d, functional.conv2d, functional.conv3d
TRANSPOSED = functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d

EachAxis = int | Sequence[int]


class ConvRouting(RoutingLayer):
    """Convolutional capsules, as in SegCaps: [B, I, K, *places] to [B, J, D, *new places].

    One convolution from K to J D channels, which the I input types share, makes the votes.

    Args:
        input_dim: K, the width of an input capsule.
        output_dim: D, the width of an output capsule.
        num_outputs: J, the number of output types.
        kernel_size: a size for each of one to three axes of places. An integer stands for two.
        stride: as in `nn.Conv2d`; an integer for all axes, or one for each.
        padding: likewise.
        dilation: likewise.
        transposed: True makes the convolution a transposed one, which upsamples.
        bias: True adds a parameter `bias`, [J, D], which starts at 0.

    The other arguments are those of `dynamic_routing`.

    Example:
        >>> layer = capsroute.ConvRouting(8, 16, num_outputs=4, kernel_size=5, stride=2, padding=2)
        >>> layer(torch.randn(1, 2, 8, 64, 64)).shape
        torch.Size([1, 4, 16, 32, 32])
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        num_outputs: int,
        kernel_size: EachAxis,
        *,
        stride: EachAxis = 1,
        padding: EachAxis = 0,
        dilation: EachAxis = 1,
        transposed: bool = False,
        iterations: int = 3,
        softmax_over: SoftmaxOver = "outputs",
        detach: bool = False,
        squash_output: bool = True,
        squash_constant: float = 1.0,
        bias: bool = False,
        accumulate: bool = True,
        similarity: Similarity = "dot",
        backend: BackendName = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("input_dim", input_dim)
        checks.check_count("output_dim", output_dim)
        checks.check_count("num_outputs", num_outputs)
        checks.check_flag("transposed", transposed)
        axes = len(kernel_size) if isinstance(kernel_size, (tuple, list)) else 2
        if not 1 <= axes <= 3:
            raise ValueError(f"kernel_size must have one to three axes, got {kernel_size}")
        self.kernel_size = _for_each_axis("kernel_size", kernel_size, axes)
        self.stride = _for_each_axis("stride", stride, axes)
        self.padding = _for_each_axis("padding", padding, axes, least=0)
        self.dilation = _for_each_axis("dilation", dilation, axes)
        self.input_dim, self.output_dim, self.num_outputs = input_dim, output_dim, num_outputs
        self.transposed, self.backend = transposed, backend
        self.iterations, self.softmax_over, self.detach = iterations, softmax_over, detach
        self.squash_output, self.squash_constant = squash_output, squash_constant
        self.accumulate, self.similarity = accumulate, similarity

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        channels = (num_outputs * output_dim, input_dim)[:: -1 if transposed else 1]
        self.vote_weight = nn.Parameter(torch.empty(*channels, *self.kernel_size, **factory))
        self._add_bias(bias, num_outputs, output_dim, factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A Xavier matrix for each output, spread over the places that add up to one vote.
        places = math.prod(self.kernel_size) / (math.prod(self.stride) if self.transposed else 1)
        spread = (2 / (self.input_dim + self.output_dim) / max(places, 1)) ** 0.5
        nn.init.normal_(self.vote_weight, std=spread)
        if isinstance(self.bias, Tensor):
            nn.init.zeros_(self.bias)

    def forward(self, capsules: Tensor) -> Tensor:
        """Where the capsules have their K channels last in memory, the result has its D there."""
        if isinstance(capsules, Proxy):
            return fx.record(self, capsules)
        W = self.vote_weight
        with tracing.quiet_jit():
            axes, dtype = len(self.kernel_size), checks.result_dtype("vote_weight", W)
            names = "B I input_dim " + " ".join(("depth", "height", "width")[-axes:])
            sizes = None, None, self.input_dim, *[None] * axes
            checks.check_shape("capsules", capsules, names, *sizes)
            checks.check_like("capsules", capsules, "the module's weights", W.device, dtype)
            places = self._places(capsules.shape[3:])
            if tracing.is_traced():
                return self._route(self._votes(capsules, False), dtype, False)
        is_last = capsules.stride(2) == 1 and not capsules.is_contiguous()
        (B, count), J, D = capsules.shape[:2], self.num_outputs, self.output_dim
        slab = SLAB_ON_CPU if capsules.is_cpu else SLAB_ELSEWHERE
        rows = max(1, slab // max(1, count * J * D * math.prod(places[1:])))
        if B * places[0] <= rows:
            return self._route(self._votes(capsules, is_last), dtype, is_last)

        pictures = capsules.split(ceil_div(B, ceil_div(B, max(1, rows // places[0]))))
        leaves = capsules, W, self.bias
        learns = needs_gradient(*leaves)
        if learns or tracing.mode_of(leaves) != "eager":
            # Each slab's votes are kept for backward, but their gradient is not.
            parts = [self._route(self._votes(x, is_last), dtype, is_last) for x in pictures]
            axis = -1 if is_last else 2
            return torch.cat([part.movedim(2, axis) for part in parts]).movedim(axis, 2)
        shape = (B, J, *places, D) if is_last else (B, J, D, *places)
        out = capsules.new_empty(shape, dtype=dtype).movedim(-1 if is_last else 2, 2)
        for x, result in zip(pictures, out.split(len(pictures[0])), strict=True):
            for first, votes in self._slabs(x, is_last, places[0], rows):
                result[:, :, :, first : first + rows] = self._route(votes, dtype, is_last)
        return out

    def extra_repr(self) -> str:
        return self._describe("kernel_size", "stride", "padding", "dilation", "transposed")

    def _places(self, given: Sequence[int]) -> list[int]:
        places = []
        for axis, size in enumerate(given):
            reach, stride, padding = self._reach(axis), self.stride[axis], self.padding[axis]
            if size == 0:
                raise ValueError(f"capsules must have places on every axis, got {list(given)}")
            if self.transposed:
                places.append((size - 1) * stride + reach - 2 * padding)
            else:
                places.append((size + 2 * padding - reach) // stride + 1)
            if places[-1] < 1:
                cause = "padding leaves no place of" if self.transposed else "kernel_size exceeds"
                raise ValueError(
                    f"{cause} the capsules' places {list(given)}, with kernel_size="
                    f"{self.kernel_size}, dilation={self.dilation} and padding={self.padding}"
                )
        return places

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel_size[axis] - 1) + 1

    def _votes(self, capsules: Tensor, is_last: bool, first_padding: int | None = None) -> Tensor:
        """[B, I, J D, *places]"""
        padding = self.padding if first_padding is None else (first_padding, *self.padding[1:])
        convolve: Any = (TRANSPOSED if self.transposed else PLAIN)[len(padding) - 1]
        axis, W = -1 if is_last else 1, self.vote_weight
        x = capsules.movedim(2, -1 if is_last else 2).flatten(0, 1).contiguous().movedim(axis, 1)
        votes = convolve(x, W, stride=self.stride, padding=padding, dilation=self.dilation)
        return votes.view(*capsules.shape[:2], *votes.shape[1:])

    def _slabs(
        self, capsules: Tensor, is_last: bool, total: int, rows: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Each slab's first row and its votes. The rows are those of the first axis of places."""
        if rows >= total:
            yield 0, self._votes(capsules, is_last)
            return
        reach, stride, padding = self._reach(0), self.stride[0], self.padding[0]
        for first in range(0, total, rows):
            count = min(rows, total - first)
            if self.transposed:  # Input row i reaches the rows from i stride - padding on.
                begin = max(0, (first + padding - reach + 1) // stride)
                end = ceil_div(first + count - 1 + padding, stride) + 1
                votes = self._votes(capsules[:, :, :, begin:end], is_last, 0)
                yield first, votes.narrow(3, first + padding - begin * stride, count)
            else:
                begin, size = first * stride - padding, (count - 1) * stride + reach
                x, before = capsules[:, :, :, max(begin, 0) : max(begin + size, 0)], max(-begin, 0)
                ends = min(before, size), max(size - before - x.shape[3], 0)
                x = functional.pad(x, (0, 0) * (x.dim() - 4) + ends)
                yield first, self._votes(x, is_last, 0)

    def _route(self, votes: Tensor, dtype: torch.dtype, is_last: bool) -> Tensor:
        (B, count, _, *places), J, D = votes.shape, self.num_outputs, self.output_dim
        votes = votes.reshape(B, count, J, D, math.prod(places))
        votes = votes.movedim(4, 2) if is_last else votes
        bias = checks.parameter(self, "bias")
        call = Call(votes, None, None, None, bias, None, None, *self._options(), is_last)
        out: Any = route(call, self.backend, dtype, False)
        return (out.transpose(2, 3) if is_last else out).view(B, J, D, *places)


def _for_each_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
    if len(sizes) != axes:
        raise ValueError(f"{name} must have {axes} axes, as kernel_size has, got {value}")
    for size in sizes:
        checks.check_count(name, size, least)
    return tuple(map(int, sizes))
