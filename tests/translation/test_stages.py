"""`quick` lets the picture count, from nothing and from a parent; and finished runs are kept."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import load, prepare, train, write_features
from mmt_models.engine.checkpoint import Checkpoints
from mmt_models.engine.corpus import Split
from mmt_models.tools.masking import listed_words
from tests.translation.conftest import NAMES, contents, metrics, put

pytestmark = pytest.mark.trains

QUICK, TEXT = "--recipe=quick", ("--model", "transformer")


def settings(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


def assert_same_weights(one, other):
    weights = (load(run).model.state_dict() for run in (one, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.usefixtures("with_curve")
def test_a_run_from_nothing_is_the_two_commands_in_one(project):
    outcome = project.train("run", QUICK, keep_by="loss")
    assert "Stage 1 of 2: transformer on the text alone, for 2 steps" in outcome.err
    assert "Stage 2 of 2: dccn-global with the pictures, for 10 steps" in outcome.err
    project.train("first", QUICK, *TEXT, keep_by="loss")
    project.train("second", QUICK, "--from=first", keep_by="loss", max_steps=10)
    assert_same_weights("run/text-stage", "first")
    assert_same_weights("run", "second")
    assert settings("run/text-stage") == settings("first")
    assert settings("run") == settings("second") | {"text_stage": True}
    assert Path("run/curve.png").exists() and Path("run/text-stage/curve.png").exists()
    before = contents("run")
    assert project.train("run", QUICK, keep_by="loss").status == 0
    assert project.train("run", QUICK, keep_by="loss", max_steps=3).is_refusal("--from")
    assert contents("run") == before


def test_more_steps_go_to_the_first_stage(project):
    put("short.toml", ['extends = "quick"', "[fine_tuning]", "max_steps = 3"])
    project.train("run", "--recipe=short.toml", max_steps=5, inherited_rate=0.5, iterations=2)
    assert [metrics(Path(x))[-1]["step"] for x in ("run/text-stage", "run")] == [5, 3]
    assert (settings("run")["inherited_rate"], settings("run")["iterations"]) == (0.5, 2)


@pytest.mark.parametrize("stop", [1, 3])
def test_a_run_resumes_in_either_stage(project, monkeypatch, stop):
    publish, calls = Checkpoints.publish, []

    def interrupted(*arguments):
        publish(*arguments)
        calls.append(1)
        if len(calls) == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "publish", interrupted)
        assert project.train("run", QUICK, validate_every=1).status != 0
    if stop == 1:
        assert project("test run").is_refusal("first stage", "has seen no picture")
    assert project.train("run", QUICK, validate_every=1).status == 0
    project.train("whole", QUICK, validate_every=1)
    assert_same_weights("run", "whole")


def test_the_second_stage_is_checked_before_the_first_is_trained(project):
    write_features("few", "grid", NAMES[:2], np.ones((2, 4, 3)))
    options = "--model", "dccn-global", "--features=few"
    assert project.train("run", QUICK, *options).is_refusal("lacks 2 of the pictures")
    assert project.train("run", QUICK, reading_layers=2).is_refusal("reading_layers")
    assert not Path("run").exists()


def test_one_stage_on_request_and_none_before_a_parent(project):
    assert "Stage" not in project.train("run", QUICK, text_stage=False).err
    assert not Path("run/text-stage").exists()
    assert project.train("child", "--from=run", text_stage=True).is_refusal("has no effect")


def test_a_run_records_fast_dropout(project):
    project.train(fast_dropout=True)
    assert settings("run")["fast_dropout"] is True
    assert project.train(fast_dropout=False).is_refusal("fast_dropout (True, not False)")


def test_a_finished_model_is_kept_and_its_children_go_on(project):
    project.train("parent", *TEXT)
    project.train("copy", *TEXT)
    project.train("child", "--from=parent")
    assert "kept in parent/step-2" in project.train("parent", *TEXT, max_steps=3).err
    assert_same_weights("parent/step-2", "copy")
    assert settings("parent/step-2")["max_steps"] == 2 and project("test parent/step-2").status == 0
    assert "goes on as it began" in project.train("child", "--from=parent").err
    longer = project.train("child", "--from=parent", max_steps=3)
    assert longer.is_refusal("another --out", "--from parent/step-2")
    assert project.train("child", "--from=parent/step-2", max_steps=3).status == 0
    assert [entry["step"] for entry in metrics(Path("child"))] == [2, 3]


def test_the_tutorial_s_trial_and_then_its_real_commands(project):
    for steps in (1, 2):
        assert project.train("text-only", QUICK, *TEXT, max_steps=steps).status == 0
        for out, *options in (["with-photos"], ["control", *TEXT]):
            outcome = project.train(out, QUICK, "--from=text-only", *options, max_steps=steps)
            assert outcome.status == 0
        for folder in ("text-only", "with-photos", "control"):
            shutil.rmtree(folder)


def rare_word(rng, split, n):
    """One training sentence in 50 has a word with two senses."""
    sense, animal = rng.integers(2), rng.integers(4)
    if split == "test" or not n % 50:
        return sense, "the bat is over there", f"die {['fledermaus', 'keule'][sense]} ist dort"
    english, german = [("cat", "katze"), ("cow", "kuh"), ("duck", "ente"), ("goat", "ziege")][
        animal
    ]
    return sense, f"the {english} is asleep here", f"die {german} schläft hier"


def unnamed_colour(rng, split, n):
    colour = rng.integers(6)
    german = ["rote", "blaue", "grüne", "weiße", "graue", "gelbe"][colour]
    return colour, "the duck sleeps", f"die {german} ente schläft"


@pytest.mark.slow
@pytest.mark.parametrize("has_parent", [False, True])
@pytest.mark.parametrize(("task", "steps"), [(rare_word, 300), (unnamed_colour, 200)])
def test_quick_learns_what_only_the_picture_shows(tmp_path, monkeypatch, task, steps, has_parent):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for split, count in ("train", 1000), ("val", 4), ("test", 60):
        rows = [(*task(rng, split, n), rng.normal(size=(4, 16))) for n in range(count)]
        shown, sources, references, noise = zip(*rows, strict=True)
        names = [f"{split}{n}" for n in range(count)]
        grids = 0.3 * np.array(noise) + 2 * np.eye(16)[list(shown), None]
        write_features("grid", "grid", names, grids)
        for suffix, lines in ("en", sources), ("de", references), ("images", names):
            put(f"text/{split}.{suffix}", lines)
    prepare("text", "en", "de", "corpus")
    short = {"batch_size": 128, "warmup_steps": 20}
    small = short | {"layers": 2, "width": 32, "feedforward": 64, "merges": 200, "max_steps": steps}
    if has_parent:
        train("corpus", "transformer", "quick", "parent", settings=small)
        train("corpus", "dccn-global", "quick", "run", ["grid"], short, start_from="parent")
    else:
        train("corpus", "dccn-global", "quick", "run", ["grid"], small)
    output = load("run", beam=1).translate(sources, names)
    right = sum(a == b for a, b in zip(output, references, strict=True))
    assert right >= 54


@pytest.mark.parametrize(("language", "listed"), [("en", {"red", "dog"}), ("fr", set())])
def test_quick_s_list_of_words_suits_any_language(language, listed):
    text = Split(["a red dog"], ["ein roter hund"], [""])
    assert listed_words("visible", language, text, None) & {"a", "red", "dog"} == listed
