"""Named sets of settings. docs/models.md says where each comes from."""

from typing import Any

from mmt_models.common.errors import UserError
from mmt_models.common.settings import (
    RUN_TIME_KEYS,
    SHARED_SECTIONS,
    Settings,
    SubwordSettings,
    keys_of,
    resolve,
    section,
)
from mmt_models.engine.run import Run
from mmt_models.models.base import System

_PAPER_STABLE = {
    "merges": 5_000,  # for each language: the paper's 10,000 in all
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

_TRANSFORMER: dict[str, dict[str, Any]] = {
    "quick": {
        "merges": 6_000,
        "dropout": 0.2,
        "standardize": True,
        "feature_dropout": 0.0,
        "gated_ones": 64,
        "num_outputs": 2,
        "routing_dropout": 0.0,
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

_TOYAMA = {
    "merges": 13_100,
    "joint_vocabulary": False,
    "split_source": False,
    "max_steps": 500_000,  # Patience ends a run long before.
    "batch_size": 32,
    "batch_unit": "sentences",
    "shuffle": False,
    "max_length": 49,
    "loss_per": "sentence",
    "optimizer": "adadelta",
    "learning_rate": 1.0,
    "schedule": "constant",
    "warmup_steps": 0,
    "l2": 0.0005,
    "clip_norm": 1.0,
    "validate_every": 1_000,
    "keep_by": "loss",
    "patience": 10,
    "beam": 12,
    "beam_rule": "shrinking",
    "length_penalty": 0.0,
    "max_output_length": 50,
    "scoring": "detokenized",
}

_RECURRENT: dict[str, dict[str, Any]] = {
    "toyama": _TOYAMA,
    "toyama-code": _TOYAMA
    | {
        "kl_weight": 32.0,
        "latent_size": 512,
        "project_latent": False,
        "init": "orthogonal",
        "kl_epsilon": 1e-5,
        "blank_object": True,
        "patience": 20,
        "max_output_length": 200,
    },
    "quick": {
        "merges": 3_000,
        "joint_vocabulary": False,
        "embedding_size": 128,
        "hidden_size": 128,
        "latent_size": 64,
        "init": "scaled",
        "dropout": 0.15,
        "label_smoothing": 0.1,
        "max_steps": 5_000,
        "batch_size": 1_024,
        "loss_per": "sentence",
        "learning_rate": 0.005,
        "schedule": "linear",
        "warmup_steps": 100,
        "weight_decay": 0.05,
        "clip_norm": 10.0,
        "validate_every": 250,
    },
    "demo": {
        "merges": 400,
        "embedding_size": 32,
        "hidden_size": 32,
        "latent_size": 16,
        "init": "scaled",
        "max_steps": 600,
        "batch_size": 512,
        "loss_per": "sentence",
        "learning_rate": 0.01,
        "schedule": "linear",
        "warmup_steps": 20,
        "clip_norm": 10.0,
        "validate_every": 200,
    },
}

RECIPES = {"transformer": _TRANSFORMER, "recurrent": _RECURRENT}

_FOR_ONE_SYSTEM: dict[tuple[str, str], dict[str, Any]] = {
    ("toyama", "nmt"): {"l2": 0.001},
    ("toyama", "g"): {"l2": 0.001},
    ("toyama-code", "nmt"): {"l2": 0.001},
    ("toyama-code", "g"): {"l2": 0.001},
    ("toyama-code", "vnmt"): {"kl_epsilon": 1e-6},
}
_FROM_ANOTHER_RUN: dict[tuple[str, str], dict[str, Any]] = {
    ("quick", "transformer"): {
        "max_steps": 1_000,
        "batch_size": 1_024,
        "learning_rate": 0.002,
        "inherited_rate": 0.1,
        "warmup_steps": 50,
    },
    ("quick", "recurrent"): {"max_steps": 1_000, "batch_size": 512, "learning_rate": 0.0005},
}


def stage_settings(system: System, recipe: str) -> dict[str, Any]:
    """What the recipe does otherwise in a run that starts from another."""
    return _FROM_ANOTHER_RUN.get((recipe, system.family), {})


def choose_settings(
    system: System, recipe: str, overrides: Settings, parent: Run | None = None
) -> dict[str, Any]:
    """Every setting of a run. One that has no effect on the system keeps its default."""
    values = _resolve(system, recipe, overrides, parent)
    chosen = system.used(values)
    ignored = [k for k in overrides if k not in chosen or (k == "inherited_rate" and not parent)]
    if ignored:
        raise UserError(
            f"The setting {ignored[0]} has no effect on {system.name} as it is set up here. Leave "
            "it out."
        )
    if parent and section(SubwordSettings, chosen) != section(
        SubwordSettings, parent.record.settings
    ):
        raise UserError(f"A run keeps the subwords of {parent.folder}. Leave their settings alone.")
    if chosen["precision"] == "fp16" and chosen.get("scale") == "none":
        raise UserError("Unscaled routing overflows fp16. Set precision to bf16 or fp32.")
    if chosen["joint_vocabulary"] and not chosen["split_source"]:
        raise UserError("split_source=false needs joint_vocabulary=false.")
    if chosen["max_output_length"] == 1 and chosen["beam_rule"] == "refilling":
        raise UserError("max_output_length counts the end of the sentence. Set it to 2 or more.")
    return resolve((*SHARED_SECTIONS, *system.sections), chosen, {})


def applicable(
    system: System, recipe: str, overrides: Settings, has_parent: bool
) -> dict[str, Any]:
    """Of settings that are meant for several systems, those that have an effect on this one."""
    used = system.used(_resolve(system, recipe, overrides, None))
    return {
        k: v for k, v in overrides.items() if k in used and (has_parent or k != "inherited_rate")
    }


def _resolve(
    system: System, recipe: str, overrides: Settings, parent: Run | None
) -> dict[str, Any]:
    """A parent hands on the settings of its subwords, and of the parts that both models have."""
    recipes = RECIPES[system.family]
    if recipe not in recipes:
        raise UserError(f"{system.name} has no recipe {recipe}. Its recipes: {', '.join(recipes)}.")
    values = recipes[recipe] | (stage_settings(system, recipe) if parent else {})
    own = {**_FOR_ONE_SYSTEM.get((recipe, system.name), {}), **system.settings}
    sections = *SHARED_SECTIONS, *system.sections
    chosen = resolve(sections, values | own, overrides)
    if parent is None:
        return chosen
    before, theirs = parent.record, parent.system.parts(parent.record.settings)
    not_kept = {*parent.system.settings, *_FOR_ONE_SYSTEM.get((before.recipe, before.model), {})}
    for _ in range(2):  # The first round settles which readers this model has.
        shared = (keys for part, keys in system.parts(chosen).items() if part in theirs)
        keys = set(keys_of(SubwordSettings)).union(*shared) - not_kept - set(RUN_TIME_KEYS)
        chosen = resolve(sections, values | {k: before.settings[k] for k in keys} | own, overrides)
    return chosen
