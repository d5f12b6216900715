"""The state of an unfinished training, in one file, and the weights that it ends with."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmt_models.engine.files import write_lines
from mmt_models.engine.folders import save_tensors
from mmt_models.engine.record import RUN, WEIGHTS
from mmt_models.engine.run import UNFINISHED, Run
from mmt_models.engine.runtime import load_weights
from mmt_models.engine.settings import TrainingSettings
from mmt_models.models.base import Model
from mmt_models.models.errors import UserError
from mmt_models.models.settings import section

CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
Callback = Callable[[list[dict[str, Any]], bool], None]  # takes the metrics and `is_finished`
MEASURES = {"last": ("step", -1), "loss": ("val_nll", 1), "bleu": ("val_bleu", -1)}


@dataclass
class Progress:
    step: int = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)  # one entry for each validation
    loss_scaler: dict[str, Any] = field(default_factory=dict)  # fp16's

    def ranked(self, measure: str) -> list[int]:
        """The steps of the validations, the best first."""
        key, sign = MEASURES[measure]
        return [entry["step"] for entry in sorted(self.metrics, key=lambda e: sign * e[key])]

    def is_out_of_patience(self, settings: TrainingSettings) -> bool:
        if not (settings.patience and self.metrics):
            return False
        best, *_ = self.ranked("bleu" if settings.keep_by == "bleu" else "loss")
        return sum(entry["step"] > best for entry in self.metrics) >= settings.patience

    def is_finished(self, settings: TrainingSettings) -> bool:
        is_done = self.step >= settings.max_steps and bool(self.metrics)  # 0 steps validate too.
        return is_done or self.is_out_of_patience(settings)


class Checkpoints:
    def __init__(self, run: Run, model: Model, optimizer: torch.optim.Optimizer) -> None:
        self.run, self.model, self.optimizer, self.folder = run, model, optimizer, run.folder
        self.settings = section(TrainingSettings, run.settings)
        self.device = next(model.parameters()).device
        self.kept: dict[int, dict[str, Tensor]] = {}  # the weights to be averaged, by step

    def restore(self) -> Progress:
        if not (self.folder / CHECKPOINT).exists():
            if (self.folder / WEIGHTS).exists():
                raise UserError(
                    f"{self.folder} has trained weights, but no {CHECKPOINT} to go on from. To "
                    "train further, give it to --from and choose another --out."
                )
            return Progress()
        try:
            progress = self._restore(*self.run.load(CHECKPOINT))
            if self.run.is_finished:
                self._check_finished_model()
        except (KeyError, ValueError, TypeError, RuntimeError) as error:
            raise RUN.damaged(self.folder, f"{CHECKPOINT}: {error!r}") from None
        return progress

    def _check_finished_model(self) -> None:
        """Going on would replace it, so it must be what the checkpoint gives."""
        try:
            torch.testing.assert_close(self._mean(), self.run.load_weights())
        except AssertionError:
            raise UserError(
                f"{self.folder / CHECKPOINT} is not the one that this run's finished {WEIGHTS} "
                "came from, so nothing is changed. Put the right one back."
            ) from None

    def _restore(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Progress:
        progress = Progress(**json.loads(metadata["progress"]))
        groups: dict[str, dict[str, dict[str, Tensor]]] = {}
        for key, tensor in tensors.items():
            group, owner, name = key.split("/")
            groups.setdefault(group, {}).setdefault(owner, {})[name] = tensor
        load_weights(self.model, groups["model"]["now"], self.folder / CHECKPOINT)
        moments = groups["optimizer"] if progress.step else {}
        state = {int(parameter): values for parameter, values in moments.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.kept = {int(step): weights for step, weights in groups["kept"].items()}
        torch.set_rng_state(groups["random"]["cpu"]["state"])
        if self.device.type == "cuda" and "cuda" in groups["random"]:
            torch.cuda.set_rng_state(groups["random"]["cuda"]["state"], self.device)
        return progress

    def save(self, progress: Progress) -> None:
        weights = {name: x.to("cpu", copy=True) for name, x in self.model.saved_state().items()}
        self.kept[progress.step] = weights
        best = progress.ranked(self.settings.keep_by)[: self.settings.average]
        self.kept = {step: self.kept[step] for step in best}
        random = {"cpu": {"state": torch.get_rng_state()}}
        if self.device.type == "cuda":
            random["cuda"] = {"state": torch.cuda.get_rng_state(self.device)}
        groups: dict[str, dict[Any, dict[str, Tensor]]] = {
            "model": {"now": self.model.saved_state()},
            "optimizer": self.optimizer.state_dict()["state"],
            "kept": self.kept,
            "random": random,
        }
        tensors = {
            f"{group}/{owner}/{name}": tensor
            for group, owners in groups.items()
            for owner, named in owners.items()
            for name, tensor in named.items()
        }
        self._save(CHECKPOINT, tensors, progress=json.dumps(asdict(progress)))

    def publish(self, progress: Progress, callback: Callback) -> None:
        """Writes the files that follow from the checkpoint: the mean weights and the metrics."""
        is_finished = progress.is_finished(self.settings)
        mark = {} if is_finished else {UNFINISHED: str(progress.step)}
        self._save(WEIGHTS, self._mean(), **mark)
        write_lines(self.folder / METRICS, map(json.dumps, progress.metrics))
        callback(progress.metrics, is_finished)

    def _mean(self) -> dict[str, Tensor]:
        kept = [self.kept[step] for step in sorted(self.kept)]
        floats = [name for name, x in kept[-1].items() if x.is_floating_point()]
        return kept[-1] | {name: torch.stack([x[name] for x in kept]).mean(0) for name in floats}

    def _save(self, name: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        owner = {"run": self.run.record.id} if self.run.record.id else {}
        save_tensors(self.folder, name, tensors, metadata | owner)
