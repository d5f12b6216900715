"""Checks all that a run is given, then starts or resumes it, in one stage or in two."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unicodedata import category

import torch

from mmt_models.engine.batches import (
    Example,
    FeatureSet,
    Inputs,
    PictureSizes,
    group_by_length,
    sizes_of,
)
from mmt_models.engine.checkpoint import Callback
from mmt_models.engine.corpus import TRAIN, VALIDATION, Corpus, Split
from mmt_models.engine.devices import World
from mmt_models.engine.files import StrPath, first_few, progress_bar
from mmt_models.engine.folders import digest, tensors_digest
from mmt_models.engine.record import RUN, RunRecord, recipe_values, without_limits
from mmt_models.engine.run import TEXT_STAGE, Run, keep_finished, path_from, recorded
from mmt_models.engine.runtime import autocast, build_model
from mmt_models.engine.settings import Recipe
from mmt_models.engine.store import sample
from mmt_models.engine.systems import System, choose_settings, find_system
from mmt_models.engine.text import RAW
from mmt_models.engine.trainer import Trainer, Transform
from mmt_models.models.base import Model
from mmt_models.models.errors import UserError, log
from mmt_models.models.search import SearchSettings
from mmt_models.models.settings import Settings, keys_of

UNPRINTED = {
    "training text": "data_digest",
    "validation text": "validation_digest",
    "pictures": "pictures_digest",
    "captions": "captions_digest",
    "first weights": "started_from",
}
PAIRS_OF_RARE_TOKEN = 64
Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Job:
    """The arguments of `mmt train`."""

    corpus: Corpus
    system: System
    recipe: Recipe
    folder: Path
    features: Sequence[StrPath]
    overrides: Settings
    transforms: Sequence[type[Transform]] = ()
    allow_missing_pictures: bool = False
    parent: Run | None = None
    is_second_stage: bool = False  # Its parent is then its own text stage.


def run_job(job: Job, world: World, callback_for: Callable[[Path], Callback]) -> None:
    """`callback_for` takes the folder of a stage."""
    if job.parent is None and (settings := settings_of(job)).get("text_stage"):
        job = _train_text_stage(job, settings, world, callback_for(job.folder / TEXT_STAGE))
    trainer = make_trainer(job, world)
    if job.is_second_stage:
        steps = trainer.settings.max_steps
        log.info(f"Stage 2 of 2: {job.system.name} with the pictures, for {steps:,} steps.")
    check_inputs(trainer)
    train_stage(trainer, callback_for(job.folder))


def _train_text_stage(job: Job, settings: Settings, world: World, callback: Callback) -> Job:
    """The first stage is a run of its own. Returns the job that starts from it."""
    RUN.check_usable(job.folder)
    system, folder = find_system(job.system.family), job.folder / TEXT_STAGE
    shared = {k: settings[k] for k in system.resolve(settings) if k != "inherited_rate"}
    log.info("Checking the inputs of both stages.")
    text_job = Job(job.corpus, system, job.recipe, folder, (), shared, job.transforms)
    first = make_trainer(text_job, world)
    second = replace(job, parent=first.run, is_second_stage=True)
    if RUN.is_at(job.folder):
        if not (
            RUN.is_at(folder) and Run.open(folder).settings["max_steps"] == shared["max_steps"]
        ):
            raise UserError(
                f"The second stage of {job.folder} has begun, so its first, {folder}, must stay as "
                "it was, with the same max_steps. To train further, give either folder to --from "
                "and choose another --out."
            )
        return second
    # Whatever would stop the second stage is found before the first is trained.
    with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
        check_inputs(make_trainer(second, world, first.model.saved_state()))
    check_inputs(first)
    steps = first.settings.max_steps
    log.info(f"Stage 1 of 2: {system.name} on the text alone, for {steps:,} steps, in {folder}.")
    with ExitStack() as lock:
        world.on_rank_zero(lambda: lock.enter_context(RUN.writing(job.folder)))
        train_stage(first, callback)
    return second


def check_inputs(trainer: Trainer) -> None:
    """Reads each picture and validates one sentence. The run learns its pictures' sizes."""
    run, world = trainer.run, trainer.world
    is_finished = run.is_finished
    is_old = run.record.first_format < RUN.version
    lacks_sizes = is_old and len(run.record.picture_sizes) < len(run.record.features)
    if not is_finished or (lacks_sizes and run.translates_with_pictures):
        sizes = world.on_rank_zero(lambda: _measure_features(trainer))
        if run.translates_with_pictures:
            trainer.run = replace(run, record=replace(run.record, picture_sizes=sizes))
    if not is_finished:
        world.on_rank_zero(trainer.sanity_check)


