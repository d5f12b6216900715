"""The state of an unfinished training, in one file, and the weights that it ends with."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmt_models.analysis.plots import plot_curve
from mmt_models.errors import UserError
from mmt_models.files import write_lines
from mmt_models.models.base import Model
from mmt_models.run import RUN, WEIGHTS, load_tensors, load_weights, save_tensors
from mmt_models.settings import TrainingSettings

CHECKPOINT = "checkpoint.safetensors"
METRICS, CURVE = "metrics.jsonl", "curve.png"
SECONDS_BETWEEN_PLOTS = 60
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
        return self.step >= settings.max_steps or self.is_out_of_patience(settings)


class Checkpoints:
    def __init__(
        self,
        folder: Path,
        model: Model,
        optimizer: torch.optim.Optimizer,
        settings: TrainingSettings,
    ) -> None:
        self.folder, self.model, self.optimizer, self.settings = folder, model, optimizer, settings
        self.device = next(model.parameters()).device
        self.kept: dict[int, dict[str, Tensor]] = {}  # the weights to be averaged, by step
        self.plotted = time.monotonic()

    def restore(self) -> Progress:
        if not (self.folder / CHECKPOINT).exists():
            if (self.folder / WEIGHTS).exists():
                raise UserError(
                    f"{self.folder} has trained weights, but no {CHECKPOINT} to go on from. To "
                    "train further, give it to --from and choose another --out."
                )
            return Progress()
        try:
            return self._restore(*load_tensors(self.folder / CHECKPOINT))
        except (KeyError, ValueError, TypeError, RuntimeError) as error:
            raise RUN.damaged(self.folder, f"{CHECKPOINT}: {error!r}") from None

    def _restore(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> Progress:
        groups: dict[str, dict[str, dict[str, Tensor]]] = {}
        for key, tensor in tensors.items():
            group, owner, name = key.split("/")
            groups.setdefault(group, {}).setdefault(owner, {})[name] = tensor
        load_weights(self.model, groups["model"]["now"], self.folder / CHECKPOINT)
        state = {int(parameter): values for parameter, values in groups["optimizer"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.kept = {int(step): weights for step, weights in groups["kept"].items()}
        torch.set_rng_state(groups["random"]["cpu"]["state"])
        if self.device.type == "cuda" and "cuda" in groups["random"]:
            torch.cuda.set_rng_state(groups["random"]["cuda"]["state"], self.device)
        return Progress(**json.loads(metadata["progress"]))

    def save(self, progress: Progress) -> None:
        weights = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}
        self.kept[progress.step] = weights
        best = progress.ranked(self.settings.keep_by)[: self.settings.average]
        self.kept = {step: self.kept[step] for step in best}
        random = {"cpu": {"state": torch.get_rng_state()}}
        if self.device.type == "cuda":
            random["cuda"] = {"state": torch.cuda.get_rng_state(self.device)}
        groups: dict[str, dict[Any, dict[str, Tensor]]] = {
            "model": {"now": self.model.state_dict()},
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
        save_tensors(self.folder / CHECKPOINT, tensors, progress=json.dumps(asdict(progress)))
        self.publish(progress)

    def publish(self, progress: Progress) -> None:
        """Writes the files that follow from the checkpoint: the mean weights, metrics and curve."""
        kept = [self.kept[step] for step in sorted(self.kept)]
        mean = {
            name: torch.stack([weights[name] for weights in kept]).mean(0)
            if x.is_floating_point()
            else x
            for name, x in kept[-1].items()
        }
        is_finished = progress.is_finished(self.settings)
        note = {} if is_finished else {"unfinished_at_step": str(progress.step)}
        save_tensors(self.folder / WEIGHTS, mean, **note)
        write_lines(self.folder / METRICS, map(json.dumps, progress.metrics))
        if is_finished or time.monotonic() > self.plotted + SECONDS_BETWEEN_PLOTS:
            plot_curve(progress.metrics, self.folder / CURVE)
            self.plotted = time.monotonic()
