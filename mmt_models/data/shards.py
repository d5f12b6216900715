"""One shard of a feature store: some pictures' arrays, and the record that describes them."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmt_models.common.errors import UserError
from mmt_models.common.folders import Format
from mmt_models.common.writing import atomic
from mmt_models.data.linked import Link, LinkedArray
from mmt_models.data.mapped import ArrayFile
from mmt_models.data.names import LATER_SUFFIXES

STORE = Format("feature store", "store.json", 2, "mmt features")
PARTS = ("values", "mask", "boxes")


@dataclass(frozen=True)
class ShardRecord:
    """The content of `<shard>.json`."""

    parts: dict[str, dict[str, Any] | None]  # a Link, or None for a file of the store's own
    pictures: list[str]
    checksums: list[int] | None = None  # of each picture's rows, in files of the store's own
    sources: dict[str, str] = field(default_factory=dict)  # the digest of a picture's file
    folders: dict[str, list[str]] = field(default_factory=dict)  # where it has been found

    @classmethod
    def of_format_1(cls, parts: dict[str, Any], pictures: list[str]) -> "ShardRecord":
        return cls(parts, [re.sub(rf"(?i)\.({LATER_SUFFIXES})$", "", key) for key in pictures])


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
