"""`--plugin`: a user's file that adds systems."""

import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists


def load_plugin(path: Path) -> None:
    """Runs the file, which the user has named on the command line."""
    from mmt_models.models.registry import SYSTEMS

    check_exists(path)
    before = dict(SYSTEMS)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # As for a script, so that it can import the files beside it.
    try:
        runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:  # Whatever the user's code may raise.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}," for frame in frames if frame.filename == str(path)]
        raise UserError(
            f"The plug-in {path}{lines[-1] if lines else ''} failed. "
            f"{type(error).__name__}: {error}"
        ) from error
    added = [one for name, one in SYSTEMS.items() if one.plugin and one is not before.get(name)]
    # The file may have left the registering to a module that it imports.
    SYSTEMS.update({one.name: replace(one, plugin=path.name) for one in added})
    if not added:
        raise UserError(f"The plug-in {path} adds no model. Call add_system or add_reader in it.")
