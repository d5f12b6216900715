"""Imitate the cross-attention in the fifth decoder block of t5-small."""

import gzip
from argparse import Namespace
from pathlib import Path
from statistics import median

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, T5ForConditionalGeneration

from benchmarks.learning.readers import ATTENTION, GATES, READOUT, Outcome, Reader, Setting, train

TRAINING, HELD_OUT = 2_000, 200  # sentences; there are two held-out sets


@torch.no_grad()
def observe(multi30k: Path) -> list[tuple[Tensor, ...]]:
    """The attention's queries, keys and results for each pair of sentences."""
    texts = []
    for language in ("en", "de"):
        with gzip.open(
            multi30k / f"data/task1/raw/train.{language}.gz", "rt", encoding="utf-8"
        ) as f:
            texts.append([next(f).strip() for _ in range(TRAINING + 2 * HELD_OUT)])
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    model.lm_head, seen, sentences = torch.nn.Identity(), [], []
    attention = model.decoder.block[4].layer[1].EncDecAttention
    attention.register_forward_hook(lambda _, given, out: seen.append((given[0], out[0])))
    for start in range(0, len(texts[0]), 20):
        english, german = (text[start : start + 20] for text in texts)
        english = [f"translate English to German: {line}" for line in english]
        source, target = (
            tokenizer(x, padding=True, return_tensors="pt") for x in (english, german)
        )
        inputs = model.prepare_decoder_input_ids_from_labels(target.input_ids)
        keys = model(**source, decoder_input_ids=inputs).encoder_last_hidden_state
        queries, results = seen.pop()
        for i, is_token in enumerate(target.attention_mask.bool()):
            is_key = source.attention_mask[i].bool()
            sentences.append((queries[i, is_token], keys[i, is_key], results[i, is_token]))
    return sentences


class Imitation:
    measure, digits = "R²", 3
    readers, rate, steps = (ATTENTION, READOUT, GATES), 1e-3, 300

    def __init__(self, args: Namespace) -> None:
        if not (cache := args.cache / "imitation.pt").exists():
            torch.save(observe(args.multi30k), cache)
        sentences = torch.load(cache)
        order = torch.randperm(len(sentences), generator=torch.Generator().manual_seed(0))
        sentences = [sentences[i] for i in order]
        # Queries, keys and results each get a mean of 0 and a spread of 1.
        parts = [torch.cat(part) for part in zip(*sentences[:TRAINING], strict=True)]
        moments = [(x.mean(0), (x - x.mean(0)).std()) for x in parts]
        self.sentences = [
            [(x - mean) / spread for x, (mean, spread) in zip(sentence, moments, strict=True)]
            for sentence in sentences
        ]

    def compare(self, reader: Reader, rows: list[int] | range) -> tuple[Tensor, Tensor]:
        """The reader's results and the attention's, as [tokens, 512]."""
        parts = zip(*[self.sentences[i] for i in rows], strict=True)
        queries, keys, wanted = (pad_sequence(list(part), batch_first=True) for part in parts)
        is_token = queries.any(-1)
        return reader(queries, keys, ~keys.any(-1))[is_token], wanted[is_token]

    def run(self, setting: Setting) -> Outcome:
        reader = Reader(setting, 512)
        # A batch has sentences of like length, which saves the padding's time.
        by_length = sorted(range(TRAINING), key=lambda i: len(self.sentences[i][0]))

        def loss() -> Tensor:
            start = int(torch.randint(TRAINING - 16 + 1, ()))
            return torch.nn.functional.mse_loss(
                *self.compare(reader, by_length[start : start + 16])
            )

        @torch.no_grad()
        def r_squared(start: int) -> float:
            found, wanted = self.compare(reader, range(start, start + HELD_OUT))
            unexplained = (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum()
            return 1 - unexplained.item()

        seconds = median(train(reader, loss, setting.rate, self.steps))
        return Outcome(-r_squared(TRAINING), r_squared(TRAINING + HELD_OUT), seconds)
