"""`mmt import`: the feature files of other toolkits, as a store that reads them in place."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmt_models.data.linked import Link, LinkedArray, map_array
from mmt_models.data.store import FeatureSpec, FeatureStore, picture_key
from mmt_models.errors import UserError
from mmt_models.files import align, read_entries, read_lines

log = logging.getLogger(__name__)

SAMPLED_ROWS = 16  # A file may be far too large to check whole.
EXACT_IN_HALF_PRECISION = 2_048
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
    mask: Callable[[Path], Path] | None = None  # where the format keeps it; 1 is padding


FORMATS = {
    "multi30k": Known({4: "nchw", 2: "nc"}, "(pictures, channels, 14, 14) or (pictures, channels)"),
    "mm-dccn": Known(
        {4: "ntcp"},
        "(pictures, regions, classes, 2)",
        "regions",
        lambda file: file.with_stem(f"{file.stem}_mask"),
    ),
    "fairseq-mmt": Known(
        {3: "ntc", 2: "nc"},
        "(pictures, tokens, channels)",
        mask=lambda file: file.with_stem(f"{file.stem}_mask"),
    ),
}


def import_features(source: Source, format_name: str, image_list: Path, out: Path) -> None:
    shape = tuple(map_array(source.file).shape)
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
    items, width = arrays["values"][0].shape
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
    log.info(
        f"{out} holds {len(store):,} pictures: {kind}, {items:,} x {width:,} each. "
        f"It reads {source.file} in place, so keep that file."
    )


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
    source = replace(source, axes=axes, kind=source.kind or known.kind)
    if not known.mask:
        return source
    if not source.mask and (known.mask(source.file).exists() or "p" in axes):
        source = replace(source, mask=known.mask(source.file))
        if not known.mask(source.file).exists():
            raise UserError(f"The objects' mask is not at {source.mask}. Name it with --mask.")
        log.info(f"The mask is {source.mask}.")
    return replace(source, mask_means="padding")


def _checked_axes(source: Source, shape: tuple[int, ...]) -> str:
    axes = source.axes or ""
    is_valid = "".join(sorted(axes)) in ("cn", "cnt", "chnw") or axes == "ntcp"
    if not is_valid or len(axes) != len(shape):
        raise UserError(f"{source.file} has the shape {shape}. Which axis is which? {AXES_HELP}")
    dtype = map_array(source.file).dtype
    if isinstance(dtype, np.dtype) and dtype.kind not in "fiub":
        raise UserError(f"{source.file} holds {dtype}, not real numbers.")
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
    rows = np.linspace(0, len(values) - 1, SAMPLED_ROWS).astype(int).tolist()
    if mask and not np.isin([mask.raw(row) for row in rows], (0, 1)).all():
        raise UserError(f"{source.mask} holds other values than 0 and 1, so it is not a mask.")
    if "p" not in values.link.axes:
        return
    pairs = np.concatenate([values.raw(r)[mask[r]] if mask else values.raw(r) for r in rows])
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
