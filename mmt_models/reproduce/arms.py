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
_ROUTING = {"grid_reader": "routing", "gated_ones": 64, "routing_dropout": 0.0}
_ATTENTION = {"grid_reader": "attention"}
_ENCODER, _TWO_LAYERS = {"placement": "encoder"}, {"reading_layers": 2}

TRIALS: Arms = {
    "text": {},
    "routing-plain": _PLAIN | _ROUTING | {"gated_ones": 0, "routing_dropout": 0.1},
    "routing-ones": _STANDARDIZED | _ROUTING,
    "routing-encoder": _STANDARDIZED | _ROUTING | _ENCODER,
    "routing-two-layers": _STANDARDIZED | _ROUTING | _TWO_LAYERS,
    "attention-plain": _PLAIN | _ATTENTION,
    "attention-standardized": _STANDARDIZED | _ATTENTION,
    "attention-encoder": _STANDARDIZED | _ATTENTION | _ENCODER,
    "attention-two-layers": _STANDARDIZED | _ATTENTION | _TWO_LAYERS,
    "mean-standardized": _STANDARDIZED | {"grid_reader": "mean"},
}
ARMS: Arms = {
    "text": {},
    "mean": TRIALS["mean-standardized"],
    "attention": TRIALS["attention-standardized"],
    "routing": TRIALS["routing-ones"],
}
