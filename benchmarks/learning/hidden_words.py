"""Name a word that is hidden in a caption, with the help of its photograph."""

from argparse import Namespace
from collections import Counter
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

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
        gaps = [[x for line in captions[name] for x in self.gaps(line)] for name in names]
        self.gaps_of = [torch.tensor(each) for each in gaps]
        self.training, self.validation, self.test = (
            torch.tensor([i for i in split if gaps[i]]) for split in splits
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
        text = nn.Sequential(embedding, nn.Flatten(2), nn.Linear(2 * REACH * 32, WIDTH), nn.GELU())
        text.extend([nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)])
        picture = nn.Sequential(nn.Linear(self.grids.shape[-1], WIDTH), nn.LayerNorm(WIDTH))
        head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        head.append(nn.Linear(WIDTH, CLASSES))
        reader = Reader(setting, WIDTH)

        def losses(pictures: Tensor, gaps: Tensor) -> Tensor:
            """Of [pictures, T] gaps. A class of -1 is padding."""
            state = text(gaps[..., 1:].clamp(min=0))
            if setting.reader != NOTHING:
                state = state + reader(state, picture(self.grids[pictures].float()))
            is_gap = gaps[..., 0] >= 0
            return cross_entropy(head(state[is_gap]), gaps[..., 0][is_gap], reduction="none")

        def loss() -> Tensor:
            """Of four gaps in each of 16 pictures."""
            pictures = self.training[torch.randint(len(self.training), (16,))]
            each = [self.gaps_of[i] for i in pictures]
            return losses(
                pictures, torch.stack([x[torch.randint(len(x), (4,))] for x in each])
            ).mean()

        @torch.no_grad()
        def held_out(pictures: Tensor) -> float:
            each = [
                losses(some, pad_sequence([self.gaps_of[i] for i in some], True, -1))
                for some in pictures.split(50)
            ]
            return torch.cat(each).mean().item()

        model = nn.ModuleList([text, picture, reader, head])
        seconds = median(train(model, loss, setting.rate, self.steps))
        return Outcome(held_out(self.validation), held_out(self.test), seconds)
