"""What the read-out costs, and what adapters cost t5-small in greedy decoding.

python -m benchmarks.learning.costs
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from transformers import T5ForConditionalGeneration

import capsroute

TOKENS = 32


def compare(label: str, plain: Callable, other: Callable, rounds: int) -> None:
    """The two take turns, so that a change in the machine's load meets both."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter

    def seconds(function: Callable) -> float:
        start = clock()
        function()
        return clock() - start

    times = [(seconds(plain), seconds(other)) for _ in range(rounds + 1)][1:]
    without, with_it = (1e3 * median(each) for each in zip(*times, strict=True))
    ratio = median(b / a for a, b in times)
    print(f"| {label} | {without:.0f} | {with_it:.0f} | {ratio:.2f} |", flush=True)


def readout() -> None:
    """At the shape `base`."""
    context, capsules = torch.randn(32, 32, 768, requires_grad=True), torch.randn(32, 197, 768)
    modules = [capsroute.ContextRouting(768, 768, readout_dim=ones) for ones in (None, 64)]
    forward = [torch.no_grad()(partial(each, context, capsules)) for each in modules]
    compare("`readout_dim=64` at `base`, forward", *forward, rounds=15)
    both = [lambda each=each: each(context, capsules).sum().backward() for each in modules]
    compare("`readout_dim=64` at `base`, with backward", *both, rounds=9)


def decoding(B: int, **options: int) -> None:
    """With a picture of 49 x 384 for each sentence. Preparing it is part of the time."""
    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    adapters = capsroute.add_adapters(model.decoder.block, 512, 384, **options)
    sources, pictures = torch.randint(3, 1_000, (B, 24)), torch.randn(B, 49, 384)
    plain = partial(model.generate, sources, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    def adapted() -> None:
        with adapters.reading(pictures):
            plain()

    settings = "".join(f", `{name}={value}`" for name, value in options.items())
    compare(f"t5-small, {TOKENS} tokens, batch of {B}{settings}", plain, adapted, rounds=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2, help="1 measures processor time")
    torch.set_num_threads(parser.parse_args().threads)
    print("| Call | Without, ms | With, ms | Ratio |\n|---|---|---|---|")
    readout()
    for B in (1, 8):
        decoding(B)
        decoding(B, route_dim=128)


if __name__ == "__main__":
    main()
