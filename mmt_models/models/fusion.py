"""A reader for each kind of feature, the gate between two, and sentences without a picture."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from mmt_models.common.settings import Settings
from mmt_models.data.store import Features
from mmt_models.models.base import DataShape
from mmt_models.models.layers import Residual
from mmt_models.models.readers import CapsuleReader, Reader, RoutingReader, StandardizedLinear


class View(NamedTuple):
    """One kind of feature, for the P of B sentences that have a picture."""

    has_picture: Tensor  # [B] bool
    seen: Any  # what the reader's `look` gave: P rows
    mask: Tensor  # [P, items]


Views = dict[str, View]


def keep_views(views: Views, sentences: Tensor) -> Views:
    kept = {}
    for kind, (has_picture, seen, mask) in views.items():
        pictures = sentences[has_picture].nonzero()[:, 0]
        kept[kind] = View(has_picture[sentences], seen[pictures], mask[pictures])
    return kept


class PictureReader(nn.Module):
    """m = a m_grid + (1 - a) m_regions, with a = sigmoid(W_g m_grid + W_r m_regions)."""

    class_subwords: Tensor
    class_offsets: Tensor

    def __init__(
        self, readers: Mapping[str, type[Reader]], data: DataShape, settings: Settings
    ) -> None:
        super().__init__()
        width = settings["width"]
        self.readers = {
            kind: readers[kind](width if spec.class_names else spec.width, width, settings)
            for kind, spec in sorted(data.features.items())
        }
        for kind, reader in self.readers.items():
            self.add_module(kind, reader)
        self.gate = nn.Linear(2 * width, width) if len(self.readers) == 2 else None
        self.class_kinds = {kind for kind, spec in data.features.items() if spec.class_names}
        subwords = [token for name in data.class_subwords for token in name]
        offsets = [0, *accumulate(map(len, data.class_subwords))][:-1]
        for name, values in (("class_subwords", subwords), ("class_offsets", offsets)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def calibrate(self, features: Mapping[str, Features]) -> None:
        for kind in self.readers.keys() - self.class_kinds:  # A class's embedding is learnt.
            _, values, mask, _ = features[kind]
            for module in self.readers[kind].modules():
                if isinstance(module, StandardizedLinear):
                    module.calibrate(values.flatten(0, 1) if mask is None else values[mask])

    def look(
        self, features: dict[str, Features], sentences: int, embeddings: Tensor, reuse: bool
    ) -> Views:
        """`embeddings` is the source's table, from which a region's class names get meaning."""
        views = {}
        for kind, reader in self.readers.items():
            rows, vectors, mask, _ = features[kind]
            if mask is None:
                mask = vectors.new_ones(vectors.shape[:2], dtype=torch.bool)
            else:
                vectors = vectors.masked_fill(~mask[..., None], 0)
            if kind in self.class_kinds:
                classes = embedding_bag(self.class_subwords, embeddings, self.class_offsets)
                vectors = vectors.to(classes.dtype) @ (classes * embeddings.shape[1] ** 0.5)
            elif not isinstance(reader, CapsuleReader):  # Ours convert a few pictures at a time.
                vectors = vectors.to(embeddings.dtype)
            seen = reader.look(vectors, mask)
            if reuse and isinstance(reader, RoutingReader):
                seen = reader.routing.prepare(seen, mask)
            has_picture = rows.new_zeros(sentences, dtype=torch.bool).index_fill(0, rows, True)
            views[kind] = View(has_picture, seen, mask)
        return views

    def forward(self, states: Tensor, views: Views) -> Tensor:
        results = [_read(reader, states, views[kind]) for kind, reader in self.readers.items()]
        if self.gate is None:
            return results[0]
        a = self.gate(torch.cat(results, dim=-1)).sigmoid()
        return a * results[0] + (1 - a) * results[1]


class PictureSublayer(PictureReader):
    """Adds what was read to the states, as any sub-layer of the Transformer does."""

    def __init__(
        self,
        readers: Mapping[str, type[Reader]],
        data: DataShape,
        settings: Settings,
        around: Residual,
        projection: nn.Module | None = None,
    ) -> None:
        super().__init__(readers, data, settings)
        self.around, self.projection = around, projection or nn.Identity()

    def forward(self, states: Tensor, views: Views) -> Tensor:
        read = super().forward(self.around.enter(states), views)
        return self.around.leave(states, self.projection(read))


def _read(reader: Reader, states: Tensor, view: View) -> Tensor:
    has_picture, seen, mask = view
    if len(mask) == len(states):
        return reader(states, seen, mask)
    # The reader runs even on no rows, so that each parameter has a gradient in every process.
    read, blind = reader(states[has_picture], seen, mask), states[~has_picture]
    if isinstance(reader, CapsuleReader):
        blind = reader.without_picture(blind)
    result = read.new_empty(states.shape)
    result[has_picture], result[~has_picture] = read, blind.to(read.dtype)
    return result
