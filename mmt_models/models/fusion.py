"""Where the picture enters the Transformer: a reader for each kind of feature, at each site."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, make_dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Count, Settings, TrainingSettings, Weight, resolve, section
from mmt_models.data.batches import Batch
from mmt_models.data.store import KINDS, Features
from mmt_models.models.base import DataSpec, EncoderOut, RoutingTrace, State
from mmt_models.models.layers import Residual
from mmt_models.models.prior import WordPrior
from mmt_models.models.readers import READERS, Reader
from mmt_models.models.registry import Part, add_system
from mmt_models.models.transformer import WORD_BIAS, Transformer

PLACES = ("decoder", "encoder", "encoder-sublayer", "decoder-sublayers")


@dataclass(frozen=True)
class PlacementSettings:
    placement: Literal["context", "output", "encoder"] = "context"  # a site of the Transformer
    reading_layers: Count = 1  # the decoder's last, each with readers of its own; 0 is half


@dataclass(frozen=True)
class PriorSettings:
    word_prior: Weight = 0.0


@cache
def reader_choice(kind: str) -> type:
    """The section whose one key, such as `grid_reader`, names the reader of a kind."""
    key = f"{kind}_reader", Literal[tuple(READERS)], "routing"
    return make_dataclass("ReaderChoice", [key], frozen=True)


def chosen_reader(kind: str, settings: Settings) -> type[Reader]:
    return READERS[resolve([reader_choice(kind)], settings)[f"{kind}_reader"]]


class View(NamedTuple):
    """One kind of feature, for the P of B sentences that have a picture."""

    has_picture: Tensor  # [B] bool
    seen: Any  # what the reader's `look` gave: P rows
    mask: Tensor  # [P, items]


@dataclass(frozen=True)
class PictureCache:
    views: dict[str, View]

    def __getitem__(self, sentences: Tensor) -> "PictureCache":
        kept = {}
        for kind, (has_picture, seen, mask) in self.views.items():
            pictures = sentences[has_picture].nonzero()[:, 0]
            kept[kind] = View(has_picture[sentences], seen[pictures], mask[pictures])
        return PictureCache(kept)


class PictureReader(nn.Module):
    """A reader for each kind of feature, and the gate between two.

    m = a m_1 + (1 - a) m_2, with a = sigmoid(W_1 m_1 + W_2 m_2)
    """

    class_tokens: Tensor
    class_offsets: Tensor

    def __init__(
        self, settings: Settings, data: DataSpec, width: int, reader: type[Reader] | None = None
    ) -> None:
        """Without a `reader`, the settings name one for each kind."""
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


class PictureSublayer(PictureReader):
    """Adds what was read to the states, as any sub-layer of the Transformer does."""

    def __init__(self, around: Residual, projection: nn.Module, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.around, self.projection = around, projection

    def forward(self, states: Tensor, cache: PictureCache) -> Tensor:
        read = super().forward(self.around.before(states), cache)
        return self.around.after(states, self.projection(read))

    def trace(self, states: Tensor, cache: PictureCache) -> RoutingTrace | None:
        return super().trace(self.around.before(states), cache)

    def without_picture(self, reader: Reader, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


class MultimodalTransformer(Transformer):
    """The Transformer with readers at the sites of one `place`, as `add_reader` describes it."""

    def __init__(
        self,
        settings: Settings,
        data: DataSpec,
        reader: type[Reader] | None = None,
        place: str = "decoder",
    ) -> None:
        super().__init__(settings, data)
        own, last = self.settings, self.settings.layers - 1
        reading = settings, data, own.width, reader
        # The readers' names, and the order in which they are added, are part of the saved format.
        by_layer: dict[int, PictureReader]
        if place == "encoder-sublayer":
            around = replace(own, prenorm=False).residual()
            project = nn.Linear(own.width, own.width)
            site, by_layer = "encoder", {last: PictureSublayer(around, project, *reading)}
            self.picture = by_layer[last]
        elif place == "decoder-sublayers":
            site, layers = "sublayer", range(own.layers)
            by_layer = {i: PictureSublayer(own.residual(), nn.Identity(), *reading) for i in layers}
            self.pictures = nn.ModuleList(by_layer.values())
        else:
            chosen = section(PlacementSettings, settings)
            site = chosen.placement if place == "decoder" else place
            if chosen.reading_layers > (most := 1 if site == "encoder" else own.layers):
                raise UserError(
                    f"reading_layers can be at most {most} here, not {chosen.reading_layers}. It "
                    "counts the decoder layers whose source context reads the picture."
                )
            count = chosen.reading_layers or max(1, most // 2)
            by_layer = {last - i: PictureReader(*reading) for i in range(count)}
            self.picture, *earlier = by_layer.values()
            self.earlier_pictures = nn.ModuleList(earlier)
        self.site, self.readers = site, by_layer
        self.word_prior = None
        if weight := section(PriorSettings, settings).word_prior:
            self.word_prior = WordPrior(data.features["grid"].width, len(data.target), weight)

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


def add_reader(
    name: str, reader: type[Reader], reads: Sequence[str], *, place: str = "decoder"
) -> None:
    """Adds the system `name`: the Transformer, with one `reader` for each kind that it `reads`.

    At the `place` "decoder", the settings `placement` and `reading_layers` choose the site; by
    default it is the last layer's source context, as in DCCN. At "encoder" the reader changes the
    encoder's final states. At "encoder-sublayer" and "decoder-sublayers", its result is added to
    the states in a sub-layer of its own: after the encoder, or in each decoder layer.
    """
    if not (isinstance(reader, type) and issubclass(reader, Reader)):
        raise UserError(f"reader must be a subclass of mmt_models.Reader, not {reader!r}.")
    if len(reads) not in (1, 2) or not set(reads) <= set(KINDS):
        raise UserError(f"reads must list one or two of {', '.join(KINDS)}, not {reads!r}.")
    if place not in PLACES:
        raise UserError(f"place must be one of {', '.join(PLACES)}, not {place!r}.")
    part = reader.settings_class, *([PlacementSettings] if place == "decoder" else [])
    # A reader may ask for any key of the Transformer systems, whether or not its run uses it.
    defaults = resolve([TrainingSettings, PlacementSettings, *map(reader_choice, KINDS)], {})

    def build(settings: Settings, data: DataSpec) -> MultimodalTransformer:
        return MultimodalTransformer({**defaults, **settings}, data, reader, place)

    add_system(name, build, base="transformer", parts=lambda *_: [part], reads=reads)
