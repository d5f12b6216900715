"""The `mmt` command."""

import io
import logging
import os
import runpy
import sys
import traceback
from argparse import Action, ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any

from mmt_models.engine.files import check_exists
from mmt_models.models.errors import UserError, explain_missing_extra, explain_no_memory
from mmt_models.tools.cli import data, evaluate, train, translate  # noqa: F401  (the commands)
from mmt_models.tools.cli.arguments import COMMANDS, Once


class Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:
        print(f"mmt {version('capsroute')}")
        parser.exit()


def make_parser() -> ArgumentParser:
    for command in entry_points(group="mmt.commands"):  # of packages that stand on this one
        command.load()
    parser = ArgumentParser("mmt", description="Translate a sentence with the help of its picture.")
    parser.add_argument("--version", action=Version, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (handler, options) in sorted(COMMANDS.items()):
        # Without abbreviations, a later option cannot break a command that works today.
        summary = handler.__doc__
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.register("action", None, Once)
        sub.set_defaults(handler=handler)
        for add_option in options:
            add_option(sub)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log, handler = logging.getLogger("mmt_models"), logging.StreamHandler(sys.stderr)
    is_first_process = os.environ.get("RANK", "0") == "0"  # torchrun's others would only repeat it.
    log.setLevel(logging.INFO if is_first_process else logging.ERROR)
    log.addHandler(handler)
    try:
        with explain_missing_extra(), explain_no_memory():
            for path in getattr(args, "plugin", ()):
                load_plugin(path)
            args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 141
    except (UserError, OSError) as error:
        print(f"mmt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mmt: stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        _drop_unwritable_output()
    return 0


def _drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def load_plugin(path: Path) -> None:
    """Runs the file, which the user has named on the command line."""
    from mmt_models.engine.systems import SYSTEMS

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
