"""Arrays that stay in their owner's file, seen as a store's [pictures, items, width]."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmt_models.common.errors import UserError
from mmt_models.common.folders import digest
from mmt_models.data.mapped import ArrayFile

SAMPLED_ROWS = 16  # A file may be far too large to read whole.
AXES = "nhwtcp"  # picture; row, column or token; channel; MM-DCCN's pair of word id and weight


def sampled_rows(count: int) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, SAMPLED_ROWS).astype(int).tolist()))


def _sample_digest(array: ArrayFile, axes: str) -> str:
    axis = axes.index("n")
    return digest([digest(array.read(n, axis).tobytes()) for n in sampled_rows(array.shape[axis])])


@dataclass(frozen=True)
class Link:
    """Where an array is, and how to read it."""

    paths: list[str]  # from the store, in case the two move together; and absolute
    shape: list[int]
    axes: str
    items: int | None = None  # how many to keep
    present: bool | None = None  # for a mask: what it holds where an item is present
    vocabulary: int | None = None  # for pairs: the size of the one that ids refer to
    digest: str | None = None  # of some of its rows; format 1 has none

    @classmethod
    def to(cls, file: Path, store: Path, axes: str, **reading: Any) -> "Link":
        file = file.resolve()
        paths = [os.path.relpath(file, store.resolve()), str(file)]
        array = ArrayFile.open(file)
        return cls(paths, list(array.shape), axes, digest=_sample_digest(array, axes), **reading)

    def is_same(self, old: "Link") -> bool:
        """As far as the old link can tell."""
        return old == (replace(self, paths=old.paths) if old.digest else replace(self, digest=None))


class LinkedArray:
    def __init__(self, link: Link, store: Path) -> None:
        found = [path for name in link.paths if (path := store.resolve() / name).is_file()]
        if not found:
            raise UserError(
                f"{store} reads {link.paths[-1]}, which is gone. Put it back, or run `mmt import` "
                "again with another --out."
            )
        self.link, self.path, self.array = link, found[0].resolve(), ArrayFile.open(found[0])
        if list(self.array.shape) != link.shape:
            raise UserError(
                f"{self.path} had the shape {link.shape} when {store} imported it, and now has "
                f"{list(self.array.shape)}. Run `mmt import` again with another --out."
            )
        if link.digest not in (None, _sample_digest(self.array, link.axes)):
            raise UserError(
                f"{self.path} is not the file that {store} imported. Put that one back, or run "
                "`mmt import` again with another --out."
            )

    def __len__(self) -> int:
        return self.link.shape[self.link.axes.index("n")]

    def raw(self, row: int) -> np.ndarray:
        """One picture's [items, ...], as the file has them."""
        axes = self.link.axes
        x = self.array.read(row, axes.index("n"))
        axes = axes.replace("n", "")
        x = x.transpose([axes.index(axis) for axis in AXES if axis in axes])
        return x.reshape(-1, *x.shape[sum(axis in "hwt" for axis in axes) :])[: self.link.items]

    def read(self, row: int) -> np.ndarray:
        x = self.raw(row)
        if self.link.present is not None:
            return (x != 0) == self.link.present
        x = x.astype(np.float16 if x.dtype == np.float16 else np.float32, copy=False)
        if "p" not in self.link.axes:
            return x
        return x[..., 1] if self.link.vocabulary is None else self._by_word(x, self.link.vocabulary)

    @staticmethod
    def _by_word(pairs: np.ndarray, vocabulary: int) -> np.ndarray:
        """Each word's total weight. An id outside the vocabulary makes its region NaN."""
        is_known = (pairs[..., 0] >= 0) & (pairs[..., 0] < vocabulary)
        words = np.where(is_known, pairs[..., 0], 0).astype(np.int64)
        weights = np.where(is_known | (pairs[..., 1] == 0), pairs[..., 1], np.nan)
        totals = [np.bincount(*region, vocabulary) for region in zip(words, weights, strict=True)]
        return np.stack(totals).astype(np.float32)
