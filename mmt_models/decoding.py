"""A trained model at work on tokenised text: translating it, and scoring translations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mmt_models.common.errors import UserError
from mmt_models.common.progress import progress_bar
from mmt_models.common.settings import SearchSettings, section
from mmt_models.data.batches import Batch, Example, Stores, collate, group_by_length
from mmt_models.engine.run import Run
from mmt_models.models.base import Model
from mmt_models.models.search import beam_search

BATCH_TOKENS = 2_048
MAX_SUBWORDS = 512


class Candidate(NamedTuple):
    text: str
    score: float  # what the search ranks by


class Likelihood(NamedTuple):
    log_probability: float
    tokens: int  # subwords, and the end of the sentence


def check_lengths(lines: Sequence[list[int]], name: object, first_line: int = 1) -> None:
    for number, tokens in enumerate(lines, first_line):
        if len(tokens) > MAX_SUBWORDS:
            raise UserError(
                f"Line {number} of {name} has {len(tokens):,} subwords, and the limit is "
                f"{MAX_SUBWORDS}. Put one sentence on each line."
            )


@dataclass(frozen=True)
class Engine:
    run: Run
    model: Model
    stores: Stores
    first_line: int = 1  # for messages

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def translate(self, source: Sequence[str], pictures: Sequence[str]) -> list[str]:
        return [found[0].text if found else "" for found in self.search(source, pictures, 1)]

    def search(
        self, source: Sequence[str], pictures: Sequence[str], count: int
    ) -> list[list[Candidate]]:
        """Each line's best translations. A blank line has none."""
        settings, subwords = (
            section(SearchSettings, self.run.record.settings),
            self.run.target_subwords,
        )
        if not 1 <= count <= settings.beam:
            raise UserError(
                f"n-best must be from 1 to the run's beam, {settings.beam}, not {count}."
            )
        examples = self.run.encode(source, [""] * len(source), pictures)
        output: list[list[Candidate]] = [[] for _ in source]
        for lines, batch in self._batches(examples, "translate", with_blank=False):
            lengths = [
                settings.max_output_length or 2 * len(examples[n].source) + 10 for n in lines
            ]
            limits = torch.tensor(lengths, device=self.device)
            with self.run.decoding_precision(self.device):
                found = beam_search(
                    self.model, batch, limits, settings, [subwords.bare_space], count
                )
            for line, hypotheses in zip(lines, found, strict=True):
                if not hypotheses:
                    raise self._not_finite(line)
                output[line] = [Candidate(subwords.decode(h.tokens), h.score) for h in hypotheses]
        return output

    @torch.no_grad()
    def score(
        self, source: Sequence[str], target: Sequence[str], pictures: Sequence[str]
    ) -> list[Likelihood]:
        found = {}
        examples = self.run.encode(source, target, pictures)
        for lines, batch in self._batches(examples, "score", with_blank=True):
            with self.run.decoding_precision(self.device):
                losses = self.model(batch)
            for line, nll, tokens in zip(lines, losses.terms["nll"], losses.tokens, strict=True):
                if not nll.isfinite():
                    raise self._not_finite(line)
                found[line] = Likelihood(-nll.item(), int(tokens))
        return [found[line] for line in range(len(source))]

    def _batches(
        self, examples: Sequence[Example], task: str, with_blank: bool
    ) -> Iterator[tuple[list[int], Batch]]:
        longer = [max(example.source, example.target, key=len) for example in examples]
        check_lengths(longer, "the input", self.first_line)
        with progress_bar(
            total=len(examples), desc=task, unit="line", leave=False, delay=1
        ) as progress:
            for group in group_by_length(examples, BATCH_TOKENS, "tokens"):
                if lines := [line for line in group if with_blank or examples[line].source]:
                    yield lines, collate([examples[n] for n in lines], self.stores, self.device)
                progress.update(len(group))

    def _not_finite(self, line: int) -> UserError:
        return UserError(
            f"The model's scores for line {self.first_line + line} are not finite. Look for an "
            "infinite value or a NaN in its picture's features or in the weights."
        )
