"""The shapes that are measured. Their operations are counted for three iterations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FORWARD, WITH_BACKWARD, PREPARED = "forward", "with backward", "prepared"
ANSWER, STEPS = "prepare and 16 steps", 16
TRAINING, DECODING = (FORWARD, WITH_BACKWARD), (FORWARD, PREPARED)


class Shape(NamedTuple):
    """Of context-guided routing."""

    B: int
    T: int
    N: int
    D: int
    modes: tuple[str, ...]
    J: int = 1

    @property
    def rows(self) -> int:
        return self.B * self.T

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.B, self.T, self.J, self.D

    @property
    def operations(self) -> int:
        """In the cheaper order: with the weights applied to each s, or to each capsule."""
        B, T, N, D, _, J = self
        return 2 * B * J * D * min(8 * T * (D + N), 3 * T * D + 2 * N * D + 10 * T * N)

    @property
    def elements_moved(self) -> int:
        return self.B * ((1 + self.J) * self.T + self.N) * self.D

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """The operator's seven tensors. W_v is not zero, so the picture matters."""
        B, T, N, D, _, J = self
        torch.manual_seed(0)
        tensors = [torch.randn(B, T, D), torch.randn(B, N, D).relu()]
        tensors += [torch.randn(shape) / D**0.5 for shape in ((J, D, D), (D, D), (D, D))]
        tensors += [torch.randn(D) / 10, 1 + torch.randn(D) / 10]
        return [x.to(device, dtype) for x in tensors]


def vote_length(inputs: int, J: int) -> float:
    """It makes s about 1 long. Longer votes than these would let agreement magnify roundings."""
    return min(J / inputs**0.5, 3)


class Votes(NamedTuple):
    """Of routing by agreement."""

    B: int
    inputs_each: int
    J: int
    D: int
    modes: tuple[str, ...] = TRAINING

    @property
    def rows(self) -> int:
        return self.B

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.B, self.J, self.D

    @property
    def operations(self) -> int:
        """Three weighted sums and two agreements."""
        return 10 * self.B * self.inputs_each * self.J * self.D

    @property
    def elements_moved(self) -> int:
        return self.B * (self.inputs_each + 1) * self.J * self.D

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Votes of a size at which s is about 1 long, where squash is neither flat nor linear."""
        torch.manual_seed(0)
        votes = torch.randn(self[:4]) * vote_length(self.inputs_each, self.J) / self.D**0.5
        return [votes.to(device, dtype)]


class SamplesLast(Votes):
    """The samples' axis is the last in memory, as a convolution leaves its places."""

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        (votes,) = super().inputs(device, dtype)
        return [votes.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)]


class Layer(NamedTuple):
    """Of `DynamicRouting`: making the votes and routing them."""

    B: int
    inputs_each: int
    K: int
    J: int
    D: int
    weights: str  # for each "pair", for each "output", or "one" with logits for each sample
    modes: tuple[str, ...] = TRAINING

    @property
    def rows(self) -> int:
        return self.B

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.B, self.J, self.D

    @property
    def operations(self) -> int:
        """Three weighted sums and two agreements, in the cheaper order."""
        B, count, K, J, D = self[:5]
        return 2 * B * J * (count * D * (K + 5) if self.weights == "pair" else 5 * K * (count + D))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        matrices = {"pair": (self.inputs_each, self.J), "output": (self.J,), "one": (1,)}
        return *matrices[self.weights], self.D, self.K

    @property
    def elements_moved(self) -> int:
        return self.B * (self.inputs_each * self.K + self.J * self.D) + math.prod(self.weight_shape)

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """The capsules, weights that make s about 1 long, and any logits."""
        B, count, K, J, D = self[:5]
        torch.manual_seed(0)
        W = torch.randn(self.weight_shape) * vote_length(count, J) / (K * D) ** 0.5
        logits = [torch.randn(B, count, J)] * (self.weights == "one")
        return [x.to(device, dtype) for x in (torch.randn(B, count, K), W, *logits)]


class Conv(NamedTuple):
    """Of `ConvRouting` on square pictures, with K = D and a padded 5 x 5 kernel."""

    B: int
    side: int
    inputs_each: int
    J: int
    D: int
    modes: tuple[str, ...] = TRAINING

    @property
    def votes(self) -> SamplesLast:
        return SamplesLast(self.rows, *self[2:])

    @property
    def rows(self) -> int:
        return self.B * self.side**2

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.B, self.J, self.D, self.side, self.side

    @property
    def operations(self) -> int:
        return self.votes.operations * (1 + 5 * self.D)

    @property
    def elements_moved(self) -> int:
        return self.rows * (self.inputs_each + self.J) * self.D

    def inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        B, side, count, J, D, _ = self
        torch.manual_seed(0)
        W = torch.randn(J * D, D, 5, 5) * vote_length(count, J) / (5 * D)
        return [x.to(device, dtype) for x in (torch.randn(B, count, D, side, side), W)]


AnyShape = Shape | Votes | Layer | Conv
SHAPES: dict[str, Shape | Votes | Layer] = {
    "grid": Shape(232, 16, 196, 256, TRAINING),  # the paper's batch, over a ResNet grid
    "regions": Shape(232, 16, 10, 256, TRAINING),  # the same batch, over detected regions
    "beam": Shape(64, 5, 196, 256, DECODING),  # one decoding step
    "one": Shape(1, 5, 196, 256, DECODING),  # one step of one sentence
    "vqa": Shape(256, 1, 36, 512, TRAINING),  # one question vector for each picture
    "large": Shape(64, 128, 576, 512, TRAINING),  # ViT tokens and long text
    "video": Shape(8, 1, 6_272, 256, TRAINING),  # one question over 32 frames
    "base": Shape(32, 32, 197, 768, TRAINING),  # an adapter in a base-sized model, over ViT tokens
    "wide": Shape(16, 32, 257, 1_024, TRAINING),  # the same in a large model
    "capsnet": Votes(128, 1_152, 10, 16),  # CapsNet's last layer on MNIST
    "text": Votes(64, 200, 32, 32),  # a text classifier's
    "capsnet-layer": Layer(128, 1_152, 8, 10, 16, "pair"),
    "mind-layer": Layer(1_024, 50, 64, 4, 64, "output"),  # a recommender's interests
    "mind-one-matrix": Layer(1_024, 50, 64, 4, 64, "one"),  # the same, as MIND has it
    "text-layer": Layer(64, 200, 32, 32, 32, "output"),
    "grid-layer": Layer(128, 196, 256, 4, 256, "output"),  # a summary of a ResNet grid
}
CONVS = {
    "conv-narrow": Conv(16, 64, 4, 4, 4),
    "conv-segcaps": Conv(4, 64, 2, 4, 16),
    "conv-deep": Conv(16, 16, 8, 8, 32),
}
# The plans of a GPU are measured on those above.
ALL_SHAPES: dict[str, AnyShape] = {**SHAPES, **CONVS}
ALL_SHAPES |= {f"{name}-votes": shape.votes for name, shape in CONVS.items()}
DEFAULT_SHAPES = ["grid", "capsnet", "capsnet-layer", "mind-layer"]
