"""The feature store: memory-mapped visual features, keyed by picture name."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.data.linked import Link, LinkedArray
from mmt_models.errors import UserError
from mmt_models.files import atomic
from mmt_models.folders import Format

STORE = Format("feature store", "store.json", 1, "mmt features")
KINDS = ("grid", "pooled", "regions", "crops")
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
        self._arrays: list[dict[str, Any]] = []
        self._places: dict[str, tuple[int, int]] = {}
        if spec and not STORE.is_at(folder):
            STORE.check_usable(folder)
            self.spec = spec
        else:
            self._catch_up(spec)

    @property
    def parts(self) -> list[str]:
        return list(self._arrays[0]) if self._arrays else []

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return picture_key(name) in self._places

    def add(self, names: Sequence[str], values: np.ndarray, **extras: np.ndarray) -> None:
        """Appends one shard. `extras` are the pictures' `mask` and `boxes`, if they have any."""
        arrays = {"values": values, **extras}
        with self._new_shard(names, dict.fromkeys(arrays)):
            for part, array in arrays.items():
                with atomic(self._path(len(self._shards), part)) as path, path.open("wb") as file:
                    np.save(file, array)

    def link(self, names: Sequence[str], **links: Link) -> None:
        """Appends a shard whose arrays stay where they are."""
        parts = {part: asdict(link) for part, link in links.items()}
        if {"parts": parts, "pictures": list(map(picture_key, names))} in self._shards:
            return
        if taken := [name for name in names if name in self]:
            raise UserError(
                f"{self.folder} already has {len(taken):,} of these pictures from another file, "
                f"such as {taken[0]}. Check that the list is this file's, or choose another folder."
            )
        with self._new_shard(names, parts):
            pass

    def lookup(self, names: Sequence[str]) -> Features:
        """The features of the named pictures. An empty or unknown name has no row."""
        found = {row: self._places.get(picture_key(name)) for row, name in enumerate(names) if name}
        places = {row: place for row, place in found.items() if place is not None}
        rows = torch.tensor(list(places), dtype=torch.long)
        if not places:
            return Features(rows, torch.zeros(0, self.spec.items, self.spec.width), None, None)
        parts = {
            part: torch.from_numpy(np.stack([self._arrays[s][part][i] for s, i in places.values()]))
            for part in self.parts
        }
        return Features(rows, parts["values"], parts.get("mask"), parts.get("boxes"))

    @contextmanager
    def _new_shard(self, names: Sequence[str], parts: dict[str, Any]) -> Iterator[None]:
        """A part is a link, or None for a file of the store's own."""
        with STORE.writing(self.folder):
            if STORE.is_at(self.folder):
                self._catch_up(self.spec)  # Another process may have added to it.
            if self._arrays and set(parts) != set(self.parts):
                raise UserError(
                    f"The pictures in {self.folder} have {', '.join(self.parts)}, and these have "
                    f"{', '.join(parts)}. Give the same for all, or choose another folder."
                )
            yield
            shard = {"parts": parts, "pictures": list(map(picture_key, names))}
            STORE.write(self.folder, {"spec": asdict(self.spec), "shards": [*self._shards, shard]})
            self._open_shard(shard)

    def _catch_up(self, wanted: FeatureSpec | None) -> None:
        manifest = STORE.read(self.folder, spec=dict, shards=list)
        try:
            self.spec = FeatureSpec(**manifest["spec"])
            if wanted and wanted != self.spec:
                key = next(k for k, v in asdict(wanted).items() if v != manifest["spec"][k])
                raise UserError(
                    f"{self.folder} holds other features: their {key} is "
                    f"{manifest['spec'][key]!s:.300}, not {getattr(wanted, key)!s:.300}. "
                    "Choose another folder."
                )
            for shard in manifest["shards"][len(self._shards) :]:
                self._open_shard(shard)
        except (KeyError, TypeError, AttributeError) as error:
            raise STORE.damaged(self.folder, f"{STORE.manifest}: {error!r}") from None

    def _path(self, shard: int, part: str) -> Path:
        return self.folder / f"{shard:05}.{part}.npy"

    def _open_shard(self, shard: dict[str, Any]) -> None:
        number = len(self._shards)
        try:
            arrays: dict[str, Any] = {
                part: LinkedArray(Link(**link), self.folder)
                if link
                else np.lib.format.open_memmap(self._path(number, part), mode="r")
                for part, link in shard["parts"].items()
            }
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise STORE.damaged(self.folder, f"shard {number}: {error}") from None
        fits = all(len(array) == len(shard["pictures"]) for array in arrays.values())
        if not fits or arrays["values"][0].shape != (self.spec.items, self.spec.width):
            raise STORE.damaged(self.folder, f"shard {number} does not have the listed shape")
        self._shards.append(shard)
        self._arrays.append(arrays)
        self._places.update({k: (number, row) for row, k in enumerate(shard["pictures"]) if k})
