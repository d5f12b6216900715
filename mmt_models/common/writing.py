"""The one way to write a file: whole or not at all, and never outside its folder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mmt_models.common.errors import UserError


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
