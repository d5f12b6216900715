"""Named sets of settings. docs/translation.md says where each comes from."""

from typing import Any

from mmt_models.errors import UserError

_PAPER_STABLE = {
    "merges": 10_000,
    "joint_vocabulary": False,
    "width": 256,
    "feedforward": 2_048,
    "heads": 8,
    "tie_embeddings": False,
    "dropout": 0.5,
    "max_steps": 40_000,
    "batch_size": 3_700,
    "learning_rate": (256 * 8_000) ** -0.5,  # The peak of Noam's schedule with factor 1.
    "warmup_steps": 8_000,
    "beta2": 0.998,
    "validate_every": 1_000,
    "keep_by": "bleu",
    "average": 5,
}

RECIPES: dict[str, dict[str, Any]] = {
    "quick": {
        "merges": 6_000,
        "dropout": 0.2,
        "routing_dropout": 0.1,
        "max_steps": 6_400,
        "batch_size": 2_048,
        "learning_rate": 0.004,
        "schedule": "linear",
        "weight_decay": 0.05,
        "clip_norm": 1.0,
        "validate_every": 250,
    },
    "tiny": {
        "prenorm": False,
        "dropout": 0.3,
        "batch_size": 8_192,
        "learning_rate": 0.005,
        "warmup_steps": 2_000,
        "validate_every": 100,
        "average": 10,
    },
    "paper": _PAPER_STABLE
    | {"softmax_over": "outputs", "scale": "none", "bias": False, "placement": "output"},
    "paper-stable": _PAPER_STABLE,
    "demo": {
        "merges": 400,
        "layers": 2,
        "width": 64,
        "feedforward": 128,
        "dropout": 0.0,
        "feature_dropout": 0.0,
        "routing_dropout": 0.0,
        "scale": "sqrt",
        "max_steps": 1_200,
        "batch_size": 768,
        "learning_rate": 0.005,
        "schedule": "linear",
        "warmup_steps": 50,
        "clip_norm": 1.0,
        "validate_every": 400,
    },
}


def find_recipe(name: str) -> dict[str, Any]:
    if name not in RECIPES:
        raise UserError(f"There is no recipe {name}. The recipes: {', '.join(RECIPES)}.")
    return RECIPES[name]
