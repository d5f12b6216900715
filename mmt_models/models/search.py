"""Batched beam search, for any model."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from msgspec import Meta
from torch import Tensor

from mmt_models.models.base import Batch, Model
from mmt_models.models.errors import UserError
from mmt_models.models.settings import Count, Weight
from mmt_models.models.tokenizer import Tokenizer, Vocabulary

IMPOSSIBLE = float("-inf")
MAX_SUBWORDS = 512  # in a sentence to be translated or scored
LOOP_TOKENS, LOOP_TURNS = 6, 3  # A beam is in a loop when its last tokens have stood that often.


@dataclass(frozen=True)
class SearchSettings:
    """A run records them as its defaults, but they are no part of its identity."""

    beam: Annotated[int, Meta(ge=1, le=10_000)] = 5
    beam_rule: Literal["refilling", "shrinking", "transformers"] = "refilling"
    length_penalty: Weight = 1.0
    max_output_length: Count = 0  # 0 is the limit of the model
    guidance: Weight = 1.0
    scoring: Literal["tokenized", "detokenized"] = "tokenized"

    def __post_init__(self) -> None:
        if self.max_output_length == 1 and self.beam_rule == "refilling":
            raise UserError("max_output_length counts the end of a sentence. Set it to 2 or more.")


class Hypothesis(NamedTuple):
    """One translation that a search has found."""

    score: float
    tokens: list[int]  # without the start and end tokens


class CutHypothesis(Hypothesis):
    """One that the search has ended, and not the model."""


@dataclass(frozen=True)
class BeamSearch:
    """A score is the log-probability divided by length^length_penalty.

    Each step keeps the best `beam` extensions, or under the shrinking rule that many less those
    already finished. At its length limit a beam must end; under the shrinking rule it counts as it
    stands. A sentence is done when no live beam could still overtake what it has. A translation
    never ends at once or after a blank token, so it is never empty.

    Unless `max_output_length` is set, the limit is the model's own. Past the usual length of
    2 * source + 10, a sentence goes on only while a live beam leads, and is not in a loop.

    The rule "transformers" is that of Hugging Face's `generate`. The next best extension takes the
    place of one that ends, and a sentence is done when no live beam, at its present length, beats
    the last of `beam` finished ones.
    """

    tokenizer: Tokenizer | Vocabulary  # the target's
    settings: SearchSettings
    n_best: int = 1
    max_subwords: int | None = None  # the model's

    def max_lengths(self, batch: Batch) -> Tensor:
        """The most tokens that each translation may have, its end included."""
        return torch.full_like(batch.source[:, 0], self._limit)

    @property
    def why_cut(self) -> str:
        if self._limit == self.settings.max_output_length:
            return f"max_output_length is {self._limit}"
        return f"it repeats itself, or has reached the model's limit of {self._limit} subwords"

    @property
    def _limit(self) -> int:
        wanted = self.settings.max_output_length or MAX_SUBWORDS
        return min(wanted, self.max_subwords or wanted)

    @torch.no_grad()
    def __call__(self, model: Model, batch: Batch) -> list[list[Hypothesis]]:
        limits, beams, device = self.max_lengths(batch), self.settings.beam, batch.source.device
        end, penalty = self.tokenizer.end_id, self.settings.length_penalty
        usual = limits if self.settings.max_output_length else 2 * batch.source_mask.sum(1) + 8
        encoded, state = model.start(batch, beams)
        sentences, ranks = (torch.arange(n, device=device) for n in (len(limits), beams))
        tokens = torch.full((len(limits), beams, 1), self.tokenizer.start_id, device=device)
        scores = torch.full((len(limits), beams), IMPOSSIBLE, device=device)
        scores[:, 0] = 0
        has_spares = self.settings.beam_rule == "transformers"
        kept = beams if has_spares else self.n_best
        best_scores = torch.full((len(limits), kept), IMPOSSIBLE, device=device)
        finished = torch.zeros_like(limits)
        best: list[list[Hypothesis]] = [[] for _ in limits]

        while len(sentences):
            length = tokens.shape[2]
            log_p, state = model.step(tokens[:, :, -1], encoded, state)
            self._forbid(log_p, tokens[:, :, -1], limits - length)
            scores, choices = (scores[:, :, None] + log_p).flatten(1).topk(beams * (1 + has_spares))
            if self.settings.beam_rule == "shrinking":
                scores.masked_fill_(ranks >= beams - finished[:, None], IMPOSSIBLE)
            parents, words = choices // log_p.shape[2], choices % log_p.shape[2]
            rows = torch.arange(len(sentences), device=device)[:, None]
            tokens = torch.cat([tokens[rows, parents], words[:, :, None]], dim=2)

            ends = ((words == end) | (limits == length)[:, None]) & (scores > IMPOSSIBLE)
            finished += ends.sum(1)
            final = (scores / length**penalty).masked_fill(~ends, IMPOSSIBLE)
            final[:, beams:] = IMPOSSIBLE
            is_better = final > best_scores[:, -1:]
            owners = is_better.nonzero()[:, 0]
            found = sentences[owners], limits[owners], final[is_better], tokens[is_better]
            for sentence, limit, score, path in zip(*(x.tolist() for x in found), strict=True):
                is_cut = length == limit and (path[-1] != end or self._must_end)
                kind = CutHypothesis if is_cut else Hypothesis
                best[sentence].append(kind(score, [x for x in path[1:] if x != end]))
            best_scores = torch.cat([best_scores, final], dim=1).topk(kept).values
            scores = scores.masked_fill(ends, IMPOSSIBLE)
            if has_spares:
                scores, live = scores.topk(beams)
                parents, tokens = parents[rows, live], tokens[rows, live]

            if length >= LOOP_TOKENS:  # Two more steps leave room to finish a word.
                is_stuck = (length + 2 >= usual) & _loops(tokens[rows[:, 0], scores.argmax(1)])
                limits = limits.where(~is_stuck, limits.clamp(max=length + 2))
            # A log-probability only falls, so a beam does best by growing at no cost.
            reach = length if has_spares else usual.clamp(min=length + 1).minimum(limits)
            goes_on = scores.amax(1) / reach**penalty > best_scores[:, -1]
            origins = (rows * beams + parents)[goes_on].flatten()
            state = [part.index_select(0, origins) for part in state]
            if not goes_on.all():
                encoded = encoded.select(goes_on)
                sentences, limits, usual = (x[goes_on] for x in (sentences, limits, usual))
                tokens, scores, best_scores, finished = (
                    x[goes_on] for x in (tokens, scores, best_scores, finished)
                )
        return [sorted(some, key=lambda one: -one.score)[: self.n_best] for some in best]

    @property
    def _must_end(self) -> bool:
        return self.settings.beam_rule == "refilling"

    def _forbid(self, log_p: Tensor, last: Tensor, room: Tensor) -> None:
        """`room` is how many tokens each sentence may have after the next."""
        tokenizer, end = self.tokenizer, self.tokenizer.end_id
        blank = last.new_tensor([tokenizer.start_id, *tokenizer.blank_ids])
        log_p[:, :, list(tokenizer.suppressed_ids)] = IMPOSSIBLE
        log_p[:, :, end].masked_fill_(torch.isin(last, blank), IMPOSSIBLE)
        if self._must_end:
            log_p[room == 0, :, :end] = log_p[room == 0, :, end + 1 :] = IMPOSSIBLE
        for token in tokenizer.blank_ids:
            log_p[room == int(self._must_end), :, token] = IMPOSSIBLE


def _loops(tokens: Tensor) -> Tensor:
    phrases = tokens.unfold(1, LOOP_TOKENS, 1)
    return (phrases == phrases[:, -1:]).all(2).sum(1) >= LOOP_TURNS
