"""Files as people save them, writes that never stop half-way, and versioned manifests."""

import gzip
import io
import json
import os
import shutil
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mmt_models.errors import UserError


def clean_line(line: str) -> str:
    """In composed Unicode, with every run of white space as one space."""
    return " ".join(unicodedata.normalize("NFC", line).split())


def decode_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline=None)
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise UserError(f"{name}, line {number}, holds a NUL byte. Save it as UTF-8 text.")
            yield clean_line(line)
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    finally:
        if not stream.closed:
            text.detach()  # The stream stays its owner's to close.


def read_lines(path: Path) -> list[str]:
    """The lines of a text file, which may be gzipped."""
    if not path.exists():
        raise UserError(f"{path} does not exist. {describe_folder(path.parent)}")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            return list(decode_lines(stream, str(path)))  # type: ignore[arg-type]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None


def align(files: dict[str, list[str]]) -> list[list[str]]:
    """Checks that files pair up line by line. Blank lines that they all end in do not count."""
    filled = {name: len(lines) - _blank_tail(lines) for name, lines in files.items()}
    count = max(filled.values())
    if any(len(lines) < count for lines in files.values()):
        sizes = ", ".join(f"{name} has {min(len(lines), count):,}" for name, lines in files.items())
        raise UserError(f"Line counts differ: {sizes}. These files must match line by line.")
    return [lines[:count] for lines in files.values()]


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
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or folder, which becomes `path` once it is complete."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    _remove(scratch)
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        elif path.is_dir():
            path.rmdir()  # Windows does not rename over a folder, even an empty one.
        scratch.replace(path)
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_manifest(path: Path, version: int, content: dict[str, Any]) -> None:
    write_lines(path, [json.dumps({"format": version, **content}, indent=1, ensure_ascii=False)])


def read_manifest(path: Path, version: int, what: str, command: str) -> dict[str, Any]:
    """Reads the manifest of a `what`, a kind of folder that `command` makes."""
    if not path.is_file():
        nearest = path.parent if path.parent.is_dir() else path.parent.parent
        raise UserError(
            f"{path.parent} is not a {what}: it has no {path.name}. Make one with `{command}`. "
            f"{describe_folder(nearest)}"
        )
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        is_newer = content["format"] > version
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Make it again with `{command}`.") from None
    if is_newer:
        raise UserError(
            f"{path.parent} is a {what} of format {content['format']}, and this version reads up "
            f"to format {version}. Upgrade capsroute."
        )
    return content
