"""The readers that the colour experiment compares, and the trials that chose their settings."""

from collections.abc import Mapping
from typing import Any

Arms = Mapping[str, Mapping[str, Any]]  # each one's settings; without a `grid_reader`, text alone

# What `quick` chooses is spelt out, so that another choice there changes no trial.
_PLAIN = {
    "standardize": False,
    "feature_dropout": 0.3,
    "placement": "context",
    "reading_layers": 1,
}
_STANDARDIZED = _PLAIN | {"standardize": True, "feature_dropout": 0.0}
_ROUTING = _STANDARDIZED | {
    "grid_reader": "routing",
    "gated_ones": 64,
    "num_outputs": 1,
    "routing_dropout": 0.0,
}
_ATTENTION = _STANDARDIZED | {"grid_reader": "attention"}
_ATTENTION_TWICE = _ATTENTION | {"reading_layers": 2}
_FASTER_READER = {"learning_rate": 0.005, "inherited_rate": 0.04}  # The rest learns as before.

TRIALS: Arms = {
    "text": {},
    "mean-standardized": _STANDARDIZED | {"grid_reader": "mean"},
    "routing-plain": _ROUTING | _PLAIN | {"gated_ones": 0, "routing_dropout": 0.1},
    "routing-ones": _ROUTING,
    "routing-one-iteration": _ROUTING | {"iterations": 1},
    "routing-dropout": _ROUTING | {"dropout": 0.4},
    "routing-no-dropout": _ROUTING | {"dropout": 0.0},
    "routing-five-iterations": _ROUTING | {"iterations": 5},
    "routing-sharper": _ROUTING | {"init_gain": 4.0},
    "routing-faster": _ROUTING | _FASTER_READER,
    "routing-two-outputs": _ROUTING | {"num_outputs": 2},
    "routing-two-layers": _ROUTING | {"reading_layers": 2},
    "routing-encoder": _ROUTING | {"placement": "encoder"},
    "routing-encoder-sqrt": _ROUTING | {"placement": "encoder", "scale": "sqrt"},
    "routing-encoder-sharper": _ROUTING | {"placement": "encoder", "init_gain": 4.0},
    "attention-standardized": _ATTENTION,
    "attention-two-layers": _ATTENTION_TWICE,
    "attention-two-layers-faster": _ATTENTION_TWICE | _FASTER_READER,
    "attention-two-layers-sharper": _ATTENTION_TWICE | {"init_gain": 4.0},
    "attention-encoder": _ATTENTION | {"placement": "encoder"},
    "attention-encoder-dropout": _ATTENTION | {"placement": "encoder", "dropout": 0.4},
}
# Of each reader, the trial that named the most colours of the tuning sentences.
ARMS: Arms = {
    "text": {},
    "mean": TRIALS["mean-standardized"],
    "attention": TRIALS["attention-two-layers"],
    "routing": TRIALS["routing-two-outputs"],
}
