"""`train`: checks all that a run is given, then starts or resumes it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from mmt_models.data.batches import Example, check_coverage
from mmt_models.data.corpus import TRAIN, VALIDATION, Corpus, Split
from mmt_models.data.text import Subwords
from mmt_models.errors import UserError
from mmt_models.files import is_vacant, write_manifest
from mmt_models.models.base import find_system
from mmt_models.recipes import find_recipe
from mmt_models.run import FORMAT, MANIFEST, Run, RunRecord, find_device, open_stores
from mmt_models.settings import SHARED_SECTIONS, Settings, SubwordSettings, resolve, section
from mmt_models.trainer import Trainer

log = logging.getLogger(__name__)


def train(
    corpus: str | PathLike[str],
    model: str,
    recipe: str,
    out: str | PathLike[str],
    features: Sequence[str | PathLike[str]] = (),
    settings: Settings | None = None,
    *,
    allow_missing_pictures: bool = False,
    device: str | torch.device | None = None,
) -> None:
    """Trains `model` into the run folder `out`, as `mmt train` does. The same call resumes."""
    system, folder, chosen_device = find_system(model), Path(out), find_device(device)
    values = resolve((*SHARED_SECTIONS, *system.sections), find_recipe(recipe), settings or {})
    data = Corpus(Path(corpus))
    stores = open_stores(system, [Path(path) for path in features])
    text, validation = data.read(TRAIN), data.read(VALIDATION)
    if not check_coverage(TRAIN, text.pictures, stores, allow_missing_pictures) and stores:
        raise UserError(
            f"No training sentence of {data.folder} has a picture in the features. Check the "
            "names in its picture list, or use the model transformer."
        )
    check_coverage(VALIDATION, validation.pictures, stores, allow_missing_pictures)

    record = RunRecord(
        model,
        recipe,
        values,
        data.source_language,
        data.target_language,
        {kind: asdict(store.spec) for kind, store in stores.items()},
        text.digest(),
        str(data.folder.resolve()),
        [str(store.folder.resolve()) for store in stores.values()],
    )
    is_new = is_vacant(folder)
    run = Run(folder, record, *_learn_subwords(text, values)) if is_new else _reopen(folder, record)
    examples = _usable(run.encode(text.source, text.target, text.pictures), values["max_length"])
    torch.manual_seed(values["seed"])
    network = run.new_model(chosen_device)
    log.info(f"{model}: {sum(p.numel() for p in network.parameters()):,} parameters")
    if is_new:
        run.create()
    try:
        with FileLock(folder / ".lock", timeout=0):
            write_manifest(folder / MANIFEST, FORMAT, asdict(record))  # The data may have moved.
            Trainer(run, network, stores, examples, validation).train()
    except Timeout:
        raise UserError(f"Another process is training {folder}. Wait for it, or stop it.") from None


def _learn_subwords(text: Split, values: Settings) -> tuple[Subwords, Subwords]:
    settings = section(SubwordSettings, values)
    if settings.joint_vocabulary:
        joint = Subwords.learn(text.source + text.target, settings.merges)
        return joint, joint
    return Subwords.learn(text.source, settings.merges), Subwords.learn(
        text.target, settings.merges
    )


def _reopen(folder: Path, record: RunRecord) -> Run:
    if not (folder / MANIFEST).exists():
        raise UserError(f"{folder} exists and is not a run. Choose another folder.")
    run = Run.open(folder)
    before, now = _identity(run.record), _identity(record)
    changes = [
        key if key in ("training text", "features") else f"{key} ({old}, not {now.get(key)})"
        for key, old in before.items()
        if old != now.get(key)
    ]
    if changes:
        raise UserError(
            f"{folder} was started with other {', '.join(changes)}. Repeat its command to resume "
            "it, or choose another folder."
        )
    return replace(run, record=record)


def _identity(record: RunRecord) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    data = {"training text": record.data_digest, "features": record.features}
    return {"model": record.model, **data, **record.settings}


def _usable(examples: list[Example], max_length: int) -> list[Example]:
    usable = [e for e in examples if all(0 < len(s) <= max_length for s in (e.source, e.target))]
    reason = f"a side that is blank or longer than max_length ({max_length} subwords)"
    if not usable:
        raise UserError(f"Every training pair has {reason}.")
    if len(usable) < len(examples):
        log.warning(f"Left out {len(examples) - len(usable):,} training pairs with {reason}.")
    return usable
