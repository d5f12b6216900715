"""Routing over a picture after each decoder block of t5-small: train, save, load and generate.

    python -m examples.t5_adapter FOLDER

The sentences do not say what colour a thing has, and the translations do. So only the picture,
here a grid of generated features, can tell.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, T5ForConditionalGeneration

import capsroute

THINGS = {"shirt": "Hemd", "car": "Auto", "house": "Haus", "book": "Buch"}
COLOURS = "rotes", "blaues", "grünes", "weißes"
PICTURE_DIM = 64


def load(name: str) -> tuple[Any, capsroute.Adapters]:
    """T5 stays frozen, and without its dropout."""
    model = T5ForConditionalGeneration.from_pretrained(name).requires_grad_(False)
    return model, capsroute.add_adapters(model.decoder.block, model.config.d_model, PICTURE_DIM)


def make_batch(tokenizer: Any, count: int) -> tuple[Any, Tensor, list[str]]:
    """The sources, pictures of 49 places in which each colour has its channels, and the targets."""
    colours, things = torch.randint(4, (2, count))
    pairs = [list(THINGS.items())[thing] for thing in things]
    sources = [f"translate English to German: A man has a {english}." for english, _ in pairs]
    targets = [f"Ein Mann hat ein {COLOURS[c]} {pairs[i][1]}." for i, c in enumerate(colours)]
    is_lit = torch.arange(PICTURE_DIM) % 4 == colours[:, None, None]
    pictures = torch.randn(count, 49, PICTURE_DIM) + is_lit - 0.25
    return tokenizer(sources, padding=True, return_tensors="pt"), pictures, targets


def train(model: Any, adapters: capsroute.Adapters, tokenizer: Any, steps: int) -> None:
    optimizer = torch.optim.Adam(adapters.parameters(), lr=3e-3)
    for step in range(steps):
        sources, pictures, targets = make_batch(tokenizer, 8)
        encoded = tokenizer(targets, padding=True, return_tensors="pt")
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        with adapters.reading(pictures):
            loss = model(**sources, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the trained adapters are saved")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(arguments)
    args.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model, adapters = load(args.model)
    train(model, adapters, tokenizer, args.steps)
    torch.save(adapters.state_dict(), args.folder / "adapters.pt")

    model, adapters = load(args.model)
    adapters.load_state_dict(torch.load(args.folder / "adapters.pt"))
    sources, pictures, targets = make_batch(tokenizer, 8)
    with adapters.reading(pictures):
        tokens = model.generate(**sources, num_beams=4, max_new_tokens=16)
    translations = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(*translations, sep="\n")
    right = sum(found == wanted for found, wanted in zip(translations, targets, strict=True))
    print(f"{right} of {len(targets)} right; routed by {', '.join(capsroute.calls_by_plan())}")


if __name__ == "__main__":
    main()
