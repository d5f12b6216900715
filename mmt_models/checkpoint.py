"""The state of an unfinished training, in one file, and the weights that it ends with."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmt_models.files import write_lines
from mmt_models.models.base import Model
from mmt_models.run import WEIGHTS, load_tensors, load_weights, save_tensors
from mmt_models.settings import TrainingSettings

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"


@dataclass
class Progress:
    step: int = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)  # one entry for each validation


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

    def restore(self) -> Progress:
        if not (self.folder / CHECKPOINT).exists():
            return Progress()
        tensors, metadata = load_tensors(self.folder / CHECKPOINT)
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
        self.kept = {step: self.kept[step] for step in self._best_steps(progress)}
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
        """Writes the files that follow from the checkpoint: the mean weights and the metrics."""
        kept = [self.kept[step] for step in sorted(self.kept)]
        mean = {name: torch.stack([weights[name] for weights in kept]).mean(0) for name in kept[0]}
        is_finished = progress.step >= self.settings.max_steps
        note = {} if is_finished else {"unfinished_at_step": str(progress.step)}
        save_tensors(self.folder / WEIGHTS, mean, **note)
        write_lines(self.folder / METRICS, map(json.dumps, progress.metrics))

    def _best_steps(self, progress: Progress) -> list[int]:
        key, sign = {"last": ("step", -1), "loss": ("val_nll", 1), "bleu": ("val_bleu", -1)}[
            self.settings.keep_by
        ]
        candidates = [entry for entry in progress.metrics if entry["step"] in self.kept]
        ranked = sorted(candidates, key=lambda entry: sign * entry[key])
        return [entry["step"] for entry in ranked[: self.settings.average]]
