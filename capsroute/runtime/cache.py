"""What the tuner has found, in a file for each kind of call."""

import hashlib
import json
import os
import re
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from capsroute.runtime.clock import Clock, Timing
from capsroute.runtime.plan import Request

DIRECTIONS = "forward", "backward"

Timings = dict[str, dict[str, Timing]]  # by plan, then by direction


class Key(NamedTuple):
    """Calls with equal keys share their checks and their times."""

    backend: str
    request: Request
    with_backward: bool = False
    with_second: bool = False  # whether backward makes the gradient of the call's second tensor
    allows_tf32: bool = False


class Record(NamedTuple):
    passed: Timings  # A plan that had no rival has no timings.
    failed: dict[str, str]  # what went wrong with each of the others


@cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """Of the kernels and their launchers: all Python of the package, and the CUDA library."""
    digest = hashlib.sha256()
    for path in sorted([*package.glob("**/*.py"), *package.glob("_native/cuda.*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Cache:
    """Of the failures it keeps only crashes: any other is safe to try again, and may be gone."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.write_error: Exception | None = None

    def folder(self, device: torch.device) -> Path:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = Path(os.environ.get("CAPSROUTE_CACHE") or Path(home, "capsroute")).expanduser()
        name = f"{self.clock.identify(device)} kernels {source_digest()}"
        return root / re.sub(r"[^\w.+]+", "-", name)

    def path(self, key: Key) -> Path:
        same_on_each_card = key._asdict() | {"request": key.request._asdict() | {"device": None}}
        digest = hashlib.sha256(repr(same_on_each_card).encode()).hexdigest()
        return self.folder(key.request.device) / f"{digest[:24]}.json"

    def read(self, key: Key) -> Record:
        """A file that is missing, unreadable or damaged counts as no file."""
        directions = DIRECTIONS[: 1 + key.with_backward]
        with suppress(OSError, RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            content = json.loads(self.path(key).read_bytes())
            timings = {
                name: {direction: Timing(*map(float, t[direction])) for direction in directions}
                for name, t in content["plans"].items()
            }
            return Record(timings, {name: str(why) for name, why in content["crashed"].items()})
        return Record({}, {})

    def write(self, key: Key, timings: Timings, crashed: dict[str, str]) -> None:
        """By renaming, so that no other process reads half a file. A failure costs no more."""
        try:
            path = self.path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            content = {"key": repr(key), "plans": timings, "crashed": crashed}
            try:
                draft.write_text(json.dumps(content), encoding="utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except (OSError, RuntimeError) as error:  # The second is for a user without a home.
            self.write_error = error
