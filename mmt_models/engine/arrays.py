"""Arrays in .npy and .pth files, read a row at a time. An imported one stays where it is."""

import math
import os
import pickle
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmt_models.engine.files import check_exists
from mmt_models.engine.folders import digest
from mmt_models.models.errors import UserError

SAMPLED_ROWS = 16  # A file may be far too large to read whole.
AXES = "nhwtcp"  # picture; row, column or token; channel; MM-DCCN's pair of word id and weight


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # in bytes, as the strides are
    strides: tuple[int, ...]
    torch_dtype: torch.dtype | None = None  # of a .pth file, which NumPy may lack

    @classmethod
    def open(cls, path: Path) -> "ArrayFile":
        check_exists(path)
        return cls._of_pth(path) if path.suffix.lower() in (".pth", ".pt") else cls._of_npy(path)

    @classmethod
    def _of_npy(cls, path: Path) -> "ArrayFile":
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is not a whole .npy file of numbers ({error}).") from None
        if array.dtype.kind not in "fiub":
            raise UserError(f"{path} holds {array.dtype}, not real numbers.")
        return cls(path, array.shape, array.dtype, array.offset, array.strides)

    @classmethod
    def _of_pth(cls, path: Path) -> "ArrayFile":
        if not zipfile.is_zipfile(path):
            raise UserError(
                f"{path} is damaged, or older than PyTorch 1.6 and so cannot be read in parts. "
                "Load it and save it again with torch.save."
            )
        try:
            # With mmap=True, Linux would refuse a file that is larger than memory and swap.
            tensor = torch.load(path, map_location="meta", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError):
            tensor = None
        if not isinstance(tensor, torch.Tensor):
            raise UserError(f"{path} must hold one bare tensor. Other objects are never loaded.")
        if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
            raise UserError(f"{path} is not a dense tensor of real numbers.")
        # PyTorch's notes on serialization describe this attribute, under "Layout Control".
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if start is None:
            raise UserError(f"{path} holds a tensor without data. Save it again from the CPU.")
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        offset = start + int(tensor.storage_offset()) * size
        return cls(path, tuple(tensor.shape), np.dtype(f"i{size}"), offset, strides, tensor.dtype)

    def read(self, row: int, axis: int = 0) -> np.ndarray:
        shape, strides = (x[:axis] + x[axis + 1 :] for x in (self.shape, self.strides))
        start, size = self.offset + row * self.strides[axis], self.dtype.itemsize
        span = size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        try:
            if span <= size * math.prod(shape):  # A new mapping would cost a fault for each page.
                content = np.fromfile(self.path, np.uint8, span, offset=start)
                x = np.ndarray(shape, self.dtype, content, 0, strides)
            else:
                mapping = np.memmap(self.path, np.uint8, "r", start, span)
                x = np.ndarray(shape, self.dtype, mapping, 0, strides).copy()
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is cut short. Copy it again.") from None
        if self.torch_dtype is None:
            return x
        tensor = torch.from_numpy(x).view(self.torch_dtype)
        return (tensor if tensor.dtype == torch.float16 else tensor.float()).numpy()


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
