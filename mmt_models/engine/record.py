"""The content of run.json."""

from dataclasses import dataclass, field
from typing import Any

from mmt_models.common.folders import Format
from mmt_models.data.bounds import PictureSizes
from mmt_models.data.store import FeatureSpec

RUN = Format("run", "run.json", 3, "mmt train")
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class RunRecord:
    model: str
    recipe: str
    settings: dict[str, Any]
    source_language: str
    target_language: str
    features: dict[str, FeatureSpec]
    data_digest: str
    corpus_path: str  # from the run's folder, as are the features'
    feature_paths: list[str]
    plugin: str | None  # the name of the file that adds the model
    started_from: str | None  # a digest of the weights
    tokenizer: int  # the version of our Moses rules, or RAW
    allow_missing_pictures: bool
    validation_digest: str | None = None
    pictures_digest: str | None = None
    captions_digest: str | None = None
    id: str | None = None  # which its weights and checkpoint carry; None if it began in format 1
    digests: dict[str, str] | None = None  # of the tokenizers' files
    picture_sizes: dict[str, PictureSizes] = field(default_factory=dict)  # by kind of feature
    first_format: int = RUN.version  # in which the run began
    steps_without_pictures: int = 0  # the first ones of a run that began with `picture_delay`
