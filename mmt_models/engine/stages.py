"""Trains a run in one stage, or with `text_stage` in two: on the text, and then with pictures."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings
from mmt_models.engine.checkpoint import Callback
from mmt_models.engine.distributed import World
from mmt_models.engine.record import RUN
from mmt_models.engine.run import TEXT_STAGE, Run
from mmt_models.engine.train import Job, check_inputs, make_trainer, settings_of, train_stage
from mmt_models.models.registry import find_system

log = logging.getLogger(__name__)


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
    first = make_trainer(Job(job.corpus, system, job.recipe, folder, (), shared), world)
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
