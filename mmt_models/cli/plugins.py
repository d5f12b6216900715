"""A user's own reader, from a file outside the package."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import check_exists
from mmt_models.data.store import KINDS
from mmt_models.models.base import SYSTEMS, register
from mmt_models.models.readers import Reader
from mmt_models.models.transformer import transformer_system


def add_reader(
    name: str, reader: type[Reader], reads: Sequence[str], *, place: str = "decoder"
) -> None:
    """Adds the system `name`: the Transformer, with one `reader` for each kind that it `reads`.

    At the `place` "decoder" the states are the last layer's source context, as in DCCN. At
    "encoder" they are the encoder's final states. The results for two kinds are mixed by a gate.
    """
    if not (isinstance(reader, type) and issubclass(reader, Reader)):
        raise UserError(f"reader must be a subclass of mmt_models.Reader, not {reader!r}.")
    if len(reads) not in (1, 2) or not set(reads) <= set(KINDS):
        raise UserError(f"reads must list one or two of {', '.join(KINDS)}, not {reads!r}.")
    if place not in ("decoder", "encoder"):
        raise UserError(f"place must be decoder or encoder, not {place!r}.")
    if name in SYSTEMS and not SYSTEMS[name].plugin:
        raise UserError(f"The model {name} is built in. Give the reader another name.")
    caller = Path(traceback.extract_stack(limit=2)[0].filename).name
    register(replace(transformer_system(name, tuple(reads), place, reader), plugin=caller))


def load_plugin(path: Path) -> None:
    """Runs the file, which the user has named on the command line."""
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
    if before == SYSTEMS:
        raise UserError(f"The plug-in {path} adds no model. It must call mmt_models.add_reader.")
