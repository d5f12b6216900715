"""Find one of 16 keys, and name the value that it is paired with."""

import math
from argparse import Namespace
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.learning.readers import ATTENTION, GATES, READOUT, Outcome, Reader, Setting, train

KEYS, VALUES, WIDTH = 16, 16, 64


class Lookup:
    measure, digits = "Steps to 98%", 0
    readers, rate, steps = (ATTENTION, READOUT, GATES), 3e-3, 1_000

    def __init__(self, args: Namespace) -> None:
        """Every batch is drawn anew, so there is nothing to load."""

    def run(self, setting: Setting) -> Outcome:
        keys, values, queries = (nn.Embedding(n, WIDTH) for n in (KEYS, VALUES, KEYS))
        reader, head = Reader(setting, WIDTH), nn.Linear(WIDTH, VALUES)

        def answers(count: int) -> tuple[Tensor, Tensor]:
            paired, asked = torch.randint(VALUES, (count, KEYS)), torch.randint(KEYS, (count, 1))
            query = queries(asked)
            found = query + reader(query, keys.weight + values(paired))
            return head(found)[:, 0], paired.gather(1, asked)[:, 0]

        model, times = nn.ModuleList([keys, values, queries, reader, head]), []
        for seconds in train(
            model, lambda: cross_entropy(*answers(128)), setting.rate, self.steps, decays=False
        ):
            times.append(seconds)
            if len(times) % 10 == 0:
                with torch.no_grad():
                    scores, wanted = answers(1_000)
                if (right := (scores.argmax(1) == wanted).float().mean().item()) >= 0.98:
                    return Outcome(len(times), len(times), median(times))
        return Outcome(self.steps + 1 - right, math.inf, median(times))
