"""The training curve, and scores by length."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmt_models.common.errors import UserError
from mmt_models.common.writing import write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PANELS = {
    "negative log-likelihood": ("train_nll", "val_nll"),
    "KL": ("train_kl", "val_kl"),
    "latent dimensions in use": ("active_dimensions",),
    "BLEU": ("val_bleu",),
}


def plot_curve(metrics: Sequence[Mapping[str, Any]]) -> bytes:
    panels = {title: keys for title, keys in PANELS.items() if keys[0] in metrics[0]}
    figure, steps = _figure(4 * len(panels)), [entry["step"] for entry in metrics]
    figure.subplots_adjust(0.15 / len(panels), 0.15, 0.98, 0.9)
    for axes, (title, keys) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for key in keys:
            axes.plot(steps, [entry[key] for entry in metrics], marker=".", label=key)
        axes.set(title=title, xlabel="update")
        axes.legend(loc="upper right" if keys[0] == "train_nll" else "lower right")
    return _encode(figure, "png")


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
