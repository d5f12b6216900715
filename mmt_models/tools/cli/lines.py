"""The sentences, pictures and translations that a command line names, a line at a time."""

import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from mmt_models.engine.files import align_streams, check_exists, decode_lines, stream_lines
from mmt_models.engine.store import check_folder, picture_folder, picture_key
from mmt_models.models.errors import UserError
from mmt_models.tools.features.pictures import PictureFile, find_pictures
from mmt_models.tools.translator import Line, Picture


@contextmanager
def input_lines(
    args: Namespace, allow_missing: bool, translations: Path | None = None
) -> Iterator[Iterator[Line]]:
    """A zip file of pictures stays open for as long as this context."""
    if args.image and args.image_list:
        raise UserError("--image is for all lines, and --image-list for each. Give one of them.")
    if args.images and not args.image_list:
        raise UserError("--images needs --image-list, which names each line's picture in it.")
    if args.image:
        check_exists(args.image)
    paths = args.input, args.image_list, translations
    if args.input and all(path.is_file() for path in paths if path):
        deque(_rows(*paths), maxlen=0)  # A fault in the last line shows before any work is done.
    with find_pictures(args.images) if args.images else nullcontext(None) as files:
        find = partial(_find, args=args, files=files, allow_missing=allow_missing)
        yield (
            Line(source, args.image if name is None else find(name), target or "")
            for source, name, target in _rows(*paths)
        )


def _rows(
    source: Path | None, pictures: Path | None, translations: Path | None
) -> Iterator[tuple[str, str | None, str | None]]:
    name = str(source or "standard input")
    files: dict[str, Iterable[str]] = {
        name: stream_lines(source) if source else decode_lines(sys.stdin.buffer, name)
    }
    for title, path in (("the list", pictures), ("the translation", translations)):
        if path:
            files[f"{title} {path}"] = stream_lines(path)
    for row in align_streams(files):
        yield row[0], row[1] if pictures else None, row[-1] if translations else None


def _find(
    name: str, args: Namespace, files: dict[str, list[PictureFile]] | None, allow_missing: bool
) -> Picture:
    """A file if there is one and no --features are given, and otherwise a name in the stores."""
    if not name or args.features:
        return name
    if files is not None:
        copies = files.get(picture_key(name), [])
        if not copies and not allow_missing:
            raise UserError(
                f"{args.images} lacks {name}, which {args.image_list} lists. Add it, or pass "
                "--allow-missing-pictures."
            )
        check_folder(name, [picture_folder(copy.listed_as) for copy in copies], args.images)
        return copies[0] if copies else ""
    return next((p for p in (args.image_list.parent / name, Path(name)) if os.path.isfile(p)), name)  # noqa: PTH113
