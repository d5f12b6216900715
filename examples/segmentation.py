"""A small SegCaps (LaLonde and Bagci 2018) finds the discs among squares in noisy scenes.

python -m examples.segmentation masks.png
"""

import argparse
import time
from itertools import accumulate
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import capsroute

SIDE, BATCH = 48, 8


def scenes(count: int) -> tuple[Tensor, Tensor]:
    """Pictures [count, 1, SIDE, SIDE] of two discs and two squares, and where a disc shows."""
    pictures, masks = torch.zeros(2, count, SIDE, SIDE)
    for is_disc in (False, True, False, True):
        x, y, radius, shade = torch.rand(4, count, 1, 1)
        across, down = torch.arange(SIDE) - x * SIDE, torch.arange(SIDE)[:, None] - y * SIDE
        distance = across.hypot(down) if is_disc else 1.15 * across.abs().maximum(down.abs())
        inside = distance < 4 + 3 * radius
        pictures = torch.where(inside, 0.5 + shade / 2, pictures)
        masks = torch.where(inside, float(is_disc), masks)
    return (pictures + 0.1 * torch.randn_like(pictures))[:, None], masks


def plain_layer(layer: capsroute.ConvRouting, capsules: Tensor) -> Tensor:
    """What the layer does, as one writes it in PyTorch."""
    convolve = functional.conv_transpose2d if layer.transposed else functional.conv2d
    votes = convolve(capsules.flatten(0, 1), layer.vote_weight, None, layer.stride, layer.padding)
    votes = votes.view(*capsules.shape[:2], layer.num_outputs, -1, *votes.shape[2:])
    b = torch.zeros_like(votes[:, :, :, :1])
    for iteration in range(layer.iterations):
        s = (b.softmax(2) * votes).sum(1) + layer.bias[..., None, None]
        squares = s.square().sum(2, keepdim=True)
        v = s * (squares.sqrt() / (1 + squares))
        if iteration + 1 < layer.iterations:
            b = b + (votes * v[:, None]).sum(3, keepdim=True)
    return v


class SegCaps(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer, self.first = layer, nn.Conv2d(1, 16, 5, padding=2)
        self.down = capsroute.ConvRouting(8, 8, 4, 5, stride=2, padding=2, bias=True)
        self.middle = capsroute.ConvRouting(8, 8, 4, 5, padding=2, bias=True)
        self.up = capsroute.ConvRouting(8, 8, 2, 4, stride=2, padding=1, transposed=True, bias=True)
        self.last = capsroute.ConvRouting(8, 8, 1, 1, iterations=1, bias=True)
        for each in (self.down, self.middle, self.up, self.last):
            nn.init.constant_(each.bias, 0.1)  # as in SegCaps

    def route(self, layer: capsroute.ConvRouting, capsules: Tensor) -> Tensor:
        return plain_layer(layer, capsules) if self.layer == "plain" else layer(capsules)

    def forward(self, pictures: Tensor) -> Tensor:
        """The length of each pixel's last capsule, which is its probability."""
        primary = self.first(pictures).relu().unflatten(1, (2, 8))  # two types of width 8
        x = self.route(self.up, self.route(self.middle, self.route(self.down, primary)))
        return self.route(self.last, torch.cat([x, primary], 1)).square().sum((1, 2)).sqrt()


def step(model: SegCaps, optimizer: torch.optim.Optimizer, batch: tuple[Tensor, Tensor]) -> None:
    optimizer.zero_grad()
    functional.binary_cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def peak_megabytes(*arguments: object) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        step(*arguments)  # type: ignore[arg-type]
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(x.nbytes() for x in events if x.name() == "[memory]")) / 1e6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="for scenes, true masks and the network's")
    parser.add_argument("--layer", choices=["capsroute", "plain"], default="capsroute")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timed-steps", type=int, default=20, help="of each layer, at the end")
    options = parser.parse_args(arguments)
    if options.picture.suffix.lower() != ".png" or not options.picture.parent.is_dir():
        parser.error(f"{options.picture} must be a .png file in a folder that exists")
    torch.manual_seed(0)
    pictures, masks = scenes(200)

    torch.manual_seed(options.seed)
    model = SegCaps(options.layer)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    for _ in range(options.steps):
        step(model, optimizer, scenes(BATCH))
        schedule.step()
    with torch.no_grad():
        found = (model(pictures) > 0.5).float()
    dice = 2 * (found * masks).sum() / (found + masks).sum()
    print(f"Dice on new scenes with the {options.layer} layer: {dice:.2%}", flush=True)
    rows = [torch.cat(list(x[:12]), 1) for x in (pictures[:, 0].clamp(0, 1), masks, found)]
    Image.fromarray((255 * torch.cat(rows)).byte().numpy()).save(options.picture)

    times: dict[str, list[float]] = {"capsroute": [], "plain": []}
    batch = scenes(BATCH)
    for _ in range(options.timed_steps):
        for model.layer, record in times.items():
            start = time.perf_counter()
            step(model, optimizer, batch)
            record.append(1e3 * (time.perf_counter() - start))
    for model.layer, record in times.items() if options.timed_steps else ():
        memory = peak_megabytes(model, optimizer, batch)
        print(f"a step with the {model.layer} layer: {median(record):.1f} ms, {memory:.1f} MB")


if __name__ == "__main__":
    main()
