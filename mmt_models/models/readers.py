"""How the decoder reads a picture: one routing layer for each kind of feature, and their gate."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from capsroute import ContextRouting, PreparedCapsules
from mmt_models.data.store import Features
from mmt_models.models.base import DataShape
from mmt_models.models.layers import Dropout
from mmt_models.settings import choice, number


@dataclass(frozen=True)
class RoutingSettings:
    placement: str = choice("context", "output")  # before or after attention's output projection
    feature_dropout: float = number(0.3, least=0, below=1)
    num_outputs: int = number(1, least=1)
    iterations: int = number(3, least=1)
    routing_dropout: float = number(0.27, least=0, below=1)
    softmax_over: str = choice("inputs", "outputs")
    scale: str = choice("mean", "sqrt", "none")
    bias: bool = True
    backend: str = choice("auto", "reference", "cpu", "triton", "cuda")


class View(NamedTuple):
    """One kind of feature, for the P of B sentences that have a picture."""

    has_picture: Tensor  # [B] bool
    capsules: Tensor | PreparedCapsules  # [P, N, width]
    mask: Tensor | None  # [P, N]

    def keep(self, sentences: Tensor) -> "View":
        pictures = sentences[self.has_picture]
        mask = None if self.mask is None else self.mask[pictures]
        return View(self.has_picture[sentences], self.capsules[pictures], mask)


class RoutingReader(nn.Module):
    def __init__(self, feature_width: int, width: int, settings: RoutingSettings) -> None:
        super().__init__()
        self.to_capsules = nn.Sequential(
            Dropout(settings.feature_dropout), nn.Linear(feature_width, width), nn.ReLU()
        )
        self.routing = ContextRouting(
            width,
            width,
            settings.num_outputs,
            bias=settings.bias,
            iterations=settings.iterations,
            softmax_over=settings.softmax_over,
            scale=settings.scale,
            dropout=settings.routing_dropout,
            backend=settings.backend,
        )

    def look(self, vectors: Tensor, mask: Tensor | None, has_picture: Tensor, reuse: bool) -> View:
        capsules = self.to_capsules(vectors)
        if reuse:
            return View(has_picture, self.routing.prepare(capsules, mask), None)
        return View(has_picture, capsules, mask)

    def forward(self, context: Tensor, view: View) -> Tensor:
        """Routes [B, T, width]. A sentence without a picture is routed over no capsules."""
        routed = self.routing(context[view.has_picture], view.capsules, view.mask)
        if len(routed) == len(context):
            return routed
        blind = context[~view.has_picture]
        result = routed.new_empty(context.shape)
        result[view.has_picture] = routed
        result[~view.has_picture] = self.routing(blind, blind[:, :0])
        return result


class PictureReader(nn.Module):
    """m = a m_grid + (1 - a) m_regions, with a = sigmoid(W_g m_grid + W_r m_regions)."""

    class_subwords: Tensor
    class_offsets: Tensor

    def __init__(self, data: DataShape, width: int, settings: RoutingSettings) -> None:
        super().__init__()
        self.placement = settings.placement
        self.readers = {
            kind: RoutingReader(width if spec.class_names else spec.width, width, settings)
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

    def look(
        self, features: dict[str, Features], sentences: int, embeddings: Tensor, reuse: bool
    ) -> dict[str, View]:
        """`embeddings` is the source's table, from which a region's class names get meaning."""
        views = {}
        for kind, reader in self.readers.items():
            rows, values, mask, _ = features[kind]
            vectors = values.to(embeddings.dtype)
            if mask is not None:
                vectors = vectors.masked_fill(~mask[..., None], 0)
            if kind in self.class_kinds:
                classes = embedding_bag(self.class_subwords, embeddings, self.class_offsets)
                vectors = vectors @ (classes * embeddings.shape[1] ** 0.5)
            has_picture = rows.new_zeros(sentences, dtype=torch.bool).index_fill(0, rows, True)
            views[kind] = reader.look(vectors, mask, has_picture, reuse)
        return views

    def forward(self, context: Tensor, views: dict[str, View]) -> Tensor:
        results = [reader(context, views[kind]) for kind, reader in self.readers.items()]
        if self.gate is None:
            return results[0]
        a = self.gate(torch.cat(results, dim=-1)).sigmoid()
        return a * results[0] + (1 - a) * results[1]
