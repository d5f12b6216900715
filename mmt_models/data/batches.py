"""Padded batches, in an order that depends on the seed and the step alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.common.settings import TrainingSettings
from mmt_models.data.store import Features
from mmt_models.data.tokenizer import Tokenizer


class Example(NamedTuple):
    source: list[int]
    target: list[int]
    picture: str
    text: str = ""  # of the source, so that its words can be masked
    tag: tuple[int, ...] = ()  # tokens that stand before a masked source


@dataclass(frozen=True)
class Batch:
    source: Tensor  # [B, S], each sentence with its end token, and then padded
    source_mask: Tensor  # [B, S], False at padding
    target: Tensor  # [B, T], likewise
    target_mask: Tensor
    features: dict[str, Features]  # of each kind that the model reads


def pad(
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
