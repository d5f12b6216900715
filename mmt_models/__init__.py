"""Translation of a sentence with the help of its picture, on capsroute's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from mmt_models.common.errors import UserError, explain_missing_extra

if TYPE_CHECKING:
    from mmt_models.engine.setup import train
    from mmt_models.engine.translator import Translator, load
    from mmt_models.features.arrays import write_features
    from mmt_models.models.readers import Reader
    from mmt_models.plugins import add_reader

__all__ = ["Reader", "Translator", "UserError", "add_reader", "load", "train", "write_features"]

_HOMES = {
    "Reader": "models.readers",
    "Translator": "engine.translator",
    "add_reader": "plugins",
    "load": "engine.translator",
    "train": "engine.setup",
    "write_features": "features.arrays",
}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `mmt --help` quick, and working without the extras.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
