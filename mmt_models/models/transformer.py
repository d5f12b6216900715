"""The Transformer, and the places where the systems of Lin et al. 2020 read the picture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings, SubwordSettings, keys_of, number, section
from mmt_models.data.batches import Batch
from mmt_models.data.store import Features
from mmt_models.data.tokenizer import PAD, START
from mmt_models.models.base import DataShape, Losses, Memory, Model, Parts, State, System, register
from mmt_models.models.fusion import PictureReader, PictureSublayer, Views, keep_views
from mmt_models.models.layers import Attention, Dropout, Residual, positions, sentence_losses
from mmt_models.models.readers import (
    READER_KEYS,
    READERS,
    AttentionSublayerReader,
    Reader,
    ReaderSettings,
)

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TransformerSettings:
    layers: int = number(4, least=1)
    width: int = number(128, least=2)
    feedforward: int = number(256, least=1)
    heads: int = number(4, least=1)
    prenorm: bool = True
    tie_embeddings: bool = True  # The source's too, if the vocabulary is joint.
    dropout: float = number(0.1, least=0, below=1)
    label_smoothing: float = number(0.1, least=0, below=1)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")


class SourceMemory(NamedTuple):
    remembered: list[Tensor]  # each decoder layer's keys and values of the source
    mask: Tensor  # [B, S], True at real tokens
    views: list[Views]  # of each picture reader in the decoder

    def keep(self, sentences: Tensor) -> "SourceMemory":
        return SourceMemory(
            [layer[sentences] for layer in self.remembered],
            self.mask[sentences],
            [keep_views(views, sentences) for views in self.views],
        )


class EncoderLayer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, inner = settings.width, settings.feedforward
        self.self_attention = Attention(width, settings.heads)
        self.around_self = Residual(width, settings.dropout, settings.prenorm)
        self.feedforward = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width)
        )
        self.around_feedforward = Residual(width, settings.dropout, settings.prenorm)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = self.around_self.enter(x)
        context = self.self_attention.context(y, self.self_attention.remember(y), mask)
        x = self.around_self.leave(x, self.self_attention.output(context))
        return self.around_feedforward.leave(x, self.feedforward(self.around_feedforward.enter(x)))


class DecoderLayer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, inner = settings.width, settings.feedforward
        self.self_attention = Attention(width, settings.heads)
        self.around_self = Residual(width, settings.dropout, settings.prenorm)
        self.source_attention = Attention(width, settings.heads)
        self.around_source = Residual(width, settings.dropout, settings.prenorm)
        self.feedforward = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width)
        )
        self.around_feedforward = Residual(width, settings.dropout, settings.prenorm)

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor,
        past: Tensor | None,
        finish_context: Step,
        see_picture: Step | None,
    ) -> tuple[Tensor, Tensor]:
        """x is [B, T, width] in training, and [B beams, 1, width] after the keys in `past`."""
        y = self.around_self.enter(x)
        remembered = self.self_attention.remember(y)
        if past is not None:
            remembered = torch.cat([past, remembered], dim=1)
        context = self.self_attention.context(y, remembered, causal=past is None)
        x = self.around_self.leave(x, self.self_attention.output(context))

        # A sentence's beams go on the T axis, so its source and picture are never repeated.
        y = self.around_source.enter(x).reshape(len(source), -1, x.shape[-1])
        change = finish_context(self.source_attention.context(y, source, mask))
        x = self.around_source.leave(x, change.view(x.shape))
        if see_picture:
            x = see_picture(x.view(y.shape)).view(x.shape)
        x = self.around_feedforward.leave(x, self.feedforward(self.around_feedforward.enter(x)))
        return x, remembered


class Transformer(Model):
    def __init__(
        self,
        all_settings: Settings,
        data: DataShape,
        place: str = "decoder",
        reader: type[Reader] | None = None,
    ) -> None:
        """The picture is read at one `place`, by `reader` or else by those that the settings name.

        "decoder": it changes the last layer's source context. "encoder": the final states.
        "encoder-sublayer": in one more sub-layer there. "decoder-sublayers": in one for each layer.
        """
        super().__init__()
        settings = self.settings = section(TransformerSettings, all_settings)
        width, is_tied = settings.width, settings.tie_embeddings

        def table(size: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(size, width) * width**-0.5)

        is_shared = is_tied and section(SubwordSettings, all_settings).joint_vocabulary
        self.target_embeddings = table(data.target_vocabulary)
        self.own_source_embeddings = None if is_shared else table(data.source_vocabulary)
        self.own_output_embeddings = None if is_tied else table(data.target_vocabulary)
        self.dropout = Dropout(settings.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.layers))
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.layers))
        self.encoder_norm = nn.LayerNorm(width) if settings.prenorm else nn.Identity()
        self.decoder_norm = nn.LayerNorm(width) if settings.prenorm else nn.Identity()

        reading = section(ReaderSettings, all_settings)
        readers: Mapping[str, type[Reader]] = {
            kind: reader or READERS[getattr(reading, f"{kind}_reader")] for kind in data.features
        }
        if place == "decoder" and reading.placement == "encoder":
            place = "encoder"
        self.place, self.placement = place if readers else None, reading.placement
        most = settings.layers if self.place == "decoder" else 1
        if self.place and reading.reading_layers > most:
            raise UserError(
                f"reading_layers can be at most {most} here, not {reading.reading_layers}. It "
                "counts the decoder layers whose source context reads the picture."
            )

        def residual(prenorm: bool) -> Residual:
            return Residual(width, settings.dropout, prenorm)

        self.picture: PictureReader
        if self.place == "encoder-sublayer":
            self.picture = PictureSublayer(
                readers, data, all_settings, residual(prenorm=False), nn.Linear(width, width)
            )
        elif self.place == "decoder-sublayers":
            self.pictures = nn.ModuleList(
                PictureSublayer(readers, data, all_settings, residual(settings.prenorm))
                for _ in range(settings.layers)
            )
        elif self.place:
            self.picture = PictureReader(readers, data, all_settings)
            self.earlier_pictures = nn.ModuleList(  # from the last layer but one, downwards
                PictureReader(readers, data, all_settings) for _ in range(1, reading.reading_layers)
            )

    def forward(self, batch: Batch) -> Losses:
        previous = torch.cat([torch.full_like(batch.target[:, :1], START), batch.target[:, :-1]], 1)
        states, _ = self.decode(previous, self.encode(batch, reuse=False), state=None)
        vocabulary, smoothing = len(self.target_embeddings), self.settings.label_smoothing
        loss, nll, tokens = sentence_losses(
            self.logits, states, batch.target, vocabulary, smoothing
        )
        return Losses(loss, {"nll": nll}, tokens)

    def start(self, batch: Batch, beams: int) -> tuple[Memory, State]:
        memory = self.encode(batch, reuse=True)
        shape = len(batch.source) * beams, 0, 2 * self.settings.width
        return memory, [layer.new_empty(shape) for layer in memory.remembered]

    def step(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        assert isinstance(memory, SourceMemory)
        states, state = self.decode(tokens.reshape(-1, 1), memory, state)
        return self.logits(states).float().log_softmax(-1).view(*tokens.shape, -1), state

    def calibrate(self, features: Mapping[str, Features]) -> None:
        for reader in self.picture_readers():
            reader.calibrate(features)

    def picture_readers(self) -> list[PictureReader]:
        return [module for module in self.modules() if isinstance(module, PictureReader)]

    def encode(self, batch: Batch, reuse: bool) -> SourceMemory:
        table = self.own_source_embeddings
        table = self.target_embeddings if table is None else table
        x, mask = self.embed(batch.source, table, first_position=0), batch.source != PAD
        for layer in self.encoder:
            x = layer(x, mask)
        x = self.encoder_norm(x)
        views = [r.look(batch.features, len(x), table, reuse) for r in self.picture_readers()]
        if self.place in ("encoder", "encoder-sublayer"):
            x = self.picture(x, views.pop())
        return SourceMemory([a.remember(x) for a in self.source_attentions()], mask, views)

    def decode(
        self, tokens: Tensor, memory: SourceMemory, state: State | None
    ) -> tuple[Tensor, State]:
        x = self.embed(tokens, self.target_embeddings, state[0].shape[1] if state else 0)
        finishes: list[Step] = [attention.output for attention in self.source_attentions()]
        if self.place == "decoder":
            readers = self.picture, *self.earlier_pictures
            for back, (reader, views) in enumerate(zip(readers, memory.views, strict=True), 1):
                finishes[-back] = partial(self.read_picture, reader, views, finishes[-back])
        new_state = []
        for i, layer in enumerate(self.decoder):
            past = state[i] if state else None
            has_sublayer = self.place == "decoder-sublayers"
            see = partial(self.pictures[i], views=memory.views[i]) if has_sublayer else None
            x, remembered = layer(x, memory.remembered[i], memory.mask, past, finishes[i], see)
            new_state.append(remembered)
        return self.decoder_norm(x), new_state

    def read_picture(
        self, reader: nn.Module, views: Views, project: Step, context: Tensor
    ) -> Tensor:
        if self.placement == "context":
            return project(reader(context, views))
        return reader(project(context), views)

    def source_attentions(self) -> list[Attention]:
        return [layer.source_attention for layer in self.decoder]  # type: ignore[misc]

    def embed(self, tokens: Tensor, table: Tensor, first_position: int) -> Tensor:
        x = nn.functional.embedding(tokens, table) * self.settings.width**0.5
        return self.dropout(x + positions(first_position, tokens.shape[1], x))

    def logits(self, states: Tensor) -> Tensor:
        table = self.own_output_embeddings
        return linear(states, self.target_embeddings if table is None else table)


def transformer_system(
    name: str,
    reads: tuple[str, ...],
    place: str = "decoder",
    reader: type[Reader] | None = None,
    **settings: str,
) -> System:
    build = partial(Transformer, place=place, reader=reader)
    sections = TransformerSettings, ReaderSettings

    def parts(values: Settings) -> Parts:
        found = {"transformer": keys_of(TransformerSettings)}
        where = ["placement", "reading_layers"] if place == "decoder" else []
        if reader is AttentionSublayerReader:
            found[place] = [*READER_KEYS["attention"]]
        elif reader:  # A plug-in gets every setting.
            found[name] = [*where, *(key for keys in READER_KEYS.values() for key in keys)]
        else:
            for key in (f"{kind}_reader" for kind in reads):
                found[key], found[values[key]] = [key], [*where, *READER_KEYS[values[key]]]
        return found

    return System(name, build, "transformer", sections, parts, reads, settings)


BOTH = ("grid", "regions")
for system in (
    transformer_system("transformer", ()),
    transformer_system("encoder-attention", BOTH, "encoder-sublayer", AttentionSublayerReader),
    transformer_system("doubly-attention", BOTH, "decoder-sublayers", AttentionSublayerReader),
    transformer_system("dccn", BOTH),
    transformer_system("dccn-global", ("grid",)),
    transformer_system("dccn-regional", ("regions",)),
    transformer_system("dccn-attend-regions", BOTH, regions_reader="attention"),
    transformer_system("dccn-attend-grid", BOTH, grid_reader="attention"),
    transformer_system(
        "dccn-attend-both", BOTH, grid_reader="attention", regions_reader="attention"
    ),
    transformer_system("dccn-unguided", BOTH, grid_reader="agreement", regions_reader="agreement"),
):
    register(system)
