"""Raw sentences in, translations out, a portion at a time."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from mmt_models.common.errors import UserError
from mmt_models.common.files import MAX_CHARACTERS, clean_line
from mmt_models.data.batches import has_picture, report_coverage
from mmt_models.data.moses import detokenize
from mmt_models.data.tokenizer import warn_of_subword_marks
from mmt_models.decoding import Candidate, Engine, Likelihood
from mmt_models.engine.run import Run, find_device
from mmt_models.features.temporary import Picture, PictureSupply

log = logging.getLogger(__name__)

PORTION = 1_000  # Enough lines to fill batches of one length, and all that is held in memory.


class Line(NamedTuple):
    source: str
    picture: Picture | None = None  # None if the input names no pictures at all
    target: str = ""


class Pipeline:
    def __init__(self, run: Run, features: Sequence[Path], device: torch.device) -> None:
        self.run, self.supply = run, PictureSupply(run, features, device)
        self.model = run.load_model(device)

    def translate(
        self,
        lines: Iterable[Line],
        count: int,
        tokenized: bool,
        allow_missing: bool,
        portion: int = PORTION,
    ) -> Iterator[list[Candidate]]:
        language = self.run.record.target_language
        for engine, _, source, pictures in self.portions(lines, allow_missing, portion):
            found = engine.search(source, pictures, count)
            texts = [candidate.text for candidates in found for candidate in candidates]
            finished = iter(texts if tokenized else detokenize(texts, language))
            for candidates in found:
                yield [Candidate(next(finished), score) for _, score in candidates]

    def score(
        self, lines: Iterable[Line], tokenized: bool, allow_missing: bool
    ) -> Iterator[Likelihood]:
        for engine, some, source, pictures in self.portions(lines, allow_missing):
            target = [line.target for line in some]
            target = (
                target if tokenized else self.run.tokenize(target, self.run.record.target_language)
            )
            yield from engine.score(source, target, pictures)

    def portions(
        self, lines: Iterable[Line], allow_missing: bool, size: int = PORTION
    ) -> Iterator[tuple[Engine, list[Line], list[str], list[str]]]:
        """Each portion's engine, its lines, their tokenised source and their pictures' names."""
        run, waiting, done, covered, listed = self.run, iter(lines), 0, 0, 0
        allow_missing |= run.record.allow_missing_pictures
        while some := list(islice(waiting, size)):
            if not done and some[0].picture is None and run.translates_with_pictures:
                log.warning(f"No pictures are named, so {run.record.model} has the text alone.")
            if not done and some[0].picture is not None and not run.translates_with_pictures:
                log.warning(f"{run.why_no_pictures}, so the pictures are not used.")
            source = [line.source for line in some]
            warn_of_subword_marks(source, "The input", done + 1)
            pictures = [line.picture or "" for line in some]
            with self.supply.provide(pictures, allow_missing) as (stores, names):
                engine = Engine(run, self.model, stores, first_line=done + 1)
                yield engine, some, run.tokenize(source, run.record.source_language), names
                covered += sum(has_picture(name, stores) for name in names)
            done, listed = done + len(some), listed + sum(map(bool, pictures))
        if run.translates_with_pictures:
            report_coverage("the input", covered, listed, done)


class Translator:
    """A trained run, ready to translate. `load` makes one."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def translate(
        self,
        sentences: Sequence[str],
        pictures: Sequence[str | PathLike[str] | Image.Image | None] | None = None,
        *,
        tokenized: bool = False,
        allow_missing_pictures: bool = False,
    ) -> list[str]:
        """One lower-cased translation for each raw sentence; a blank one stays blank.

        Each of `pictures` is a string that names one in the features, a `pathlib.Path` of a
        picture file, a PIL image, or "" or None for none.
        """
        if isinstance(sentences, str) or isinstance(pictures, str | PathLike | Image.Image):
            raise TypeError("sentences and pictures must be lists, got a single one")
        if pictures is not None and len(pictures) != len(sentences):
            raise UserError(
                f"There are {len(sentences):,} sentences and {len(pictures):,} pictures."
            )
        for number, sentence in enumerate(sentences, 1):
            if len(sentence) > MAX_CHARACTERS:
                raise UserError(
                    f"Sentence {number} is longer than the limit of {MAX_CHARACTERS:,} characters."
                )
        lines = [Line(clean_line(sentence)) for sentence in sentences]
        if pictures is not None:
            given = map(_as_picture, pictures)
            lines = [Line(line.source, p) for line, p in zip(lines, given, strict=True)]
        found = self._pipeline.translate(lines, 1, tokenized, allow_missing_pictures)
        return [candidates[0].text if candidates else "" for candidates in found]


def _as_picture(given: object) -> Picture:
    if not isinstance(given, str | PathLike | Image.Image | None):
        raise UserError(
            f"A picture must be a name, a Path, a PIL image or None, not {type(given).__name__}."
        )
    return Path(given) if isinstance(given, PathLike) else given or ""


def load(
    run: str | PathLike[str],
    features: Sequence[str | PathLike[str]] = (),
    *,
    device: str | torch.device | None = None,
) -> Translator:
    """Opens a run folder. `features` are stores; by default those that it was trained with."""
    paths = [Path(path) for path in features]
    return Translator(Pipeline(Run.open(Path(run)), paths, find_device(device)))