def train_stage(trainer: Trainer, on_checkpoint: Callback) -> None:
    run, world = trainer.run, trainer.world
    with ExitStack() as lock:

        def claim() -> None:
            lock.enter_context(RUN.writing(run.folder))
            if RUN.is_at(run.folder):  # Another process may have made it meanwhile.
                _reopen(run.folder, run.record)

        def save() -> None:
            if run.is_finished and not progress.is_finished(trainer.settings):
                keep_finished(Run.open(run.folder), progress.step)
            run.save()  # Even an old run: its data may have moved.

        world.on_rank_zero(claim)
        progress = trainer.checkpoints.restore()
        world.on_rank_zero(save)
        if not all(world.all_gather(RUN.is_at(run.folder))):
            raise UserError(f"Not every process sees {run.folder}. Choose a shared folder.")
        trainer.train(progress, on_checkpoint)


def settings_of(job: Job) -> dict[str, Any]:
    settings, system = _choose_settings(job), job.system
    if RUN.is_at(job.folder):
        before = Run.open(job.folder).record
        if (before.model, before.recipe) == (system.name, job.recipe.name):
            kept = {k: v for k, v in recipe_values(before).items() if k not in job.overrides}
            return system.resolve(settings | kept)
    return settings


def make_trainer(job: Job, world: World, first_weights: Weights | None = None) -> Trainer:
    """Of a run of which nothing is written yet. `first_weights` stand in for the parent's."""
    corpus, system, folder, parent = job.corpus, job.system, job.folder, job.parent
    settings = settings_of(job)
    if system.starts_from and not parent:
        log.warning(f"{system.name} is meant to start from {system.starts_from}: see --from.")
    RUN.check_usable(folder)
    before = Run.open(folder).record if RUN.is_at(folder) else None
    was_allowed = bool(before and before.allow_missing_pictures)
    features = FeatureSet.open(job.features, job.allow_missing_pictures or was_allowed)
    system.check_kinds(features.specs)
    text, validation = corpus.read(TRAIN), corpus.read(VALIDATION)
    if not features.check_coverage(TRAIN, text.pictures) and features.stores:
        raise UserError(
            f"No training sentence of {corpus.folder} has a picture in the features. Check the "
            "names in its picture list, or use a text-only model."
        )
    features.check_coverage(VALIDATION, validation.pictures)
    transforms = [kind(settings, corpus, features) for kind in job.transforms]
    if parent and first_weights is None:
        first_weights = _first_weights(parent, folder, before, settings["max_steps"])
    record = RunRecord(
        system.name,
        job.recipe.name,
        settings,
        corpus.form.source,
        corpus.form.target,
        dict(features.specs),
        text.digest(),
        path_from(folder, corpus.folder),
        [path_from(folder, store.folder) for store in features.stores.values()],
        system.plugin,
        tensors_digest(first_weights) if first_weights else None,
        corpus.form.version,
        features.allow_missing,
        validation.digest(),
        _pictures_digest([*text.pictures, *validation.pictures], features),
        next((one.digest for one in transforms if one.digest), None),
    )
    record = replace(record, id=digest(_identity(record)))
    if before:
        run = _reopen(folder, record)
    elif parent:
        _check_characters(parent, text, corpus)
        run = replace(parent, folder=folder, record=record)
    else:
        about = {"source_language": corpus.form.source, "raw": corpus.form.is_raw}
        about |= {"target_language": corpus.form.target}
        tokenizers = system.tokenizer.learn(text.source, text.target, settings | about)
        run = Run(folder, record, *tokenizers)
    examples = run.encode(text) + [x for one in transforms for x in one.more_examples(run)]

    torch.manual_seed(settings["seed"])
    with autocast(run, world.device):
        model = build_model(run, world.device)
    examples = _usable(examples, settings["max_length"], model.max_subwords)
    size = sum(p.numel() for p in model.parameters() if p.requires_grad)
    log.info(f"{system.name}: {size:,} parameters")
    pictures = [example.picture for example in examples if example.picture in features]
    model.calibrate(features.lookup(sample(pictures)))
    if settings["max_steps"] and settings["learning_rate"]:
        _teach_rare_tokens(run, model, examples, world.device)
    inherited = _inherit(model, first_weights) if first_weights else set()
    held_out = Inputs(validation, features, str(corpus.path(VALIDATION, corpus.form.source)))
    return Trainer(run, model, examples, held_out, world, inherited, transforms)


