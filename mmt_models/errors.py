"""The user's error."""

from collections.abc import Iterator
from contextlib import contextmanager

EXTRAS = {
    "mmt": (
        "filelock",
        "matplotlib",
        "PIL",
        "sacrebleu",
        "sacremoses",
        "safetensors",
        "sentencepiece",
        "tabulate",
        "tqdm",
    ),
    "vision": ("timm", "torchvision"),
    "regions": ("transformers",),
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
            if package in packages:
                raise UserError(
                    f"This needs {package}, which comes with the extra capsroute[{extra}]. "
                    f'In a clone of capsroute, run: pip install ".[{extra}]"'
                ) from None
        raise
