"""The content of run.json, in each of its formats. Opening a run changes none of its files."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mmt_models.engine.batches import PictureSizes, sizes_of
from mmt_models.engine.corpus import TRAIN, Corpus
from mmt_models.engine.folders import DamagedTensors, Format, load_tensors
from mmt_models.engine.settings import TrainingSettings
from mmt_models.engine.store import FeatureStore, sample
from mmt_models.models.base import KINDS, FeatureSpec
from mmt_models.models.errors import UserError, log
from mmt_models.models.settings import Key, Probability, Settings, resolve

RUN = Format("run", "run.json", 3, "mmt train")
WEIGHTS = "model.safetensors"
# The recipes had other values for these in format 2.
RETUNED = "text_stage", "mask_rate", "mask_list", "word_prior"
SPREAD = 1.4  # The pictures' sizes are taken to lie within this factor of their mean.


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


def read_record(folder: Path) -> RunRecord:
    content = RUN.read(folder)
    if content["format"] == 1:
        content |= {"tokenizer": 1, "allow_missing_pictures": False}
    record, version = RUN.parse(folder, content, RunRecord), content["format"]
    return record if version == RUN.version else _upgrade(folder, record, version)


def _upgrade(folder: Path, record: RunRecord, version: int) -> RunRecord:
    def found(path: str) -> str:
        """Format 1 has absolute paths. If they are gone, the run's whole project may have moved."""
        beside = folder.resolve().parent / Path(path).name
        return str(beside) if not os.path.exists(path) and beside.exists() else path  # noqa: PTH110

    if version == 1:
        features = list(map(found, record.feature_paths))
        record = replace(record, corpus_path=found(record.corpus_path), feature_paths=features)
    try:
        delay = _delay(record.settings)
    except UserError as error:
        raise RUN.damaged(folder, error) from None
    if record.settings.get("limit_change"):
        record = replace(record, picture_sizes=_picture_sizes(folder, record))
    return replace(record, first_format=2 if record.id else 1, steps_without_pictures=delay)


def recipe_values(record: RunRecord) -> dict[str, Any]:
    """Those with which a run goes on, whatever its recipe says today."""
    if record.first_format == RUN.version:
        return {}
    kept = {k: v for k, v in record.settings.items() if record.first_format == 1 or k in RETUNED}
    return {k: v for k, v in kept.items() if k not in ("backend", "fast_dropout")}


def without_limits(weights: dict[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    """`limit_change` kept one number among the weights for each reader."""
    return {k: x for k, x in weights.items() if k in own or x.dim() or not k.endswith(".limit")}


def _delay(settings: Settings) -> int:
    """`picture_delay` was a share of the updates, and was off if validation chose the model."""
    share = Key("picture_delay", Probability, 0).parse(settings.get("picture_delay", 0))
    known = resolve([TrainingSettings], settings)
    return 0 if known["keep_by"] != "last" or known["patience"] else int(share * known["max_steps"])


def _picture_sizes(folder: Path, record: RunRecord) -> dict[str, PictureSizes]:
    """In place of `limit_change`, which guarded the run against strange pictures."""
    try:
        weights = load_tensors(folder / WEIGHTS)[0]
    except DamagedTensors:  # It cannot translate, and training measures its pictures.
        return {}
    found = {}
    for kind, spec in record.features.items():
        if sizes := _implied(weights, spec) or _measured(folder, record, kind):
            found[kind] = sizes
        else:
            log.warning(
                f"{folder} does not know the size of its {kind} features, so it cannot bound a "
                "strange picture. Repeat its `mmt train` command once, which measures them."
            )
    return found


def _implied(weights: dict[str, Tensor], spec: FeatureSpec) -> PictureSizes | None:
    """By a distribution's sum of 1, or by the statistics with which the run standardises."""
    if classes := len(spec.class_names):
        return PictureSizes(1 / classes, classes**-0.5, classes**-0.5)
    layers = [name.removesuffix(".deviation") for name in weights if name.endswith(".deviation")]
    has_one_kind = not any({*KINDS} & {*x.split(".")} for x in layers)
    for layer in sorted(layers):
        mean = weights.get(f"{layer}.mean")
        if mean is not None and (has_one_kind or spec.kind in layer.split(".")):
            usual = (mean.square().mean() + weights[f"{layer}.deviation"] ** 2).sqrt().item()
            return PictureSizes(usual / SPREAD, usual, usual * SPREAD)
    return None


def _measured(folder: Path, record: RunRecord, kind: str) -> PictureSizes | None:
    """On some training pictures, if they are still in their place."""
    for path in record.feature_paths:
        with suppress(UserError):
            if (store := FeatureStore(folder / path)).spec.kind == kind:
                pictures = Corpus(folder / record.corpus_path).read(TRAIN).pictures
                names = [name for name in pictures if name and name in store]
                some = store.lookup(sample(names))
                return PictureSizes.of(sizes_of(some))
    return None
