"""`mmt import`: the feature files of other toolkits, as a store. Arrays stay where they are."""

import base64
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmt_models.engine.arrays import ArrayFile, Link, LinkedArray, sampled_rows
from mmt_models.engine.files import (
    align,
    check_exists,
    first_few,
    progress_bar,
    read_lines,
    stream_lines,
)
from mmt_models.engine.folders import digest
from mmt_models.engine.store import SHARD_PICTURES, FeatureStore, name_conflict, picture_key
from mmt_models.models.base import FeatureSpec
from mmt_models.models.errors import UserError, log

WIDEST_VECTOR = 8_192  # A wider one is a flattened grid: VGG's is 7 x 7 x 512.
EXACT_IN_HALF_PRECISION = 2_048
FIXED_BOXES, MOST_BOXES = 36, 100  # in the two kinds of bottom-up attention's files
AXES_HELP = (
    "Name each with --axes: n for pictures, c for channels, and h and w for a grid's rows and "
    "columns or t for cells, tokens or regions. For example nchw, ntc or nc."
)
NODES = {"grid": "/local_feats", "pooled": "/global_feats"}  # of MultimodalNMT's file
CELLS_ACROSS = 7
TSV_FIELDS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
LONGEST_ROW = 1 << 26  # characters; 100 boxes of 2,048 numbers take a sixtieth of it
Rows = Iterable[tuple[str, dict[str, np.ndarray]]]  # each picture's name and parts


@dataclass(frozen=True)
class Source:
    """A file, and all that is known of it. A format fills in what the user need not say."""

    file: Path
    axes: str | None = None
    kind: str | None = None
    mask: Path | None = None
    mask_means: str | None = None  # what a 1 stands for: "present" or "padding"
    class_names: Path | None = None
    vocabulary: Path | None = None
    items: int | None = None


class Known(NamedTuple):
    axes: dict[int, str]  # by the number of axes
    description: str
    kind: str | None = None
    has_mask: bool = False  # as <name>_mask beside the file, in which 1 is padding


FORMATS = {
    "multi30k": Known({4: "nchw", 2: "nc"}, "(pictures, channels, 14, 14) or (pictures, channels)"),
    "mm-dccn": Known({4: "ntcp"}, "(pictures, regions, classes, 2)", "regions", has_mask=True),
    "fairseq-mmt": Known({3: "ntc", 2: "nc"}, "(pictures, tokens, channels)", has_mask=True),
}


def import_features(source: Source, format_name: str, image_list: Path, out: Path) -> None:
    if format_name in COPIED:
        store = COPIED[format_name](source, image_list, out)
        advice = f"It no longer needs {source.file}."
    else:
        store = _link(source, format_name, image_list, out)
        advice = f"It reads {source.file} in place, so keep that file."
    size = f"{store.spec.items:,} x {store.spec.width:,}"
    log.info(f"{out} holds {len(store):,} pictures: {store.spec.kind}, {size} each. {advice}")


def _multimodal_nmt(source: Source, image_list: Path, out: Path) -> FeatureStore:
    kind = _copied_kind(source, "multimodal-nmt", ["grid", "pooled"])
    with open_hdf5(source.file, kind) as array:
        names = _row_names(image_list, source.file, len(array))
        shape = hdf5_items(array[0], kind, source.file).shape

        def parts(row: int) -> dict[str, np.ndarray]:
            values = hdf5_items(array[row], kind, source.file)
            if values.shape != shape:
                raise UserError(f"Rows 1 and {row + 1:,} of {source.file} differ in length.")
            return {"values": values}

        spec = FeatureSpec(kind, shape[0], shape[1], origin={"format": "multimodal-nmt"})
        named = progress_bar([x for x in enumerate(names) if x[1]], unit="picture", delay=1)
        copy_rows(store := FeatureStore(out, spec), ((x, parts(n)) for n, x in named))
    return store


def _bottom_up(source: Source, image_list: Path, out: Path) -> FeatureStore:
    """The rows are shuffled and named by id, so the list says which pictures are wanted."""
    kind = _copied_kind(replace(source, items=None), "bottom-up", ["regions"])
    names: dict[str, dict[str, str]] = {}
    for name in filter(None, read_lines(image_list)):
        names.setdefault(image_id(name), {})[picture_key(name)] = name

    def wanted(task: str) -> Iterator[Detections]:
        rows = read_tsv(source.file, names)
        return iter(progress_bar(rows, desc=task, unit="row", delay=1))

    shapes = {row.image_id: row.features.shape for row in wanted("check")}
    if len(widths := {width for _, width in shapes.values()}) > 1:
        raise UserError(f"The features in {source.file} differ in width: {sorted(widths)}.")
    if lacking := [name for key in names if key not in shapes for name in names[key].values()]:
        log.warning(f"{source.file} lacks {len(lacking):,} listed pictures: {first_few(lacking)}")
    # Files of 10 to 100 boxes must fit one store, whichever pictures are listed.
    most = max(count for count, _ in shapes.values())
    is_fixed = all(count == FIXED_BOXES for count, _ in shapes.values())
    items = source.items or (FIXED_BOXES if is_fixed else max(most, MOST_BOXES))
    spec = FeatureSpec(kind, items, widths.pop(), origin={"format": "bottom-up"})
    rows = ((name, x.padded(items)) for x in wanted("copy") for name in names[x.image_id].values())
    copy_rows(store := FeatureStore(out, spec), rows)
    return store


