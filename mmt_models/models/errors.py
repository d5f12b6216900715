"""The user's error, and the package's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("mmt_models")

EXTRAS = {  # each one's packages
    "mmt": "filelock matplotlib msgspec PIL regex sacrebleu sacremoses safetensors sentencepiece "
    "tabulate tqdm",
    "vision": "timm torchvision",
    "pretrained": "transformers",
    "hdf5": "h5py hdf5plugin",
}


class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy."""


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        for extra, packages in EXTRAS.items():
            if package in packages.split():
                raise UserError(
                    f"This needs {package}, which comes with the extra capsroute[{extra}]. "
                    f'In a clone of capsroute, run: pip install ".[{extra}]"'
                ) from None
        raise


@contextmanager
def explain_no_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # PyTorch's CPU allocator has no error of its own.
        signs = "out of memory", "allocate memory", "bad_alloc"
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)):
            raise
        raise UserError(
            "Out of memory. In training, raise the setting accumulate or choose a smaller model. "
            f"({error!s:.200})"
        ) from None
