"""The pictures in a folder or a zip file."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mmt_models.data.store import PICTURE_SUFFIX, picture_key
from mmt_models.errors import UserError
from mmt_models.files import check_exists

PictureFile = Path | zipfile.Path
MAX_PIXELS = 120_000_000  # more than a camera gives
UNREADABLE = (
    *(OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError),
    *(zipfile.BadZipFile, zlib.error, RuntimeError),  # The last is zipfile's, for a password.
)
MAX_ASPECT = 100  # A backbone scales the short side up to its size, and the long one with it.


@contextmanager
def find_pictures(source: Path) -> Iterator[dict[str, PictureFile]]:
    """Yields every picture file under `source`, by its key."""
    check_exists(source)
    if not source.is_dir() and not zipfile.is_zipfile(source):
        raise UserError(f"{source} is neither a folder nor a zip file of pictures.")
    with ExitStack() as stack:
        files: list[PictureFile]
        if source.is_dir():
            files = list(source.rglob("*"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(source))
            root = zipfile.Path(archive)
            files = [root / name for name in archive.namelist()]
        pictures: dict[str, PictureFile] = {}
        for file in sorted(files, key=str):
            if file.name.startswith(".") or not PICTURE_SUFFIX.search(file.name):
                continue
            other = pictures.setdefault(picture_key(file.name), file)
            if other is not file:
                raise UserError(
                    f"{other} and {file} would share one name, since folders and extensions do "
                    "not count. Rename or remove one."
                )
        if not pictures:
            raise UserError(f"{source} holds no pictures (JPEG, PNG, WebP, BMP, GIF or TIFF).")
        yield pictures


def load_picture(file: PictureFile) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, on white where it is transparent."""
    with file.open("rb") as stream, Image.open(stream) as stored:
        width, height = stored.size
        if width * height > MAX_PIXELS or max(stored.size) > MAX_ASPECT * min(stored.size):
            raise ValueError(
                f"it is {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all, "
                f"with one side up to {MAX_ASPECT} times the other"
            )
        upright = ImageOps.exif_transpose(stored)
    if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, not scale it.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    upright = upright.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
