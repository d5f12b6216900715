"""Decoding from several distributions at once: ensembles of runs, and guidance by the picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmt_models.engine.run import Run
from mmt_models.models.base import Batch, EncoderOut, Features, Losses, Model, State
from mmt_models.models.errors import UserError


@dataclass(frozen=True)
class Pass:
    """What one pass keeps between steps."""

    model: Model
    encoded: EncoderOut
    state_size: int

    def __getitem__(self, sentences: Tensor) -> "Pass":
        return replace(self, encoded=self.encoded.select(sentences))


class Ensemble(Model):
    """Runs several models side by side. At each token, p is the mean of their p."""

    def __init__(self, runs: Sequence[Run], models: Sequence[Model]) -> None:
        super().__init__()
        self.runs = runs
        self.models: Any = nn.ModuleList(models)
        self.sees = [run.translates_with_pictures for run in runs]
        self.max_subwords = min(filter(None, (x.max_subwords for x in models)), default=None)
        for run, model in zip(runs, models, strict=True):
            if type(model).step is Model.step:
                raise UserError(
                    f"{run.record.model} has a search of its own, and no `step`. It cannot be "
                    "guided or be part of an ensemble."
                )

    def combine(self, log_p: list[Tensor]) -> Tensor:
        return torch.stack(log_p).logsumexp(0) - math.log(len(log_p))

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, State]:
        parts, states, device = {}, [], batch.source.device
        for i, model in enumerate(self.models):
            features = {
                kind: batch.features[kind] if self.sees[i] else Features.empty(spec).to(device)
                for kind, spec in self.runs[i].record.features.items()
            }
            encoded, state = model.start(replace(batch, features=features), beams)
            parts[i] = Pass(model, encoded, len(state))
            states += state
        return EncoderOut(batch.source, batch.source_mask, [], parts), states

    def step(self, tokens: Tensor, encoded: EncoderOut, state: State) -> tuple[Tensor, State]:
        log_p, states = [], list[Tensor]()
        for part in encoded.extras.values():
            own = state[len(states) :][: part.state_size]
            found, own = part.model.step(tokens, part.encoded, own)
            log_p.append(found)
            states += own
        return self.combine(log_p), states

    def forward(self, batch: Batch) -> Losses:
        (encoded, state), log_p = self.start(batch, 1), []
        inputs = pad(batch.target[:, :-1], (1, 0), value=self.runs[0].target_tokenizer.start_id)
        for last, wanted in zip(inputs.split(1, dim=1), batch.target.split(1, dim=1), strict=True):
            found, state = self.step(last, encoded, state)
            log_p.append(found[:, 0].gather(1, wanted))
        nll = -torch.cat(log_p, dim=1).where(batch.target_mask, 0).sum(1)
        return Losses(nll, {"nll": nll}, batch.target_mask.sum(1))


class Guided(Ensemble):
    """log p = text + guidance (picture - text), normalised again."""

    def __init__(self, run: Run, model: Model) -> None:
        super().__init__([run, run], [model, model])
        self.sees = [False, True]

    def combine(self, log_p: list[Tensor]) -> Tensor:
        text, picture = log_p
        guided = text.lerp(picture, self.runs[0].settings["guidance"])
        return guided.where(text != picture, text).log_softmax(-1)  # Both may be -inf.
