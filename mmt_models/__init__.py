"""Translation of a sentence with the help of its picture, on capsroute's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from mmt_models.errors import UserError, explain_missing_extra

if TYPE_CHECKING:
    from mmt_models.training import train
    from mmt_models.translate import Translator, load

__all__ = ["Translator", "UserError", "load", "train"]

_HOMES = {"Translator": "translate", "load": "translate", "train": "training"}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `mmt --help` quick, and working without the extras.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
