"""The shapes that are measured, with J = 1 and three iterations."""

from typing import NamedTuple

import torch
from torch import Tensor

FORWARD, WITH_BACKWARD, PREPARED = "forward", "with backward", "prepared"
TRAINING, DECODING = (FORWARD, WITH_BACKWARD), (FORWARD, PREPARED)


class Shape(NamedTuple):
    B: int
    T: int
    N: int
    D: int
    modes: tuple[str, ...]

    def inputs(self, device: torch.device, dtype: torch.dtype, J: int = 1) -> list[Tensor]:
        """The operator's seven tensors. W_v is not zero, so the picture matters."""
        B, T, N, D, _ = self
        torch.manual_seed(0)
        tensors = [torch.randn(B, T, D), torch.randn(B, N, D).relu()]
        tensors += [torch.randn(shape) / D**0.5 for shape in ((J, D, D), (D, D), (D, D))]
        tensors += [torch.randn(D) / 10, 1 + torch.randn(D) / 10]
        return [x.to(device, dtype) for x in tensors]


SHAPES = {
    "grid": Shape(232, 16, 196, 256, TRAINING),  # the paper's batch, over a ResNet grid
    "regions": Shape(232, 16, 10, 256, TRAINING),  # the same batch, over detected regions
    "beam": Shape(64, 5, 196, 256, DECODING),  # one decoding step
    "one": Shape(1, 5, 196, 256, DECODING),  # one step of one sentence
    "vqa": Shape(256, 1, 36, 512, TRAINING),  # one question vector for each picture
    "large": Shape(64, 128, 576, 512, TRAINING),  # ViT tokens and long text
    "video": Shape(8, 1, 6_272, 256, TRAINING),  # one question over 32 frames
}
