"""The `mmt` command."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from mmt_models.cli.parser import make_parser
from mmt_models.common.errors import UserError, explain_missing_extra, explain_no_memory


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
                from mmt_models.plugins import load_plugin

                load_plugin(path)
            args.function(args)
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
