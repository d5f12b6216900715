"""Tables as text, Markdown and LaTeX. A cell stays text, whatever it holds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

STYLES = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
# tabulate would escape \textbf, so these stand for it. No cell keeps a control character.
BOLD = {"text": "{}", "markdown": "**{}**", "latex": "\x02{}\x03"}
LATEX = str.maketrans({"\x02": r"\textbf{", "\x03": "}", "|": r"\textbar{}", "±": r"$\pm$"})


class Bold(str):
    """A cell that Markdown and LaTeX print in bold."""


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def render(tables: Sequence[Table], style: str = "text") -> str:
    return "\n\n".join(_render(table, style) for table in tables)


def _render(table: Table, style: str) -> str:
    headers, *rows = ([_cell(text, style) for text in row] for row in (table.headers, *table.rows))
    body = tabulate(rows, headers, STYLES[style], disable_numparse=True)
    if style == "latex":
        # After a row's \\, LaTeX would take [ or * for an option; and its default font has no |.
        body = re.sub(r"(?m)^ *(?=[\[*])", " {}", body).translate(LATEX)
    start = {"text": "", "markdown": "- ", "latex": "% "}[style]
    notes = "\n".join(start + _cell(note, style) for note in table.notes)
    return f"{body}\n\n{notes}" if notes else body


def _cell(text: str, style: str) -> str:
    safe = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    safe = re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", safe) if style == "markdown" else safe
    return BOLD[style].format(safe) if isinstance(text, Bold) else safe
