"""DCCN, the dynamic context-guided capsule network of Lin et al. 2020.

It is a Transformer in whose last decoder layer the picture changes each token's source context C,
the result of its attention to the source. With x_i the cells of a grid, or the detected regions:

    u_i = relu(W dropout(x_i) + b)                      the capsules
    m = ContextRouting(C, u)                            Algorithm 1           RoutingReader
    a = sigmoid(W_g m_grid + W_r m_regions)                                   PictureReader
    C <- a m_grid + (1 - a) m_regions                                         DCCN.at_site

A region's x_i is the expected source embedding of its class. Algorithm 1 starts from m_j = C and
b_ij = 0, and with the votes u_j|i = W_j u_i it repeats

    rho_ij = tanh(pearson(u_i, W_m m_j))
    v_j = sum_i (softmax(b)_ij + rho_ij) u_j|i
    m_j <- m_j * W_v v_j
    b_ij <- b_ij + rho_ij (u_j|i . v_j)                 with the rho of the new m_j

The paper's ablations put another of the READERS in the place of routing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from capsroute import ContextRouting
from mmt_models.models.base import Batch, DataSpec, EncoderOut, Features, RoutingTrace, State
from mmt_models.models.errors import UserError
from mmt_models.models.prior import WordPrior
from mmt_models.models.readers import (
    AgreementReader,
    AttentionReader,
    CapsuleReader,
    MeanReader,
    PictureCache,
    Reader,
    RoutingSettings,
    View,
)
from mmt_models.models.settings import Count, Part, Settings, Weight, resolve, section
from mmt_models.models.transformer import WORD_BIAS, Transformer


@dataclass(frozen=True)
class PlacementSettings:
    placement: Literal["context", "output", "encoder"] = "context"  # a site of the Transformer
    reading_layers: Count = 1  # the decoder's last, each with readers of its own; 0 is half


@dataclass(frozen=True)
class PriorSettings:
    word_prior: Weight = 0.0


class RoutingReader(CapsuleReader):
    """m = ContextRouting(C, items), which multiplies the states C by gates.

    `gated_ones` is the routing's `readout_dim`, with which m = C + W (g - 1).
    """

    settings_class = RoutingSettings

    def __init__(self, feature_width: int, width: int, settings: Settings) -> None:
        super().__init__(feature_width, width, settings)
        if settings.get("precision") == "fp16" and self.settings.scale == "none":
            raise UserError("Unscaled routing overflows fp16. Set precision to bf16 or fp32.")
        ones = self.settings.gated_ones
        self.routing = ContextRouting(
            width,
            width,
            self.settings.num_outputs,
            readout_dim=ones or None,
            bias=self.settings.bias,
            iterations=self.settings.iterations,
            softmax_over=self.settings.softmax_over,
            scale=self.settings.scale,
            dropout=self.settings.routing_dropout,
            backend=self.settings.backend,
        )
        self.routing.vote_weight.detach().mul_(self.settings.init_gain)
        if ones:
            # Runs store W as `output`, so it is registered here, and the routing only calls it.
            self.output = self.routing.readout
            del self.routing.readout
            vars(self.routing)["readout"] = self.output
            if not self.settings.bias:  # The routing would start it at 0.
                nn.Linear.reset_parameters(self.output)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.capsules(features)

    def forward(self, states: Tensor, seen: Any, mask: Tensor) -> Tensor:
        # Prepared capsules hold their mask.
        read = self.routing(states, seen, mask if torch.is_tensor(seen) else None)
        return read.where(mask.any(1)[:, None, None], states) if self.needs_items else read

    def without_picture(self, states: Tensor) -> Tensor:
        own, bias = self.settings, self.routing.gate_bias
        if own.gated_ones and bias is not None and not self.training:
            # With no items, each iteration multiplies the ones by the bias alone.
            g = bias[-own.gated_ones :] ** own.iterations
            return states + self.output(g.repeat(own.num_outputs) - 1)
        return states if self.needs_items else self.routing(states, states[:, :0])

    def for_decoding(self, seen: Tensor, mask: Tensor) -> Any:
        return self.routing.prepare(seen, mask)

    def trace_routing(self, states: Tensor, seen: Tensor, mask: Tensor) -> dict[str, Tensor]:
        trace = self.routing.trace(states, seen, mask)
        return {"weights": trace.weights, "c": trace.c, "rho": trace.rho}

    @property
    def needs_items(self) -> bool:
        """Without a bias, the gates of no items are 0, which would erase the text."""
        return not (self.settings.bias or self.settings.gated_ones)


READERS: dict[str, type[Reader]] = {
    "routing": RoutingReader,
    "attention": AttentionReader,
    "agreement": AgreementReader,
    "mean": MeanReader,
}


@cache
def reader_choice(kind: str) -> type:
    """The section whose one key, such as `grid_reader`, names the reader of a kind."""
    key = f"{kind}_reader", Literal[tuple(READERS)], "routing"
    return make_dataclass("ReaderChoice", [key], frozen=True)


def chosen_reader(kind: str, settings: Settings) -> type[Reader]:
    return READERS[resolve([reader_choice(kind)], settings)[f"{kind}_reader"]]


class PictureReader(nn.Module):
    """A reader for each kind of feature, and the gate between two.

    Without a `reader`, the settings name one for each kind. The gate gives a m_1 + (1 - a) m_2,
    with a = sigmoid(W_1 m_1 + W_2 m_2).
    """

    class_tokens: Tensor
    class_offsets: Tensor

    def __init__(
        self, settings: Settings, data: DataSpec, width: int, reader: type[Reader] | None = None
    ) -> None:
        super().__init__()
        self.readers: dict[str, Reader] = {}
        for kind, spec in sorted(data.features.items()):
            make = reader or chosen_reader(kind, settings)
            self.readers[kind] = make(width if spec.class_names else spec.width, width, settings)
            self.add_module(kind, self.readers[kind])
        self.gate = nn.Linear(2 * width, width) if len(self.readers) == 2 else None
        self.class_kinds = {kind for kind, spec in data.features.items() if spec.class_names}
        tokens = [token for name in data.class_tokens for token in name]
        offsets = [0, *accumulate(map(len, data.class_tokens))][:-1]
        for name, values in (("class_tokens", tokens), ("class_offsets", offsets)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    @staticmethod
    def parts(settings: Settings, kinds: Sequence[str], *more: type) -> Iterator[Part]:
        """For `add_system`: the keys that name the readers, and those of the named ones."""
        for kind in kinds:
            yield (reader_choice(kind),)
            yield (chosen_reader(kind, settings).settings_class, *more)

    def calibrate(self, features: Mapping[str, Features]) -> None:
        for kind in self.readers.keys() - self.class_kinds:  # A class's embedding is learnt.
            _, values, mask, _ = features[kind]
            items = values.flatten(0, 1) if mask is None else values[mask]
            self.readers[kind].calibrate_items(items)

    def look(self, batch: Batch, embeddings: Tensor) -> PictureCache:
        """`embeddings` is the source's table, from which a region's class names get meaning."""
        views = {}
        for kind, reader in self.readers.items():
            rows, vectors, mask, _ = batch.features[kind]
            if mask is None:
                mask = vectors.new_ones(vectors.shape[:2], dtype=torch.bool)
            else:
                vectors = vectors.masked_fill(~mask[..., None], 0)
            if kind in self.class_kinds:
                classes = embedding_bag(self.class_tokens, embeddings, self.class_offsets)
                vectors = vectors.to(classes.dtype) @ (classes * embeddings.shape[1] ** 0.5)
            elif not reader.casts_features:
                vectors = vectors.to(embeddings.dtype)
            has_picture = mask.new_zeros(len(batch.source)).index_fill(0, rows, True)
            views[kind] = View(has_picture, reader.look(vectors, mask), mask)
        return PictureCache(views)

    def for_decoding(self, cache: PictureCache) -> PictureCache:
        views = {
            kind: view._replace(seen=self.readers[kind].for_decoding(view.seen, view.mask))
            for kind, view in cache.views.items()
        }
        return PictureCache(views)

    def forward(self, states: Tensor, cache: PictureCache) -> Tensor:
        results, a = self._read_each(states, cache)
        return results[0] if a is None else a * results[0] + (1 - a) * results[1]

    def trace(self, states: Tensor, cache: PictureCache) -> RoutingTrace | None:
        maps = {
            kind: found
            for kind, (_, seen, mask) in cache.views.items()
            if (found := self.readers[kind].trace_routing(states, seen, mask))
        }
        return RoutingTrace(maps, self._read_each(states, cache)[1]) if maps else None

    def trace_during(self, call: Callable[[], object]) -> RoutingTrace | None:
        """Of the states that `call` gives this reader: all at once, or one token after another."""
        given: list[Any] = []
        with self.register_forward_pre_hook(lambda _, arguments: given.append(arguments)):
            call()
        return self.trace(torch.cat([states for states, _ in given], dim=1), given[0][1])

    def _read_each(self, states: Tensor, cache: PictureCache) -> tuple[list[Tensor], Tensor | None]:
        results = [self._read(kind, states, x) for kind, x in cache.views.items()]
        return results, self.gate(torch.cat(results, dim=-1)).sigmoid() if self.gate else None

    def _read(self, kind: str, states: Tensor, view: View) -> Tensor:
        reader, (has_picture, seen, mask) = self.readers[kind], view
        some = states if len(mask) == len(states) else states[has_picture]
        # The reader runs even on no rows, so that each parameter has a gradient in every process.
        read = reader(some, seen, mask)
        if some is states:
            return read
        result = read.new_empty(states.shape)
        result[has_picture] = read
        result[~has_picture] = self.without_picture(reader, states[~has_picture]).to(read.dtype)
        return result

    def without_picture(self, reader: Reader, states: Tensor) -> Tensor:
        return reader.without_picture(states)


class DCCN(Transformer):
    """The dynamic context-guided capsule network of Lin et al. 2020.

    It is a `Transformer` that reads the one or two kinds of feature in `data`, by default with
    routing in its last decoder layer.
    """

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__(settings, data)
        # The readers' names, and the order in which they are added, are part of the saved format.
        self.site, self.readers = self._add_readers({**vars(self.settings), **settings}, data)
        self.word_prior = None
        if weight := section(PriorSettings, settings).word_prior:
            self.word_prior = WordPrior(data.features["grid"].width, len(data.target), weight)

    def _add_readers(
        self, settings: Settings, data: DataSpec, reader: type[Reader] | None = None, site: str = ""
    ) -> tuple[str, Mapping[int, PictureReader]]:
        """Returns the site at which they read, and the reader of each layer that has one."""
        own, chosen = self.settings, section(PlacementSettings, settings)
        site = site or chosen.placement
        if chosen.reading_layers > (most := 1 if site == "encoder" else own.layers):
            raise UserError(
                f"reading_layers can be at most {most} here, not {chosen.reading_layers}. It "
                "counts the decoder layers whose source context reads the picture."
            )
        layers = range(own.layers)[::-1][: chosen.reading_layers or max(1, most // 2)]
        by_layer = {i: PictureReader(settings, data, own.width, reader) for i in layers}
        self.picture, *earlier = by_layer.values()
        self.earlier_pictures = nn.ModuleList(earlier)
        return site, by_layer

    @staticmethod
    def parts(settings: Settings, kinds: Sequence[str]) -> Iterator[Part]:
        yield from PictureReader.parts(settings, kinds, PlacementSettings)
        if "grid" in kinds:
            yield (PriorSettings,)

    def extras(self, batch: Batch) -> dict[Any, Any]:
        seen = {i: reader.look(batch, self.source_embeddings) for i, reader in self.readers.items()}
        if self.word_prior is None or self.training:  # It would give away a training pair's words.
            return seen
        return {**seen, WORD_BIAS: self.word_prior(batch)}

    def at_site(self, extras: dict[Any, Any], layer: int, site: str, states: Tensor) -> Tensor:
        if site != self.site or layer not in self.readers:
            return states
        # The search need not carry what only the encoder reads.
        cache = extras.pop(layer) if site == "encoder" else extras[layer]
        return self.readers[layer](states, cache)

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, State]:
        encoded, state = super().start(batch, beams)
        for i in self.readers.keys() & encoded.extras.keys():
            encoded.extras[i] = self.readers[i].for_decoding(encoded.extras[i])
        return encoded, state

    def calibrate(self, features: Mapping[str, Features]) -> None:
        for reader in self.readers.values():
            reader.calibrate(features)

    def learn_from_pictures(self, batches: Iterable[Batch]) -> None:
        if self.word_prior is not None:
            self.word_prior.fit(batches)

    def trace(self, batch: Batch) -> RoutingTrace | None:
        """Of the last layer that reads."""
        trace = self.readers[max(self.readers)].trace_during(lambda: self(batch))
        return trace and trace._replace(side="source" if self.site == "encoder" else "target")
