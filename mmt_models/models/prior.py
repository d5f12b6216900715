"""A leaning towards the words of the training sentences whose pictures look like this one."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from mmt_models.models.base import Batch, Features

AXES = 128
SHRINKAGE = 3  # As if each word had also been seen with this many average pictures.


def mean_item(features: Features, dtype: torch.dtype) -> Tensor:
    _, values, mask, _ = features
    if mask is None:
        return values.mean(1, dtype=dtype)
    total = values.where(mask[..., None], 0).sum(1, dtype=dtype)
    return total / mask.sum(1, keepdim=True).clamp(min=1)


class WordPrior(nn.Module):
    """docs/mmt/models.md has the equations. It changes nothing until it is fitted."""

    mean: Tensor
    axes: Tensor
    words: Tensor

    def __init__(self, width: int, vocabulary: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, min(width, AXES)))
        self.register_buffer("words", torch.zeros(vocabulary, min(width, AXES)))

    def fit(self, batches: Iterable[Batch]) -> None:
        """In one pass, over batches in which every sentence has a picture."""
        (width, kept), dtype = self.axes.shape, torch.float64
        moments = torch.zeros(width + 1, width + 1, dtype=dtype)
        sums = torch.zeros(len(self.words), width + 1, dtype=dtype)
        for batch in batches:  # A last channel of ones makes both tables count as well.
            x = pad(mean_item(batch.features["grid"], dtype), (0, 1), value=1)
            moments += x.T @ x
            for one, target, is_real in zip(x, batch.target, batch.target_mask, strict=True):
                sums[target[is_real].unique()] += one
        moments /= moments[-1, -1].clamp(min=1)
        mean, counts = moments[-1, :-1], sums[:, -1:]
        covariance = moments[:-1, :-1] - mean.outer(mean)
        variance = covariance.diagonal()
        scale = variance.rsqrt().where(variance > 1e-10 * mean.square(), 0)
        spread, axes = torch.linalg.eigh(covariance * scale.outer(scale))
        axes = (scale[:, None] * axes * spread.rsqrt().where(spread > 1e-4, 0))[:, -kept:]
        self.mean.copy_(mean)
        self.axes.copy_(axes)
        self.words.copy_((sums[:, :-1] - counts * mean) @ axes / (counts + SHRINKAGE))

    def forward(self, batch: Batch) -> Tensor:
        """What to add to each sentence's logits, [B, vocabulary]. It is 0 without a picture."""
        rows, values, mask, _ = features = batch.features["grid"]
        with torch.autocast(values.device.type, enabled=False):
            z = (mean_item(features, self.mean.dtype) - self.mean) @ self.axes
            z = normalize(z if mask is None else z * mask.any(1, keepdim=True))
            bias = self.weight * (z.shape[1] ** 0.5 * z @ self.words.T).asinh()
        return bias.new_zeros(len(batch.source), len(self.words)).index_copy(0, rows, bias)
