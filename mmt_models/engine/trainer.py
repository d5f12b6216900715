"""The one training loop. It never asks which model it has."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from mmt_models.engine.batches import Example, FeatureSet, Inputs, group_by_length, training_batches
from mmt_models.engine.checkpoint import Callback, Checkpoints, Progress
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.devices import World
from mmt_models.engine.files import progress_bar
from mmt_models.engine.metrics import Metric
from mmt_models.engine.prediction import Predictor, check_lengths
from mmt_models.engine.run import Run
from mmt_models.engine.runtime import autocast, logging_backends
from mmt_models.engine.settings import TrainingSettings
from mmt_models.models.base import Batch, Losses, Model
from mmt_models.models.errors import UserError, log
from mmt_models.models.settings import Settings, section


def learning_rate(step: int, settings: TrainingSettings) -> float:
    """The rate of update number `step`, counted from 1."""
    warmup = settings.warmup_steps
    if step <= warmup:
        share = step / warmup
    elif settings.schedule == "linear":
        share = (settings.max_steps + 1 - step) / (settings.max_steps + 1 - warmup)
    else:
        share = math.sqrt(max(warmup, 1) / step) if settings.schedule == "inverse-sqrt" else 1
    return settings.learning_rate * share


def make_optimizer(
    model: Model, settings: TrainingSettings, inherited: Collection[str] = ()
) -> torch.optim.Optimizer:
    """Each group's `share` is its part of the learning rate."""
    by_share: dict[float, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        share = settings.inherited_rate if name in inherited else 1
        by_share.setdefault(share, []).append(parameter)
    groups: list[dict[str, Any]] = []
    for share, some in by_share.items():
        matrices, vectors = [p for p in some if p.dim() > 1], [p for p in some if p.dim() <= 1]
        groups.append({"params": matrices, "share": share})
        groups.append({"params": vectors, "share": share, "weight_decay": 0.0})
    if settings.optimizer == "adadelta":
        return torch.optim.Adadelta(groups, rho=0.95, weight_decay=settings.weight_decay)
    betas = 0.9, settings.beta2
    return torch.optim.AdamW(groups, betas=betas, weight_decay=settings.weight_decay, fused=True)


class Transform:
    """Changes the training pairs, afresh at each update. A `Job` lists the subclasses to use."""

    digest: str | None = None  # of the text of its `more_examples`, which a run records

    def __init__(self, settings: Settings, corpus: Corpus, features: FeatureSet) -> None:
        """It refuses here whatever it could not work with."""

    def more_examples(self, run: Run) -> list[Example]:
        return []

    def __call__(self, examples: Sequence[Example], run: Run, model: Model) -> Sequence[Example]:
        raise NotImplementedError


def sums_of(losses: Losses) -> dict[str, Tensor]:
    """Of the loss terms, and of the tokens and sentences that they are means over."""
    counts = {"token": losses.tokens, "sentence": torch.ones_like(losses.tokens)}
    return {name: values.detach().sum() for name, values in (losses.terms | counts).items()}


def means(sums: Mapping[str, Any], prefix: str, per: str) -> dict[str, float]:
    terms = (name for name in sums if name not in ("token", "sentence"))
    return {f"{prefix}_{name}": float(sums[name]) / float(sums[per]) for name in terms}


class Trainer:
    def __init__(
        self,
        run: Run,
        model: Model,
        examples: Sequence[Example],
        validation: Inputs,
        world: World,
        inherited: Collection[str] = (),
        transforms: Sequence[Transform] = (),
    ) -> None:
        """`inherited` names the parameters from another run."""
        self.run, self.model, self.world, self.transforms = run, model, world, transforms
        self.examples, self.validation, self.features = examples, validation, validation.features
        self.settings = section(TrainingSettings, run.settings)
        if model.max_subwords:
            check_lengths(validation, run.encode(validation.text), model.max_subwords)
        if self.settings.needs_bleu:
            validation.check_lengths(run.source_tokenizer.encode(validation.text.source))
        self.device = next(model.parameters()).device
        self.optimizer = make_optimizer(model, self.settings, inherited)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "fp16")
        self.checkpoints = Checkpoints(run, model, self.optimizer)
        self.ddp = DistributedDataParallel(model) if world.size > 1 else None
        self.totals: Any = Counter()  # They stay on the device, so that it is not waited for.

    def train(self, progress: Progress, on_checkpoint: Callback) -> None:
        settings = self.settings
        publish = partial(self.checkpoints.publish, progress, on_checkpoint)
        if progress.metrics:
            self.scaler.load_state_dict(progress.loss_scaler)
            self.world.on_rank_zero(publish)
            log.info(
                f"{self.run.folder} has done {progress.step:,} of {settings.max_steps:,} steps."
            )
        if not progress.step and settings.max_steps:
            self.model.learn_from_pictures(self.pictured_batches())
        batches = training_batches(self.examples, settings, progress.step)
        steps = {"total": settings.max_steps, "initial": progress.step}
        with progress_bar(desc="train", unit="step", hidden=self.world.rank > 0, **steps) as bar:
            while not progress.is_finished(settings):
                with logging_backends():
                    self.train_to_next_validation(batches, progress, bar)
                progress.loss_scaler = self.scaler.state_dict()
                self.world.on_rank_zero(partial(self.checkpoints.save, progress))
                self.world.on_rank_zero(publish)
        if progress.is_out_of_patience(settings):
            log.info(f"Stopped early: {settings.patience} validations brought no new best.")

    def pictured_batches(self) -> Iterator[Batch]:
        """Without captions in the source's language, whose words no translation wants."""
        pairs = [x for x in self.examples if x.picture in self.features and x.is_target_language]
        for first in range(0, len(pairs), 32):
            some = pairs[first : first + 32]
            yield self.run.collate(some, self.features, torch.device("cpu"), is_training=True)

    def train_to_next_validation(
        self, batches: Iterator[list[Example]], progress: Progress, bar: tqdm
    ) -> None:
        settings, started, self.totals = self.settings, time.perf_counter(), Counter()
        if self.world.rank:  # A checkpoint has the first process's random state. These follow.
            seeds = np.random.SeedSequence([settings.seed, progress.step, self.world.rank])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        self.model.train()
        to_next = settings.validate_every - progress.step % settings.validate_every
        for _ in range(min(to_next, settings.max_steps - progress.step)):
            progress.step += 1
            self.update(next(batches), progress.step)
            bar.update()
        sums: Counter[str] = Counter()
        for share in self.world.all_gather({name: x.item() for name, x in self.totals.items()}):
            sums.update(share)
        scores = means(sums, "train", settings.loss_per) | self.world.on_rank_zero(self.validate)
        if not all(map(math.isfinite, scores.values())):
            raise self.divergence(progress.step, "the validation loss")
        seconds = time.perf_counter() - started
        entry = {"step": progress.step, **scores, "tokens": sums["token"], "seconds": seconds}
        progress.metrics.append(entry)
        bar.set_postfix(scores)
        if bar.disable:
            figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            log.info(f"Step {progress.step:,} of {settings.max_steps:,}: {figures}")

    def update(self, examples: Sequence[Example], step: int) -> None:
        settings, parameters = self.settings, list(self.model.parameters())
        self.model.num_updates = step
        self.optimizer.zero_grad()
        for transform in self.transforms:
            examples = transform(examples, self.run, self.model)
        loss = self.add_gradients(examples)
        self.scaler.unscale_(self.optimizer)
        for parameter in parameters if settings.l2 else ():
            if parameter.grad is not None:  # Unlike weight decay, this term is clipped.
                parameter.grad.add_(parameter.detach(), alpha=2 * settings.l2)
        limit = settings.clip_norm or math.inf
        if not torch.nn.utils.clip_grad_norm_(parameters, limit).isfinite():
            # In fp16 a finite loss may just have been scaled too far; the scaler skips the update.
            is_scaled = self.scaler.get_scale() > 1
            if not (is_scaled and all(self.world.all_gather(bool(loss.isfinite())))):
                raise self.divergence(step, "the gradient")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(step, settings) * group["share"]
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def add_gradients(self, examples: Sequence[Example]) -> Tensor:
        """Of this process's share of the batch, in `accumulate` parts. Returns its loss."""
        settings, world = self.settings, self.world
        count = sum(len(e.target) + 1 if settings.loss_per == "token" else 1 for e in examples)
        total = torch.zeros((), device=self.device)
        for number in range(settings.accumulate):
            part = examples[world.rank :: world.size][number :: settings.accumulate]
            is_last = number + 1 == settings.accumulate
            with self.ddp.no_sync() if self.ddp and not is_last else nullcontext():
                # An empty part still runs, at no weight: other processes wait for its gradients.
                batch = self.run.collate(part or examples[:1], self.features, self.device, True)
                with autocast(self.run, self.device):
                    losses: Losses = (self.ddp or self.model)(batch)
                weight = world.size if part else 0  # The processes' gradients are averaged.
                loss = losses.objective.sum() * weight / count
                self.scaler.scale(loss).backward()
            total += loss.detach()
            if part:
                self.totals.update(sums_of(losses))
        return total

    def seconds_per_update(self, updates: int) -> float:
        """It changes the model, and leaves the first update out of the time."""
        batches, times = training_batches(self.examples, self.settings, 0), []
        for _ in range(updates + 1):
            self.update(next(batches), self.settings.max_steps)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter())
        return (times[-1] - times[0]) / updates

    def validate(self) -> dict[str, float]:
        return self.scores_on(self.validation)

    def sanity_check(self) -> None:
        """Validates one sentence, so that a model that cannot do so fails before it is trained."""
        line = next((n for n, source in enumerate(self.validation.text.source) if source), 0)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self.scores_on(self.validation.only([line]))

    def scores_on(self, inputs: Inputs) -> dict[str, float]:
        self.model.eval()
        settings, totals, examples = self.settings, Counter[str](), self.run.encode(inputs.text)
        size = -(-settings.batch_size // settings.accumulate // self.world.size)
        lines = group_by_length(examples, size, settings.batch_unit)
        groups = [[examples[line] for line in group] for group in lines]
        with torch.no_grad(), autocast(self.run, self.device):
            for group in groups:
                totals.update(sums_of(self.model(self.collate(group))))
            scores = means(totals, "val", settings.loss_per)
            scores |= self.model.validation_metrics(map(self.collate, groups))
            if settings.needs_bleu and math.isfinite(scores["val_nll"]):
                scores["val_bleu"] = self.bleu(inputs)
        return scores

    def bleu(self, inputs: Inputs) -> float:
        if not self.run.translates_with_pictures:
            inputs = inputs.with_pictures([""] * len(inputs.text.source))
        metric = Metric("BLEU", inputs.text.target, raw=self.run.form.is_raw)
        return metric.measure([Predictor(self.run, self.model).best(inputs)]).score

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self.run.collate(examples, self.features, self.device)

    def divergence(self, step: int, what: str) -> UserError:
        remedy = "a lower learning_rate"
        if self.settings.precision == "fp16":  # FLAN-T5's states, for one, pass 65,504.
            remedy = "precision=bf16 or fp32, since some models overflow fp16"
        return UserError(
            f"Training stopped at step {step}: {what} is not finite. Train again in another "
            f"folder, with {remedy}. What {self.run.folder} holds is from before this."
        )
