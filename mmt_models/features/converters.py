"""Feature files that cannot be read in place, and so are copied into a store."""

import base64
import pickle
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists, stream_lines
from mmt_models.common.folders import digest
from mmt_models.data.names import picture_key
from mmt_models.data.store import SHARD_PICTURES, FeatureStore, name_conflict

NODES = {"grid": "/local_feats", "pooled": "/global_feats"}  # of MultimodalNMT's file
CELLS_ACROSS = 7
TSV_FIELDS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
LONGEST_ROW = 1 << 26  # characters; 100 boxes of 2,048 numbers take a sixtieth of it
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
    """MultimodalNMT's array of this kind, with a row for each picture."""
    import tables

    def refuse(*_: Any, **__: Any) -> None:
        raise pickle.UnpicklingError("an attribute is a pickle")

    check_exists(file)
    # PyTables unpickles attributes as it opens a file, and has no option against it.
    with patch.object(tables.attributeset, "pickle", SimpleNamespace(loads=refuse)):
        try:
            with tables.open_file(str(file)) as content:
                array = content.get_node(NODES[kind])
                if isinstance(array, tables.link.SoftLink):
                    array = array.dereference()
                if isinstance(array, tables.Table) and len(array.colpathnames) == 1:
                    array = array.cols._f_col(array.colpathnames[0])
                    holds = array.dtype.base.kind
                elif isinstance(array, tables.Array | tables.VLArray) and array.shape:
                    # An atom of objects, which reading would unpickle, is no Atom.
                    holds = (
                        array.atom.dtype.base.kind if isinstance(array.atom, tables.Atom) else ""
                    )
                else:
                    holds = ""
                if holds not in ("f", "i", "u") or not len(array):
                    raise UserError(f"{NODES[kind]} in {file} does not hold rows of numbers.")
                yield array
        except tables.NoSuchNodeError:
            raise UserError(f"{file} has no {NODES[kind]}, as MultimodalNMT's have.") from None
        except (tables.HDF5ExtError, pickle.UnpicklingError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(f"{file} is not a whole HDF5 file ({cause}).") from None


def hdf5_items(row: Any, kind: str, file: Path) -> np.ndarray:
    """[items, width], with a grid's cells row by row."""
    x, cells = np.atleast_1d(np.asarray(row, np.float32).squeeze()), CELLS_ACROSS**2
    grids = (cells,), (CELLS_ACROSS, CELLS_ACROSS)
    if x.ndim == 1 and x.size and kind == "pooled":
        return x[None]
    if x.ndim == 1 and x.size and not x.size % cells:  # MultimodalNMT's column, row, channel
        return x.reshape(CELLS_ACROSS, CELLS_ACROSS, -1).swapaxes(0, 1).reshape(cells, -1)
    if kind == "grid" and x.size and (x.shape[:-1] in grids) != (x.shape[1:] in grids):
        return x.reshape(cells, -1) if x.shape[:-1] in grids else x.reshape(-1, cells).T
    wanted = "one vector" if kind == "pooled" else f"{CELLS_ACROSS} x {CELLS_ACROSS} cells"
    raise UserError(
        f"A row of {NODES[kind]} in {file} has the shape {x.shape}, which is not plainly {wanted}. "
        "Save the array as a .npy file, and name its axes with --format npy."
    )


class Detections(NamedTuple):
    image_id: str
    boxes: np.ndarray  # [boxes, 4], as fractions of the picture
    features: np.ndarray  # [boxes, width]

    def padded(self, items: int) -> dict[str, np.ndarray]:
        kept = min(items, len(self.boxes))
        padding = (0, items - kept), (0, 0)
        values, boxes = (np.pad(x[:kept], padding) for x in (self.features, self.boxes))
        return {"values": values, "mask": np.arange(items) < kept, "boxes": boxes}


def read_tsv(file: Path, ids: Container[str]) -> Iterator[Detections]:
    """The rows of these ids. A faulty row counts only if no other row has its picture."""
    found, faults, first_fault, first_id = set[str](), dict[str, str](), None, None
    for number, line in enumerate(stream_lines(file, LONGEST_ROW, clean=str), 1):
        row = tuple(filter(None, (field.strip().strip('"') for field in line.split("\t"))))
        if not row or row == TSV_FIELDS:
            continue
        key = image_id(row[0])
        try:
            if len(row) != len(TSV_FIELDS):
                raise ValueError(f"it has {len(row)} fields")
            detections = _detections(row) if key in ids else None
        except ValueError as error:
            fault = f"line {number}, is not a whole row of bottom-up attention ({error})"
            first_fault = first_fault or fault
            if key in ids:
                faults.setdefault(key, fault)
            continue
        first_id = first_id or row[0]
        if detections:
            found.add(key)
            yield detections
    lost = next((fault for key, fault in faults.items() if key not in found), None)
    if cause := lost or (not found and first_fault):
        raise UserError(
            f"{file}, {cause}. A row's fields are {', '.join(TSV_FIELDS)}, with tabs between them."
            + (" Mend it, or take its picture off the list." if lost else "")
        )
    if not found:
        has = f"Its first id is {first_id:.100}." if first_id else "It has no rows."
        raise UserError(f"{file} has the id of none of the pictures that are listed. {has}")


def _detections(row: Sequence[str]) -> Detections:
    width, height, count = map(int, row[1:4])
    if min(width, height, count) < 1:
        raise ValueError("its sizes must be positive")
    boxes, features = map(_floats, row[4:])
    corners = boxes.reshape(count, 4) / np.array([width, height] * 2, np.float32)
    return Detections(image_id(row[0]), corners.clip(0, 1), features.reshape(count, -1))


def _floats(field: str) -> np.ndarray:
    """Python 3's csv module writes bytes as b'...', and their line breaks as escapes."""
    text = field.removeprefix("b'").removesuffix("'").replace("\\n", "")
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4")


def image_id(name: str) -> str:
    """MSCOCO's `COCO_val2014_000000000042.jpg` has the id 42."""
    key = picture_key(name)
    number = key.rpartition("_")[2] if key.startswith("COCO_") else key
    return str(int(number)) if number.isdecimal() else key
