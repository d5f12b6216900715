"""`mmt prepare --raw`: text as it is written."""

import json
from pathlib import Path

import pytest
import sacrebleu

from mmt_models import load, prepare
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.files import read_lines
from mmt_models.engine.systems import SYSTEMS
from tests.translation.conftest import (
    PAIRS,
    RECURRENT,
    TRANSFORMERS,
    metrics,
    one_of_each_family,
    put,
)

pytestmark = pytest.mark.trains

WRITTEN = [
    'Der Hund sagt: "Wau!" &amp; rennt (schnell).',
    "Ένας Σκύλος τρέχει, γρήγορα!",
    "एक कुत्ता तेज़ दौड़ता है।",
    "L\u2019ÉTÉ, c'est «chaud»… 3,5 €",
]
LEARNS = {"width": 32, "max_steps": 120, "learning_rate": 0.02, "max_output_length": 60}


def raw(project, out="raw", *options, **files):
    project.prepare(f"{out} tokenised", **files)
    return project("prepare --data text --source en --target de --raw --out", out, *options)


def test_a_model_writes_capitals_punctuation_and_any_script(project):
    assert raw(project, de=WRITTEN).status == 0
    assert read_lines(Path("raw/train.de")) == WRITTEN
    options = "--model", "transformer", "--corpus=raw"
    assert project.train("run", *options, **LEARNS, merges=150, validate_bleu=True).status == 0
    assert load("run").translate(list(PAIRS)) == WRITTEN
    assert metrics(Path("run"))[-1]["val_bleu"] == pytest.approx(100)

    changed = [line.replace("Hund", "hund").replace("!", ".") for line in WRITTEN]
    raw(project, "other", de=changed)
    outcome = project("test run --corpus other --json")
    (row,) = json.loads(outcome.out)
    for key in ("bleu", "chrf", "ter"):
        wanted = getattr(sacrebleu, f"corpus_{key}")(WRITTEN, [changed]).score
        assert row[key] == pytest.approx(wanted) and 0 < wanted < 100
    assert "Cased, as written" in outcome.err and "case:mixed|eff:no|tok:13a" in outcome.err


@pytest.fixture(scope="module")
def raw_data(data):
    prepare(data / "text", "en", "de", data / "raw corpus", raw=True)
    return data / "raw corpus"


@pytest.mark.parametrize("model", one_of_each_family([*TRANSFORMERS, *RECURRENT]))
def test_every_system_trains_on_it_with_masked_words(command, raw_data, run, model):
    options = [f"--corpus={raw_data}"]
    outcome = command(model, *SYSTEMS[model].reads, options=options, max_steps=1, mask_rate=0.3)
    assert outcome.status == 0 and load(run).run.form.is_raw


def test_raw_and_tokenised_text_are_never_mixed(project):
    raw(project)
    assert project.train("run", "--corpus=raw").status == project.train("lower").status == 0
    assert project("test run --corpus corpus").is_refusal("tokenised text", "with --raw")
    assert project("test lower --corpus raw").is_refusal("raw text", "without --raw")
    assert project.train("next", "--from=run").is_refusal("with --raw")
    assert project("test run lower").is_refusal("no ensemble")

    same = {"en": ["a b"] * 4, "de": ["c d"] * 4}  # Tokenising would change nothing.
    raw(project, "same", **same)
    assert project.prepare("same", **same).is_refusal("another corpus")
    project.train("plain", "--corpus=same")
    assert project.train("plain", "--corpus=same tokenised").is_refusal("--raw")


def test_hidden_words_are_found_whatever_their_case_and_punctuation(project):
    source = ["Red, not red-haired.", "A dog is red!", "It is (blue).", "A blue cat."]
    target = ["Rot, nicht rothaarig.", "Ein Hund ist rot!", "Es ist (blau).", "Katze: blau."]
    assert raw(project, "raw", "--hide=colours", en=source, de=target).status == 0
    corpus = Corpus(Path("raw"))
    wanted = ["[mask], not red-haired.", "A dog is [mask]!", "It is ([mask]).", "A [mask] cat."]
    assert corpus.read("test").source == wanted
    assert (corpus.hidden["red"], corpus.hidden["blue"]) == (["rot"], ["blau"])
    project.train("run", "--model", "transformer", "--corpus=raw", **LEARNS)
    (report,) = json.loads(project("probe run --json").out)
    named = report["all"]["none"]["hidden_relaxed"]
    assert (named["words"], named["score"]) == (4, 100)


def test_tokenised_text_is_kept_with_a_warning(project):
    put("text/train.en", [f"{line[:-1]} ." for line in PAIRS])
    outcome = project("prepare --data text --source en --target de --raw --out raw")
    assert outcome.status == 0 and "train.en looks tokenised" in outcome.err