def _choose_settings(job: Job) -> dict[str, Any]:
    system, parent, is_second = job.system, job.parent, job.is_second_stage
    if parent is None:
        return choose_settings(system, job.recipe, job.overrides)
    if (parent.system.family, parent.system.tokenizer) != (system.family, system.tokenizer):
        raise UserError(
            f"{parent.folder} is a run of {parent.record.model}, which shares no weights with "
            f"{system.name}. Start from one built on {system.family}, with the same tokenizer."
        )
    parent.check_languages(job.corpus, "Start from a run of the same languages.")
    overrides = {k: v for k, v in job.overrides.items() if k != "text_stage" or not is_second}
    settings = choose_settings(system, job.recipe, overrides, parent.record)
    if is_second:
        steps = job.recipe.second_stage_steps(parent.settings["max_steps"])
        settings |= {"text_stage": True, "max_steps": steps}
    if any(settings[k] != parent.settings[k] for k in keys_of(system.tokenizer.settings_class)):
        raise UserError(f"A run keeps the subwords of {parent.folder}. Leave their settings alone.")
    return settings


def _first_weights(parent: Run, folder: Path, before: RunRecord | None, max_steps: int) -> Weights:
    """The parent's, or those that it had when this run began, if it has been trained on since."""
    weights = parent.load_weights()
    if before is None or before.started_from == tensors_digest(weights):
        return weights
    earlier = (Run.open(x.parent) for x in sorted(parent.folder.glob(f"step-*/{RUN.manifest}")))
    fitting = (x for x in earlier if tensors_digest(x.load_weights()) == before.started_from)
    if not (kept := next(fitting, None)):
        return weights
    began = f"{folder} began from {kept.folder}, and {parent.folder} has been trained on since."
    if max_steps > before.settings["max_steps"]:
        raise UserError(
            f"{began} To start from the newer weights, choose another --out. To make this run "
            f"longer, give --from {kept.folder}."
        )
    log.warning(f"{began} It goes on as it began.")
    return kept.load_weights()


def _teach_rare_tokens(
    run: Run, model: Model, examples: list[Example], device: torch.device
) -> None:
    seen, chosen, rare = Counter[int](), [], set(model.rare_tokens)
    for example in examples:
        if any(seen[x] < PAIRS_OF_RARE_TOKEN for x in rare.intersection(example.target)):
            seen.update(set(example.target))
            chosen.append(example)
    if chosen:
        groups = group_by_length(chosen, run.settings["batch_size"], run.settings["batch_unit"])
        no_pictures = FeatureSet(run.record.features)
        batches = (run.collate([chosen[n] for n in x], no_pictures, device) for x in groups)
        with autocast(run, device):
            model.learn_rare_tokens(batches)


def _inherit(model: Model, weights: Weights) -> set[str]:
    """Returns the names of the weights that the model has taken."""
    weights = without_limits(weights, model.saved_state())
    new, own = model.inherit(weights), model.saved_state().keys()
    drawn = dict.fromkeys(name.rpartition(".")[0] or name for name in new)
    log.info(f"Newly drawn: {first_few(drawn, 12) or 'nothing'}.")
    if left := sorted(weights.keys() - own):
        log.warning(f"This model has no place for the other run's {first_few(left)}.")
    return own - set(new)


