"""A frozen encoder-decoder, with an adapter after each of its decoder's last blocks.

With h a block's output, and rms the root mean square of a token's vector:

    z = W_down LayerNorm(h)
    m = Reader(z, picture)                  m = z in `pretrained-text`
    h <- h + rms(h) W_up relu(m)

W_up starts at 0, so an untrained model is the original. The factor rms(h) lets one learning rate
serve translators whose states differ in size.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

import mmt_models as mmt
from mmt_models import Batch, DataSpec, EncoderOut, Losses, Settings, UserError
from mmt_models.models.pretrained.letters import Letters


@dataclass(frozen=True)
class AdapterSettings:
    adapter_size: Annotated[int, Meta(ge=2)] = 128
    reading_layers: Annotated[int, Meta(ge=1)] = 2
    heads: Annotated[int, Meta(ge=1)] = 4  # of the attention reader


class Adapter(nn.Module):
    def __init__(self, settings: Settings, data: DataSpec, width: int) -> None:
        super().__init__()
        size = settings["adapter_size"]
        self.norm, self.down, self.up = (
            nn.LayerNorm(width),
            nn.Linear(width, size),
            nn.Linear(size, width),
        )
        self.picture = mmt.PictureReader(settings, data, size) if data.features else None
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, h: Tensor, cache: Any) -> Tensor:
        """h is [B, T, width]. While translating, T holds beams."""
        m = z = self.down(self.norm(h))
        if self.picture:
            m = self.picture(z, cache)
        rms = h.detach().float().square().mean(-1, keepdim=True).sqrt()
        return h + (rms * self.up(m.relu())).to(h.dtype)


class KeysAndValues:
    """transformers' cache. Each step reorders its rows, which also drops finished sentences."""

    cache: Any = None
    rows = 0

    def __getitem__(self, sentences: Tensor) -> Self:
        return self


