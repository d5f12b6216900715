"""Searching for translations, and scoring them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from mmt_models.engine.batches import Example, Inputs, group_by_length
from mmt_models.engine.files import progress_bar
from mmt_models.engine.mixtures import Guided
from mmt_models.engine.run import Run
from mmt_models.engine.runtime import decoding_autocast
from mmt_models.models.base import Batch, Model
from mmt_models.models.errors import UserError, log
from mmt_models.models.search import MAX_SUBWORDS, BeamSearch, CutHypothesis, SearchSettings
from mmt_models.models.settings import section

BATCH_TOKENS = 2_048


class Candidate(NamedTuple):
    text: str
    score: float  # what the search ranks by


class Likelihood(NamedTuple):
    log_probability: float
    tokens: int  # subwords, and the end of the sentence


class Predictor:
    """A run's model at work on tokenised sentences, whose pictures are in stores."""

    def __init__(self, run: Run, model: Model) -> None:
        self.run, self.model, self.device = run, model, next(model.parameters()).device
        self.decoder = model if run.settings.get("guidance", 1) == 1 else Guided(run, model)

    def best(self, inputs: Inputs) -> list[str]:
        return [found[0].text if found else "" for found in self.search(inputs, 1)]

    @torch.no_grad()
    def search(self, inputs: Inputs, n: int) -> list[list[Candidate]]:
        """Each line's best translations, tokenised. A blank line has none."""
        settings, tokenizer = section(SearchSettings, self.run.settings), self.run.target_tokenizer
        if not 1 <= n <= settings.beam:
            raise UserError(f"n-best must be from 1 to the beam, {settings.beam}, not {n}.")
        output: list[list[Candidate]] = [[] for _ in inputs.text.source]
        unanswered = replace(inputs, text=replace(inputs.text, target=[""] * len(output)))
        search, cut, unknown = BeamSearch(tokenizer, settings, n, self.model.max_subwords), [], []
        for lines, batch in self.batches(unanswered, "translate", with_blank=False):
            with decoding_autocast(self.run, self.device):
                found = self.decoder.generate(batch, search)
            for line, hypotheses in zip(lines, found, strict=True):
                if not hypotheses:
                    raise _not_finite(inputs, line)
                output[line] = [Candidate(tokenizer.decode(h.tokens), h.score) for h in hypotheses]
                if any(isinstance(one, CutHypothesis) for one in hypotheses):
                    cut.append(line)
                if any(tokenizer.unknown_id in one.tokens for one in hypotheses):
                    unknown.append(line)
        if cut:
            log.warning(f"The translation of {inputs.where(*cut)} is cut short: {search.why_cut}.")
        if unknown:
            log.warning(
                f"The translation of {inputs.where(*unknown)} holds the unknown token, where the "
                "model has no token for a character."
            )
        return output

    @torch.no_grad()
    def likelihoods(self, inputs: Inputs) -> list[Likelihood]:
        found = {}
        for lines, batch in self.batches(inputs, "score", with_blank=True):
            with decoding_autocast(self.run, self.device):
                losses = self.decoder(batch)
            for line, nll, tokens in zip(lines, losses.terms["nll"], losses.tokens, strict=True):
                if not nll.isfinite():
                    raise _not_finite(inputs, line)
                found[line] = Likelihood(-nll.item(), int(tokens))
        return [found[line] for line in range(len(found))]

    def batches(
        self, inputs: Inputs, task: str, with_blank: bool
    ) -> Iterator[tuple[list[int], Batch]]:
        examples = self.run.encode(inputs.text)
        check_lengths(inputs, examples, min(MAX_SUBWORDS, self.model.max_subwords or MAX_SUBWORDS))
        with progress_bar(total=len(examples), desc=task, unit="line", leave=False, delay=1) as bar:
            for group in group_by_length(examples, BATCH_TOKENS, "tokens"):
                if lines := [line for line in group if with_blank or inputs.text.source[line]]:
                    some = [examples[line] for line in lines]
                    yield lines, self.run.collate(some, inputs.features, self.device)
                bar.update(len(group))


def check_lengths(inputs: Inputs, examples: Sequence[Example], limit: int) -> None:
    inputs.check_lengths([one.source for one in examples], limit)
    inputs.check_lengths([one.target for one in examples], limit, "The translation of line")


def _not_finite(inputs: Inputs, line: int) -> UserError:
    return UserError(
        f"The model's scores for {inputs.where(line)} are not finite. Look for an "
        "infinite value or a NaN in its picture's features or in the weights."
    )
