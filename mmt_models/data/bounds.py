"""Makes a strange picture harmless before any model reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

import torch

from mmt_models.data.store import Features

MARGIN = 1.25  # New pictures of the same kind reach a little past those of training.


def sizes_of(features: Features) -> list[float | None]:
    """The root mean square of each picture's present items. None if it has none."""
    _, values, mask, _ = features
    pictures = values if mask is None else (x[kept] for x, kept in zip(values, mask, strict=True))
    return [x.double().square().mean().sqrt().item() if len(x) else None for x in pictures]


@dataclass(frozen=True)
class PictureSizes:
    """Those of a run's training pictures, for one kind of feature."""

    smallest: float
    usual: float
    largest: float

    @classmethod
    def of(cls, sizes: Iterable[float | None]) -> "PictureSizes | None":
        found = sorted(size for size in sizes if size is not None)
        seen = [size for size in found if size]
        return cls(found[0], median(seen), found[-1]) if seen else None

    def bound(self, features: Features) -> Features:
        """A picture of a size that training never came near is scaled to the usual one.

        If it is all zeros, it shows nothing, and its sentence has no picture.
        """
        low, high = self.smallest / MARGIN, self.largest * MARGIN
        sizes = enumerate(sizes_of(features))
        strange = {n: size for n, size in sizes if size is not None and not low <= size <= high}
        if not strange:
            return features
        values, kept = features.values.clone(), torch.ones_like(features.rows, dtype=torch.bool)
        for n, size in strange.items():
            if size:
                values[n] = values[n].double() * (self.usual / size)
            else:
                kept[n] = False
        parts = features._replace(values=values)
        return Features._make(None if part is None else part[kept] for part in parts)
