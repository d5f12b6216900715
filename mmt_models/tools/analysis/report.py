"""Tables as text, Markdown and LaTeX, in which a cell stays text whatever it holds; and plots."""

import io
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tabulate import tabulate

from mmt_models.engine.files import write_file, write_output
from mmt_models.models.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLES = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
# tabulate would escape \textbf, so these stand for it. No cell keeps a control character.
BOLD = {"text": "{}", "markdown": "**{}**", "latex": "\x02{}\x03"}
LATEX = str.maketrans({"\x02": r"\textbf{", "\x03": "}", "|": r"\textbar{}", "±": r"$\pm$"})
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
CURVE, SECONDS_BETWEEN_PLOTS = "curve.png", 60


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


class TrainingCurve:
    """The trainer's callback, which draws the metrics into the run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.drawn_at = folder, time.monotonic()
        _figure(1)  # Training should not end on a missing package.

    def __call__(self, metrics: Sequence[Mapping[str, Any]], is_last: bool) -> None:
        if is_last or time.monotonic() > self.drawn_at + SECONDS_BETWEEN_PLOTS:
            write_file(self.folder, CURVE, _encode(plot_curve(metrics), "png"))
            self.drawn_at = time.monotonic()


def plot_curve(metrics: Sequence[Mapping[str, Any]]) -> "Figure":
    """A panel for each figure of the log, in which training and validation stand together."""
    panels: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for entry in metrics for key in entry):
        if key not in ("step", "tokens", "seconds"):
            panels.setdefault(re.sub("^(train|val)_", "", key), []).append(key)
    figure, steps = _figure(4 * len(panels)), [entry["step"] for entry in metrics]
    figure.subplots_adjust(0.15 / len(panels), 0.15, 0.98, 0.9)
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, title=title, xlabel="update")
        for key in keys:
            axes.plot(steps, [entry.get(key, math.nan) for entry in metrics], marker=".", label=key)
        axes.legend()
    return figure


def plot_by_length(scores: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = _figure(6.5)
    figure.set_layout_engine("constrained")
    axes = figure.subplots()
    lines = [axes.plot(list(bleu), list(bleu.values()), marker="o")[0] for bleu in scores.values()]
    for text in axes.legend(lines, list(scores)).get_texts():
        text.set_parse_math(False)  # A $ in a name is not mathematics.
    axes.set(xlabel="words in the source", ylabel="BLEU")
    write_output(path, _encode(figure, path.suffix[1:].lower()))


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise UserError(f"The plot {path} must end in one of {', '.join(PLOT_SUFFIXES)}.")


def _figure(width: float) -> "Figure":
    from matplotlib.figure import Figure  # It takes half a second.

    return Figure((width, 3.4))


def _encode(figure: "Figure", kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind)
    return content.getvalue()
