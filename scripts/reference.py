"""Writes the reference pages of the docs from the code: python -m scripts.reference"""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import capsroute
import mmt_models
from capsroute import tune
from mmt_models.tools.cli import make_parser

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- `make docs` writes this page from the code. Edit the code, not the page. -->"
WIDTH = 100


def call(name: str, function: Any) -> str:
    """Without annotations, which print differently from one version of Python to the next."""
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    text = f"{name}{inspect.Signature(bare)}"
    if len(text) > WIDTH:
        text = f"{name}(\n    " + text[len(name) + 1 : -1].replace(", ", ",\n    ") + ",\n)"
    return f"```python\n{text}\n```"


def markdown(docstring: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if section := re.fullmatch(r"(?s)(\w+:)\n(.*)", paragraph):
            entries = re.sub(r"\n {5,}", " ", section[2])
            yield section[1]
            yield re.sub(r"(?m)^ {4}([*\w, ]+):", r"- `\1`:", entries)
        else:
            yield paragraph


def attributes(kind: type) -> list[str]:
    """As the class declares them, with their comments."""
    if kind.__module__ == "capsroute":  # Its classes claim the package as their file.
        return []
    body = inspect.getsource(kind).split('"""', 2)[-1].partition("    def ")[0]
    found = re.findall(r"(?m)^    ((\w+)(?::| =) .*)", body)
    return [line for line, name in found if is_own(kind, name)]


def describe_class(name: str, kind: type) -> Iterator[str]:
    fields = attributes(kind)
    is_record = hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")
    if "__init__" in vars(kind) and not is_record:
        yield call(name, kind)
    yield from markdown(kind.__doc__ or "")
    if fields:
        yield "\n".join(["```python", *fields, "```"])
    for key in vars(kind):
        member = getattr(kind, key)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if is_method and member.__doc__ and is_own(kind, key):
            yield f"### `{name}.{key}`"
            yield call(key, member)
            yield from markdown(member.__doc__)


def is_own(kind: type, name: str) -> bool:
    """Whether it is public, and not described with a base class."""
    if kind is mmt_models.Translator:  # Its other methods serve the commands.
        return name in ("translate", "n_best", "score")
    bases = (base for base in kind.__mro__[1:] if base.__module__.startswith("mmt_models"))
    return not name.startswith("_") and not any(name in vars(base) for base in bases)


def names(package: ModuleType) -> Iterator[str]:
    yield f"# Reference of `{package.__name__}`"
    yield f"These are the public names. Import them from `{package.__name__}` itself."
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in package.__all__)
    for name in package.__all__:
        value = getattr(package, name)
        yield f"## `{name}`"
        if value is mmt_models.Settings:
            yield "A mapping from the names of settings to their values."
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield call(name, value)
            yield from markdown(value.__doc__)


def option_row(action: argparse.Action) -> str:
    placeholder = action.metavar or action.dest.upper()
    value = placeholder if isinstance(placeholder, str) else " ".join(placeholder)
    words = [*action.option_strings[-1:], *([value] if action.nargs != 0 else [])]
    notes = [(action.help or "") % vars(action)]
    if action.choices:
        notes.append("one of " + ", ".join(f"`{choice}`" for choice in action.choices))
    if action.required:
        notes.append("required")
    if isinstance(action, argparse._AppendAction):
        notes.append("may be repeated")
    meaning = "; ".join(filter(None, notes)).replace("<", "&lt;")
    return f"| `{' '.join(words)}{'...' * (action.nargs == '+')}` | {meaning} |"


def commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    """A section for each command that has no commands of its own."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from commands(command)
            return
    yield f"## `{parser.prog}`"
    if summary := parser.description:
        yield f"{summary[0].upper()}{summary[1:].rstrip('.')}."
    rows = [option_row(action) for action in parser._actions if action.dest != "help"]
    yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def pages() -> dict[Path, str]:
    tuning = argparse.ArgumentParser("python -m capsroute tune")
    tune.add_arguments(tuning)
    parts = {
        "capsroute/reference.md": [*names(capsroute), *commands(tuning)],
        "mmt/reference.md": [*names(mmt_models)],
        "mmt/commands.md": ["# Reference of the commands", *commands(make_parser())],
    }
    return {DOCS / name: "\n\n".join([NOTICE, *some]) + "\n" for name, some in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
