"""The device that a command runs on, and the processes that train together under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from mmt_models.models.errors import UserError

Device = str | torch.device | None
Result = TypeVar("Result")
LONGEST_WAIT = timedelta(days=7)


def find_device(name: Device) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"The device {name} cannot be used: {cause}. Try --device cpu.") from None
    return torch.device(name)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # NCCL gives up after ten minutes, which one validation can take. So waiting goes over gloo.
    waiting_group: Any = None

    def all_gather(self, mine: Result) -> list[Result]:
        """Every process's value, in each of them."""
        values: list[Any] = [mine] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, mine, self.waiting_group)
        return values

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """The first process does the work. All get its result, or its error."""
        outcome: Any = None
        try:
            outcome = None if self.rank else work()
        except UserError as error:
            outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


@contextmanager
def join_world(device_name: Device) -> Iterator[World]:
    device = find_device(device_name) if "LOCAL_RANK" not in os.environ else _my_device(device_name)
    is_ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if not (distributed.is_available() and distributed.is_initialized()):
        yield World(device)
        return
    group = distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)
    try:
        yield World(device, distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(None if is_ours else group)


def _my_device(name: Device) -> torch.device:
    if str(name) == "cuda" or (name is None and torch.cuda.is_available()):
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
