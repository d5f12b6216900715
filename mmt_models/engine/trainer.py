"""The one training loop. It never asks which model it has."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from mmt_models.analysis.metrics import bleu
from mmt_models.common.errors import UserError
from mmt_models.common.progress import progress_bar
from mmt_models.common.settings import TrainingSettings, section
from mmt_models.data.batches import Example, Stores, collate, group_by_length, training_batches
from mmt_models.data.corpus import Split
from mmt_models.decoding import Engine
from mmt_models.engine.backends import logging_backends
from mmt_models.engine.checkpoint import Checkpoints, Progress
from mmt_models.engine.distributed import Team
from mmt_models.engine.run import Run
from mmt_models.models.base import Losses, Model

log = logging.getLogger(__name__)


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


class Totals:
    """Sums of the loss terms, and of the tokens and sentences that they are means over."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}

    def add(self, losses: Losses) -> None:
        counts = {"token": losses.tokens, "sentence": torch.ones_like(losses.tokens)}
        for name, values in (losses.terms | counts).items():
            # They stay on the device, so that it is not waited for.
            self.sums[name] = self.sums.get(name, 0) + values.detach().sum()

    def numbers(self) -> dict[str, float]:
        return {name: total.item() for name, total in self.sums.items()}


def means(sums: dict[str, Any], prefix: str, per: str) -> dict[str, float]:
    terms = (name for name in sums if name not in ("token", "sentence"))
    return {f"{prefix}_{name}": sums[name] / sums[per] for name in terms}


class Trainer:
    def __init__(
        self,
        run: Run,
        model: Model,
        stores: Stores,
        examples: Sequence[Example],
        validation: Split,
        team: Team,
        inherited: Collection[str] = (),
    ) -> None:
        """`inherited` names the parameters that come from another run."""
        self.run, self.model, self.stores, self.team = run, model, stores, team
        self.examples, self.validation = examples, validation
        self.settings = section(TrainingSettings, run.record.settings)
        self.device = next(model.parameters()).device
        self.optimizer = make_optimizer(model, self.settings, inherited)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "fp16")
        self.checkpoints = Checkpoints(run, model, self.optimizer, self.settings)
        self.shared = DistributedDataParallel(model) if team.size > 1 else None
        self.totals = Totals()

    def train(self) -> None:
        """Trains from the last checkpoint, if there is one, to the end."""
        settings, progress = self.settings, self.checkpoints.restore()
        if progress.step:
            self.scaler.load_state_dict(progress.loss_scaler)
            self.team.first_does(partial(self.checkpoints.publish, progress))
            log.info(
                f"{self.run.folder} has done {progress.step:,} of {settings.max_steps:,} steps."
            )
        batches = training_batches(self.examples, settings, progress.step)
        bar = progress_bar(
            total=settings.max_steps,
            initial=progress.step,
            desc="train",
            unit="step",
            hidden=self.team.rank > 0,
        )
        with bar:
            while not progress.is_finished(settings):
                with logging_backends():
                    self.train_to_next_validation(batches, progress, bar)
                progress.loss_scaler = self.scaler.state_dict()
                self.team.first_does(partial(self.checkpoints.save, progress))
        if progress.is_out_of_patience(settings):
            log.info(f"Stopped early: {settings.patience} validations brought no new best.")

    def train_to_next_validation(
        self, batches: Iterator[list[Example]], progress: Progress, bar: tqdm
    ) -> None:
        settings, started, self.totals = self.settings, time.perf_counter(), Totals()
        if self.team.rank:  # A checkpoint has the first process's random state. These follow.
            seeds = np.random.SeedSequence([settings.seed, progress.step, self.team.rank])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        self.model.train()
        for _ in range(min(settings.validate_every, settings.max_steps - progress.step)):
            progress.step += 1
            self.update(next(batches), progress.step)
            bar.update()
        sums: Counter[str] = Counter()
        for share in self.team.gather(self.totals.numbers()):
            sums.update(share)
        scores = means(sums, "train", settings.loss_per) | self.team.first_does(self.validate)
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
        self.model.update = step
        self.optimizer.zero_grad()
        loss = self.add_gradients(examples)
        self.scaler.unscale_(self.optimizer)
        for parameter in parameters if settings.l2 else ():
            if parameter.grad is not None:  # Unlike weight decay, this term is clipped.
                parameter.grad.add_(parameter.detach(), alpha=2 * settings.l2)
        limit = settings.clip_norm or math.inf
        if not torch.nn.utils.clip_grad_norm_(parameters, limit).isfinite():
            # In fp16 a finite loss may just have been scaled too far; the scaler skips the update.
            is_overflow = self.scaler.get_scale() > 1 and all(
                self.team.gather(bool(loss.isfinite()))
            )
            if not is_overflow:
                raise self.divergence(step, "the gradient")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(step, settings) * group["share"]
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def add_gradients(self, examples: Sequence[Example]) -> Tensor:
        """Of this process's share of the batch, in `accumulate` parts. Returns its loss."""
        settings, team = self.settings, self.team
        count = sum(len(e.target) + 1 if settings.loss_per == "token" else 1 for e in examples)
        total = torch.zeros((), device=self.device)
        for number in range(settings.accumulate):
            part = examples[team.rank :: team.size][number :: settings.accumulate]
            is_last = number + 1 == settings.accumulate
            with self.shared.no_sync() if self.shared and not is_last else nullcontext():
                # An empty part still runs, at no weight: other processes wait for its gradients.
                batch = collate(part or examples[:1], self.stores, self.device)
                with self.run.autocast(self.device):
                    losses: Losses = (self.shared or self.model)(batch)
                weight = team.size if part else 0  # The processes' gradients are averaged.
                loss = losses.objective.sum() * weight / count
                self.scaler.scale(loss).backward()
            total += loss.detach()
            if part:
                self.totals.add(losses)
        return total

    def validate(self) -> dict[str, float]:
        with self.run.autocast(self.device):
            return self.scores_on(self.validation)

    def rehearse_validation(self) -> None:
        """On one sentence, so that a model that cannot be validated fails before it is trained."""
        line = next((n for n, source in enumerate(self.validation.source) if source), 0)
        text = Split(*([column[line]] for column in vars(self.validation).values()))
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices), self.run.autocast(self.device):
            self.scores_on(text)

    @torch.no_grad()
    def scores_on(self, text: Split) -> dict[str, float]:
        self.model.eval()
        settings, totals = self.settings, Totals()
        examples = self.run.encode(text.source, text.target, text.pictures)
        size = -(-settings.batch_size // settings.accumulate // self.team.size)
        groups = [
            [examples[i] for i in g] for g in group_by_length(examples, size, settings.batch_unit)
        ]
        for group in groups:
            totals.add(self.model(collate(group, self.stores, self.device)))
        scores = means(totals.numbers(), "val", settings.loss_per)
        scores |= self.model.diagnose(collate(group, self.stores, self.device) for group in groups)
        if settings.needs_bleu and math.isfinite(scores["val_nll"]):
            output = Engine(self.run, self.model, self.stores).translate(text.source, text.pictures)
            scores["val_bleu"] = bleu(output, text.target)
        return scores

    def divergence(self, step: int, what: str) -> UserError:
        return UserError(
            f"Training stopped at step {step}: {what} is not finite. Train again in another "
            f"folder, with a lower learning_rate. What {self.run.folder} holds is from before this."
        )
