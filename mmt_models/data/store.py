"""The feature store: visual features on disk, keyed by picture name."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few
from mmt_models.common.folders import digest, encode_json
from mmt_models.common.writing import write_file
from mmt_models.data.linked import Link
from mmt_models.data.names import picture_folder, picture_key
from mmt_models.data.shards import STORE, Shard, ShardRecord, write_parts

KINDS = ("grid", "pooled", "regions", "crops")
SHARD_PICTURES = 256


@dataclass(frozen=True)
class FeatureSpec:
    """What a store holds for each picture: `items` cells or regions of `width` numbers."""

    kind: str
    items: int
    width: int
    class_names: list[str] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Manifest:
    spec: FeatureSpec


@dataclass(frozen=True)
class _Shards:
    shards: int
    digest: str


class Features(NamedTuple):
    """The features of those sentences in a batch that have a picture."""

    rows: Tensor  # [P], the sentences' places in the batch
    values: Tensor  # [P, items, width]
    mask: Tensor | None  # [P, items], True where the item is present
    boxes: Tensor | None  # [P, items, 4], corners as fractions of the picture

    @classmethod
    def empty(cls, spec: FeatureSpec) -> "Features":
        rows = torch.zeros(0, dtype=torch.long)
        return cls(rows, torch.zeros(0, spec.items, spec.width), None, None)

    def to(self, device: torch.device) -> "Features":
        return Features._make(None if part is None else part.to(device) for part in self)


class FeatureStore:
    """Numbered shards, and a manifest with their number and one digest of all their records.

    Adding a shard therefore costs the same however many there are.
    """

    def __init__(self, folder: Path, spec: FeatureSpec | None = None) -> None:
        """With a `spec`, the store must match it, or else comes into being with the first `add`."""
        self.folder = folder
        self._forget()
        self.refresh(spec)

    def _forget(self) -> None:
        self.parts: list[str] = []
        self._shards: list[Shard] = []
        self._places: dict[str, tuple[Shard, int]] = {}
        self._folders: dict[str, list[str]] = {}
        self._filed = 0  # the shards whose record has a file; format 1 has them in the manifest
        self._digest = ""  # of those files

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return picture_key(name) in self._places

    def source(self, name: str) -> str | None:
        """The digest of the file that the picture's features were made from, if it is known."""
        shard, _ = self._places[picture_key(name)]
        return shard.record.sources.get(picture_key(name))

    def folders(self, name: str) -> list[str]:
        """Those in which the picture is known to have been."""
        return self._folders.get(picture_key(name), [])

    def fingerprint(self, names: Sequence[str]) -> str:
        """A digest of what `lookup` gives for these names."""
        places = (self._places.get(picture_key(name)) for name in names)
        return digest([asdict(self.spec), [p and p[0].fingerprint(p[1]) for p in places]])

    def lookup(self, names: Sequence[str]) -> Features:
        """The features of the named pictures. An empty or unknown name has no row."""
        found = {row: self._places.get(picture_key(name)) for row, name in enumerate(names) if name}
        places = {row: place for row, place in found.items() if place}
        if not places:
            return Features.empty(self.spec)
        # Each picture goes to its place while it is in the cache. Shards may differ in dtype.
        arrays: dict[str, np.ndarray] = {}
        for number, place in enumerate(places.values()):
            for part, x in self._read(*place).items():
                whole = arrays[part] if number else np.zeros((len(places), *x.shape), x.dtype)
                arrays[part] = whole.astype(np.promote_types(whole.dtype, x.dtype), copy=False)
                arrays[part][number] = x
        parts = {part: torch.from_numpy(array) for part, array in arrays.items()}
        rows = torch.tensor(list(places))
        return Features(rows, parts["values"], parts.get("mask"), parts.get("boxes"))

    def _read(self, shard: Shard, row: int) -> dict[str, np.ndarray]:
        picture = shard.read(row)
        if picture["values"].shape != (self.spec.items, self.spec.width):
            raise shard.damaged("it does not have the listed shape")
        return picture

    def add(
        self,
        names: Sequence[str],
        values: np.ndarray,
        sources: Mapping[str, str] | None = None,
        **extras: np.ndarray,
    ) -> None:
        """Appends one shard. `extras` are the pictures' `mask` and `boxes`, if they have any."""
        arrays = {"values": values, **extras}
        record = _record(names, dict.fromkeys(arrays))
        known = {picture_key(name): sources[name] for name in names} if sources else {}
        with self._writing():
            self._check_new(names, record)
            checksums = write_parts(self.folder, len(self._shards), arrays)
            self._append(replace(record, checksums=checksums, sources=known))

    def link(self, names: Sequence[str], **links: Link) -> None:
        """Appends a shard whose arrays stay where they are. Doing so again changes nothing."""
        record = _record(names, {part: asdict(link) for part, link in links.items()})
        for old in (shard.record for shard in self._shards):
            is_alike = old.pictures == record.pictures and set(old.parts) == set(links)
            if is_alike and all(x and links[p].is_same(Link(**x)) for p, x in old.parts.items()):
                return
        with self._writing():
            self._check_new(names, record)
            self._append(record)

    def add_folders(self, names: Sequence[str]) -> None:
        """Notes the folders of further copies of pictures that the store has."""
        if new := [
            n for n in names if n in self and picture_folder(n) not in ("", *self.folders(n))
        ]:
            with self._writing():
                self._append(replace(_record(new, {}), pictures=[]))

    def refresh(self, wanted: FeatureSpec | None) -> None:
        """Reads what has been added since."""
        if wanted and not STORE.is_at(self.folder):
            STORE.check_usable(self.folder)
            self._forget()
            self.spec = wanted
            return
        manifest = STORE.read(self.folder)
        try:
            self.spec = STORE.parse(self.folder, manifest, _Manifest).spec
            if wanted and wanted != self.spec:
                key = next(k for k, v in asdict(wanted).items() if v != getattr(self.spec, k))
                raise UserError(
                    f"{self.folder} holds other features: their {key} is "
                    f"{getattr(self.spec, key)!s:.300}, not {getattr(wanted, key)!s:.300}. "
                    "Choose another folder."
                )
            if manifest["format"] == 1:
                self._forget()
                for shard in manifest["shards"]:
                    self._open_shard(ShardRecord.of_format_1(**shard))
            else:
                self._catch_up(**vars(STORE.parse(self.folder, manifest, _Shards)))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise STORE.damaged(self.folder, f"{STORE.manifest}: {error!r}") from None

    def _catch_up(self, shards: int, digest: str) -> None:
        for known in (self._filed, 0):  # The folder may have been replaced since.
            if not known or known != len(self._shards):
                self._forget()
            numbers = range(len(self._shards), shards)
            contents = [STORE.read_file(self.folder, f"{n:05}.json", None) for n in numbers]
            if _chained(self._digest, contents) == digest:
                for content in contents:
                    self._open_shard(ShardRecord(**json.loads(content)))
                self._filed, self._digest = shards, digest
                return
        raise STORE.damaged(self.folder, f"its shards do not have the digest in {STORE.manifest}")

    def _open_shard(self, record: ShardRecord) -> None:
        shard = Shard(self.folder, len(self._shards), record)
        self._shards.append(shard)
        self.parts = self.parts or list(record.parts)
        self._places.update({key: (shard, row) for row, key in enumerate(record.pictures) if key})
        for key, folders in record.folders.items():
            self._folders.setdefault(key, []).extend(folders)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with STORE.writing(self.folder):
            self.refresh(self.spec)  # Another process may have added to it.
            yield

    def _check_new(self, names: Sequence[str], record: ShardRecord) -> None:
        if self.parts and set(record.parts) != set(self.parts):
            raise UserError(
                f"The pictures in {self.folder} have {', '.join(self.parts)}, and these have "
                f"{', '.join(record.parts)}. Give the same for all, or choose another folder."
            )
        if taken := [name for name in names if name in self]:
            raise name_conflict(self.folder, taken)

    def _append(self, record: ShardRecord) -> None:
        records = [*(shard.record for shard in self._shards[self._filed :]), record]
        contents = [encode_json(vars(one)) for one in records]
        for number, content in enumerate(contents, self._filed):
            write_file(self.folder, f"{number:05}.json", content)
        count, chained = len(self._shards) + 1, _chained(self._digest, contents)
        STORE.write(self.folder, {"spec": asdict(self.spec), "shards": count, "digest": chained})
        self._open_shard(record)
        self._filed, self._digest = count, chained


def name_conflict(store: Path, names: Sequence[str]) -> UserError:
    return UserError(
        f"{store} already has {len(names):,} other pictures under these names: {first_few(names)}. "
        "Folders and extensions do not count in a name. Rename them, or choose another store."
    )


def _record(names: Sequence[str], parts: dict[str, Any]) -> ShardRecord:
    folders: dict[str, list[str]] = {}
    for name in dict.fromkeys(filter(picture_folder, names)):
        folders.setdefault(picture_key(name), []).append(picture_folder(name))
    return ShardRecord(parts, list(map(picture_key, names)), folders=folders)


def _chained(start: str, contents: Sequence[bytes]) -> str:
    for content in contents:
        start = digest(start.encode() + content)
    return start
