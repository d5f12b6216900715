"""`mmt contrast`: does the picture pick the right translation of an ambiguous sentence?

The files are those of CoMMuTE (Futeral et al. 2023). Two lines in a row make a pair: one sentence
with two pictures, each of which makes another translation the correct one.
"""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmt_models.engine.files import align, first_few, read_lines
from mmt_models.engine.metrics import Measured, ratio
from mmt_models.engine.store import picture_key
from mmt_models.engine.text import TextForm
from mmt_models.models.errors import UserError, log
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.analysis.significance import describe, summarize
from mmt_models.tools.features.pictures import find_pictures, load_or_leave_out
from mmt_models.tools.translator import Line, Picture, Translator


class Item(NamedTuple):
    source: str
    correct: str
    incorrect: str
    picture: str


Pair = tuple[Item, Item]


def read_pairs(folder: Path, form: TextForm) -> list[Pair]:
    if (folder / form.languages).is_dir():
        folder /= form.languages
    names = f"src.{form.source}", f"correct.{form.target}", f"incorrect.{form.target}", "img.order"
    columns = align({str(folder / name): read_lines(folder / name) for name in names})
    items = [Item(*row) for row in zip(*columns, strict=True)]
    if not items or len(items) % 2:
        raise UserError(f"The files of {folder} have {len(items):,} lines. Each pair takes two.")
    pairs = list(zip(items[::2], items[1::2], strict=True))
    for number, (one, other) in enumerate(pairs):
        # In two pairs of the French set, one translation is worded anew in the second line.
        swaps = one.correct == other.incorrect or one.incorrect == other.correct
        if not (all((*one, *other)) and one.source == other.source and swaps):
            raise UserError(
                f"Lines {2 * number + 1} and {2 * number + 2} of the files of {folder} are no "
                "pair. They must have one source, each a picture, and a translation that swaps."
            )
    return pairs


def whole_pairs(pairs: Sequence[Pair], held: Container[str], owner: object) -> list[Pair]:
    """Half a pair would let a model without pictures stray from 50%."""
    missing = [x.picture for pair in pairs for x in pair if x.picture not in held]
    whole = [pair for pair in pairs if all(item.picture in held for item in pair)]
    if not whole:
        raise UserError(f"No pair has both of its pictures in {owner}: {first_few(missing)}.")
    if missing:
        log.warning(
            f"Left out {len(pairs) - len(whole):,} of {len(pairs):,} pairs, for lack of a picture "
            f"in {owner}: {first_few(missing)}"
        )
    return whole


def marks(
    translator: Translator, pairs: Sequence[Pair], files: Mapping[str, Picture]
) -> np.ndarray:
    """[pairs, 2]: 1 where the correct translation has the lower perplexity, and 1/2 for a tie.

    A picture that is not among the `files` is a name in the stores.
    """
    sees = translator.run.translates_with_pictures
    asked = [
        (item.source, item.picture if sees else "", target)
        for pair in pairs
        for item in pair
        for target in (item.correct, item.incorrect)
    ]
    distinct = dict.fromkeys(asked)  # Scored twice, a line could be rounded in two ways.
    lines = (Line(source, files.get(name, name) or None, text) for source, name, text in distinct)
    found = dict(zip(distinct, translator.score_lines(lines, tokenized=False), strict=True))
    per_token = np.reshape([found[x].log_probability / found[x].tokens for x in asked], (-1, 2, 2))
    return (np.sign(per_token[..., 0] - per_token[..., 1]) + 1) / 2


def marks_of_folder(
    translator: Translator, data: Path, images: Path | None, is_stored: bool
) -> np.ndarray:
    """The `marks` of the whole pairs, with pictures from `images` or else from the stores."""
    run, pairs = translator.run, read_pairs(data, translator.run.form)
    if images:
        with find_pictures(images) as found:
            names = {item.picture: picture_key(item.picture) for pair in pairs for item in pair}
            files = {name: found[key][0] for name, key in names.items() if key in found}
            files = {name: file for name, file in files.items() if load_or_leave_out(file)}
            return marks(translator, whole_pairs(pairs, files, images), files)
    if run.translates_with_pictures:
        if not is_stored:
            raise UserError(f"{run.record.model} reads pictures. Name their folder with --images.")
        pairs = whole_pairs(pairs, translator.features, "the features")
    return marks(translator, pairs, {})


def accuracy(found: np.ndarray) -> Measured:
    """Its samples are whole pairs."""
    return ratio(found.sum(1), 2, 100)


def contrast_report(found: np.ndarray) -> tuple[dict[str, Any], list[Table]]:
    both = ratio(found.min(1) == 1, factor=100)
    scores = {"accuracy": summarize(accuracy(found)), "both_right": summarize(both)}
    row = [str(len(found)), *map(describe, scores.values())]
    note = "In brackets: 95% intervals, over pairs. By chance the accuracy is 50%."
    table = Table(["pairs", "accuracy (%)", "both lines right (%)"], [row], [note])
    return {"pairs": len(found), **scores}, [table]
