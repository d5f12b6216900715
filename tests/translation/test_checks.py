"""What a training records, what it takes from a parent, and what it finds before it starts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import load, write_features
from tests.translation.conftest import NAMES, PAIRS, put

TEXT = "--model", "transformer"


def settings_of(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


def test_reader_settings_come_only_from_a_parent_with_that_reader(project):
    assert project.train("text-only", *TEXT).status == 0
    assert project.train("attending", grid_reader="attention", feature_dropout=0.2).status == 0
    assert project.train("routing", iterations=2).status == 0
    paper = {"softmax_over": "outputs", "scale": "none", "bias": False, "placement": "output"}
    for parent, wanted in (
        ("text-only", paper | {"feature_dropout": 0.3}),
        ("attending", paper | {"feature_dropout": 0.3}),
        ("routing", {"softmax_over": "inputs", "scale": "sqrt", "bias": True, "iterations": 2}),
    ):
        options = "--recipe=paper", f"--from={parent}"
        assert (
            project.train(f"{parent}+", *options, grid_reader="routing", keep_by="last").status == 0
        )
        assert wanted.items() <= settings_of(f"{parent}+").items()
    assert project.train("same", "--from=attending").status == 0
    assert {"grid_reader": "attention", "feature_dropout": 0.2}.items() <= settings_of(
        "same"
    ).items()


def test_routing_without_a_bias_keeps_the_text_of_a_sentence_without_items(project):
    """With no update made, each run is its parent but for what its reader does."""
    mask = np.array([[False, False], *[[True, True]] * 3])
    write_features("regions", "regions", NAMES, np.ones((4, 2, 3)), mask=mask)
    assert project.train("parent", *TEXT).status == 0
    options = "--model", "dccn-regional", "--features=regions", "--recipe=paper", "--from=parent"
    assert project.train("run", *options, learning_rate=0, keep_by="last").status == 0
    put("list", ["0.jpg", "", "2.jpg", ""])
    score = "--input text/val.en --hyp text/val.de --image-list list"
    ours, theirs = (
        [float(line.split()[0]) for line in project(f"score {run} {score}").out.splitlines()]
        for run in ("run", "parent")
    )
    is_same = [abs(a - b) < 1e-3 for a, b in zip(ours, theirs, strict=True)]
    assert is_same == [True, True, False, True]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("doubly-attention", {"grid_reader": "mean"}),
        ("encoder-attention", {"placement": "output"}),
        ("transformer", {"iterations": 2}),
        ("dccn-global", {"regions_reader": "mean"}),
        ("dccn-global", {"reader_heads": 1}),
        ("dccn-unguided", {"scale": "none"}),
        ("transformer", {"optimizer": "adadelta", "beta2": 0.9}),
        ("transformer", {"inherited_rate": 0.5}),
        ("nmt", {"kl_weight": 2}),
        ("vnmt", {"picture_size": 4}),
        ("g", {"blank_object": True}),
    ],
)
def test_a_setting_without_effect_is_refused(project, model, settings):
    sets = [f"--set={key}={value}" for key, value in settings.items()]
    outcome = project(f"train --corpus corpus --model {model} --recipe demo --out run", *sets)
    assert outcome.is_refusal(list(settings)[-1], "no effect", model)


def test_a_run_records_no_idle_setting_and_no_back_end(project):
    assert project.train("text-only", *TEXT).status == 0
    assert not {"grid_reader", "scale", "feature_dropout"} & set(settings_of("text-only"))
    assert "back end: reference" in project.train(backend="reference").err
    assert "backend" not in settings_of("run") and "2 of 2 steps" in project.train().err


def test_a_back_end_of_16_bits_trains_and_validates(project, require):
    require("cuda")
    if torch.cuda.is_available():
        pytest.skip("uses the host's emulation of the cuda back end, which a GPU replaces")
    assert project.train(backend="cuda").is_refusal("float32")
    outcome = project.train(backend="cuda", precision="bf16", validate_bleu=True)
    assert outcome.status == 0 and "back end: cuda" in outcome.err
    assert load("run").translate(["A dog runs."], ["0.jpg"])[0]


def test_a_device_without_foreach_kernels_trains(project, monkeypatch):
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    assert project.train().status == 0


@pytest.mark.parametrize("model", ["dccn-global", "vnmt"])
def test_decoding_in_16_bits(project, model):
    """Validation has the precision of training on any device, as all decoding has on a GPU."""
    sizes = ["--features=grid", "--set=layers=1"] if model == "dccn-global" else []
    sets = [f"--set={s}" for s in ("precision=bf16", "validate_bleu=true", "max_steps=1", "beam=2")]
    outcome = project(
        f"train --corpus corpus --recipe demo --out run --model {model}", *sizes, *sets
    )
    assert outcome.status == 0 and "val_bleu" in outcome.err


def test_letters_that_the_parents_subwords_lack(project):
    assert project.train("parent", *TEXT).status == 0
    for side, line, letters in (("de", "Der Hund ißt Öl.", "ß, ö"), ("en", "A café.", "é")):
        assert project.prepare(side, **{f"train_{side}": [line] * 4}).status == 0
        outcome = project.train("run", *TEXT, f"--corpus={side}", "--from=parent")
        assert outcome.is_refusal(f"train.{side}", letters) and not Path("run").exists()


def test_a_long_validation_line_is_found_before_training(project):
    assert project.prepare("long", val_en=["A dog.", "A dog runs. " * 200, "a", "a"]).status == 0
    outcome = project.train("run", "--corpus=long", keep_by="bleu")
    assert outcome.is_refusal("Line 2", "val.en", "512") and not Path("run").exists()


def test_a_feature_that_is_not_finite_is_found_before_training(project):
    values = np.ones((4, 3, 2, 2))
    values[2, 0, 0, 0] = np.inf
    np.save("x.npy", values)
    assert (
        project("import x.npy --format multi30k --image-list text/val.images --out x").status == 0
    )
    outcome = project.train("run", "--model", "dccn-global", "--features=x")
    assert outcome.is_refusal("2.jpg", "not finite") and not Path("run").exists()


def test_a_search_that_can_find_nothing_is_refused(project):
    assert project.train(max_output_length=1).is_refusal("max_output_length")


def test_a_run_remembers_that_pictures_may_be_missing(project):
    assert project.prepare("some", images=["0.jpg", "lost.jpg", "", "3.jpg"]).status == 0
    assert project.train("run", "--corpus=some").is_refusal("--allow-missing-pictures")
    assert project.train("run", "--corpus=some", "--allow-missing-pictures").status == 0
    lines = "--input text/test.en --image-list text/test.images"
    assert project(f"translate run {lines}").is_refusal("lost.jpg")  # That holds for splits only.
    lines += " --allow-missing-pictures"
    for outcome in (
        project.train("run", "--corpus=some"),
        *map(project, ("test run", "probe run", f"translate run {lines}")),
        project(f"score run {lines} --hyp text/test.de"),
        project("show run --split test --out page.html"),
    ):
        assert (
            outcome.status == 0
            and "2 of 4 sentences have a picture (50%); without one: 2" in outcome.err
        )
    assert load("run", allow_missing_pictures=True).translate(list(PAIRS)[:1], ["lost.jpg"])[0]
