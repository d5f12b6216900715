"""What a translator is given: raw lines, and tokenised sentences with their pictures' features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mmt_models.common.errors import UserError
from mmt_models.common.files import MAX_CHARACTERS, clean_line
from mmt_models.data.corpus import Split
from mmt_models.data.feature_set import FeatureSet
from mmt_models.features.temporary import Picture

MAX_SUBWORDS = 512
Pictures = Sequence[str | PathLike[str] | Image.Image | None]


class Line(NamedTuple):
    source: str
    picture: Picture | None = None  # None if the input names no pictures at all
    target: str = ""


@dataclass(frozen=True)
class Inputs:
    text: Split
    features: FeatureSet
    name: str = "the input"  # for messages, as is the number of its first line
    first_line: int = 1

    def only(self, lines: Sequence[int]) -> "Inputs":
        return replace(self, text=Split(*([x[n] for n in lines] for x in vars(self.text).values())))

    def is_pictured(self, line: int) -> bool:
        return bool(self.text.source[line]) and self.text.pictures[line] in self.features

    def with_pictures(self, pictures: list[str]) -> "Inputs":
        return replace(self, text=replace(self.text, pictures=pictures))

    def check_lengths(self, sentences: Sequence[list[int]]) -> None:
        for number, tokens in enumerate(sentences, self.first_line):
            if len(tokens) > MAX_SUBWORDS:
                raise UserError(
                    f"Line {number} of {self.name} has {len(tokens):,} subwords, and the limit is "
                    f"{MAX_SUBWORDS}. Put one sentence on each line."
                )


def as_lines(
    sentences: Sequence[str], pictures: Pictures | None, translations: Sequence[str] | None = None
) -> list[Line]:
    """Checks the lists of a Python caller."""
    for name, given in (
        ("sentences", sentences),
        ("pictures", pictures),
        ("translations", translations),
    ):
        if isinstance(given, str | PathLike | Image.Image):
            raise TypeError(f"{name} must be a list, got a single one")
        if given is not None and len(given) != len(sentences):
            raise UserError(f"There are {len(sentences):,} sentences and {len(given):,} {name}.")
    lines = []
    for n, source in enumerate(sentences):
        target = "" if translations is None else translations[n]
        if max(len(source), len(target)) > MAX_CHARACTERS:
            raise UserError(
                f"Sentence {n + 1} is longer than the limit of {MAX_CHARACTERS:,} characters."
            )
        picture = None if pictures is None else _as_picture(pictures[n])
        lines.append(Line(clean_line(source), picture, clean_line(target)))
    return lines


def _as_picture(given: object) -> Picture:
    if not isinstance(given, str | PathLike | Image.Image | None):
        raise UserError(
            f"A picture must be a name, a Path, a PIL image or None, not {type(given).__name__}."
        )
    return Path(given) if isinstance(given, PathLike) else given or ""
