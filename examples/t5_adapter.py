"""Routing over a picture in each decoder block of t5-small: train, save, load and generate.

    python -m examples.t5_adapter FOLDER

The sentences do not say what colour a thing has, and the translations do. So only the picture,
here a grid of generated features, can tell.
"""

import argparse
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, T5ForConditionalGeneration

import capsroute


class T5WithPictures(T5ForConditionalGeneration):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # They belong to this class: inside `self.decoder`, its `_init_weights` would not see them.
        self.routing = nn.ModuleList()
        for i, block in enumerate(self.decoder.block):
            self.routing.append(capsroute.ContextRouting(config.d_model, config.picture_dim))
            block.layer[-1].register_forward_pre_hook(partial(self._before_feed_forward, i))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, capsroute.ContextRouting):
            module.reset_parameters()  # `from_pretrained` keeps this from touching loaded weights.

    def _before_feed_forward(self, i: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return self.routing[i](inputs[0], self.pictures[i])

    def set_pictures(self, pictures: Tensor) -> None:
        """[B, N, picture_dim], for the calls that follow. All beams of a sentence share one."""
        layers: Any = self.routing
        self.pictures = [layer.prepare(pictures) for layer in layers]


THINGS = {"shirt": "Hemd", "car": "Auto", "house": "Haus", "book": "Buch"}
COLOURS = "rotes", "blaues", "grünes", "weißes"
PICTURE_DIM = 64


def make_batch(tokenizer: Any, count: int) -> tuple[Any, Tensor, list[str]]:
    """The sources, pictures of 49 places in which each colour has its channels, and the targets."""
    colours, things = torch.randint(4, (2, count))
    pairs = [list(THINGS.items())[thing] for thing in things]
    sources = [f"translate English to German: A man has a {english}." for english, _ in pairs]
    targets = [f"Ein Mann hat ein {COLOURS[c]} {pairs[i][1]}." for i, c in enumerate(colours)]
    is_lit = torch.arange(PICTURE_DIM) % 4 == colours[:, None, None]
    pictures = torch.randn(count, 49, PICTURE_DIM) + is_lit - 0.25
    return tokenizer(sources, padding=True, return_tensors="pt"), pictures, targets


def train(model: T5WithPictures, tokenizer: Any, steps: int) -> None:
    """Only the routing learns. T5 stays frozen, and without its dropout."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith("routing.") and ".fuse." not in name)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(steps):
        sources, pictures, targets = make_batch(tokenizer, 8)
        encoded = tokenizer(targets, padding=True, return_tensors="pt")
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        model.set_pictures(pictures)
        loss = model(**sources, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the trained model is saved")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    config = T5WithPictures.config_class.from_pretrained(args.model)
    config.picture_dim = PICTURE_DIM
    model = T5WithPictures.from_pretrained(args.model, config=config)
    train(model, tokenizer, args.steps)
    model.save_pretrained(args.folder)

    model = T5WithPictures.from_pretrained(args.folder)
    sources, pictures, targets = make_batch(tokenizer, 8)
    with torch.no_grad():
        model.set_pictures(pictures)
        tokens = model.generate(**sources, num_beams=4, max_new_tokens=16)
    translations = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    print(*translations, sep="\n")
    right = sum(found == wanted for found, wanted in zip(translations, targets, strict=True))
    print(f"{right} of {len(targets)} right; routed by {', '.join(capsroute.calls_by_plan())}")


if __name__ == "__main__":
    main()
