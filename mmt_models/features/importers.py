"""`mmt import`: the feature files of other toolkits, as a store. Arrays stay where they are."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmt_models.common.errors import UserError
from mmt_models.common.files import align, first_few, read_entries, read_lines
from mmt_models.common.progress import progress_bar
from mmt_models.data.linked import Link, LinkedArray, sampled_rows
from mmt_models.data.mapped import ArrayFile
from mmt_models.data.names import picture_key
from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.features import converters

log = logging.getLogger(__name__)

WIDEST_VECTOR = 8_192  # A wider one is a flattened grid: VGG's is 7 x 7 x 512.
EXACT_IN_HALF_PRECISION = 2_048
FIXED_BOXES, MOST_BOXES = 36, 100  # in the two kinds of bottom-up attention's files
AXES_HELP = (
    "Name each with --axes: n for pictures, c for channels, and h and w for a grid's rows and "
    "columns or t for cells, tokens or regions. For example nchw, ntc or nc."
)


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
        log.info(f"{_contents(store)}. It no longer needs {source.file}.")
    else:
        store = _link(source, format_name, image_list, out)
        log.info(f"{_contents(store)}. It reads {source.file} in place, so keep that file.")


def _contents(store: FeatureStore) -> str:
    spec = store.spec
    size = f"{spec.items:,} x {spec.width:,}"
    return f"{store.folder} holds {len(store):,} pictures: {spec.kind}, {size} each"


def _multimodal_nmt(source: Source, image_list: Path, out: Path) -> FeatureStore:
    kind = _copied_kind(source, "multimodal-nmt", ["grid", "pooled"])
    with converters.open_hdf5(source.file, kind) as array:
        names = _row_names(image_list, source.file, len(array))
        shape = converters.hdf5_items(array[0], kind, source.file).shape

        def parts(row: int) -> dict[str, np.ndarray]:
            values = converters.hdf5_items(array[row], kind, source.file)
            if values.shape != shape:
                raise UserError(f"Rows 1 and {row + 1:,} of {source.file} differ in length.")
            return {"values": values}

        spec = FeatureSpec(kind, shape[0], shape[1], origin={"format": "multimodal-nmt"})
        named = progress_bar([x for x in enumerate(names) if x[1]], unit="picture", delay=1)
        converters.copy_rows(store := FeatureStore(out, spec), ((x, parts(n)) for n, x in named))
    return store


def _bottom_up(source: Source, image_list: Path, out: Path) -> FeatureStore:
    """The rows are shuffled and named by id, so the list says which pictures are wanted."""
    kind = _copied_kind(replace(source, items=None), "bottom-up", ["regions"])
    names: dict[str, dict[str, str]] = {}
    for name in filter(None, read_lines(image_list)):
        names.setdefault(converters.image_id(name), {})[picture_key(name)] = name

    def wanted(task: str) -> Iterator[converters.Detections]:
        rows = converters.read_tsv(source.file, names)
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
    converters.copy_rows(store := FeatureStore(out, spec), rows)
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
    axes = _checked_axes(source, shape)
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


def _checked_axes(source: Source, shape: tuple[int, ...]) -> str:
    axes = source.axes or ""
    is_valid = "".join(sorted(axes)) in ("cn", "cnt", "chnw") or axes == "ntcp"
    if not is_valid or len(axes) != len(shape):
        raise UserError(f"{source.file} has the shape {shape}. Which axis is which? {AXES_HELP}")
    return axes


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
    lines = read_entries(path)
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
