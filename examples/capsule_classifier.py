"""CapsNet (Sabour et al. 2017) on Fashion-MNIST's IDX files, with convolutions sized for two cores.

python -m examples.capsule_classifier /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import math
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

import capsroute

CLASSES, KINDS, BATCH = 10, 16, 128  # There are KINDS primary capsules at each of 6 x 6 places.


def read_idx(folder: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    """An IDX file of bytes, gzipped or not, whose items have this shape."""
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no {name}.gz. It must hold Fashion-MNIST's four files.")
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    count, start = int.from_bytes(data[4:8]), 8 + 4 * len(shape)
    if data[:4] != bytes([0, 0, 8, 1 + len(shape)]) or len(data) - start != count * math.prod(
        shape
    ):
        raise SystemExit(f"{path} is not a whole IDX file of 28 x 28 pictures or of their labels.")
    return torch.from_numpy(np.frombuffer(data, np.uint8, offset=start).reshape(-1, *shape).copy())


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    pictures = read_idx(folder, f"{split}-images-idx3-ubyte", (28, 28))
    labels = read_idx(folder, f"{split}-labels-idx1-ubyte", ())
    if len(pictures) != len(labels):
        raise SystemExit(f"{split} has {len(pictures)} pictures, but {len(labels)} labels.")
    return pictures, labels.long()


def plain_layer(capsules: Tensor, weight: Tensor) -> Tensor:
    """What `DynamicRouting` does, as one writes it in PyTorch."""
    votes = torch.einsum("ijdk,bik->bjid", weight, capsules).contiguous()
    b = votes.new_zeros(votes.shape[:3])
    for iteration in range(3):
        v = capsroute.squash(b.softmax(1)[:, :, None] @ votes)
        if iteration < 2:
            b = b + (v @ votes.mT)[:, :, 0]
    return v[:, :, 0]


class CapsNet(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = layer
        self.primary = nn.Sequential(
            nn.Conv2d(1, 32, 5, stride=2), nn.ReLU(), nn.Conv2d(32, KINDS * 8, 3, 2, padding=1)
        )
        self.classes = capsroute.DynamicRouting(8, 16, CLASSES, num_inputs=6 * 6 * KINDS)
        nn.init.normal_(self.classes.vote_weight, std=0.1)  # Squash would flatten shorter sums.

    def forward(self, pictures: Tensor) -> Tensor:
        """The length of each class's capsule, from 0 to 1."""
        features = self.primary(pictures[:, None] / 255).permute(0, 2, 3, 1)
        capsules = capsroute.squash(features.reshape(len(pictures), -1, 8))
        if self.layer == "plain":
            return plain_layer(capsules, self.classes.vote_weight).norm(dim=-1)
        return self.classes(capsules).norm(dim=-1)


def step(
    model: CapsNet, optimizer: torch.optim.Optimizer, pictures: Tensor, labels: Tensor
) -> float:
    """One update on the margin loss."""
    lengths, is_right = model(pictures), nn.functional.one_hot(labels, CLASSES).bool()
    too_short, too_long = (0.9 - lengths).relu(), (lengths - 0.1).relu()
    loss = torch.where(is_right, too_short**2, too_long**2 / 2).sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte.gz and the others")
    parser.add_argument("--layer", choices=["capsroute", "plain"], default="capsroute")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timed-steps", type=int, default=15, help="of each layer, at the end")
    options = parser.parse_args(arguments)
    pictures, labels = read_split(options.folder, "train")
    test_pictures, test_labels = read_split(options.folder, "t10k")

    torch.manual_seed(options.seed)
    model = CapsNet(options.layer)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for count in range(options.steps):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - count / options.steps)
        batch = torch.randint(len(labels), (BATCH,))
        loss = step(model, optimizer, pictures[batch], labels[batch])
        if count % 100 == 0:
            print(f"step {count}: loss {loss:.3f}")
    with torch.no_grad():
        guesses = torch.cat([model(some).argmax(1) for some in test_pictures.split(BATCH)])
    accuracy = (guesses == test_labels).float().mean()
    print(f"test accuracy with the {options.layer} layer: {accuracy:.2%}")

    times: dict[str, list[float]] = {"capsroute": [], "plain": []}
    for _ in range(options.timed_steps):
        for model.layer, record in times.items():
            start = time.perf_counter()
            step(model, optimizer, pictures[:BATCH], labels[:BATCH])
            record.append(1e3 * (time.perf_counter() - start))
    if options.timed_steps:
        ours, plain = map(median, times.values())
        print(f"a step: capsroute {ours:.1f} ms, plain {plain:.1f} ms, {plain / ours:.2f}x")


if __name__ == "__main__":
    main()
