"""Guidance and ensembles."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import load, write_features
from mmt_models.engine.batches import Example
from tests.translation.conftest import NAMES, PAIRS, put

SOURCE, TARGET = list(PAIRS), list(PAIRS.values())
TRAINED = {"max_steps": 12, "learning_rate": 0.03, "max_output_length": 12}


def first_step(translator, pictures=NAMES):
    source = translator.run.source_tokenizer.encode(["a dog"] * 4)
    examples = [Example(tokens, [], name) for tokens, name in zip(source, pictures, strict=True)]
    batch = translator.run.collate(examples, translator.features, "cpu")
    with torch.no_grad():
        encoded, state = translator.decoder.start(batch, 2)
        return translator.decoder.step(torch.full((4, 2), 2), encoded, state)[0]


def log_p(translator, pictures=NAMES):
    return [one.log_probability for one in translator.score(SOURCE, TARGET, pictures)]


def test_guidance_extrapolates_from_the_text_alone(project):
    project.train(**TRAINED)
    plain = load("run", beam=3)
    text, picture = first_step(plain, [""] * 4), first_step(plain)
    assert not torch.allclose(text, picture, atol=1e-3)
    wanted = (text + 2.5 * (picture - text)).log_softmax(-1)
    torch.testing.assert_close(first_step(load("run", guidance=2.5)), wanted)

    blind = load("run", beam=3, guidance=0)
    assert blind.translate(SOURCE, NAMES) == plain.translate(SOURCE)
    assert log_p(blind) == pytest.approx(log_p(plain, None), rel=1e-5)


def test_an_ensemble_takes_the_mean_probability_of_any_systems(project):
    write_features("pooled", "pooled", NAMES, np.eye(4)[:, None])
    project.train("plain", "--model", "transformer", **TRAINED)
    project.train("grid run", **TRAINED)
    project.train("seen in training", "--model", "imagination", "--features=pooled", **TRAINED)
    recurrent = "train --corpus corpus --model trg-mul --recipe demo --features pooled --out gru"
    project(recurrent, "--set=merges=20", "--set=max_steps=3")
    runs = ["plain", "grid run", "seen in training", "gru"]
    wanted = torch.stack([first_step(load(run)) for run in runs]).exp().mean(0).log()
    torch.testing.assert_close(first_step(load(runs, backend="reference")), wanted)

    alone, twice = load("grid run", beam=3), load(["grid run"] * 2, beam=3)
    assert twice.translate(SOURCE, NAMES) == alone.translate(SOURCE, NAMES)
    assert log_p(twice) == pytest.approx(log_p(alone), rel=1e-5)
    put("names", NAMES)
    options = "--input=text/test.en", "--image-list=names", "--guidance=1.5", "--beam=2"
    output = project("translate", *runs, *options).out.splitlines()
    assert output == load(runs, guidance=1.5, beam=2).translate(SOURCE, NAMES)


def test_neither_takes_the_place_of_the_runs_own_translation(project):
    project.train(**TRAINED)
    project.train("other", **TRAINED, seed=2)
    own = project("test run --json").out
    before = Path("run/translations/test.de").read_bytes()
    for command in ("test run other", "test run --guidance 30"):
        assert json.loads(project(command, "--json").out) != json.loads(own)
        assert Path("run/translations/test.de").read_bytes() == before
    assert len(list(Path("run/translations").glob("test.*de"))) == 3


def test_mistakes(project):
    write_features("wide", "grid", NAMES, np.ones((4, 2, 9)))
    project.train()
    project.train("plain", "--model", "transformer")
    project.train("finer", merges=5)
    project.train("wider", "--model", "dccn-global", "--features=wide")
    assert project("test plain --guidance 2").is_refusal("guidance has no effect")
    assert project("test run --guidance=-1").is_refusal("at least 0")
    assert project("test plain plain --backend cpu").is_refusal("backend has no effect")
    assert project("test run finer").is_refusal("different subwords")
    assert project("test run wider").is_refusal("different grid features")
    project("prepare --data text --source en --target de --raw --out raw")
    project.train("cased", "--corpus=raw")
    assert project("test run cased").is_refusal("not both trained on raw text")
    project.prepare("french", "fr")
    project.train("fr", "--corpus=french")
    assert project("test run fr").is_refusal("en-de and en-fr")
