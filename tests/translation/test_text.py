"""Text into and out of a model: one set of checks, for every system."""

import logging
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import torch

from mmt_models import UserError, load, prepare, train, write_features
from mmt_models.engine.systems import SYSTEMS
from mmt_models.models import search
from mmt_models.models.tokenizer import GAP
from mmt_models.tools.translator import Line
from tests.translation.conftest import (
    NAMES,
    PAIRS,
    RECURRENT,
    TRANSFORMERS,
    one_of_each_family,
    put,
)
from tests.translation.translators import CODES, save_translator

pytestmark = pytest.mark.trains

MARKUP = "Ein </s> Hund <pad> sieht <s> <unk> Ärzte."
SIZES = {
    "transformer": {"layers": 1, "width": 8, "feedforward": 8, "heads": 1, "merges": 20},
    "nmt": {"embedding_size": 8, "hidden_size": 8, "merges": 20},
    "pretrained-text": {"adapter_size": 8},
}
CASES = [  # a system, and its form of text or its translator
    *(
        pytest.param((*case.values, "tokenised"), marks=case.marks)
        for case in one_of_each_family([*TRANSFORMERS, *RECURRENT])
    ),
    ("transformer", "raw"),
    ("nmt", "raw"),
    ("pretrained-text", "marian"),
    *(("pretrained", kind) for kind in CODES),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every system")
    for split in ("train", "val"):
        put(folder / f"text/{split}.en", [*PAIRS, MARKUP])
        put(folder / f"text/{split}.de", [*PAIRS.values(), MARKUP])
        put(folder / f"text/{split}.images", [*NAMES, "absent.jpg"])
    for form in ("raw", "tokenised"):
        prepare(folder / "text", "en", "de", folder / form, raw=form == "raw")
    for kind, items in {"grid": 4, "regions": 2, "crops": 3, "pooled": 1}.items():
        write_features(folder / kind, kind, NAMES, np.random.default_rng(0).random((4, items, 3)))
    for kind in CODES:
        save_translator(kind, folder / kind)
    return folder


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def translator(request, folder):
    """Trained for one update with gaps, and with leave to miss pictures."""
    (name, form), system = request.param, SYSTEMS[request.param[0]]
    settings = SIZES[system.family] | {"max_steps": 1, "mask_rate": 0.2, "beam": 2}
    corpus, recipe = folder / form, "demo"
    if form in CODES:
        settings |= {"translator": str(folder / form), **CODES[form]}
        corpus, recipe = folder / "raw", "quick"
    out, stores = folder / f"{name} {form}", [folder / kind for kind in system.reads]
    train(corpus, name, recipe, out, stores, settings, allow_missing_pictures=True, device="cpu")
    return load(out, device="cpu")


@pytest.fixture
def said(monkeypatch):
    """The warnings that hold a word."""
    handler = BufferingHandler(capacity=1_000)
    monkeypatch.setattr(logging.getLogger("mmt_models"), "handlers", [handler])
    return lambda word: [x.getMessage() for x in handler.buffer if word in x.getMessage()]


def read(translator, sentence):
    """The ids that the model gets."""
    (_, inputs), *_ = translator.read_lines([Line(sentence)])
    return translator.run.encode(inputs.text)[0].source


def dictate(monkeypatch, translator, length):
    """The model still makes every step, but must write `length` letters in no order, and end."""
    tokenizer, steps = translator.run.target_tokenizer, {}
    first = getattr(tokenizer, "first_ids", [])
    letters = list({tokenizer.encode([f"k{letter}"])[0][-1] for letter in "acdeghimnstz"})
    script = [*first, *np.random.default_rng(0).choice(letters, length).tolist(), tokenizer.end_id]
    forbid = search.BeamSearch._forbid

    def follow(self, log_p, last, room):
        step = steps[id(self)] = steps.get(id(self), -1) + 1
        assert log_p.isfinite().any()
        log_p.fill_(-torch.inf)[..., tokenizer.end_id] = -1e4
        log_p[..., script[min(step, len(script) - 1)]] = -0.1
        forbid(self, log_p, last, room)

    monkeypatch.setattr(search.BeamSearch, "_forbid", follow)
    return script[:-1]


def test_markup_and_every_letter_of_the_corpus_stay_text(translator):
    run = translator.run
    (line,) = run.form.tokenize([MARKUP], "de")
    for tokenizer in (run.source_tokenizer, run.target_tokenizer):
        (tokens,) = tokenizer.encode([line])
        special = tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id, tokenizer.unknown_id
        assert set(tokens).isdisjoint(special) and max(tokens) < len(tokenizer)
        assert tokenizer.decode(tokens) == line
        assert sum(size for _, size in tokenizer.words(line)) == len(tokens)
    one, other = translator.score(["A dog."] * 2, ["Ein </s> Hund.", "Ein </s> Hund Ärzte."])
    assert one.tokens < other.tokens and one.log_probability > other.log_probability


def test_a_typed_gap_is_the_gap_of_training(translator):
    run = translator.run
    (line,) = run.form.tokenize(["A dog sees the cat."], "en")
    (trained,) = run.source_tokenizer.encode([line.replace("dog", GAP)])
    assert read(translator, "A [mask] sees the cat.") == trained


def test_an_unseen_character_is_no_gap_and_is_reported(translator, said):
    gap, unseen, plain = (read(translator, f"A {x} dog.") for x in (GAP, "ж", ""))
    assert set(gap) - set(plain) - set(unseen)
    assert said("ж") == [
        "The model has no tokens to read these characters of line 1 of the input: ж"
    ]
    known, unknown = translator.score(["A dog."] * 2, ["Ein Hund.", "Ein Hund.ю"])
    assert unknown.tokens > known.tokens and "write these characters of line 2" in said("ю")[0]


def test_text_in_another_script_is_refused(translator):
    with pytest.raises(UserError, match=r"cannot read most of the input.*from en.*ж"):
        translator.translate(["A dog.", "Собака бежит по снегу."])


def test_a_translation_goes_on_past_twice_its_source(translator, monkeypatch, said):
    script = dictate(monkeypatch, translator, 40)
    wanted = translator.run.target_tokenizer.decode(script)
    assert translator.translate(["A"], tokenized=True) == [wanted] and not said("cut")


def test_what_is_cut_at_the_limit_is_named_by_line(translator, monkeypatch, said):
    monkeypatch.setattr(translator.model, "max_subwords", 30)
    script, decode = dictate(monkeypatch, translator, 40), translator.run.target_tokenizer.decode
    _, output = translator.translate(["", "A"], tokenized=True)
    assert output in (decode(script[:29]), decode(script[:30]))  # One rule counts the end token.
    (message,) = said("cut short")
    assert "line 2 of the input" in message and "limit of 30" in message


def test_a_line_over_the_limit_is_named(translator):
    limit = translator.model.max_subwords or 512
    with pytest.raises(UserError, match=f"Line 2 of the input .* limit is {limit}"):
        translator.translate(["A dog.", "dog " * 600])
    with pytest.raises(UserError, match=f"translation of line 2 of the input .* limit is {limit}"):
        translator.score(["A dog."] * 2, ["Hund", "Hund " * 600])


def test_a_misspelt_picture_is_refused_although_training_could_miss_some(translator):
    def scores(translator, picture):
        return translator.score(["A dog."], ["Ein Hund."], [picture])

    if translator.run.translates_with_pictures:
        with pytest.raises(UserError, match=r"lacks 1 of the pictures .*: O\.jpg"):
            scores(translator, "O.jpg")
        translator = load(translator.run.folder, allow_missing_pictures=True, device="cpu")
    assert scores(translator, "O.jpg") == scores(translator, None)


def test_an_ensemble_of_a_run_with_itself_scores_as_the_run(translator):
    """An ensemble scores by the steps of the search, which a run alone does not."""
    twice = load([translator.run.folder] * 2, device="cpu")
    (alone,), (joint,) = (one.score([MARKUP], [MARKUP]) for one in (translator, twice))
    assert joint == pytest.approx(alone, rel=1e-4)
