"""Translation of a sentence with the help of its picture, on capsroute's kernels."""

import importlib
import re
from pathlib import Path
from typing import Any

from mmt_models.models.errors import explain_missing_extra

# The stub lists the public names once, for type checkers and for this file. Importing each on its
# first use keeps `mmt --help` quick, and lets the models work without the extras.
_STUB = Path(__file__).with_name("__init__.pyi").read_text(encoding="utf-8")
_MODULES = {name: module for module, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra():
        return getattr(importlib.import_module(_MODULES[name]), name)
