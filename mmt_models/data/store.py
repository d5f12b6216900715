"""The feature store: memory-mapped visual features, keyed by picture name."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.errors import UserError
from mmt_models.files import atomic, is_vacant, read_manifest, write_manifest

FORMAT = 1
MANIFEST = "store.json"
PICTURE_SUFFIX = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?)$", re.IGNORECASE)


def picture_key(name: str) -> str:
    """A picture's name without its folder, its extension and MSCOCO's `#number`."""
    file_name = re.split(r"[/\\]", unicodedata.normalize("NFC", name))[-1]
    return " ".join(PICTURE_SUFFIX.sub("", re.sub(r"#\d+$", "", file_name)).split())


@dataclass(frozen=True)
class FeatureSpec:
    """What a store holds for each picture: `items` cells or regions of `width` numbers."""

    kind: str
    items: int
    width: int
    class_names: list[str] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)


class Features(NamedTuple):
    """The features of those sentences in a batch that have a picture."""

    rows: Tensor  # [P], the sentences' places in the batch
    values: Tensor  # [P, items, width]
    mask: Tensor | None  # [P, items], True where the item is present
    boxes: Tensor | None  # [P, items, 4], corners as fractions of the picture

    def to(self, device: torch.device) -> "Features":
        return Features._make(None if part is None else part.to(device) for part in self)


class FeatureStore:
    """A manifest and numbered shards. A shard counts only once the manifest lists it."""

    def __init__(self, folder: Path, spec: FeatureSpec | None = None) -> None:
        """With a `spec`, the store must match it, or else comes into being with the first `add`."""
        self.folder = folder
        self._shards: list[dict[str, Any]] = []
        self._arrays: list[dict[str, np.ndarray]] = []
        self._places: dict[str, tuple[int, int]] = {}
        if spec and is_vacant(folder):
            self.spec = spec
            return
        manifest = read_manifest(folder / MANIFEST, FORMAT, "feature store", "mmt features")
        self.spec = FeatureSpec(**manifest["spec"])
        if spec and spec != self.spec:
            raise UserError(
                f"{folder} holds other features ({self.spec}) than these ({spec}). "
                "Choose another folder."
            )
        for shard in manifest["shards"]:
            self._open_shard(shard)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return picture_key(name) in self._places

    def add(self, names: Sequence[str], values: np.ndarray, **extras: np.ndarray) -> None:
        """Appends one shard. `extras` are the pictures' `mask` and `boxes`, if they have any."""
        arrays = {"values": values, **extras}
        if is_vacant(self.folder):
            with atomic(self.folder) as scratch:
                self._write_manifest(scratch)
        for part, array in arrays.items():
            with atomic(self._path(len(self._shards), part)) as scratch, scratch.open("wb") as file:
                np.save(file, array)
        self._open_shard({"parts": list(arrays), "pictures": [picture_key(n) for n in names]})
        self._write_manifest(self.folder)

    def lookup(self, names: Sequence[str]) -> Features:
        """The features of the named pictures. An empty or unknown name has no row."""
        found = {row: self._places.get(picture_key(name)) for row, name in enumerate(names) if name}
        places = {row: place for row, place in found.items() if place is not None}
        rows = torch.tensor(list(places), dtype=torch.long)
        if not places:
            return Features(rows, torch.zeros(0, self.spec.items, self.spec.width), None, None)
        parts = {
            part: torch.from_numpy(np.stack([self._arrays[s][part][i] for s, i in places.values()]))
            for part in self._arrays[0]
        }
        return Features(rows, parts["values"], parts.get("mask"), parts.get("boxes"))

    def _write_manifest(self, folder: Path) -> None:
        write_manifest(
            folder / MANIFEST, FORMAT, {"spec": asdict(self.spec), "shards": self._shards}
        )

    def _path(self, shard: int, part: str) -> Path:
        return self.folder / f"{shard:05}.{part}.npy"

    def _open_shard(self, shard: dict[str, Any]) -> None:
        number = len(self._shards)
        try:
            arrays = {p: np.load(self._path(number, p), mmap_mode="r") for p in shard["parts"]}
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise UserError(
                f"Shard {number} of {self.folder} is missing or damaged ({error}). "
                "Copy the store again, or make a new one with `mmt features`."
            ) from None
        self._shards.append(shard)
        self._arrays.append(arrays)
        self._places.update({key: (number, row) for row, key in enumerate(shard["pictures"])})
