"""Runs that were saved with `limit_change` and `picture_delay`, which no longer exist."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmt_models import load, train, write_features
from mmt_models.engine.store import FeatureStore
from tests.programs import ROOT
from tests.translation.conftest import contents
from tests.translation.test_fixtures import recorded, scores

SIZES = {"layers": 1, "width": 4, "feedforward": 4, "heads": 1, "merges": 5, "gated_ones": 2}
PACE = {"max_steps": 8, "validate_every": 4, "warmup_steps": 0, "learning_rate": 0.05}
KINDS = {"delayed": "grid", "child": "grid", "plain": "grid", "trg-mul": "pooled"}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-2-guarded", tmp_path / "saved"))
    return Path()


def record(run):
    return json.loads(Path(run, "run.json").read_text())


@pytest.mark.parametrize("name", KINDS)
def test_it_opens_unchanged_and_is_safe_from_strange_pictures(mmt, saved, name):
    before = contents(name)
    assert scores(mmt, saved, name) == recorded(saved / f"{name}.scores")
    assert contents(name) == before
    kind = KINDS[name]
    (one,) = FeatureStore(saved / kind).lookup(["a"]).values.numpy()
    write_features("strange", kind, ["a", "huge", "blank"], np.array([one, 1e3 * one, 0 * one]))
    stores = ["strange", "regions"] if name == "delayed" else ["strange"]
    if name != "plain":  # Its weights hold no statistics of the features.
        shutil.rmtree(kind)
    translator = load(name, stores, allow_missing_pictures=True)
    found = translator.score(["a dog ."] * 4, ["ein hund ."] * 4, ["a", "huge", "blank", None])
    usual, huge, blank, none = (one.log_probability for one in found)
    assert blank == pytest.approx(none) and huge == pytest.approx(usual, abs=0.5)


def test_without_statistics_or_features_it_says_how_to_get_its_bound(mmt, saved):
    Path("grid").rename("moved")
    assert "cannot bound a strange picture" in mmt("test", "plain", "--features=moved").err
    Path("moved").rename("grid")
    assert "cannot bound" not in mmt("test", "plain").err


def test_an_unfinished_run_ends_as_it_would_have_and_its_record_is_true(mmt, saved):
    for _ in range(2):
        train("corpus", "dccn", "quick", "delayed", ["grid", "regions"], SIZES | PACE)
        assert scores(mmt, saved, "delayed") == recorded(saved / "delayed.finished.scores")
    now = record("delayed")
    assert (now["format"], now["steps_without_pictures"]) == (3, 6)
    assert now["picture_sizes"].keys() == {"grid", "regions"}
    assert not {"limit_change", "picture_delay"} & now["settings"].keys()


def test_a_delay_that_was_off_is_not_recorded(saved):
    assert record("trg-mul")["settings"]["picture_delay"] == 0.85
    assert load("trg-mul").run.record.steps_without_pictures == 0


def test_children_resume_and_start_from_such_a_run(mmt, saved):
    train("corpus", "dccn-global", "quick", "parent", ["grid"], SIZES | PACE)
    command = (
        "train --corpus corpus --model dccn-global --recipe quick --features grid --from parent"
    )
    for out in ("child", "new"):
        outcome = mmt(
            *command.split(), f"--out={out}", *(f"--set={k}={v}" for k, v in PACE.items())
        )
        assert outcome.status == 0 and "no place" not in outcome.err
    assert scores(mmt, saved, "child") == recorded(saved / "child.finished.scores")
