"""The readers that the colour experiment compares, and the trials that chose their settings."""

from collections.abc import Mapping
from typing import Any

Arms = Mapping[str, Mapping[str, Any]]  # each one's settings; without a `grid_reader`, text alone

# Every setting that a trial varies is spelt out, so that the recipe's choice changes no trial.
_PLAIN = {
    "standardize": False,
    "feature_dropout": 0.3,
    "placement": "context",
    "reading_layers": 1,
}
_STANDARDIZED = _PLAIN | {"standardize": True, "feature_dropout": 0.0}
_ROUTING = _STANDARDIZED | {"grid_reader": "routing", "gated_ones": 64, "routing_dropout": 0.0}
_ATTENTION = _STANDARDIZED | {"grid_reader": "attention"}

TRIALS: Arms = {
    "text": {},
    "text-dropout": {"dropout": 0.4},
    "routing-plain": _ROUTING | _PLAIN | {"gated_ones": 0, "routing_dropout": 0.1},
    "routing-ones": _ROUTING,
    "routing-one-iteration": _ROUTING | {"iterations": 1},
    "routing-dropout": _ROUTING | {"dropout": 0.4},
    "routing-two-outputs": _ROUTING | {"num_outputs": 2},
    "routing-sharper": _ROUTING | {"init_gain": 4.0},
    "routing-two-layers": _ROUTING | {"reading_layers": 2},
    "routing-encoder": _ROUTING | {"placement": "encoder"},
    "routing-encoder-sqrt": _ROUTING | {"placement": "encoder", "scale": "sqrt"},
    "routing-encoder-sharper": _ROUTING | {"placement": "encoder", "init_gain": 4.0},
    "attention-standardized": _ATTENTION,
    "attention-two-layers": _ATTENTION | {"reading_layers": 2},
    "attention-encoder": _ATTENTION | {"placement": "encoder"},
    "attention-encoder-dropout": _ATTENTION | {"placement": "encoder", "dropout": 0.4},
    "attention-encoder-sharper": _ATTENTION | {"placement": "encoder", "init_gain": 4.0},
    "attention-encoder-one-head": _ATTENTION | {"placement": "encoder", "reader_heads": 1},
}
ARMS: Arms = {
    "text": {},
    "mean": _STANDARDIZED | {"grid_reader": "mean"},
    "attention": TRIALS["attention-encoder"],
    "routing": TRIALS["routing-ones"],
}
