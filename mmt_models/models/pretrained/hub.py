"""Loading one version of a model from Hugging Face's hub or a folder, with no code of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Self

import msgspec

from mmt_models.models.errors import UserError, explain_missing_extra

FILES = "*.safetensors", "pytorch_model*.bin", "*.json", "*.model", "*.spm", "merges.txt"


@contextmanager
def explain_load(name: str) -> Iterator[None]:
    """A context that turns a failure to load the model `name` into a `UserError`."""
    try:
        with explain_missing_extra():
            yield
    except UserError:
        raise
    except Exception as error:  # transformers and its parsers raise errors of every type.
        cause = "it needs code of its own" if "trust_remote_code" in str(error) else str(error)
        raise UserError(f"transformers could not load {name}: {cause:.500}") from None


def from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained`, safe for a name from someone else's run."""
    with explain_load(name):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if auto_class.startswith("AutoModel"):  # A config could ask for a kernel from the hub.
            options = {"attn_implementation": "eager", "weights_only": True, **options}
        load = getattr(transformers, auto_class).from_pretrained
        return load(name, trust_remote_code=False, **options)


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
