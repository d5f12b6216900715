"""Our own folders: a versioned manifest, and one writer at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mmt_models.errors import UserError
from mmt_models.files import describe_folder, is_vacant, write_lines

LOCK = ".lock"


@dataclass(frozen=True)
class Format:
    """A kind of folder. Its manifest is written last, so what it lists is whole."""

    what: str
    manifest: str
    version: int
    command: str  # that makes one

    def is_at(self, folder: Path) -> bool:
        return (folder / self.manifest).is_file()

    def read(self, folder: Path, **types: Any) -> dict[str, Any]:
        """The manifest's entries, which must have these types."""
        if not self.is_at(folder):
            raise UserError(
                f"{folder} is not a {self.what}: it has no {self.manifest}. Make one with "
                f"`{self.command}`. {describe_folder(folder if folder.is_dir() else folder.parent)}"
            )
        try:
            content = json.loads((folder / self.manifest).read_text(encoding="utf-8-sig"))
            is_newer = content["format"] > self.version
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(folder, f"{self.manifest}: {error}") from None
        if is_newer:
            raise UserError(
                f"{folder} is a {self.what} of format {content['format']}, and this version reads "
                f"up to format {self.version}. Upgrade capsroute."
            )
        for key, kind in types.items():
            if not isinstance(content.get(key), kind):
                raise self.damaged(folder, f"{self.manifest} has no valid {key}")
        return {key: content.get(key) for key in types}

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        text = json.dumps({"format": self.version, **content}, indent=1, ensure_ascii=False)
        write_lines(folder / self.manifest, [text])
        self._unfinished(folder).unlink(missing_ok=True)

    def damaged(self, folder: Path, cause: object) -> UserError:
        return UserError(
            f"The {self.what} {folder} is damaged ({cause!s:.300}). Copy it again, or make a new "
            f"one with `{self.command}`."
        )

    def check_usable(self, folder: Path) -> None:
        """Refuses a folder that holds something else."""
        if not (self.is_at(folder) or is_vacant(folder) or self._unfinished(folder).exists()):
            raise UserError(f"{folder} exists and is not a {self.what}. Choose another folder.")

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        self.check_usable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another process is writing the {self.what} {folder}. Wait for it, or stop it."
            ) from None
        with lock:
            if not self.is_at(folder):
                self._unfinished(folder).touch()
            yield

    def _unfinished(self, folder: Path) -> Path:
        """Marks a folder as ours while it has no manifest, in case the process is killed."""
        return folder / f".{self.manifest}.pending"