class AdaptedTranslator(mmt.Model):
    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__()
        target: Any = data.target
        self.start_id, self.first_ids = target.start_id, target.first_ids
        options = {"dtype": torch.float32, "output_loading_info": True, **target.pin}
        frozen, report = mmt.from_pretrained("AutoModelForSeq2SeqLM", target.name, **options)
        if report["missing_keys"]:  # They would be drawn anew each time that the run is opened.
            raise UserError(f"{target.name} lacks its weight {min(report['missing_keys'])}.")
        self.frozen = frozen.requires_grad_(False)
        if positions := getattr(frozen.config, "max_position_embeddings", None):
            self.max_subwords = positions - 1
        banned = frozen.generation_config.bad_words_ids or []
        self.banned_ids = [word[0] for word in banned if len(word) == 1]
        blocks = next(x for x in frozen.get_decoder().modules() if isinstance(x, nn.ModuleList))
        if (count := settings["reading_layers"]) > len(blocks):
            raise UserError(f"reading_layers can be at most {len(blocks)} here, not {count}.")
        self.blocks = list(blocks)[-count:]
        width = frozen.get_output_embeddings().weight.shape[1]
        self.adapters: Any = nn.ModuleList(Adapter(settings, data, width) for _ in self.blocks)
        source_width = frozen.get_encoder().get_input_embeddings().weight.shape[1]
        self.source_letters = Letters(data.source, source_width)
        self.target_letters = Letters(target, width)
        self.rare_tokens = range(self.target_letters.first_id, len(target))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.eval()
        return self

    def saved_state(self) -> dict[str, Tensor]:
        return {k: x for k, x in self.state_dict().items() if not k.startswith("frozen.")}

    def readers(self) -> dict[int, mmt.PictureReader]:
        return {i: adapter.picture for i, adapter in enumerate(self.adapters) if adapter.picture}

    def calibrate(self, features: Mapping[str, Any]) -> None:
        for reader in self.readers().values():
            reader.calibrate(features)

    def learn_rare_tokens(self, batches: Iterable[Batch]) -> None:
        letters, states = [], []
        with torch.no_grad():
            for batch in batches:
                is_letter = self.target_letters.numbers(batch.target) > 0
                letters.append(batch.target[is_letter])
                states.append(self.read_target(batch)[1][is_letter])
        self.target_letters.fit(torch.cat(letters), torch.cat(states))

    def encode(self, batch: Batch) -> EncoderOut:
        limit, encoder = self.max_subwords, self.frozen.get_encoder()
        if limit and max(batch.source.shape[1], batch.target.shape[1]) > limit + 1:
            raise UserError(f"A sentence has more than the translator's limit of {limit} subwords.")
        with self.source_letters.reading(batch.source, encoder) as source:
            states = encoder(source, attention_mask=batch.source_mask)[0]
        like = self.adapters[0].down.weight
        caches = {i: reader.look(batch, like) for i, reader in self.readers().items()}
        return EncoderOut(states, batch.source_mask, [], caches)

    @contextmanager
    def adapting(self, encoded: EncoderOut) -> Iterator[None]:
        def after_block(i: int, _: nn.Module, __: Any, output: Any) -> Any:
            h, *rest = output if isinstance(output, tuple) else [output]
            by_sentence = h.reshape(len(encoded.mask), -1, h.shape[-1])
            h = self.adapters[i](by_sentence, encoded.extras.get(i)).view_as(h)
            return (h, *rest) if isinstance(output, tuple) else h

        with ExitStack() as hooks:
            for i, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_hook(partial(after_block, i)))
            yield

    def decode(self, tokens: Tensor, encoded: EncoderOut, **caching: Any) -> tuple[Any, Tensor]:
        """The output, and the last states. `tokens` has a row for each sentence, or each beam."""
        beams = len(tokens) // len(encoded.mask)
        states, mask = (x.repeat_interleave(beams, 0) for x in (encoded.states, encoded.mask))
        frozen, last = self.frozen, list[Tensor]()
        with (
            self.adapting(encoded),
            self.target_letters.reading(tokens, frozen.get_decoder()) as tokens,
            frozen.get_output_embeddings().register_forward_pre_hook(lambda _, x: last.extend(x)),
        ):
            found = frozen(
                encoder_outputs=(states,), attention_mask=mask, decoder_input_ids=tokens, **caching
            )
        return found, last[0]

    def read_target(self, batch: Batch) -> tuple[Any, Tensor]:
        inputs = pad(batch.target[:, :-1], (1, 0), value=self.start_id)
        return self.decode(inputs, self.encode(batch), use_cache=False)

    def forward(self, batch: Batch) -> Losses:
        found, last = self.read_target(batch)
        wanted = self.target_letters.as_unknown(batch.target)
        nll = cross_entropy(found.logits.flatten(0, 1).float(), wanted.flatten(), reduction="none")
        nll = nll.view_as(wanted) + self.target_letters.nll(batch.target, last)
        is_chosen = batch.target_mask.clone()
        is_chosen[:, : len(self.first_ids)] = False  # The language token is given.
        nll = (nll * is_chosen).sum(1)
        # Several processes wait for a gradient of each parameter, even in a batch without letters.
        idle = sum(
            0 * x.offsets.sum() for x in (self.source_letters, self.target_letters) if x.count
        )
        return Losses(nll + idle, {"nll": nll}, batch.target_mask.sum(1))

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, list[Tensor]]:
        """The state is each beam's row in the cache."""
        encoded = self.encode(batch)
        for i, reader in self.readers().items():
            encoded.extras[i] = reader.for_decoding(encoded.extras[i])
        encoded.extras["past"] = KeysAndValues()
        return encoded, [torch.arange(len(batch.source) * beams, device=batch.source.device)]

    def step(
        self, tokens: Tensor, encoded: EncoderOut, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        past, position = encoded.extras["past"], 0
        if past.cache is not None:
            # A sentence's beams have the same keys of the source, so those need no reordering.
            has_shrunk = len(state[0]) < past.rows
            (past.cache if has_shrunk else past.cache.self_attention_cache).reorder_cache(state[0])
            position = past.cache.get_seq_length()
        found, last = self.decode(tokens.reshape(-1, 1), encoded, cache=past.cache, use_cache=True)
        past.cache, past.rows = found.cache, tokens.numel()
        log_p = self.target_letters.extend(found.logits.float().log_softmax(-1), last)
        log_p = log_p.view(*tokens.shape, -1)
        log_p[..., self.banned_ids] = -torch.inf
        if position < len(self.first_ids):
            log_p.fill_(-torch.inf)[..., self.first_ids[position]] = 0
        return log_p, [torch.arange(tokens.numel(), device=tokens.device)]

    def trace(self, batch: Batch) -> Any:
        """Of the last adapter."""
        reader = self.adapters[-1].picture
        return reader and reader.trace_during(lambda: self(batch))
