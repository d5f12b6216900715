"""Padded batches, in an order that depends on the seed and the step alone."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.data.store import Features, FeatureStore
from mmt_models.data.text import END, PAD
from mmt_models.errors import UserError
from mmt_models.files import first_few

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
    examples: Sequence[Example], size: int, unit: str, order: np.ndarray | None = None
) -> list[list[int]]:
    """Indices, in batches of `size` sentences or padded tokens. `order` breaks ties in length."""
    lengths = np.array([(len(e.source) + 1, len(e.target) + 1) for e in examples]).reshape(-1, 2)
    longer = lengths.max(1)
    ties = np.arange(len(examples)) if order is None else order
    batches: list[list[int]] = []
    for index in np.lexsort((ties, longer)).tolist():
        cost = longer[index] if unit == "tokens" else 1
        if not batches or (len(batches[-1]) + 1) * cost > size:
            batches.append([])
        batches[-1].append(index)
    return batches


def training_batches(
    examples: Sequence[Example], size: int, unit: str, seed: int, first_step: int
) -> Iterator[list[Example]]:
    """Shuffled epochs without end, starting after `first_step` batches."""
    first_epoch, skip = divmod(first_step, len(group_by_length(examples, size, unit)))
    for epoch in count(first_epoch):
        random = np.random.default_rng([seed, epoch])
        batches = group_by_length(examples, size, unit, random.permutation(len(examples)))
        for number in random.permutation(len(batches))[skip:]:
            yield [examples[index] for index in batches[number]]
        skip = 0


def check_coverage(name: str, pictures: Sequence[str], stores: Stores, allow_missing: bool) -> int:
    """Reports how many sentences have a picture in every store, and returns that number."""
    if not stores:
        return 0
    listed = [picture for picture in pictures if picture]
    for store in stores.values():
        missing = list(dict.fromkeys(picture for picture in listed if picture not in store))
        if missing and not allow_missing:
            raise UserError(
                f"{store.folder} lacks {len(missing):,} of the pictures that {name} lists: "
                f"{first_few(missing)}. Add them with `mmt features`, or pass "
                "--allow-missing-pictures to go on without them."
            )
    covered = sum(all(picture in store for store in stores.values()) for picture in listed)
    share = covered / max(len(pictures), 1)
    log.info(f"{name}: {covered:,} of {len(pictures):,} sentences have a picture ({share:.0%})")
    return covered
