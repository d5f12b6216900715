"""Padded batches, in an order that depends on the seed and the step alone."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few
from mmt_models.common.settings import TrainingSettings
from mmt_models.data.names import check_folder
from mmt_models.data.store import Features, FeatureStore
from mmt_models.data.tokenizer import END, PAD

log = logging.getLogger(__name__)

Stores = Mapping[str, FeatureStore]  # by kind


class Example(NamedTuple):
    source: list[int]
    target: list[int]
    picture: str


@dataclass(frozen=True)
class Batch:
    source: Tensor  # [B, S], each sentence ending in END and then padded
    target: Tensor  # [B, T], likewise
    features: dict[str, Features]  # by kind


def collate(examples: Sequence[Example], stores: Stores, device: torch.device) -> Batch:
    def pad(sentences: list[list[int]]) -> Tensor:
        length = max(map(len, sentences))
        return torch.tensor([[*s, END, *[PAD] * (length - len(s))] for s in sentences]).to(device)

    pictures = [example.picture for example in examples]
    return Batch(
        pad([example.source for example in examples]),
        pad([example.target for example in examples]),
        {kind: store.lookup(pictures).to(device) for kind, store in stores.items()},
    )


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


def has_picture(picture: str, stores: Stores) -> bool:
    return bool(picture and stores) and all(picture in store for store in stores.values())


def check_listed(name: str, pictures: Iterable[str], stores: Stores, allow_missing: bool) -> None:
    listed = dict.fromkeys(filter(None, pictures))
    for store in stores.values():
        for picture in listed:
            check_folder(picture, store.folders(picture), store.folder)
        if not allow_missing and (missing := [p for p in listed if p not in store]):
            raise UserError(
                f"{store.folder} lacks {len(missing):,} of the pictures that {name} lists: "
                f"{first_few(missing)}. Add them with `mmt features`, or pass "
                "--allow-missing-pictures to go on without them."
            )


def report_coverage(name: str, covered: int, listed: int, sentences: int) -> None:
    """A warning if some name a picture and have none, so that a Python caller sees it too."""
    share = covered / max(sentences, 1)
    log.log(
        logging.WARNING if covered < listed else logging.INFO,
        f"{name}: {covered:,} of {sentences:,} sentences have a picture ({share:.0%})"
        + (f"; without one: {sentences - covered:,}" if covered < sentences else ""),
    )


def check_coverage(name: str, pictures: Sequence[str], stores: Stores, allow_missing: bool) -> int:
    """Reports how many sentences have a picture in every store, and returns that number."""
    check_listed(name, pictures, stores, allow_missing)
    covered = sum(has_picture(picture, stores) for picture in pictures)
    if stores:
        report_coverage(name, covered, sum(map(bool, pictures)), len(pictures))
    return covered
