"""Text as people save it."""

import gzip
import io
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from os import PathLike
from pathlib import Path
from typing import IO

from mmt_models.common.errors import UserError

StrPath = str | PathLike[str]
Clean = Callable[[str], str]
MAX_CHARACTERS = 10_000  # in a line; the longest of Multi30K has 255
INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u00ad"))  # BOM, zero-width space, soft hyphen


def clean_line(line: str) -> str:
    """In composed Unicode, with every run of white space as one space."""
    return " ".join(unicodedata.normalize("NFC", line.translate(INVISIBLE)).split())


def decode_lines(
    stream: IO[bytes], name: str, limit: int = MAX_CHARACTERS, clean: Clean = clean_line
) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
    try:
        pieces = iter(lambda: text.readline(limit + 2), "")
        for number, line in enumerate(_join_at_stray_returns(pieces, limit), 1):
            if "\0" in line:
                raise UserError(f"{name}, line {number}, holds a NUL byte. Save it as UTF-8 text.")
            if len(line.removesuffix("\n").removesuffix("\r")) > limit:
                raise UserError(
                    f"{name}, line {number}, is longer than the limit of {limit:,} characters. "
                    "Put one sentence on each line."
                )
            yield clean(line)
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    finally:
        if not stream.closed:
            text.detach()  # The stream stays its owner's to close.


def _join_at_stray_returns(pieces: Iterator[str], limit: int) -> Iterator[str]:
    """A lone CR ends a line only in a file whose first line has no LF to end it."""
    held: list[str] = []
    size, has_lf = 0, False
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        has_lf |= piece.endswith("\n")
        if size > limit and not has_lf:
            break
        if piece.endswith("\n") or size > limit + 1:
            yield "".join(held)
            held, size = [], 0
    yield from ["".join(held)] if held and has_lf else chain(held, pieces)


def check_exists(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. {describe_folder(path.parent)}")


def stream_lines(
    path: Path, limit: int = MAX_CHARACTERS, clean: Clean = clean_line
) -> Iterator[str]:
    """The lines of a text file, which may be gzipped."""
    check_exists(path)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            yield from decode_lines(stream, str(path), limit, clean)  # type: ignore[arg-type]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None


def read_lines(path: Path, limit: int = MAX_CHARACTERS) -> list[str]:
    return list(stream_lines(path, limit))


def read_entries(path: Path) -> list[str]:
    """The lines of a list, without the blank ones at its end."""
    return align({str(path): read_lines(path)})[0]


def align(files: dict[str, list[str]]) -> list[list[str]]:
    """Checks that files pair up line by line. Blank lines that they all end in do not count."""
    filled = {name: len(lines) - _blank_tail(lines) for name, lines in files.items()}
    count = max(filled.values())
    if any(len(lines) < count for lines in files.values()):
        raise line_counts_differ({name: min(len(lines), count) for name, lines in files.items()})
    return [lines[:count] for lines in files.values()]


def align_streams(files: dict[str, Iterable[str]]) -> Iterator[tuple[str, ...]]:
    """`align`, a line at a time. A file alone keeps the blank lines that it ends in."""
    rows, counts = zip_longest(*files.values()), dict.fromkeys(files, 0)
    is_uneven, blank_rows = False, 0
    for row in rows:
        for name, line in zip(files, row, strict=True):
            counts[name] += line is not None
        is_uneven |= None in row and any(row)
        if len(files) > 1 and not any(row):
            blank_rows += 1
        elif not is_uneven:
            yield from [("",) * len(files)] * blank_rows
            yield row
            blank_rows = 0
    if is_uneven:
        raise line_counts_differ(counts)


def line_counts_differ(counts: dict[str, int]) -> UserError:
    sizes = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
    return UserError(f"Line counts differ: {sizes}. These files must match line by line.")


def _blank_tail(lines: list[str]) -> int:
    return next((count for count, line in enumerate(reversed(lines)) if line), len(lines))


def first_few(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (", ..." if len(listed) > limit else "")


def describe_folder(folder: Path) -> str:
    if not folder.is_dir():
        return f"There is no folder {folder}."
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    return f"{folder} holds: {first_few(names, 12)}" if names else f"{folder} is empty."


def is_vacant(folder: Path) -> bool:
    """Hidden files, such as a lock or what a file manager leaves, do not count."""
    return not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
