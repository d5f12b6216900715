"""Folders that earlier versions saved. They are never made again: a new format adds its own.

tests/fixtures/README.md says what they hold.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from mmt_models import load, train
from mmt_models.data.corpus import Corpus, Split
from mmt_models.data.store import FeatureStore
from tests.programs import ROOT
from tests.translation.conftest import metrics

SOURCE = ["a [mask] dog .", "a [mask] cat .", "a dog &apos;s ball ."]
TARGET = ["ein roter hund .", "eine grüne katze .", "ein hundeball ."]


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "saved")


def test_the_corpus(saved):
    corpus = Corpus(saved / "corpus")
    assert (corpus.languages, corpus.sizes) == ("en-de", {"train": 6, "val": 3})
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
    assert load(saved / model, stores).translate(["A dog."], ["a"])[0]

    sizes = {"layers": 1, "width": 4, "feedforward": 4, "heads": 1}
    if model != "dccn":
        sizes = {"embedding_size": 2, "hidden_size": 2, "latent_size": 2}
    settings = sizes | {"merges": 5, "max_steps": 4, "validate_every": 2, "warmup_steps": 0}
    before = load_file(saved / model / "model.safetensors")
    train(saved / "corpus", model, "demo", saved / model, stores, settings)
    after = load_file(saved / model / "model.safetensors")
    assert [entry["step"] for entry in metrics(saved / model)] == [2, 4]
    torch.testing.assert_close(after, before, rtol=0, atol=0.02)  # two small steps away
