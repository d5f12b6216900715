"""Feature files that cannot be read in place, and so are copied into a store."""

import base64
import csv
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists
from mmt_models.common.folders import digest
from mmt_models.data.names import picture_key
from mmt_models.data.store import SHARD_PICTURES, FeatureStore, name_conflict

NODES = {"grid": "/local_feats", "pooled": "/global_feats"}  # of MultimodalNMT's file
CELLS_ACROSS = 7
TSV_FIELDS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
Rows = Iterable[tuple[str, dict[str, np.ndarray]]]  # each picture's name and parts


def copy_rows(store: FeatureStore, rows: Rows) -> None:
    """Passes over what the store has already, so that a stopped import resumes."""
    waiting = iter(rows)
    while some := list(islice(waiting, SHARD_PICTURES)):
        new, sources, by_key = {}, {}, dict[str, str]()
        for name, parts in some:
            if not np.isfinite(parts["values"]).all():
                raise UserError(f"The features of {name} are not finite.")
            source = digest(b"".join(x.tobytes() for x in parts.values()))[:32]
            held = store.source(name) if name in store else by_key.get(picture_key(name), source)
            if held != source:
                raise name_conflict(store.folder, [name])
            if name not in store and picture_key(name) not in by_key:
                new[name], sources[name], by_key[picture_key(name)] = parts, source, source
        if new:
            arrays = {part: np.stack([x[part] for x in new.values()]) for part in some[0][1]}
            store.add(list(new), sources=sources, **arrays)


@contextmanager
def open_hdf5(file: Path, kind: str) -> Iterator[Any]:
    """MultimodalNMT's array of this kind, [pictures, numbers]."""
    import tables

    def refuse(*_: Any, **__: Any) -> None:
        raise pickle.UnpicklingError("an attribute is a pickle")

    check_exists(file)
    # PyTables unpickles attributes as it opens a file, and has no option against it.
    with patch.object(tables.attributeset, "pickle", SimpleNamespace(loads=refuse)):
        try:
            with tables.open_file(str(file)) as content:
                array = content.get_node(NODES[kind])
                is_matrix = isinstance(array, tables.Array) and array.ndim == 2
                if not is_matrix or array.dtype.kind != "f":
                    raise UserError(f"{NODES[kind]} in {file} is not a matrix of floats.")
                yield array
        except tables.NoSuchNodeError:
            raise UserError(f"{file} has no {NODES[kind]}, as MultimodalNMT's have.") from None
        except (tables.HDF5ExtError, pickle.UnpicklingError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(f"{file} is not a whole HDF5 file ({cause}).") from None


def cells_by_row(flat: np.ndarray) -> np.ndarray:
    """MultimodalNMT flattens a grid as column, row, channel."""
    return flat.reshape(CELLS_ACROSS, CELLS_ACROSS, -1).swapaxes(0, 1).reshape(CELLS_ACROSS**2, -1)


class Detections(NamedTuple):
    image_id: str
    boxes: np.ndarray  # [boxes, 4], as fractions of the picture
    features: np.ndarray  # [boxes, width]

    def padded(self, items: int) -> dict[str, np.ndarray]:
        kept = min(items, len(self.boxes))
        padding = (0, items - kept), (0, 0)
        values, boxes = (np.pad(x[:kept], padding) for x in (self.features, self.boxes))
        return {"values": values, "mask": np.arange(items) < kept, "boxes": boxes}


def read_tsv(file: Path) -> Iterator[Detections]:
    check_exists(file)
    limit = csv.field_size_limit(1 << 30)
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, delimiter="\t")
            for row in reader:
                filled = tuple(filter(None, map(str.strip, row)))
                if filled and filled != TSV_FIELDS:
                    yield _detections(filled)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{file}, line {reader.line_num}, is not a row of bottom-up attention ({error}). Its "
            f"fields are {', '.join(TSV_FIELDS)}, with tabs between them."
        ) from None
    finally:
        csv.field_size_limit(limit)


def _detections(row: Sequence[str]) -> Detections:
    if len(row) != len(TSV_FIELDS):
        raise ValueError(f"it has {len(row)} fields")
    width, height, count = map(int, row[1:4])
    if min(width, height, count) < 1:
        raise ValueError("its sizes must be positive")
    boxes, features = (np.frombuffer(base64.b64decode(x, validate=True), "<f4") for x in row[4:])
    corners = boxes.reshape(count, 4) / np.array([width, height] * 2, np.float32)
    return Detections(image_id(row[0]), corners.clip(0, 1), features.reshape(count, -1))


def image_id(name: str) -> str:
    """MSCOCO's `COCO_val2014_000000000042.jpg` has the id 42."""
    key = picture_key(name)
    number = key.rpartition("_")[2] if key.startswith("COCO_") else key
    return str(int(number)) if number.isdecimal() else key
