"""Arrays that stay in their owner's file, seen as a store's [pictures, items, width]."""

import os
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmt_models.errors import UserError
from mmt_models.files import check_exists

AXES = "nhwtcp"  # picture; row, column or token; channel; MM-DCCN's pair of word id and weight


def map_array(path: Path) -> Any:
    """A .npy or .pth file's array, which is read from disk only where it is used."""
    check_exists(path)
    if path.suffix.lower() not in (".pth", ".pt"):
        try:
            return np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is not a whole .npy file of numbers ({error}).") from None
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is damaged, or older than PyTorch 1.6 and so cannot be read in parts. Load "
            "it and save it again with torch.save."
        )
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise UserError(f"{path} must hold one bare tensor. Other objects are never loaded.")
    return tensor.detach()


@dataclass(frozen=True)
class Link:
    """Where an array is, and how to read it."""

    paths: list[str]  # from the store, in case the two move together; and absolute
    shape: list[int]
    axes: str
    items: int | None = None  # how many to keep
    present: bool | None = None  # for a mask: what it holds where an item is present
    vocabulary: int | None = None  # for pairs: the size of the one that ids refer to

    @classmethod
    def to(cls, file: Path, store: Path, axes: str, **reading: Any) -> "Link":
        file = file.resolve()
        paths = [os.path.relpath(file, store.resolve()), str(file)]
        return cls(paths, list(map_array(file).shape), axes, **reading)


class LinkedArray:
    def __init__(self, link: Link, store: Path) -> None:
        found = [path for name in link.paths if (path := store.resolve() / name).is_file()]
        if not found:
            raise UserError(
                f"{store} reads {link.paths[-1]}, which is gone. Put it back, or run `mmt import` "
                "again with another --out."
            )
        self.link, self.path, self.array = link, found[0].resolve(), map_array(found[0])
        if list(self.array.shape) != link.shape:
            raise UserError(
                f"{self.path} had the shape {link.shape} when {store} imported it, and now has "
                f"{list(self.array.shape)}. Run `mmt import` again with another --out."
            )

    def __len__(self) -> int:
        return self.link.shape[self.link.axes.index("n")]

    def raw(self, row: int) -> np.ndarray:
        """One picture's [items, ...], as the file has them."""
        axes = self.link.axes
        x = self.array[(slice(None),) * axes.index("n") + (row,)]
        if isinstance(x, torch.Tensor):
            x = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        axes = axes.replace("n", "")
        x = x.transpose([axes.index(axis) for axis in AXES if axis in axes])
        return x.reshape(-1, *x.shape[sum(axis in "hwt" for axis in axes) :])[: self.link.items]

    def __getitem__(self, row: int) -> np.ndarray:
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
