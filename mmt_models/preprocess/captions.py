"""Captions without a translation, which training can mask and restore."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath, clean_line, stream_lines
from mmt_models.data.corpus import TRAIN, Split
from mmt_models.data.names import PICTURE_SUFFIX, picture_key

log = logging.getLogger(__name__)


def read_captions(
    source: StrPath | None, target: StrPath | None, splits: Mapping[str, Split]
) -> Split | None:
    """One side of each line is blank. Those of a validation or test picture would be a leak."""
    if source is None and target is None:
        return None
    rows = [(caption, "", name) for name, caption in _rows(source)]
    rows += [("", caption, name) for name, caption in _rows(target)]
    held_out = {picture_key(x) for k, split in splits.items() if k != TRAIN for x in split.pictures}
    kept = [row for row in rows if picture_key(row[2]) not in held_out]
    if not kept:
        raise UserError("Every caption is of a validation or test picture. Give others.")
    if len(kept) < len(rows):
        log.warning(f"Left out {len(rows) - len(kept):,} captions of validation or test pictures.")
    return Split(*map(list, zip(*kept, strict=True)))


def _rows(path: StrPath | None) -> Iterator[tuple[str, str]]:
    if path is None:
        return
    is_empty = True
    for number, line in enumerate(stream_lines(Path(path), clean=str), 1):
        fields = [_unquoted(clean_line(field)) for field in line.rstrip().split("\t")]
        if len(fields) == 2 and all(fields) and not PICTURE_SUFFIX.search(fields[1]):
            is_empty = False
            yield fields[0], fields[1]
        elif any(fields):
            raise UserError(
                f"{path}, line {number}, must hold a picture's name, a tab and a caption, in "
                "that order and with nothing else."
            )
    if is_empty:
        raise UserError(f"{path} holds no captions.")


def _unquoted(field: str) -> str:
    """A spreadsheet puts quotes around some fields, and doubles those inside them."""
    return field[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', field) else field
