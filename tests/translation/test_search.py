"""Beam search, on a toy model whose every output can be enumerated."""

from itertools import product
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import one_hot

from mmt_models import EncoderOut
from mmt_models.models.search import BeamSearch, CutHypothesis, SearchSettings
from tests.translation.conftest import END, START, Vocabulary, batch_of

WORDS, VOCABULARY = (4, 5, 6), 7


class Trigrams(NamedTuple):
    """Its state is the token before last, so the search must reorder it rightly."""

    log_p: torch.Tensor  # [sentence, token before last, last token, next token]

    def start(self, batch, beams):
        encoded = EncoderOut(batch.source, batch.source_mask, [], {"log_p": self.log_p})
        return encoded, [torch.full((len(self.log_p) * beams,), START)]

    def step(self, tokens, encoded, state):
        sentences, before = torch.arange(len(tokens))[:, None], state[0].view(tokens.shape)
        return encoded.extras["log_p"][sentences, before, tokens], [tokens.flatten()]


class SearchWithLimits(BeamSearch):
    def max_lengths(self, batch):
        return batch.source[:, 0]


def random_tables(sentences):
    logits = 2 * torch.randn(sentences, VOCABULARY, VOCABULARY, VOCABULARY)
    logits[..., :END] = -torch.inf
    return logits.log_softmax(-1)


def search_all(tables, limits, blank_tokens=(), count=1, **settings):
    search = SearchWithLimits(
        Vocabulary(VOCABULARY, blank_tokens), SearchSettings(**settings), count
    )
    return search(Trigrams(tables), batch_of(torch.tensor(limits)[:, None], [], {}))


def search(*arguments, **settings):
    return [best.tokens for (best,) in search_all(*arguments, **settings)]


def exhaustive(table, limit, penalty, rule):
    """Every output with its score, the best first."""

    def scored(tokens):
        path = [START, START, *tokens]
        total = sum(table[tuple(path[i : i + 3])].item() for i in range(len(tokens)))
        return total / len(tokens) ** penalty, [token for token in tokens if token != END]

    ended = [(*words, END) for n in range(1, limit) for words in product(WORDS, repeat=n)]
    cut_off = product(WORDS, repeat=limit) if rule == "shrinking" else ()
    return sorted(map(scored, [*ended, *cut_off]), reverse=True)


@pytest.mark.parametrize("rule", ["refilling", "shrinking"])
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_beam_agrees_with_exhaustive_search(rule, penalty):
    tables, limits = random_tables(12), [2, 4, 5] * 4
    settings = {"beam": 400, "beam_rule": rule, "length_penalty": penalty}
    wanted = [exhaustive(*case, penalty, rule)[:3] for case in zip(tables, limits, strict=True)]
    assert search(tables, limits, **settings) == [best[0][1] for best in wanted]
    for found, best in zip(search_all(tables, limits, count=3, **settings), wanted, strict=True):
        assert [one.score for one in found] == pytest.approx([score for score, _ in best], abs=1e-5)


def test_the_longer_output_wins_once_scores_are_divided_by_length():
    table = torch.full((1, VOCABULARY, VOCABULARY, VOCABULARY), 1e-9)
    table[0, :, START, 4] = table[0, :, 5, 6] = table[0, :, 6, END] = 1
    table[0, :, 4, END], table[0, :, 4, 5] = 0.55, 0.45
    assert search(table.log(), [9], beam=2, length_penalty=0) == [[4]]
    assert search(table.log(), [9], beam=2, length_penalty=1) == [[4, 5, 6]]


def test_a_beam_of_one_is_greedy():
    tables = random_tables(20)
    for table, found in zip(tables, search(tables, [8] * 20, beam=1), strict=True):
        path = [START, START, 4 + int(table[START, START, 4:].argmax())]
        while len(path) < 9 and (word := int(table[path[-2], path[-1]].argmax())) != END:
            path.append(word)
        assert found == path[2:]


def test_a_batch_gives_what_its_sentences_give_alone():
    tables, limits = random_tables(8), list(range(3, 11))
    alone = [search(tables[i : i + 1], limits[i : i + 1], beam=3)[0] for i in range(8)]
    assert search(tables, limits, beam=3) == alone


@pytest.mark.parametrize("rule", ["refilling", "shrinking"])
@pytest.mark.parametrize("beam", [1, 5])
def test_a_model_that_prefers_to_say_nothing_still_says_something(beam, rule):
    logits = torch.zeros(1, VOCABULARY, VOCABULARY, VOCABULARY)
    logits[..., END], logits[..., 4], logits[..., 5] = 20, 10, 5
    (found,) = search(logits.log_softmax(-1), [6], blank_tokens=[4], beam=beam, beam_rule=rule)
    assert found[-1] == 5


class Reciter(NamedTuple):
    """It says its script, one for each sentence, and then ends."""

    scripts: list[list[int]]

    def start(self, batch, beams):
        rows = torch.tensor([[*x, *[END] * (600 - len(x))] for x in self.scripts])
        encoded = EncoderOut(batch.source, batch.source_mask, [], {"rows": rows})
        return encoded, [torch.zeros(len(rows) * beams, dtype=torch.long)]

    def step(self, tokens, encoded, state):
        wanted = encoded.extras["rows"].gather(1, state[0].view(tokens.shape))
        return (20.0 * one_hot(wanted, 1_000)).log_softmax(-1), [state[0] + 1]


@pytest.mark.parametrize("rule", ["refilling", "shrinking", "transformers"])
def test_only_a_loop_or_the_limit_cuts_a_translation(rule):
    scripts = [[4, 5], [*range(4, 104)], [4, 5, 6] * 100, [*range(4, 600)]]
    batch = batch_of([[4] * 10 + [END]] * 4, [], {})

    def found(**settings):
        search = BeamSearch(Vocabulary(1_000), SearchSettings(2, rule, **settings))
        return [
            (x.tokens, isinstance(x, CutHypothesis)) for (x,) in search(Reciter(scripts), batch)
        ]

    end = rule == "refilling"
    assert (
        found()
        == [
            (scripts[0], False),
            (scripts[1], False),
            (scripts[2][: 30 - end], True),  # 2 * source + 10
            (scripts[3][: 512 - end], True),
        ]
    )
    assert found(max_output_length=50) == [(x[: 50 - end], len(x) > 50) for x in scripts]