def _measure_features(trainer: Trainer) -> dict[str, PictureSizes]:
    """Reads each picture once, which also verifies its checksum."""
    training, found = [example.picture for example in trainer.examples], {}
    names = dict.fromkeys(training + trainer.validation.text.pictures)
    for kind, store in trainer.features.stores.items():
        sizes = {}
        for name in progress_bar(names, desc=f"check {kind}", leave=False, delay=1):
            sizes[name] = next(iter(sizes_of(store.lookup([name]))), None)
            if not math.isfinite(sizes[name] or 0):
                raise UserError(f"The features of {name} in {store.folder} are not finite.")
        if measured := PictureSizes.of(sizes[name] for name in training):
            found[kind] = measured
    return found


def _pictures_digest(names: Sequence[str], features: FeatureSet) -> str:
    """Which sentences have a picture, and the features of some."""
    digests = {}
    for kind, store in features.stores.items():
        held = [name for name in names if name in store]
        digests[kind] = held, store.fingerprint(sample(held))
    return digest(digests)


def _check_characters(parent: Run, text: Split, corpus: Corpus) -> None:
    """Of the source, only letters and digits count, and none where its words stay whole."""
    lacking = {corpus.form.target: parent.target_tokenizer.unknown_characters(text.target)}
    if parent.settings.get("split_source", True):
        unknown = parent.source_tokenizer.unknown_characters(text.source)
        lacking[corpus.form.source] = [c for c in unknown if category(c)[0] in "LMN"]
    for language, characters in lacking.items():
        if characters:
            raise UserError(
                f"{corpus.path(TRAIN, language)} holds characters that the subwords of "
                f"{parent.folder} lack, so the model could not learn them: "
                f"{first_few(characters, 40)}. Replace them, or train without --from."
            )


def _reopen(folder: Path, record: RunRecord) -> Run:
    run = Run.open(folder)
    before, now = _identity(run.record), _identity(record)
    for key in ("validation text", "pictures"):  # Format 1 did not record them.
        before[key] = before[key] or now[key]
    if run.record.first_format < RUN.version:  # It did not record this.
        before["fast_dropout"] = now["fast_dropout"]
    before["max_steps"] = max(before["max_steps"], now["max_steps"])  # It may be raised.
    changes = [
        key if key in (*UNPRINTED, "features") else f"{key} ({old}, not {now.get(key)})"
        for key, old in before.items()
        if old != now.get(key)
    ]
    if changes:
        raise started_otherwise(folder, changes)
    own = "id", "tokenizer", "picture_sizes", "first_format", "steps_without_pictures"
    return replace(run, record=replace(record, **{key: getattr(run.record, key) for key in own}))


def started_otherwise(folder: Path, changes: Sequence[str]) -> UserError:
    return UserError(
        f"{folder} was started with other {', '.join(changes)}. Repeat its command to resume it, "
        "or choose another folder."
    )


def _identity(record: RunRecord) -> dict[str, Any]:
    """All that must stay the same for a run to be resumed."""
    data = {title: getattr(record, name) for title, name in UNPRINTED.items()}
    search = keys_of(SearchSettings)
    settings = {key: value for key, value in recorded(record.settings).items() if key not in search}
    data |= {"model": record.model, "--raw": record.tokenizer == RAW}
    return {"features": asdict(record)["features"], **data, **settings}


def _usable(examples: list[Example], max_length: int, model_limit: int | None) -> list[Example]:
    limit = min(max_length, model_limit or max_length)
    usable = [e for e in examples if all(0 < len(s) <= limit for s in (e.source, e.target))]
    name = "max_length" if limit == max_length else "the model's limit"
    reason = f"a side that is blank or longer than {name} ({limit} subwords)"
    if not usable:
        raise UserError(f"Every training pair has {reason}.")
    if len(usable) < len(examples):
        log.warning(f"Left out {len(examples) - len(usable):,} training pairs with {reason}.")
    return usable
