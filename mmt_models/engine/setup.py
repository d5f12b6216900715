"""`train`: checks all that a run is given, then starts or resumes it."""

import importlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any
from unicodedata import category

import torch

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few
from mmt_models.common.folders import digest
from mmt_models.common.progress import progress_bar
from mmt_models.common.settings import Settings, SubwordSettings, TrainingSettings, section
from mmt_models.common.tensors import DamagedTensors, tensors_digest
from mmt_models.data.batches import Example, Stores, check_coverage, has_picture
from mmt_models.data.corpus import TRAIN, VALIDATION, Corpus, Split
from mmt_models.data.store import Features
from mmt_models.data.tokenizer import Subwords
from mmt_models.decoding import check_lengths
from mmt_models.engine.distributed import Team, join_team
from mmt_models.engine.run import RUN, Run, RunRecord, open_stores, path_from, used_settings
from mmt_models.engine.trainer import Trainer
from mmt_models.models.base import System, find_system
from mmt_models.models.registry import choose_settings

log = logging.getLogger(__name__)

UNPRINTED = {
    "training text": "data_digest",
    "validation text": "validation_digest",
    "features": "features",
    "pictures": "pictures_digest",
    "first weights": "started_from",
}
SAMPLED_PICTURES = 128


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
    start_from: str | PathLike[str] | None = None,
) -> None:
    """Trains `model` into the run folder `out`, as `mmt train` does. The same call resumes.

    With `start_from`, it begins with that run's subwords and weights, and a new optimiser.
    """
    with join_team(device) as team:
        plan = Plan(
            Corpus(Path(corpus)),
            find_system(model),
            recipe,
            Path(out),
            [Path(path) for path in features],
            settings or {},
            allow_missing_pictures,
            None if start_from is None else Run.open(Path(start_from)),
        )
        trainer, run = plan.trainer(team), plan.run
        if not plan.is_finished():
            team.first_does(plan.check_features)
            team.first_does(trainer.rehearse_validation)
            importlib.import_module("matplotlib.figure")  # The last checkpoint draws the curve.
        with ExitStack() as lock:

            def claim() -> None:
                lock.enter_context(RUN.writing(run.folder))
                if RUN.is_at(run.folder):  # Another process may have made it meanwhile.
                    _reopen(run.folder, run.record)
                run.save()  # Even an old run: its data may have moved.

            team.first_does(claim)
            if not all(team.gather(RUN.is_at(run.folder))):
                raise UserError(f"Not every process sees {run.folder}. Choose a shared folder.")
            trainer.train()


class Plan:
    """A run whose inputs have all been checked, and of which nothing is written yet."""

    def __init__(
        self,
        corpus: Corpus,
        system: System,
        recipe: str,
        folder: Path,
        features: Sequence[Path],
        overrides: Settings,
        allow_missing_pictures: bool,
        parent: Run | None = None,
    ) -> None:
        _check_parent(parent, system, corpus)
        values = choose_settings(system, recipe, overrides, parent)
        RUN.check_usable(folder)
        is_begun = RUN.is_at(folder)
        allow_missing_pictures |= is_begun and Run.open(folder).record.allow_missing_pictures
        stores = self.stores = open_stores(system, features)
        text, self.validation = corpus.read(TRAIN), corpus.read(VALIDATION)
        if not check_coverage(TRAIN, text.pictures, stores, allow_missing_pictures) and stores:
            raise UserError(
                f"No training sentence of {corpus.folder} has a picture in the features. Check the "
                "names in its picture list, or use a text-only model."
            )
        check_coverage(VALIDATION, self.validation.pictures, stores, allow_missing_pictures)
        self.first_weights = parent.load_weights() if parent else None
        record = RunRecord(
            system.name,
            recipe,
            values,
            corpus.source_language,
            corpus.target_language,
            {kind: asdict(store.spec) for kind, store in stores.items()},
            text.digest(),
            path_from(folder, corpus.folder),
            [path_from(folder, store.folder) for store in stores.values()],
            system.plugin,
            tensors_digest(self.first_weights) if self.first_weights else None,
            corpus.tokenizer,
            allow_missing_pictures,
            self.validation.digest(),
            _pictures_digest([*text.pictures, *self.validation.pictures], stores),
            id=None,
        )
        record = replace(record, id=digest(_identity(record)))
        if is_begun:
            self.run = _reopen(folder, record)
        elif parent:
            _check_characters(parent, text, corpus)
            self.run = replace(parent, folder=folder, record=record)
        else:
            self.run = Run(folder, record, *_learn_subwords(text, values))
        examples = self.run.encode(text.source, text.target, text.pictures)
        self.examples = _usable(examples, values["max_length"])
        if section(TrainingSettings, values).needs_bleu:
            source = self.run.source_subwords.encode(self.validation.source)
            check_lengths(source, corpus.path(VALIDATION, corpus.source_language))

    def is_finished(self) -> bool:
        with suppress(DamagedTensors):
            return self.run.is_finished
        return False

    def check_features(self) -> None:
        """Reads each picture once, which also verifies its checksum."""
        names = dict.fromkeys([*(e.picture for e in self.examples), *self.validation.pictures])
        for kind, store in self.stores.items():
            for name in progress_bar(names, desc=f"check {kind}", leave=False, delay=1):
                _, values, mask, _ = store.lookup([name])
                if not (values if mask is None else values[mask]).isfinite().all():
                    raise UserError(f"The features of {name} in {store.folder} are not finite.")

    def trainer(self, team: Team) -> Trainer:
        torch.manual_seed(self.run.record.settings["seed"])
        with self.run.autocast(team.device):  # A back end may take only 16 bits.
            model = self.run.new_model(team.device)
        count = sum(parameter.numel() for parameter in model.parameters())
        log.info(f"{self.run.record.model}: {count:,} parameters")
        model.calibrate(self.sample_of_features())
        inherited = set()
        if self.first_weights:
            new = model.inherit(self.first_weights)
            inherited = model.state_dict().keys() - new
            drawn = dict.fromkeys(name.rpartition(".")[0] or name for name in new)
            log.info(f"Newly drawn: {first_few(drawn, 12) or 'nothing'}.")
            if left := sorted(self.first_weights.keys() - model.state_dict().keys()):
                log.warning(f"This model has no place for the other run's {first_few(left)}.")
        return Trainer(
            self.run, model, self.stores, self.examples, self.validation, team, inherited
        )

    def sample_of_features(self) -> dict[str, Features]:
        """Of pictures spread evenly over the training set."""
        names = [e.picture for e in self.examples if has_picture(e.picture, self.stores)]
        return {kind: store.lookup(_sample(names)) for kind, store in self.stores.items()}


