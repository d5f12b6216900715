"""An array in a .npy or .pth file, read a row at a time without keeping the file open."""

import math
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists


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