COPIED = {"multimodal-nmt": _multimodal_nmt, "bottom-up": _bottom_up}


def _copied_kind(source: Source, format_name: str, kinds: list[str]) -> str:
    for key in fields(source):
        if key.name not in ("file", "kind") and getattr(source, key.name):
            option = key.name.replace("_", "-")
            raise UserError(f"--{option} plays no part with --format {format_name}. Leave it out.")
    if source.kind not in (None, *kinds):
        raise UserError(f"A file of {format_name} holds {' or '.join(kinds)} features.")
    return source.kind or kinds[0]


def _link(source: Source, format_name: str, image_list: Path, out: Path) -> FeatureStore:
    shape = ArrayFile.open(source.file).shape
    if 0 in shape:
        raise UserError(f"{source.file} is empty: its shape is {shape}.")
    if format_name in FORMATS:
        source = _as_known(source, format_name, shape)
    axes = source.axes or ""
    is_valid = "".join(sorted(axes)) in ("cn", "cnt", "chnw") or axes == "ntcp"
    if not is_valid or len(axes) != len(shape):
        raise UserError(f"{source.file} has the shape {shape}. Which axis is which? {AXES_HELP}")
    class_names = _class_names(source, axes)
    vocabulary = len(class_names) if source.vocabulary else None
    links = {"values": Link.to(source.file, out, axes, items=source.items, vocabulary=vocabulary)}
    if source.mask:
        links["mask"] = _mask_link(source, source.mask, dict(zip(axes, shape, strict=True)), out)

    arrays = {part: LinkedArray(link, out) for part, link in links.items()}
    names = _row_names(image_list, source.file, len(arrays["values"]))
    items, width = arrays["values"].read(0).shape
    if class_names and len(class_names) != width:
        raise UserError(
            f"{source.class_names} has {len(class_names):,} names, and {source.file} has "
            f"{width:,} classes."
        )
    _check_sample(source, arrays)
    kind = source.kind or ("regions" if class_names else "pooled" if len(axes) == 2 else "grid")
    if (kind == "pooled" and items != 1) or (class_names and kind != "regions"):
        found = "class names" if class_names else f"{items} items for each picture"
        raise UserError(f"Features of the kind {kind} cannot have {found}. Change --kind.")
    store = FeatureStore(out, FeatureSpec(kind, items, width, class_names, {"format": format_name}))
    store.link(names, **links)
    return store


def _as_known(source: Source, format_name: str, shape: tuple[int, ...]) -> Source:
    known = FORMATS[format_name]
    if source.axes or source.mask_means:
        raise UserError(
            f"The format {format_name} has its own axes and mask convention. To name others, "
            "use --format npy."
        )
    axes = known.axes.get(len(shape))
    is_odd = (axes == "nchw" and shape[2] != shape[3]) or (axes == "ntcp" and shape[3] != 2)
    if not axes or is_odd:
        raise UserError(
            f"{source.file} has the shape {shape}, but a file of {format_name} has "
            f"{known.description}. Use --format npy. {AXES_HELP}"
        )
    if axes == "nc" and shape[1] > WIDEST_VECTOR:
        sides = [side for side in range(7, 33) if shape[1] % (64 * side**2) == 0]
        fitting = " or ".join(f"{side} x {side} x {shape[1] // side**2:,}" for side in sides)
        raise UserError(
            f"{source.file} has {shape[1]:,} numbers for each picture, too many for a pooled "
            f"vector. It may be a flattened grid{' of ' * bool(sides)}{fitting}. Import "
            "MultimodalNMT's HDF5 file with --format multimodal-nmt, or reshape this one and use "
            "--format npy; MultimodalNMT's order is --axes nwhc."
        )
    source = replace(source, axes=axes, kind=source.kind or known.kind)
    if not known.has_mask:
        return source
    beside = source.file.with_stem(f"{source.file.stem}_mask")
    if not source.mask and (beside.exists() or "p" in axes):
        source = replace(source, mask=beside)
        if not beside.exists():
            raise UserError(f"The objects' mask is not at {source.mask}. Name it with --mask.")
        log.info(f"The mask is {source.mask}.")
    return replace(source, mask_means="padding")