def _sample(names: list[str]) -> list[str]:
    return names[:: len(names) // SAMPLED_PICTURES + 1]


def _pictures_digest(names: Sequence[str], stores: Stores) -> str:
    """Which sentences have a picture, and the features of some."""
    digests = {}
    for kind, store in stores.items():
        held = [name for name in names if name in store]
        digests[kind] = held, store.fingerprint(_sample(held))
    return digest(digests)


def _check_characters(parent: Run, text: Split, corpus: Corpus) -> None:
    """Of the source, only letters and digits count, and none where its words stay whole."""
    lacking = {corpus.target_language: parent.target_subwords.unknown(text.target)}
    if parent.record.settings["split_source"]:
        unknown = parent.source_subwords.unknown(text.source)
        lacking[corpus.source_language] = [c for c in unknown if category(c)[0] in "LMN"]
    for language, characters in lacking.items():
        if characters:
            raise UserError(
                f"{corpus.path(TRAIN, language)} holds characters that the subwords of "
                f"{parent.folder} lack, so the model could not learn them: "
                f"{first_few(characters, 40)}. Replace them, or train without --from."
            )


def _check_parent(parent: Run | None, system: System, corpus: Corpus) -> None:
    if parent is None:
        if system.parent:
            log.warning(
                f"{system.name} is meant to start from a run of {system.parent}: see --from."
            )
    elif parent.system.family != system.family:
        raise UserError(
            f"{parent.folder} is a run of {parent.record.model}, which shares no weights with "
            f"{system.name}. Start from a {system.family} model."
        )
    else:
        parent.check_languages(corpus, "Start from a run of the same languages.")


def _learn_subwords(text: Split, values: Settings) -> tuple[Subwords, Subwords]:
    settings = section(SubwordSettings, values)
    if settings.joint_vocabulary:
        joint = Subwords.learn(text.source + text.target, settings.merges)
        return joint, joint
    source = Subwords.learn(text.source, settings.merges if settings.split_source else None)
    return source, Subwords.learn(text.target, settings.merges)


def _reopen(folder: Path, record: RunRecord) -> Run:
    run = Run.open(folder)
    before, now = _identity(run.record), _identity(record)
    for key in ("validation text", "pictures"):  # Format 1 did not record them.
        before[key] = before[key] or now[key]
    changes = [
        key if key in UNPRINTED else f"{key} ({old}, not {now.get(key)})"
        for key, old in before.items()
        if old != now.get(key)
    ]
    if changes:
        raise UserError(
            f"{folder} was started with other {', '.join(changes)}. Repeat its command to resume "
            "it, or choose another folder."
        )
    return replace(run, record=replace(record, id=run.record.id, tokenizer=run.record.tokenizer))


def _identity(record: RunRecord) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    data = {title: getattr(record, name) for title, name in UNPRINTED.items()}
    return {"model": record.model, **data, **used_settings(record)}


def _usable(examples: list[Example], max_length: int) -> list[Example]:
    usable = [e for e in examples if all(0 < len(s) <= max_length for s in (e.source, e.target))]
    reason = f"a side that is blank or longer than max_length ({max_length} subwords)"
    if not usable:
        raise UserError(f"Every training pair has {reason}.")
    if len(usable) < len(examples):
        log.warning(f"Left out {len(examples) - len(usable):,} training pairs with {reason}.")
    return usable
