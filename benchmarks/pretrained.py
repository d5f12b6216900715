"""A run of `pretrained`, with a picture for every sentence, against the plain translator.

python -m benchmarks.pretrained FOLDER SPLIT RUN [--sentences N]

The baselines are our search without the adapters, and transformers' `generate`. All get the same
batches, beam and limit of length. The run's times include reading the store.
"""

import argparse
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.decoding import seconds, with_every_picture
from benchmarks.report import write_csv
from mmt_models import Translator, from_pretrained, load
from mmt_models.engine.batches import Inputs

ROUNDS = 5


def plain_seconds(translator: Translator, plain: torch.nn.Module, inputs: Inputs) -> float:
    start, tokenizer = time.perf_counter(), translator.run.target_tokenizer
    blind = inputs.with_pictures([""] * len(inputs.text.source))
    options = {"num_beams": translator.run.settings["beam"]}
    if tokenizer.first_ids:
        options["forced_bos_token_id"] = tokenizer.first_ids[0]
    for _, batch in translator.batches(blind, "generate", with_blank=False):
        limit = 2 * (batch.source.shape[1] - 1) + 10
        tokens = plain.generate(
            batch.source, attention_mask=batch.source_mask, max_new_tokens=limit, **options
        )
        tokenizer.inner.batch_decode(tokens, skip_special_tokens=True)
    return time.perf_counter() - start


def bare_seconds(translator: Translator, inputs: Inputs) -> float:
    with patch.object(translator.model, "blocks", []):
        return seconds(translator, inputs.with_pictures([""] * len(inputs.text.source)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for pretrained-<device>.csv")
    parser.add_argument("split")
    parser.add_argument("run", type=Path)
    parser.add_argument("--sentences", type=int, default=64)
    args = parser.parse_args()
    translator = load(args.run, allow_missing_pictures=True)
    whole = with_every_picture(translator, args.split).only(range(args.sentences))
    whole.text.target[:] = [""] * args.sentences  # or they would shape the baseline's batches
    tokenizer, rows = translator.run.target_tokenizer, []
    options = {"attn_implementation": None, **tokenizer.pin}  # transformers' own choice
    plain = from_pretrained("AutoModelForSeq2SeqLM", tokenizer.name, **options)
    plain.to(translator.device)
    for beam in (1, 5):
        ours = Translator(translator.run.with_choices({"beam": beam}), translator.model)
        rounds = [
            (seconds(ours, whole), bare_seconds(ours, whole), plain_seconds(ours, plain, whole))
            for _ in range(ROUNDS)
        ]
        taken, bare, generate = (median(times) for times in zip(*rounds, strict=True))
        row = {"translator": tokenizer.name, "sentences": args.sentences, "beam": beam}
        row |= {"seconds": taken, "without_adapters": bare, "generate": generate}
        rows.append(row | {"speed": min(bare, generate) / taken})
    write_csv(path := args.folder / f"pretrained-{translator.device.type}.csv", rows)
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
