"""Our own folders: a versioned manifest, digests that tie files to it, and one writer at a time."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mmt_models.engine.files import describe_folder, explain_write_errors, path_inside, write_file
from mmt_models.models.errors import UserError

LOCK = ".lock"
Manifest = TypeVar("Manifest")
# All metadata is one JSON entry, since safetensors writes several in random order. Files of
# format 1 have neither this entry nor a digest.
ENTRY, DIGEST = "mmt", "sha256"


def digest(content: Any) -> str:
    """The SHA-256 of bytes, or of anything else as JSON."""
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def encode_json(content: Any) -> bytes:
    # A path that is not UTF-8 holds lone surrogates, whose backslash escapes are JSON's too.
    text = json.dumps(content, indent=1, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")


@contextmanager
def locked(folder: Path, name: str, timeout: float) -> Iterator[None]:
    path = path_inside(folder, name)
    with explain_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        try:
            lock = FileLock(path).acquire(timeout=timeout)
        except Timeout:
            raise UserError(
                f"Another process is writing {path.parent}. Wait for it, or stop it."
            ) from None
    with lock:
        yield


@dataclass(frozen=True)
class Format:
    """A kind of folder. Its manifest is written last, so what it lists is whole."""

    what: str
    manifest: str
    version: int
    command: str  # that makes one

    def is_at(self, folder: Path) -> bool:
        return (folder / self.manifest).is_file()

    def read(self, folder: Path) -> dict[str, Any]:
        """The manifest, of this version or an older one."""
        if not self.is_at(folder):
            raise UserError(
                f"{folder} is not a {self.what}: it has no {self.manifest}. Make one with "
                f"`{self.command}`. {describe_folder(folder if folder.is_dir() else folder.parent)}"
            )
        try:
            content = json.loads((folder / self.manifest).read_bytes())
            is_newer = msgspec.convert(content["format"], int) > self.version
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(folder, f"{self.manifest}: {error}") from None
        if is_newer:
            raise UserError(
                f"{folder} is a {self.what} of format {content['format']}, and this version reads "
                f"up to format {self.version}. Upgrade capsroute."
            )
        return content

    def parse(self, folder: Path, content: Any, kind: type[Manifest]) -> Manifest:
        try:
            return msgspec.convert(content, kind)
        except msgspec.ValidationError as error:
            raise self.damaged(folder, f"{self.manifest}: {error}") from None

    def check_names(self, folder: Path, *names: str) -> None:
        """Of those in a manifest that become part of a file's name."""
        for name in names:
            if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
                raise self.damaged(folder, f"{name!r} in {self.manifest} is not a plain name")

    def read_file(self, folder: Path, name: str, wanted: str | None) -> bytes:
        """A file with the digest that the manifest has for it. Format 1 has none."""
        if not (folder / name).is_file():
            raise self.damaged(folder, f"{name} is missing")
        content = (folder / name).read_bytes()
        if wanted is not None and digest(content) != wanted:
            raise self.damaged(folder, f"{name} is not the file that {self.manifest} lists")
        return content

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        write_file(folder, self.manifest, encode_json({"format": self.version, **content}))
        self._unfinished(folder).unlink(missing_ok=True)

    def damaged(self, folder: Path, cause: object) -> UserError:
        return UserError(
            f"The {self.what} {folder} is damaged ({cause!s:.300}). Copy it again, or make a new "
            f"one with `{self.command}`."
        )

    def check_usable(self, folder: Path) -> None:
        """Refuses a folder that holds something else, apart from hidden files such as a lock."""
        is_vacant = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
        if not (is_vacant or self.is_at(folder) or self._unfinished(folder).exists()):
            raise UserError(f"{folder} exists and is not a {self.what}. Choose another folder.")

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        self.check_usable(folder)
        with locked(folder, LOCK, timeout=0):
            if not self.is_at(folder):
                write_file(folder, self._unfinished(folder).name, b"")
            yield

    def _unfinished(self, folder: Path) -> Path:
        """Marks a folder as ours while it has no manifest, in case the process is killed."""
        return folder / f".{self.manifest}.pending"


class DamagedTensors(UserError):
    pass


def tensors_digest(tensors: dict[str, Tensor]) -> str:
    return digest(save(_separate(tensors)))


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # safetensors refuses tensors that share memory.
    layout = torch.contiguous_format
    return {name: x.to("cpu", copy=True, memory_format=layout) for name, x in tensors.items()}


def _content_digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """It does not depend on the order in which a version of safetensors lays tensors out."""
    total = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, x in sorted(tensors.items()):
        total.update(name.encode())
        total.update(x.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def save_tensors(
    folder: Path, name: str, tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    copies = _separate(tensors)
    entry = json.dumps(metadata | {DIGEST: _content_digest(copies, metadata)})
    write_file(folder, name, save(copies, {ENTRY: entry}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        content = path.read_bytes()
        tensors = {name: x.clone() for name, x in load(content).items()}
        # The file begins with the length of its JSON header.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = header.get("__metadata__") or {}
        metadata = dict(json.loads(metadata[ENTRY])) if ENTRY in metadata else metadata
    except (SafetensorError, FileNotFoundError, ValueError, TypeError) as error:
        raise DamagedTensors(f"{path} is missing or damaged ({error}). Copy it again.") from None
    if (wanted := metadata.pop(DIGEST, None)) and wanted != _content_digest(tensors, metadata):
        raise DamagedTensors(f"{path} is damaged (its digest does not match). Copy it again.")
    return tensors, metadata
