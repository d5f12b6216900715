"""A frozen translator of Hugging Face, with small adapters that read the picture."""

from functools import partial

from mmt_models import PictureReader, add_system
from mmt_models.systems.pretrained.model import AdaptedTranslator, AdapterSettings
from mmt_models.systems.pretrained.tokenizer import PretrainedTokenizer

QUICK = {  # For two CPU cores and a model of t5-small's size.
    "max_steps": 500,
    "batch_size": 512,
    "learning_rate": 0.002,
    "schedule": "linear",
    "warmup_steps": 25,
    "clip_norm": 1.0,
    "validate_every": 250,
    "mask_rate": 0.15,
    "beam_rule": "transformers",
    "standardize": True,
    "feature_dropout": 0.0,
    "routing_dropout": 0.0,
    "gated_ones": 64,
    "num_outputs": 2,
}

add = partial(add_system, build=AdaptedTranslator)
add(
    "pretrained-text",
    settings=[AdapterSettings],
    tokenizer=PretrainedTokenizer,
    recipes={"quick": QUICK},
)
add("pretrained", base="pretrained-text", parts=PictureReader.parts, reads=["grid"])
