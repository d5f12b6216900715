"""The readers that the colour experiment compares, and the trials that chose their settings."""

from collections.abc import Mapping
from typing import Any

Arms = Mapping[str, Mapping[str, Any]]  # each one's settings; without a `grid_reader`, text alone

ARMS: Arms = {
    "text": {},
    "mean": {"grid_reader": "mean"},
    "attention": {"grid_reader": "attention"},
    "routing": {"grid_reader": "routing"},
}
TRIALS: Arms = {}
