"""The readers that are compared, their settings, and the loop that trains them."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import capsroute

ATTENTION, READOUT, GATES, NOTHING = "8-head attention", "readout_dim=64", "gates only", "no reader"


class Setting(NamedTuple):
    reader: str
    rate: float
    scale: Any = None

    def __str__(self) -> str:
        return f"rate {self.rate:.2g}" + f", {self.scale}" * bool(self.scale)


class Outcome(NamedTuple):
    validation: float  # Lower is better. It alone chooses among the settings.
    test: float
    seconds_a_step: float


def settings(reader: str, rate: float) -> list[Setting]:
    """Four for each reader, around a trial's usual learning rate."""
    if reader in (ATTENTION, NOTHING):
        return [Setting(reader, rate * factor) for factor in (1 / 3, 1, 3, 9)]
    return [Setting(reader, rate * factor, x) for factor in (1, 3) for x in ("mean", "sqrt")]


class Reader(nn.Module):
    """What the reader adds to [B, T, width] queries. `padding` is True at absent keys."""

    def __init__(self, setting: Setting, width: int) -> None:
        super().__init__()
        self.layer: nn.Module | None = None
        if setting.reader == ATTENTION:
            self.layer = nn.MultiheadAttention(width, 8, batch_first=True)
        elif setting.reader != NOTHING:
            ones = 64 if setting.reader == READOUT else None
            self.layer = capsroute.RoutingAttention(
                width, batch_first=True, readout_dim=ones, scale=setting.scale
            )

    def forward(self, query: Tensor, keys: Tensor, padding: Tensor | None = None) -> Tensor:
        if self.layer is None:
            return torch.zeros_like(query)
        return self.layer(query, keys, keys, padding, need_weights=False)[0]


def train(
    model: nn.Module, loss: Callable[[], Tensor], rate: float, steps: int, decays: bool = True
) -> Iterator[float]:
    """Yields the processor time of each step, which other programs disturb less than the clock."""
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for step in range(steps):
        start = time.process_time()
        share = min((step + 1) / 20, 1 - decays * step / steps)
        optimizer.param_groups[0]["lr"] = rate * share
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield time.process_time() - start
