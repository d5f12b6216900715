"""Reading text as people save it, and writing a file whole or not at all."""

import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, zip_longest
from os import PathLike
from pathlib import Path
from typing import IO, Any

from mmt_models.models.errors import UserError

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


def align(files: dict[str, list[str]]) -> list[list[str]]:
    """Checks that files pair up line by line. Blank lines that they all end in do not count."""
    rows = list(align_streams(files))
    return [[row[n] for row in rows] for n in range(len(files))]


def align_streams(files: Mapping[str, Iterable[str]]) -> Iterator[tuple[str, ...]]:
    """`align`, a line at a time. A file alone keeps the blank lines that it ends in."""
    rows, counts = zip_longest(*files.values()), dict.fromkeys(files, 0)
    is_uneven, blank_rows = False, 0
    for row in rows:
        for name, line in zip(files, row, strict=True):
            counts[name] += line is not None
        is_uneven |= None in row and any(row)
        if len(files) > 1 and not any(row):
            blank_rows += 1
            continue
        if not is_uneven:
            yield from [("",) * len(files)] * blank_rows
            yield row
        blank_rows = 0
    if is_uneven:
        filled = max(counts.values()) - blank_rows
        raise line_counts_differ({name: min(n, filled) for name, n in counts.items()})


def line_counts_differ(counts: dict[str, int]) -> UserError:
    sizes = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
    return UserError(f"Line counts differ: {sizes}. These files must match line by line.")


def first_few(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (", ..." if len(listed) > limit else "")


def describe_folder(folder: Path) -> str:
    if not folder.is_dir():
        return f"There is no folder {folder}."
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    return f"{folder} holds: {first_few(names, 12)}" if names else f"{folder} is empty."


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"{path} could not be written: {error.strerror or error}. What was saved before is "
            "whole. Put that right, then run the command again."
        ) from None


def path_inside(folder: Path, name: str) -> Path:
    """A folder may come from someone else, so no link or `..` in `name` may lead out of it."""
    path = folder / name
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise UserError(f"{path.parent} leads out of {folder}, so nothing is written there.")
    return path


@contextmanager
def atomic(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """A file that takes its name once it is complete. It replaces a link, not the link's target."""
    path = path_inside(folder, name)
    scratch = path.with_name(f".{path.name}.partial")
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.unlink(missing_ok=True)
        try:
            with scratch.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_file(folder: Path, name: str, content: bytes) -> None:
    with atomic(folder, name) as file:
        file.write(content)


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_file(path.parent, path.name, encode_lines(lines))


def check_output(path: Path, inputs: Iterable[Path | None]) -> None:
    """Of a file that the user names, before the work that it is to hold."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if path.is_file() and any(one and one.exists() and one.samefile(path) for one in inputs):
        raise UserError(f"{path} is also an input of this command. Name another file to write.")


def write_output(path: Path, content: bytes) -> None:
    """Of a file that the user names, which may be a link, a pipe or a device."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        with explain_write_errors(path):
            path.write_bytes(content)
    else:
        write_file(path.parent, path.name, content)


def progress_bar(*iterable: Any, hidden: bool = False, **options: Any) -> Any:
    """It shows at a terminal only."""
    from tqdm import tqdm  # `mmt --help` imports this file, and works without the extras.

    return tqdm(*iterable, disable=hidden or None, **options)
