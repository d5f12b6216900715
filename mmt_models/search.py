"""Batched beam search, for any model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmt_models.data.batches import Batch
from mmt_models.data.text import END, PAD, START, UNKNOWN
from mmt_models.models.base import Model
from mmt_models.settings import SearchSettings

IMPOSSIBLE = float("-inf")


@torch.no_grad()
def beam_search(
    model: Model,
    batch: Batch,
    limits: Tensor,
    settings: SearchSettings,
    blank_tokens: Sequence[int] = (),
) -> list[list[int]]:
    """Each sentence's best translation, of at most its limit in tokens, END included.

    A score is the log-probability divided by length^length_penalty. Each step keeps the best
    `beam` extensions, or under the shrinking rule that many less those already finished. A sentence
    is done when no live beam could still overtake its best. A translation never ends at once or
    after one of `blank_tokens`, so it is never empty.
    """
    beams, device = settings.beam, limits.device
    memory, state = model.start(batch, beams)
    sentences = torch.arange(len(limits), device=device)
    tokens = torch.full((len(limits), beams, 1), START, device=device)
    scores = torch.full((len(limits), beams), IMPOSSIBLE, device=device)
    scores[:, 0] = 0
    best_scores = torch.full_like(scores[:, 0], IMPOSSIBLE)
    finished = torch.zeros_like(limits)
    blank = torch.tensor([START, *blank_tokens], device=device)
    ranks = torch.arange(beams, device=device)
    best: list[list[int]] = [[] for _ in limits]

    while len(sentences):
        length = tokens.shape[2]
        log_p, state = model.step(tokens[:, :, -1], memory, state)
        log_p[:, :, [PAD, UNKNOWN, START]] = IMPOSSIBLE
        log_p[:, :, END].masked_fill_(torch.isin(tokens[:, :, -1], blank), IMPOSSIBLE)
        log_p[limits == length, :, END + 1 :] = IMPOSSIBLE
        for token in blank_tokens:
            log_p[limits == length + 1, :, token] = IMPOSSIBLE

        scores, choices = (scores[:, :, None] + log_p).flatten(1).topk(beams)
        if settings.beam_rule == "shrinking":
            scores.masked_fill_(ranks >= beams - finished[:, None], IMPOSSIBLE)
        parents, words = choices // log_p.shape[2], choices % log_p.shape[2]
        rows = torch.arange(len(sentences), device=device)[:, None]
        tokens = torch.cat([tokens[rows, parents], words[:, :, None]], dim=2)

        ends = (words == END) & (scores > IMPOSSIBLE)
        finished += ends.sum(1)
        top, beam = (scores / length**settings.length_penalty).masked_fill(~ends, IMPOSSIBLE).max(1)
        for row in (top > best_scores).nonzero()[:, 0].tolist():
            best[sentences[row]] = tokens[row, beam[row], 1:-1].tolist()
        best_scores = torch.maximum(best_scores, top)
        scores = scores.masked_fill(ends, IMPOSSIBLE)

        # A log-probability only falls, so a beam does best by reaching the limit at no more cost.
        goes_on = scores.amax(1) / limits**settings.length_penalty > best_scores
        origins = (rows * beams + parents)[goes_on].flatten()
        state = [part.index_select(0, origins) for part in state]
        if not goes_on.all():
            memory = memory.keep(goes_on)
            sentences, tokens, scores, best_scores, finished, limits = (
                x[goes_on] for x in (sentences, tokens, scores, best_scores, finished, limits)
            )
    return best
