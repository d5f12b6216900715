"""What a translator is given: raw lines, and tokenised sentences with their pictures' features."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mmt_models.common.errors import UserError
from mmt_models.common.files import MAX_CHARACTERS, clean_line, first_few
from mmt_models.data.corpus import Split
from mmt_models.data.feature_set import FeatureSet
from mmt_models.features.temporary import Picture
from mmt_models.models.search import MAX_SUBWORDS

Pictures = Sequence[str | PathLike[str] | Image.Image | None]


class Line(NamedTuple):
    source: str
    picture: Picture | None = None  # None if the input names no pictures at all
    target: str = ""


@dataclass(frozen=True)
class Inputs:
    text: Split
    features: FeatureSet
    name: str = "the input"  # for messages, as are the numbers of its lines
    numbers: Sequence[int] = range(1, sys.maxsize)

    def only(self, lines: Sequence[int]) -> "Inputs":
        text = Split(*([column[n] for n in lines] for column in vars(self.text).values()))
        return replace(self, text=text, numbers=[self.numbers[n] for n in lines])

    def where(self, *lines: int) -> str:
        """For a message, as in "lines 2, 7 of test.en"."""
        numbers = first_few((str(self.numbers[n]) for n in sorted(lines)), 20)
        count = f" ({len(lines):,} in all)" if len(lines) > 20 else ""
        return f"line{'s' * (len(lines) > 1)} {numbers}{count} of {self.name}"

    def is_pictured(self, line: int) -> bool:
        return bool(self.text.source[line]) and self.text.pictures[line] in self.features

    def with_pictures(self, pictures: list[str]) -> "Inputs":
        return replace(self, text=replace(self.text, pictures=pictures))

    def check_lengths(
        self, sentences: Sequence[list[int]], limit: int = MAX_SUBWORDS, title: str = "Line"
    ) -> None:
        for number, tokens in zip(self.numbers, sentences, strict=False):
            if len(tokens) > limit:
                raise UserError(
                    f"{title} {number} of {self.name} has {len(tokens):,} subwords, and the limit "
                    f"is {limit}. Put one sentence on each line."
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