def _mask_link(source: Source, mask: Path, sizes: dict[str, int], out: Path) -> Link:
    if source.mask_means is None:
        raise UserError(
            f"Does a 1 in {mask} mark an item that is there, or padding? Say which with "
            "--mask-means present or --mask-means padding."
        )
    link = Link.to(mask, out, "nt", items=source.items, present=source.mask_means == "present")
    wanted = [sizes["n"], math.prod(sizes.get(axis, 1) for axis in "hwt")]
    if link.shape != wanted:
        raise UserError(f"{mask} has the shape {link.shape}, not {wanted}.")
    return link


def _class_names(source: Source, axes: str) -> list[str]:
    if "p" in axes and bool(source.vocabulary) == bool(source.class_names):
        raise UserError(
            f"The ids in {source.file} are words of the vocabulary that its model was trained "
            "with, which the file does not name. Give either --vocabulary, with the word of id k "
            "on line k + 1, or --class-names, with the detector's classes in order."
        )
    if source.vocabulary and "p" not in axes:
        raise UserError("--vocabulary is for the word ids of --format mm-dccn only.")
    if not (path := source.vocabulary or source.class_names):
        return []
    lines = "\n".join(read_lines(path)).rstrip("\n").splitlines()  # It may end in blank lines.
    if not lines or not all(lines):
        raise UserError(f"{path}, line {[*lines, ''].index('') + 1}, is blank. Each needs a name.")
    if source.vocabulary:  # A count may follow the word.
        return [line.split()[0].removesuffix("@@") or line for line in lines]
    return [line.split(",")[0] or line for line in lines]  # Synonyms may follow the name.


def _row_names(image_list: Path, file: Path, rows: int) -> list[str]:
    files = {f"the list {image_list}": read_lines(image_list), str(file): ["row"] * rows}
    names, _ = align(files)
    by_key: dict[str, str] = {}
    for name in filter(None, names):
        folder = name.replace("\\", "/").rpartition("/")[0]
        if by_key.setdefault(picture_key(name), folder) != folder:
            raise UserError(
                f"{image_list} has {picture_key(name)} in two folders, and folders do not count "
                "in a picture's name. Give the two different names."
            )
    return names


def _check_sample(source: Source, arrays: dict[str, LinkedArray]) -> None:
    values, mask = arrays["values"], arrays.get("mask")
    rows = sampled_rows(len(values))
    if mask and not np.isin([mask.raw(row) for row in rows], (0, 1)).all():
        raise UserError(f"{source.mask} holds other values than 0 and 1, so it is not a mask.")
    if "p" not in values.link.axes:
        return
    pairs = np.concatenate([values.raw(r)[mask.read(r)] if mask else values.raw(r) for r in rows])
    ids, size = pairs[..., 0], values.link.vocabulary
    if size is None:
        if (ids != ids[:1]).any():
            raise UserError(
                f"The regions of {source.file} do not all list their classes in one order, so "
                "--class-names cannot name them. Give --vocabulary."
            )
    elif ids.size and ids.max() >= size:
        raise UserError(
            f"{source.file} holds the id {ids.max():.0f}, and {source.vocabulary} has only "
            f"{size:,} words. Give the vocabulary that the file was made with."
        )
    elif pairs.dtype == np.float16 and ids.size and ids.max() > EXACT_IN_HALF_PRECISION:
        raise UserError(
            f"{source.file} is in float16, which has rounded its ids above "
            f"{EXACT_IN_HALF_PRECISION:,}. Give --class-names, which does without them."
        )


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
    import h5py
    import hdf5plugin  # noqa: F401  (MultimodalNMT compresses with Blosc.)

    check_exists(file)
    try:
        with h5py.File(file) as content:
            if (array := content.get(NODES[kind])) is None:
                raise UserError(f"{file} has no {NODES[kind]}, as MultimodalNMT's have.")
            is_rows = isinstance(array, h5py.Dataset) and array.shape and len(array)
            # PyTables marks an array of pickles or strings, which it stores as bytes.
            is_plain = is_rows and "PSEUDOATOM" not in array.attrs
            dtype: Any = array.dtype if is_plain else np.dtype(object)
            if dtype.names and len(dtype.names) == 1:  # a table of one column
                array, dtype = array.fields(dtype.names[0]), dtype[0]
            if np.dtype(h5py.check_vlen_dtype(dtype) or dtype).base.kind not in "fiu":
                raise UserError(f"{NODES[kind]} in {file} does not hold rows of numbers.")
            yield array
    except OSError as error:
        raise UserError(f"{file} is not a whole HDF5 file ({error}).") from None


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
