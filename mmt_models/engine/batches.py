"""What a model is fed: sentences, their pictures' features, and padded batches of both."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.engine.corpus import Split
from mmt_models.engine.files import StrPath, first_few
from mmt_models.engine.settings import TrainingSettings
from mmt_models.engine.store import FeatureStore, check_folder
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.models.errors import UserError, log
from mmt_models.models.search import MAX_SUBWORDS
from mmt_models.models.tokenizer import Tokenizer

MARGIN = 1.25  # New pictures of the same kind reach a little past those of training.


@dataclass(frozen=True)
class FeatureSet:
    """Without stores, it says of every sentence that it has no picture."""

    specs: Mapping[str, FeatureSpec]
    stores: Mapping[str, FeatureStore] = field(default_factory=dict)
    allow_missing: bool = False

    @classmethod
    def open(cls, paths: Iterable[StrPath], allow_missing: bool = False) -> "FeatureSet":
        stores: dict[str, FeatureStore] = {}
        for store in (FeatureStore(Path(path)) for path in paths):
            if (other := stores.setdefault(store.spec.kind, store)) is not store:
                raise UserError(
                    f"{other.folder} and {store.folder} both hold {store.spec.kind} features. Give "
                    "one store of each kind; `mmt features` adds pictures to an existing store."
                )
        return cls({kind: store.spec for kind, store in stores.items()}, stores, allow_missing)

    def __contains__(self, picture: Any) -> bool:
        return bool(picture and self.stores) and all(picture in s for s in self.stores.values())

    def lookup(self, pictures: Sequence[str]) -> dict[str, Features]:
        return {
            kind: self.stores[kind].lookup(pictures) if self.stores else Features.empty(spec)
            for kind, spec in self.specs.items()
        }

    def check_listed(self, name: str, pictures: Iterable[str]) -> None:
        listed = dict.fromkeys(filter(None, pictures))
        for store in self.stores.values():
            for picture in listed:
                check_folder(picture, store.folders(picture), store.folder)
            if not self.allow_missing and (missing := [p for p in listed if p not in store]):
                raise UserError(
                    f"{store.folder} lacks {len(missing):,} of the pictures that {name} lists: "
                    f"{first_few(missing)}. Add them with `mmt features`, or pass "
                    "--allow-missing-pictures to go on without them."
                )

    def check_coverage(self, name: str, pictures: Sequence[str]) -> int:
        """Reports how many sentences have a picture in every store, and returns that number."""
        self.check_listed(name, pictures)
        covered = sum(picture in self for picture in pictures)
        if self.stores:
            report_coverage(name, covered, sum(map(bool, pictures)), len(pictures))
        return covered


def report_coverage(name: str, covered: int, listed: int, sentences: int) -> None:
    """A warning if some name a picture and have none, so that a Python caller sees it too."""
    share = covered / max(sentences, 1)
    log.log(
        logging.WARNING if covered < listed else logging.INFO,
        f"{name}: {covered:,} of {sentences:,} sentences have a picture ({share:.0%})"
        + (f"; without one: {sentences - covered:,}" if covered < sentences else ""),
    )


def sizes_of(features: Features) -> list[float | None]:
    """The root mean square of each picture's present items. None if it has none."""
    _, values, mask, _ = features
    pictures = values if mask is None else (x[kept] for x, kept in zip(values, mask, strict=True))
    return [x.double().square().mean().sqrt().item() if len(x) else None for x in pictures]


@dataclass(frozen=True)
class PictureSizes:
    """Those of a run's training pictures, for one kind of feature."""

    smallest: float
    usual: float
    largest: float

    @classmethod
    def of(cls, sizes: Iterable[float | None]) -> "PictureSizes | None":
        found = sorted(size for size in sizes if size is not None)
        seen = [size for size in found if size]
        return cls(found[0], median(seen), found[-1]) if seen else None

    def bound(self, features: Features) -> Features:
        """A picture of a size that training never came near is scaled to the usual one.

        If it is all zeros, it shows nothing, and its sentence has no picture.
        """
        low, high = self.smallest / MARGIN, self.largest * MARGIN
        sizes = enumerate(sizes_of(features))
        strange = {n: size for n, size in sizes if size is not None and not low <= size <= high}
        if not strange:
            return features
        values, kept = features.values.clone(), torch.ones_like(features.rows, dtype=torch.bool)
        for n, size in strange.items():
            if size:
                values[n] = values[n].double() * (self.usual / size)
            else:
                kept[n] = False
        parts = features._replace(values=values)
        return Features._make(None if part is None else part[kept] for part in parts)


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


class Example(NamedTuple):
    source: list[int]
    target: list[int]
    picture: str
    text: str = ""  # of the source, for a transform
    is_target_language: bool = True  # False if the target is a caption in the source's language


def pad_tokens(
    sentences: Sequence[list[int]], tokenizer: Tokenizer, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The tokens and their mask."""
    longest, end, padding = max(map(len, sentences)), tokenizer.end_id, tokenizer.pad_id
    tokens = torch.tensor([[*s, end, *[padding] * (longest - len(s))] for s in sentences])
    mask = torch.arange(longest + 1) <= torch.tensor(list(map(len, sentences)))[:, None]
    return tokens.to(device), mask.to(device)


def group_by_length(
    examples: Sequence[Example],
    size: int,
    unit: str,
    order: np.ndarray | None = None,
    is_sorted: bool = True,
) -> list[list[int]]:
    """Indices, in batches of `size` sentences or padded tokens. `order` breaks ties in length."""
    lengths = np.array([max(len(e.source), len(e.target)) + 1 for e in examples])
    ties = np.arange(len(examples)) if order is None else order
    batches: list[list[int]] = []
    longest = 0
    for index in (np.lexsort((ties, lengths)) if is_sorted else ties).tolist():
        cost = lengths[index] if unit == "tokens" else 1
        longest = max(longest, cost)
        if not batches or (len(batches[-1]) + 1) * longest > size:
            batches.append([])
            longest = cost
        batches[-1].append(index)
    return batches


def training_batches(
    examples: Sequence[Example], settings: TrainingSettings, first_step: int
) -> Iterator[list[Example]]:
    """Epochs without end, starting after `first_step` batches."""
    size, unit = settings.batch_size, settings.batch_unit
    batches = group_by_length(examples, size, unit, is_sorted=settings.shuffle)
    first_epoch, skip = divmod(first_step, len(batches))
    for epoch in count(first_epoch):
        order = np.arange(len(batches))
        if settings.shuffle:
            random = np.random.default_rng([settings.seed, epoch])
            batches = group_by_length(examples, size, unit, random.permutation(len(examples)))
            order = random.permutation(len(batches))
        for number in order[skip:]:
            yield [examples[index] for index in batches[number]]
        skip = 0
