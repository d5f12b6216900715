"""The translations that a run keeps, each tied to its inputs. None is ever overwritten."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mmt_models.common.folders import digest, encode_json, locked
from mmt_models.common.writing import encode_lines, write_file

log = logging.getLogger(__name__)

FOLDER, INDEX = "translations", "inputs.json"  # It maps the inputs' digest to their output's.


@dataclass(frozen=True)
class Outputs:
    run: Path
    name: str  # the split's, and then what differs from the run's own settings
    language: str

    def find(self, inputs: str) -> list[str] | None:
        if wanted := self._index().get(inputs):
            for name in (self._name(), self._name(wanted)):
                if (content := self._read(name)) is not None and digest(content) == wanted:
                    return content.decode().split("\n")[:-1]
        return None

    def keep(self, inputs: str, lines: Sequence[str]) -> None:
        """An earlier translation of that name moves to one with its digest."""
        content, name = encode_lines(lines), self._name()
        with locked(self.run, f"{FOLDER}/.lock", timeout=60):
            if (old := self._read(name)) not in (None, content):
                write_file(self.run, self._name(digest(old)), old or b"")
                log.info(f"The earlier translation is now {self.run / self._name(digest(old))}")
            write_file(self.run, name, content)
            if self.find(inputs) is None:  # Another device may round otherwise: the first counts.
                index = self._index() | {inputs: digest(content)}
                write_file(self.run, f"{FOLDER}/{INDEX}", encode_json(index))
        log.info(f"Wrote {self.run / name}")

    def export(self, folder: Path, lines: Sequence[str]) -> None:
        """Into a folder of the user's, where another file may have the plain name."""
        content, path = encode_lines(lines), folder / Path(self._name()).name
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            path = folder / Path(self._name(digest(content))).name
        write_file(folder, path.name, content)
        log.info(f"Wrote {path}")

    def _name(self, content_digest: str = "") -> str:
        parts = self.name, content_digest[:12], self.language
        return f"{FOLDER}/{'.'.join(filter(None, parts))}"

    def _read(self, name: str) -> bytes | None:
        path = self.run / name
        return path.read_bytes() if path.is_file() and not path.is_symlink() else None

    def _index(self) -> dict[str, str]:
        """A damaged one costs only the time to translate again."""
        try:
            return msgspec.json.decode(self._read(f"{FOLDER}/{INDEX}") or "{}", type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return {}
