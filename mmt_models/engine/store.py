"""The feature store: visual features on disk, in shards, keyed by picture name."""

import json
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmt_models.engine.arrays import ArrayFile, Link, LinkedArray
from mmt_models.engine.files import atomic, first_few, write_file
from mmt_models.engine.folders import Format, digest, encode_json
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.models.errors import UserError

LATER_SUFFIXES = "jpe|jfif|jp2|avif|p[bgpn]m|tga"  # Stores of format 1 kept these in their keys.
PICTURE_SUFFIX = re.compile(rf"\.(jpe?g|png|webp|bmp|gif|tiff?|{LATER_SUFFIXES})$", re.IGNORECASE)
STORE = Format("feature store", "store.json", 2, "mmt features")
PARTS = ("values", "mask", "boxes")
SHARD_PICTURES = 256


def _parts(name: str) -> list[str]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", name))
    return [" ".join(part.split()) for part in parts]


def picture_key(name: str) -> str:
    """A picture's name without its folder, its extension and MSCOCO's `#number`."""
    return PICTURE_SUFFIX.sub("", re.sub(r"#\d+$", "", _parts(name)[-1])).strip()


def picture_folder(name: str) -> str:
    return "/".join(part for part in _parts(name)[:-1] if part not in ("", ".", ".."))


def check_folder(name: str, folders: Collection[str], owner: object) -> None:
    """Keeps `test/0.jpg` from getting the picture of `train/0.jpg`. An unknown folder fits any."""
    claimed, known = f"/{picture_folder(name)}", [f"/{folder}" for folder in folders]
    fits = any(claimed.endswith(folder) or folder.endswith(claimed) for folder in known)
    if claimed != "/" and known and not fits:
        raise UserError(
            f"{name} is listed, but the picture {picture_key(name)} of {owner} is from "
            f"{' and '.join(folders)}. Correct the path, or list the name alone if it is that "
            "picture."
        )


@dataclass(frozen=True)
class ShardRecord:
    """The content of `<shard>.json`."""

    parts: dict[str, dict[str, Any] | None]  # a Link, or None for a file of the store's own
    pictures: list[str]
    checksums: list[int] | None = None  # of each picture's rows, in files of the store's own
    sources: dict[str, str] = field(default_factory=dict)  # the digest of a picture's file
    folders: dict[str, list[str]] = field(default_factory=dict)  # where it has been found


def sample(names: Sequence[str], most: int = 128) -> Sequence[str]:
    """Spread evenly over the list."""
    return names[:: len(names) // most + 1]


def checksum(rows: Iterable[np.ndarray]) -> int:
    value = 0
    for row in rows:
        value = zlib.crc32(np.ascontiguousarray(row).data, value)
    return value


def part_name(shard: int, part: str) -> str:
    return f"{shard:05}.{part}.npy"


def write_parts(folder: Path, shard: int, arrays: Mapping[str, np.ndarray]) -> list[int]:
    """Returns each picture's checksum."""
    for part, array in arrays.items():
        # np.save's error on a full disk does not say the cause.
        header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
        with atomic(folder, part_name(shard, part)) as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(row.tobytes() for row in array)
    return list(map(checksum, zip(*(arrays[p] for p in PARTS if p in arrays), strict=True)))


class Shard:
    """Its own files are first touched by `read`, so that opening a large store is quick."""

    def __init__(self, folder: Path, number: int, record: ShardRecord) -> None:
        if not set(record.parts) <= set(PARTS) or (
            record.pictures and "values" not in record.parts
        ):
            raise STORE.damaged(folder, f"shard {number} lists the parts {list(record.parts)}")
        self.folder, self.number, self.record = folder, number, record
        self._verified: set[int] = set()
        self._arrays: dict[str, ArrayFile | LinkedArray] = {
            part: LinkedArray(Link(**link), folder) for part, link in record.parts.items() if link
        }

    def read(self, row: int) -> dict[str, np.ndarray]:
        rows = {part: self._array(part).read(row) for part in PARTS if part in self.record.parts}
        if self.record.checksums and row not in self._verified:
            if checksum(rows.values()) != self.record.checksums[row]:
                name = self.record.pictures[row]
                raise self.damaged(f"the features of {name} are not those that were stored")
            self._verified.add(row)
        return rows

    def fingerprint(self, row: int) -> str | int:
        """A picture's file identifies it better than its features, which vary with the device."""
        if source := self.record.sources.get(self.record.pictures[row]):
            return source
        known = self.record.checksums
        return known[row] if known else checksum(self.read(row).values())

    def damaged(self, cause: object) -> UserError:
        return STORE.damaged(self.folder, f"shard {self.number}: {cause}")

    def _array(self, part: str) -> ArrayFile | LinkedArray:
        if part not in self._arrays:
            try:
                array = ArrayFile.open(self.folder / part_name(self.number, part))
            except UserError as error:
                raise self.damaged(error) from None
            if array.shape[:1] != (len(self.record.pictures),):
                raise self.damaged(f"{array.path.name} does not have the listed shape")
            self._arrays[part] = array
        return self._arrays[part]


@dataclass(frozen=True)
class Manifest:
    """The content of store.json."""

    spec: FeatureSpec
    shards: int | list[ShardRecord]  # Format 1 has the records themselves, and no digest.
    digest: str = ""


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
        new = [n for n in names if n in self and picture_folder(n) not in ("", *self.folders(n))]
        if new:
            with self._writing():
                self._append(replace(_record(new, {}), pictures=[]))

    def refresh(self, wanted: FeatureSpec | None) -> None:
        """Reads what has been added since."""
        if wanted and not STORE.is_at(self.folder):
            STORE.check_usable(self.folder)
            self._forget()
            self.spec = wanted
            return
        manifest = STORE.parse(self.folder, STORE.read(self.folder), Manifest)
        self.spec = manifest.spec
        if wanted and wanted != self.spec:
            key = next(k for k, v in asdict(wanted).items() if v != getattr(self.spec, k))
            raise UserError(
                f"{self.folder} holds other features: their {key} is "
                f"{getattr(self.spec, key)!s:.300}, not {getattr(wanted, key)!s:.300}. "
                "Choose another folder."
            )
        try:
            if isinstance(manifest.shards, int):
                self._catch_up(manifest.shards, manifest.digest)
                return
            self._forget()
            for old in manifest.shards:
                keys = [re.sub(rf"(?i)\.({LATER_SUFFIXES})$", "", key) for key in old.pictures]
                self._open_shard(replace(old, pictures=keys))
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
        STORE.write(self.folder, asdict(Manifest(self.spec, count, chained)))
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
