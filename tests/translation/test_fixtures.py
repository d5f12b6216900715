"""Folders that earlier versions saved. They are never made again: a new format adds its own.

tests/fixtures/README.md says what they hold.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mmt_models import UserError, load, train, write_features
from mmt_models.engine.corpus import Corpus, Split
from mmt_models.engine.files import read_lines
from mmt_models.engine.store import FeatureStore
from tests.programs import ROOT
from tests.translation.conftest import edit_json, metrics, put

SOURCE = ["a [mask] dog .", "a [mask] cat .", "a dog &apos;s ball ."]
TARGET = ["ein roter hund .", "eine grüne katze .", "ein hundeball ."]


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "saved")


def scores(mmt, saved, name, *options):
    lines = "--input", saved / "text/val.en", "--image-list", saved / "text/val.images"
    out = mmt("score", saved / name, *lines, "--hyp", saved / "text/val.de", *options).out
    return list(map(float, out.split()))


def recorded(path):
    return pytest.approx(list(map(float, path.read_text().split())), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [
        ("encoder-attention", "encoder-attention", {}),
        ("doubly-attention", "doubly-attention", {}),
        ("reading-layers", "dccn", {"reading_layers": 2, "layers": 2}),
        ("gated-ones", "dccn", {"gated_ones": 2, "num_outputs": 2, "standardize": True}),
    ],
)
def test_an_unfinished_run_ends_as_its_own_version_would(mmt, saved, name, model, settings):
    """Its absolute paths are gone, so it also finds its data beside itself."""
    assert scores(mmt, saved, name) == recorded(saved / f"{name}.scores")
    sizes = {"layers": 1, "width": 4, "feedforward": 4, "heads": 1, "merges": 5}
    pace = {"max_steps": 4, "validate_every": 2, "warmup_steps": 0, "learning_rate": 0.1}
    stores = [saved / "grid", saved / "regions"]
    for _ in range(2):
        train(saved / "corpus", model, "demo", saved / name, stores, sizes | pace | settings)
        assert scores(mmt, saved, name) == recorded(saved / f"{name}.finished.scores")
    assert mmt("test", saved / name).status == 0


def test_a_store_of_format_1_can_be_added_to(mmt, saved):
    extras = {"mask": [[True, True]], "boxes": np.zeros((1, 2, 4)), "class_names": ["dog", "cat"]}
    write_features(saved / "regions", "regions", ["c"], np.ones((1, 2, 2)), **extras)
    with pytest.raises(UserError, match="already in"):
        write_features(saved / "regions", "regions", ["a"], np.ones((1, 2, 2)), **extras)
    assert scores(mmt, saved, "dccn") == recorded(saved / "dccn.scores")


def test_a_run_of_format_1_with_a_named_back_end_and_an_idle_setting(mmt, saved):
    path = saved / "doubly-attention/run.json"
    settings = json.loads(path.read_text())["settings"]
    edit_json(path, settings=settings | {"grid_reader": "mean", "backend": "cuda"})
    assert scores(mmt, saved, "doubly-attention") == recorded(saved / "doubly-attention.scores")
    settings = json.loads((saved / "dccn/run.json").read_text())["settings"]
    edit_json(saved / "dccn/run.json", settings=settings | {"backend": "cuda"})
    assert scores(mmt, saved, "dccn") == recorded(saved / "dccn.scores")


def test_a_run_of_format_1_goes_on_getting_its_own_tokens(mmt, saved):
    """Its version cut a word at a combining mark."""
    put(saved / "hyp", ["hu\u0353nd", "hu \u0353 nd"])
    out = mmt("score", saved / "dccn", "--hyp", saved / "hyp", stdin=b"a dog\n" * 2).out
    assert len(out.splitlines()) == 2 and len(set(out.splitlines())) == 1


def test_a_run_of_format_1_resumes_although_its_recipe_has_changed(saved):
    edit_json(saved / "dccn/run.json", recipe="quick")
    stores = [saved / "grid", saved / "regions"]
    train(saved / "corpus", "dccn", "quick", saved / "dccn", stores)
    assert [entry["step"] for entry in metrics(saved / "dccn")] == [2, 4]
    with pytest.raises(UserError, match="seed"):
        train(saved / "corpus", "dccn", "quick", saved / "dccn", stores, {"seed": 7})


def test_a_broken_vocabulary_of_format_1_is_named(mmt, saved):
    put(saved / "dccn/source.subwords", ["dog", "runs"])
    assert mmt("translate", saved / "dccn").is_refusal("source.subwords")


def test_the_folders_of_format_2(mmt, tmp_path):
    saved = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "saved")
    assert scores(mmt, saved, "dccn") == recorded(saved / "dccn.scores")
    assert mmt("test", saved / "dccn").status == 0
    sizes = {"layers": 1, "width": 4, "feedforward": 4, "heads": 1, "merges": 5}
    pace = {"max_steps": 4, "validate_every": 2, "warmup_steps": 0, "learning_rate": 0.1}
    stores = [saved / "grid", saved / "regions"]
    train(saved / "corpus", "dccn", "demo", saved / "dccn", stores, sizes | pace)
    assert scores(mmt, saved, "dccn") == recorded(saved / "dccn.finished.scores")


def test_the_corpus(saved):
    corpus = Corpus(saved / "corpus")
    assert (corpus.form.languages, corpus.sizes) == ("en-de", {"train": 6, "val": 3})
    assert corpus.read("val") == Split(SOURCE, TARGET, ["a.jpg", "b.jpg", ""])
    assert corpus.column("val", "references")[1] == "eine grüne katze."
    assert (
        corpus.column("val", "hidden") == ["red", "green", ""] and "grüne" in corpus.hidden["green"]
    )


def test_the_stores(saved):
    grid, regions = (FeatureStore(saved / name) for name in ("grid", "regions"))
    assert grid.lookup(["b"]).values.tolist() == [[[8, 12], [9, 13], [10, 14], [11, 15]]]
    _, values, mask, boxes = regions.lookup(["b"])
    assert regions.spec.class_names == ["dog", "cat"] and values.tolist() == [[[0, 1], [0, 0]]]
    assert mask.tolist() == [[True, False]] and boxes[0, 0].tolist() == [0, 0.25, 0.5, 1]


@pytest.mark.parametrize("model", ["dccn", "g+o-rnn"])
def test_a_run_gives_its_scores_and_goes_on_from_its_checkpoint(mmt, saved, model):
    stores = [saved / kind for kind in (("grid", "regions") if model == "dccn" else ("crops",))]
    features = [f"--features={store}" for store in stores]
    lines = "--input", saved / "text/val.en", "--image-list", saved / "text/val.images"
    out = mmt("score", saved / model, *features, *lines, "--hyp", saved / "text/val.de").out
    wanted = (saved / f"{model}.scores").read_text().split()
    assert list(map(float, out.split())) == pytest.approx(list(map(float, wanted)), rel=1e-3)
    columns = (read_lines(saved / f"text/val.{suffix}") for suffix in ("en", "de", "images"))
    found = [one.log_probability for one in load(saved / model, stores).score(*columns)]
    assert found == pytest.approx(list(map(float, wanted[::3])), rel=1e-3)

    sizes = {"layers": 1, "width": 4, "feedforward": 4, "heads": 1}
    if model != "dccn":
        sizes = {"embedding_size": 2, "hidden_size": 2, "latent_size": 2}
    settings = sizes | {"merges": 5, "max_steps": 4, "validate_every": 2, "warmup_steps": 0}
    before = load_file(saved / model / "model.safetensors")
    train(saved / "corpus", model, "demo", saved / model, stores, settings)
    after = load_file(saved / model / "model.safetensors")
    assert [entry["step"] for entry in metrics(saved / model)] == [2, 4]
    torch.testing.assert_close(after, before, rtol=0, atol=0.02)  # two small steps away
