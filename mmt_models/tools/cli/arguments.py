"""How a command declares its options, and the options that several commands share."""

import json
import sys
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmt_models.models.errors import UserError

Handler = Callable[[Namespace], None]
Option = Callable[[ArgumentParser], object]
COMMANDS: dict[str, tuple[Handler, Sequence[Option]]] = {}


def command(*options: Option) -> Callable[[Handler], Handler]:
    """The function's name and docstring are the command's. It imports its code when it runs."""

    def register(handler: Handler) -> Handler:
        COMMANDS[handler.__name__.rstrip("_")] = handler, options
        return handler

    return register


def option(name: str, help: str | None = None, **details: Any) -> Option:
    return lambda parser: parser.add_argument(name, help=help, **details)


path = partial(option, type=Path)
required = partial(option, required=True)
required_path = partial(path, required=True)
repeated = partial(option, action="append", default=[])
flag = partial(option, nargs=0, const=True, default=False)


class Once(Action):
    """Stores a value, as argparse does by default, but does not let a later one replace it."""

    def __call__(self, _: ArgumentParser, args: Namespace, value: Any, flag: Any = None) -> None:
        given = vars(args).setdefault("given", set())
        if self.dest in given:
            raise ArgumentError(self, "is given twice. Give it once.")
        given.add(self.dest)
        setattr(args, self.dest, self.const if self.nargs == 0 else value)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip(), value


DEVICE = option("--device", "cpu, cuda, cuda:1, ...; by default a GPU if there is one")
PLUGIN = repeated("--plugin", "a Python file of yours that adds a model", type=Path, metavar="FILE")
SET = repeated("--set", "change a setting, such as seed", type=key_value, metavar="KEY=VALUE")
METEOR = (
    path("--meteor", "the official meteor-1.5.jar", metavar="JAR"),
    flag("--no-paraphrases", "METEOR matches only words and stems, and needs no data folder"),
)
MODEL = (
    repeated("--features", "a store for each kind of feature; a run knows its own", type=Path),
    flag("--allow-missing-pictures", "go on without the listed pictures that the features lack"),
    PLUGIN,
    DEVICE,
)
DECODER = (
    *MODEL,
    option("--backend", "the routing back end; by default the best for the device"),
    option("--guidance", "how strongly the picture counts; by default 1", type=float, metavar="G"),
)
RUN = path("run", "a folder from `mmt train`"), *DECODER
RUNS = path("run", "a folder from `mmt train`; several make an ensemble", nargs="+"), *DECODER
SEARCH = (
    option("--beam", "the beam's width; by default the run's", type=count),
    option("--length-penalty", "scores are divided by the length to this power", type=float),
)
CORPUS = path("--corpus", "the corpus; by default the one of training")
SPLITS = repeated("--split", "the split to use; by default every test set"), CORPUS
FORMAT = (
    option(
        "--format",
        "how to print the results; by default text",
        choices=["text", "markdown", "latex", "json"],
        default="text",
    ),
    option("--json", "short for --format json", dest="format", nargs=0, const="json"),
)


def overrides(args: Namespace) -> dict[str, str]:
    keys = [key for key, _ in args.set]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"--set gives {twice[0]} twice. Give it once.")
    return dict(args.set)


def keywords(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def meteor(args: Namespace, language: str) -> Any:
    """The scorer, or None without --meteor."""
    from mmt_models.engine.metrics import Meteor

    if args.no_paraphrases and not args.meteor:
        raise UserError("--no-paraphrases is an option of METEOR. Name its jar with --meteor.")
    return args.meteor and Meteor(args.meteor, language, not args.no_paraphrases)


def print_results(args: Namespace, figures: Any, tables: Sequence[Any]) -> None:
    from mmt_models.tools.analysis.report import render

    if args.format == "json":
        print(json.dumps(figures, indent=1, ensure_ascii=False))
        print(*dict.fromkeys(n for table in tables for n in table.notes), sep="\n", file=sys.stderr)
    else:
        print(render(tables, args.format))
