"""Which translator a run belongs to."""

from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Self

import msgspec

from mmt_models import UserError, explain_load

FILES = "*.safetensors", "pytorch_model*.bin", "*.json", "*.model", "*.spm", "merges.txt"


class Origin(msgspec.Struct, frozen=True):
    """Where a translator is, and which version of it."""

    name: str
    folder: str | None  # the absolute path, if it is not on the hub
    revision: str  # a commit on the hub, or the digest of the folder's files

    @classmethod
    def find(cls, name: str, revision: str) -> Self:
        if Path(name).is_dir():
            return cls(name, str(Path(name).resolve()), _digest(Path(name)))
        with explain_load(name):
            import transformers

            config = transformers.utils.cached_file(name, "config.json", revision=revision)
        return cls(name, None, Path(str(config)).parent.name)  # The cache names it by its commit.

    def locate(self) -> tuple[str, dict[str, str]]:
        """The arguments of `from_pretrained`. A project may have moved with its translator."""
        if self.folder is None:
            return self.name, {"revision": self.revision}
        for folder in (self.folder, self.name):
            if Path(folder).is_dir() and _digest(Path(folder)) == self.revision:
                return folder, {}
        raise UserError(
            f"The translator that this run was trained on is no longer at {self.folder}, or its "
            "files have changed. Put it back."
        )


def _digest(folder: Path) -> str:
    paths = sorted(path for pattern in FILES for path in folder.resolve().glob(pattern))
    return sha256(b"".join(_file_digest(x, x.stat().st_ctime_ns) for x in paths)).hexdigest()


@cache
def _file_digest(path: Path, changed: int) -> bytes:
    """Gigabytes of weights are read only once, unless they have changed."""
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").digest()
