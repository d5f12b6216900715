"""Finding the pictures in a folder or a zip file, and the one way to load them."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmt_models.engine.files import check_exists, first_few
from mmt_models.engine.folders import digest
from mmt_models.engine.store import PICTURE_SUFFIX, picture_key
from mmt_models.models.errors import UserError, log

# Of Pillow's others, some hand the file to another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM", "TGA")
MAX_PIXELS = 120_000_000  # more than a camera gives
MAX_ASPECT = 100  # A backbone scales the short side up to its size, and the long one with it.
SHORT_SIDE = 512  # A picture is shrunk on loading, but not below this.
UNREADABLE = Exception  # Pillow's and zipfile's decoders raise errors of every type.
UTF8_NAME = 1 << 11  # a flag of a zip entry


@dataclass(frozen=True)
class PictureFile:
    name: str  # its path, for people to read
    place: Path | zipfile.ZipInfo
    archive: zipfile.ZipFile | None = None
    listed_as: str = ""  # its path from the folder or zip file that the user named

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str = "rb") -> IO[bytes]:
        if isinstance(self.place, Path):
            return self.place.open(mode)
        assert self.archive
        return self.archive.open(self.place)


Loadable = PictureFile | Path | Image.Image


@contextmanager
def find_pictures(source: Path) -> Iterator[dict[str, list[PictureFile]]]:
    """Yields the picture files under `source` by key. Those of one key have the same bytes."""
    check_exists(source)
    with ExitStack() as stack:
        if source.is_dir():
            files = list(_walk(source))
        else:
            files = list(_entries(source, stack.enter_context(_open_zip(source))))
        pictures: dict[str, list[PictureFile]] = {}
        others = []
        for file in sorted(files, key=str):
            if not PICTURE_SUFFIX.search(file.name):
                others.append(file.name)
            elif re.search("[\ud800-\udfff]", picture_key(file.name)):
                log.warning(f"Left out {file}, whose name is not UTF-8. Rename it.")
            else:
                pictures.setdefault(picture_key(file.name), []).append(file)
        if others:
            log.warning(
                f"Left out the files that are not {', '.join(FORMATS)} ({len(others):,}): "
                f"{first_few(others)}"
            )
        if not pictures:
            raise UserError(f"{source} holds no pictures ({', '.join(FORMATS)}).")
        _check_copies(pictures)
        yield pictures


def _is_hidden(name: str) -> bool:
    return name.startswith(".") and name not in (".", "..")


def _label(source: Path) -> Path:
    """A store says where its pictures were without giving away an absolute path."""
    whole = Path(os.path.abspath(source))  # noqa: PTH100, since a link keeps its own name
    return Path(whole.name) if source.is_absolute() or source.name in ("", "..") else source


def _walk(source: Path) -> Iterator[PictureFile]:
    def report(error: OSError) -> None:
        log.warning(f"Left out {error.filename}, which cannot be read: {error.strerror}")

    label = _label(source)
    for name, folders, files in os.walk(source, onerror=report, followlinks=True):
        folder = Path(name)
        inner = folder.relative_to(source)
        # A link back to a folder that is being walked would never end.
        walked = {(source / one).resolve() for one in (inner, *inner.parents)}
        shown = filterfalse(_is_hidden, folders)
        folders[:] = [one for one in shown if (folder / one).resolve() not in walked]
        for file in filterfalse(_is_hidden, files):
            if (path := folder / file).is_file():
                yield PictureFile(str(path), path, listed_as=(label / inner / file).as_posix())
            else:
                log.warning(f"Left out {path}, which is a broken link or no plain file.")


def _open_zip(source: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(source)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(
            f"{source} is neither a folder nor a zip file that can be read ({error})."
        ) from None


def _entries(source: Path, archive: zipfile.ZipFile) -> Iterator[PictureFile]:
    label = _label(source).with_suffix("").as_posix()
    for entry in archive.infolist():
        name = entry.filename
        if not entry.flag_bits & UTF8_NAME:  # macOS and Info-ZIP write UTF-8 without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if not name.endswith("/") and not any(map(_is_hidden, parts)):
            listed_as = "/".join(parts if len(parts) > 1 else (label, *parts))
            yield PictureFile(f"{source}/{name}", entry, archive, listed_as)


def _check_copies(pictures: dict[str, list[PictureFile]]) -> None:
    differing = [
        " and ".join(map(str, files))
        for files in pictures.values()
        if len(files) > 1 and len(set(map(file_digest, files))) > 1
    ]
    if differing:
        raise UserError(
            f"Different pictures would share a name, since folders and extensions do not count "
            f"({len(differing):,} names): {first_few(differing, 3)}. Rename them, or keep each "
            "folder's features in a store of its own."
        )


def file_digest(file: PictureFile) -> str | None:
    try:
        with file.open() as stream:
            return digest(stream.read())[:32]
    except UNREADABLE as error:
        _leave_out(file, error)
        return None


def load_or_leave_out(picture: Loadable, short_side: int = SHORT_SIDE) -> Image.Image | None:
    try:
        return load_picture(picture, short_side)
    except UNREADABLE as error:
        _leave_out(picture, error)
        return None


def _leave_out(picture: Loadable, error: Exception) -> None:
    cause = "it is not a picture" if isinstance(error, UnidentifiedImageError) else error
    log.warning(f"Left out {picture}, which cannot be read: {cause}")


def load_picture(picture: Loadable, short_side: int = SHORT_SIDE) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white where it is transparent."""
    if isinstance(picture, Image.Image):
        _check_size(picture)
        return _as_shown(picture, short_side)
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    own_limit = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with own_limit, picture.open("rb") as stream, Image.open(stream, formats=formats) as stored:
        _check_size(stored)
        stored.draft(None, (short_side, short_side))  # A JPEG is never decoded at full size.
        return _as_shown(stored, short_side)


def _check_size(picture: Image.Image) -> None:
    width, height = picture.size
    if width * height > MAX_PIXELS or max(picture.size) > MAX_ASPECT * min(picture.size):
        raise ValueError(
            f"it is {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all, "
            f"with one side up to {MAX_ASPECT} times the other"
        )


def _as_shown(stored: Image.Image, short_side: int) -> Image.Image:
    stored.load()  # Pillow turns a TIFF upright as it loads, and drops its orientation.
    picture, orientation = stored, None
    with suppress(UNREADABLE):  # Viewers show a photograph whatever its metadata.
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
    if stored.mode.startswith("I;16") or (stored.mode, stored.format) == ("I", "PPM"):
        picture = Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8))  # Pillow would clip.
    elif stored.mode in ("I", "F"):
        raise ValueError("its pixels have no agreed black and white. Save it with 8 or 16 bits.")
    elif stored.mode not in ("L", "RGB", "RGBA", "CMYK") or "transparency" in stored.info:
        picture = stored.convert("RGBA")
    small = picture.reduce(max(1, min(picture.size) // short_side)).convert("RGBA")
    shown = Image.new("RGB", small.size, "white")
    shown.paste(small, mask=small)
    if orientation in range(2, 9):  # Pillow would trip over an odd field in the file's own EXIF.
        shown.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(shown)
