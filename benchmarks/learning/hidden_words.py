"""Name a word that is hidden in a caption, with the help of its photograph."""

from argparse import Namespace
from collections import Counter
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.learning.data import read_captions, read_grids
from benchmarks.learning.readers import (
    ATTENTION,
    GATES,
    NOTHING,
    READOUT,
    Outcome,
    Reader,
    Setting,
    train,
)

PICTURES = {"training": 2_700, "validation": 300, "test": 1_000}
FUNCTION_WORDS = "the and with are his her while through into for from its their over down out"
WIDTH, CLASSES, REACH = 128, 300, 4  # A gap is seen with so many words on either side.


class HiddenWords:
    measure, digits = "Loss", 3
    readers, rate, steps = (ATTENTION, READOUT, GATES, NOTHING), 1e-3, 1_000

    def __init__(self, args: Namespace) -> None:
        captions = read_captions(args.captions)
        names = sorted(captions)[: sum(PICTURES.values())]
        self.grids = read_grids(args.photos, names, args.cache / "grids.pt")
        order = torch.randperm(len(names), generator=torch.Generator().manual_seed(0))
        splits = [part.tolist() for part in order.split(list(PICTURES.values()))]
        counts = Counter(w for i in splits[0] for line in captions[names[i]] for w in line.split())
        common = [word for word, count in counts.most_common() if count >= 5]
        self.ids = {word: i + 2 for i, word in enumerate(common)}  # 0 is no word, 1 a rare one
        content = [w for w in common if len(w) > 2 and w not in FUNCTION_WORDS.split()]
        self.classes = {word: i for i, word in enumerate(content[:CLASSES])}
        self.training, self.validation, self.test = (
            torch.tensor(
                [[i, *x] for i in split for line in captions[names[i]] for x in self.gaps(line)]
            )
            for split in splits
        )

    def gaps(self, caption: str) -> list[list[int]]:
        """The class of each word that can be hidden, followed by its neighbours."""
        words = caption.split()
        ids = [0] * REACH + [self.ids.get(word, 1) for word in words] + [0] * REACH
        return [
            [self.classes[word], *ids[i : i + REACH], *ids[i + REACH + 1 : i + 2 * REACH + 1]]
            for i, word in enumerate(words)
            if word in self.classes
        ]

    def run(self, setting: Setting) -> Outcome:
        embedding = nn.Embedding(len(self.ids) + 2, 32)
        text = nn.Sequential(embedding, nn.Flatten(), nn.Linear(2 * REACH * 32, WIDTH), nn.GELU())
        text.extend([nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)])
        picture = nn.Sequential(nn.Linear(self.grids.shape[-1], WIDTH), nn.LayerNorm(WIDTH))
        head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        head.append(nn.Linear(WIDTH, CLASSES))
        reader = Reader(setting, WIDTH)

        def loss(rows: Tensor) -> Tensor:
            state = text(rows[:, 2:])[:, None]
            if setting.reader != NOTHING:
                state = state + reader(state, picture(self.grids[rows[:, 0]].float()))
            return cross_entropy(head(state[:, 0]), rows[:, 1])

        def batch() -> Tensor:
            return self.training[torch.randint(len(self.training), (64,))]

        @torch.no_grad()
        def held_out(rows: Tensor) -> float:
            return sum(loss(some).item() * len(some) for some in rows.split(64)) / len(rows)

        model = nn.ModuleList([text, picture, reader, head])
        seconds = median(train(model, lambda: loss(batch()), setting.rate, self.steps))
        return Outcome(held_out(self.validation), held_out(self.test), seconds)
