"""Batched beam search, for any model."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmt_models.common.settings import SearchSettings
from mmt_models.data.batches import Batch
from mmt_models.data.tokenizer import END, PAD, START, UNKNOWN
from mmt_models.models.base import Model

IMPOSSIBLE = float("-inf")


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]


@torch.no_grad()
def beam_search(
    model: Model,
    batch: Batch,
    limits: Tensor,
    settings: SearchSettings,
    blank_tokens: Sequence[int] = (),
    count: int = 1,
) -> list[list[Hypothesis]]:
    """Each sentence's `count` best translations, of at most its limit in tokens, END included.

    A score is the log-probability divided by length^length_penalty. Each step keeps the best
    `beam` extensions, or under the shrinking rule that many less those already finished. At the
    limit a beam must end; under the shrinking rule it counts as it stands. A sentence is done when
    no live beam could still overtake what it has. A translation never ends at once or after one of
    `blank_tokens`, so it is never empty.
    """
    beams, device = settings.beam, limits.device
    memory, state = model.start(batch, beams)
    sentences = torch.arange(len(limits), device=device)
    tokens = torch.full((len(limits), beams, 1), START, device=device)
    scores = torch.full((len(limits), beams), IMPOSSIBLE, device=device)
    scores[:, 0] = 0
    best_scores = torch.full((len(limits), count), IMPOSSIBLE, device=device)
    is_shrinking = settings.beam_rule == "shrinking"
    finished = torch.zeros_like(limits)
    blank = torch.tensor([START, *blank_tokens], device=device)
    ranks = torch.arange(beams, device=device)
    best: list[list[Hypothesis]] = [[] for _ in limits]

    while len(sentences):
        length = tokens.shape[2]
        log_p, state = model.step(tokens[:, :, -1], memory, state)
        log_p[:, :, [PAD, UNKNOWN, START]] = IMPOSSIBLE
        log_p[:, :, END].masked_fill_(torch.isin(tokens[:, :, -1], blank), IMPOSSIBLE)
        if not is_shrinking:
            log_p[limits == length, :, END + 1 :] = IMPOSSIBLE
        for token in blank_tokens:
            log_p[limits == (length if is_shrinking else length + 1), :, token] = IMPOSSIBLE

        scores, choices = (scores[:, :, None] + log_p).flatten(1).topk(beams)
        if is_shrinking:
            scores.masked_fill_(ranks >= beams - finished[:, None], IMPOSSIBLE)
        parents, words = choices // log_p.shape[2], choices % log_p.shape[2]
        rows = torch.arange(len(sentences), device=device)[:, None]
        tokens = torch.cat([tokens[rows, parents], words[:, :, None]], dim=2)

        ends = ((words == END) | (limits == length)[:, None]) & (scores > IMPOSSIBLE)
        finished += ends.sum(1)
        final = (scores / length**settings.length_penalty).masked_fill(~ends, IMPOSSIBLE)
        is_better = final > best_scores[:, -1:]
        for sentence, score, found in zip(
            sentences[is_better.nonzero()[:, 0]].tolist(),
            final[is_better].tolist(),
            tokens[is_better].tolist(),
            strict=True,
        ):
            best[sentence].append(Hypothesis(score, [token for token in found[1:] if token != END]))
        best_scores = torch.cat([best_scores, final], dim=1).topk(count).values
        scores = scores.masked_fill(ends, IMPOSSIBLE)

        # A log-probability only falls, so a beam does best by reaching the limit at no more cost.
        goes_on = scores.amax(1) / limits**settings.length_penalty > best_scores[:, -1]
        origins = (rows * beams + parents)[goes_on].flatten()
        state = [part.index_select(0, origins) for part in state]
        if not goes_on.all():
            memory = memory.keep(goes_on)
            sentences, tokens, scores, best_scores, finished, limits = (
                x[goes_on] for x in (sentences, tokens, scores, best_scores, finished, limits)
            )
    return [sorted(found, key=lambda one: -one.score)[:count] for found in best]
