"""Captions without a translation, which training can mask and restore."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath, clean_line, stream_lines
from mmt_models.data.corpus import TRAIN, Split
from mmt_models.data.names import PICTURE_SUFFIX, picture_key

log = logging.getLogger(__name__)

NAMES_HEADING = re.compile(r"(?i)((image|img|picture|photo|file|name|id|path)s?[ _-]?)+")
TEXT_HEADING = re.compile(r"(?i)(caption|comment|description|sentence|text)s?")
Rows = dict[int, list[str]]  # two fields, by line number


def read_captions(
    source: StrPath | None, target: StrPath | None, splits: Mapping[str, Split]
) -> Split | None:
    """One side of each line is blank. Those of a validation or test picture would be a leak."""
    if source is None and target is None:
        return None
    keys = {name: set(map(picture_key, split.pictures)) for name, split in splits.items()}
    known = set().union(*keys.values())
    rows = [(caption, "", name) for name, caption in _named_captions(source, known)]
    rows += [("", caption, name) for name, caption in _named_captions(target, known)]
    held_out = set().union(*(some for name, some in keys.items() if name != TRAIN))
    kept = [row for row in rows if picture_key(row[2]) not in held_out]
    if not kept:
        raise UserError("Every caption is of a validation or test picture. Give others.")
    if len(kept) < len(rows):
        log.warning(f"Left out {len(rows) - len(kept):,} captions of validation or test pictures.")
    return Split(*map(list, zip(*kept, strict=True)))


def _named_captions(path: StrPath | None, known: Collection[str]) -> list[tuple[str, str]]:
    """Each picture's name and caption, whichever column comes first, and without a header."""
    if path is None:
        return []

    def is_name(field: str) -> bool:
        return picture_key(field) in known or bool(PICTURE_SUFFIX.search(field.partition("#")[0]))

    rows = _rows(Path(path))
    if rows and not any(map(is_name, first := rows[min(rows)])):
        others = [any(map(is_name, fields)) for fields in rows.values()][1:]
        if any(map(NAMES_HEADING.fullmatch, first)) or (others and all(others)):
            log.info(f"{path}, line {min(rows)}, is taken as a header.")
            del rows[min(rows)]
    if not rows:
        raise UserError(f"{path} holds no captions.")
    for test in (is_name, str.isdecimal, lambda field: " " not in field):
        if (column := _column_of_names(path, rows, test)) is not None:
            break
    else:
        raise UserError(
            f"Nothing shows which column of {path} names the pictures. Write the names with their "
            "extension, as in 42.jpg."
        )
    for number, fields in rows.items():
        if PICTURE_SUFFIX.search(fields[1 - column]):
            raise UserError(f"{path}, line {number}, has a picture's name in place of a caption.")
    return [(fields[column], fields[1 - column]) for fields in rows.values()]


def _column_of_names(path: StrPath, rows: Rows, is_name: Callable[[str], bool]) -> int | None:
    """By the lines in which just one field passes for a name."""
    first_lines: dict[int, int] = {}
    for number, (left, right) in rows.items():
        if is_name(left) != is_name(right):
            first_lines.setdefault(int(is_name(right)), number)
    if len(first_lines) > 1:
        raise UserError(
            f"{path} seems to name the picture first on line {first_lines[0]}, and last on line "
            f"{first_lines[1]}. Keep to one order, and write the names with their extension."
        )
    return next(iter(first_lines), None)


def _rows(path: Path) -> Rows:
    rows, columns, width = Rows(), None, 0
    for number, line in enumerate(stream_lines(path, clean=str), 1):
        fields = [_unquoted(clean_line(field)) for field in line.split("\t")]
        if not rows:  # A header can pick two of several columns.
            headings = NAMES_HEADING, TEXT_HEADING
            found = [[n for n, x in enumerate(fields) if one.fullmatch(x)] for one in headings]
            columns = found[0] + found[1] if len(found[0]) == len(found[1]) == 1 else None
            width = len(fields)
        filled = [x for n, x in enumerate(fields) if x and (columns is None or n in columns)]
        if len(filled) == 2 and not (columns and any(fields[width:])):
            rows[number] = filled
        elif any(fields):
            raise UserError(
                f"{path}, line {number}, must hold a picture's name, a tab and a caption, and "
                "nothing else. More columns need a header that calls these image and caption."
            )
    return rows


def _unquoted(field: str) -> str:
    """A spreadsheet puts quotes around some fields, and doubles those inside them."""
    return field[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', field) else field
