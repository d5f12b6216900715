"""The one training loop. It never asks which model it has."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from mmt_models.analysis.metrics import bleu
from mmt_models.checkpoint import Checkpoints, Progress
from mmt_models.data.batches import Example, Stores, collate, group_by_length, training_batches
from mmt_models.data.corpus import Split
from mmt_models.errors import UserError
from mmt_models.models.base import Losses, Model
from mmt_models.run import Run
from mmt_models.settings import TrainingSettings, section
from mmt_models.translate import translate_tokenized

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


def make_optimizer(model: Model, settings: TrainingSettings) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adadelta":
        return torch.optim.Adadelta(groups, rho=0.95, weight_decay=settings.weight_decay)
    betas = 0.9, settings.beta2
    return torch.optim.AdamW(groups, betas=betas, weight_decay=settings.weight_decay, fused=True)


class Totals:
    """Sums of loss terms, for their means per token."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()
        self.tokens = 0

    def add(self, losses: Losses) -> None:
        self.sums.update({name: term.sum().item() for name, term in losses.terms.items()})
        self.tokens += int(losses.tokens.sum())

    def means(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}_{name}": total / self.tokens for name, total in self.sums.items()}


class Trainer:
    def __init__(
        self,
        run: Run,
        model: Model,
        stores: Stores,
        examples: Sequence[Example],
        validation: Split,
    ) -> None:
        self.run, self.model, self.stores = run, model, stores
        self.examples, self.validation = examples, validation
        self.settings = section(TrainingSettings, run.record.settings)
        self.device = next(model.parameters()).device
        self.optimizer = make_optimizer(model, self.settings)
        self.checkpoints = Checkpoints(run.folder, model, self.optimizer, self.settings)

    def train(self) -> None:
        """Trains from the last checkpoint, if there is one, to the last step."""
        settings, progress = self.settings, self.checkpoints.restore()
        if progress.step:
            self.checkpoints.publish(progress)
            log.info(
                f"{self.run.folder} has done {progress.step:,} of {settings.max_steps:,} steps."
            )
        batches = training_batches(
            self.examples, settings.batch_size, settings.batch_unit, settings.seed, progress.step
        )
        with tqdm(
            total=settings.max_steps, initial=progress.step, desc="train", unit="step"
        ) as bar:
            while progress.step < settings.max_steps:
                self.train_to_next_validation(batches, progress, bar)
                self.checkpoints.save(progress)

    def train_to_next_validation(
        self, batches: Iterable[list[Example]], progress: Progress, bar: tqdm
    ) -> None:
        started, totals = time.perf_counter(), Totals()
        self.model.train()
        for examples in batches:
            progress.step += 1
            totals.add(self.update(examples, progress.step))
            bar.update()
            if progress.step % self.settings.validate_every == 0:
                break
            if progress.step == self.settings.max_steps:
                break
        scores = totals.means("train") | self.validate()
        if not math.isfinite(scores["val_nll"]):
            raise self.divergence(progress.step, "the validation loss", self.validation.pictures)
        seconds = time.perf_counter() - started
        entry = {"step": progress.step, **scores, "tokens": totals.tokens, "seconds": seconds}
        progress.metrics.append(entry)
        bar.set_postfix(scores)

    def update(self, examples: Sequence[Example], step: int) -> Losses:
        losses: Losses = self.model(collate(examples, self.stores, self.device))
        count = losses.tokens.sum() if self.settings.loss_per == "token" else len(examples)
        self.optimizer.zero_grad()
        (losses.objective.sum() / count).backward()
        norm = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), self.settings.clip_norm or math.inf, foreach=True
        )
        if not norm.isfinite():
            raise self.divergence(step, "the gradient", [example.picture for example in examples])
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(step, self.settings)
        self.optimizer.step()
        return losses

    @torch.no_grad()
    def validate(self) -> dict[str, Any]:
        self.model.eval()
        text, totals = self.validation, Totals()
        examples = self.run.encode(text.source, text.target, text.pictures)
        for group in group_by_length(examples, self.settings.batch_size, self.settings.batch_unit):
            totals.add(self.model(collate([examples[i] for i in group], self.stores, self.device)))
        scores = totals.means("val")
        if self.settings.keep_by == "bleu" and math.isfinite(scores["val_nll"]):
            output = translate_tokenized(
                self.run, self.model, self.stores, text.source, text.pictures
            )
            scores["val_bleu"] = bleu(output, text.target)
        return scores

    def divergence(self, step: int, what: str, pictures: Sequence[str]) -> UserError:
        cause = "Train again in another folder, with a lower learning_rate."
        for store in self.stores.values():
            for picture in pictures:
                if not store.lookup([picture]).values.isfinite().all():
                    cause = f"The features of {picture} in {store.folder} are not finite."
        return UserError(
            f"Training stopped at step {step}: {what} is not finite. {cause} "
            f"What {self.run.folder} holds is from before this."
        )
