"""Python gives what the commands give."""

import json

import numpy as np
import pytest

import mmt_models
from mmt_models import UserError, load
from mmt_models.engine.files import read_lines
from tests.translation.conftest import contents, put
from tests.translation.test_pictures import backbone, photo, save, stored
from tests.translation.test_show import data_of


def test_prepare_and_extract_features(project):
    mmt_models.prepare("text", "en", "de", "again")
    assert sorted(contents("again").values()) == sorted(contents("corpus").values())
    backbone("test_resnet", 32)
    save("photos/a.png", photo(0))
    mmt_models.extract_features("photos", "grid", "ours", backbone="local-dir:net", device="cpu")
    project("features --images photos --kind grid --backbone local-dir:net --out its --device cpu")
    assert np.array_equal(stored("ours")["a"], stored("its")["a"])
    with pytest.raises(UserError, match="not 'cells'"):
        mmt_models.extract_features("photos", "cells", "other")


def test_n_best_and_score(mmt, dccn_run, data):
    paths = [data / f"text/test.{suffix}" for suffix in ("en", "de", "images")]
    (source, target, pictures), translator = map(read_lines, paths), load(dccn_run)
    inputs = dccn_run, "--input", paths[0], "--image-list", paths[2]
    assert mmt("translate", *inputs, "--n-best=2").out.splitlines() == [
        f"{number}\t{score:.4f}\t{text}"
        for number, candidates in enumerate(translator.n_best(source, pictures, n=2), 1)
        for text, score in candidates
    ]
    printed = [x.split("\t")[:2] for x in mmt("score", *inputs, "--hyp", paths[1]).out.splitlines()]
    assert printed == [[f"{x:.4f}", str(n)] for x, n in translator.score(source, target, pictures)]
    with pytest.raises(UserError, match="12 sentences and 1 translations"):
        translator.score(source, target[:1])


def test_evaluate(project):
    files = {
        "ref": ["a b c d e", "f g h i"],
        "a": ["a b c d x", "f g h i"],
        "b": ["a  b", "f g h i"],
    }
    for name, lines in files.items():
        put(name, lines)
    rows = json.loads(project("evaluate --ref ref --hyp a --hyp b --json").out)
    found = mmt_models.evaluate({"a": files["a"], "b": [files["b"]]}, files["ref"])
    assert json.loads(json.dumps(found)) == {row["hyp"]: row for row in rows}
    with pytest.raises(UserError, match="reference 1 has 2, run 1 of a has 1"):
        mmt_models.evaluate({"a": ["a"]}, files["ref"])
    with pytest.raises(TypeError, match="lists of sentences"):
        mmt_models.evaluate({"a": "a b"}, "a b")


def test_routing_weights(mmt, dccn_run, text_run, tmp_path):
    translator, sentences = load(dccn_run), ["A man sees the ring.", "A man.", ""]
    found, *others = mmt_models.routing_weights(translator, sentences, ["test-0", None, "test-1"])
    assert others == [None, None]
    assert [found.translation] == translator.translate(sentences[:1], ["test-0"], tokenized=True)
    assert found.words == found.translation.split() and found.gate.shape == (len(found.words),)
    assert found.c["grid"].shape == (3, len(found.words), 1, 16)
    np.testing.assert_allclose(found.c["regions"].sum(-1), 1, atol=1e-5)

    put(tmp_path / "list", ["test-0"])
    options = "--image-list", tmp_path / "list", "--out", tmp_path / "page.html"
    assert mmt("show", dccn_run, *options, stdin=sentences[0].encode()).status == 0
    shown = data_of(tmp_path / "page.html")[0]["readings"][0]["maps"]["weight"]
    np.testing.assert_allclose(found.weights["grid"][:, :, 0], shown, atol=1e-5)
    with pytest.raises(UserError, match="no context-guided routing"):
        mmt_models.routing_weights(load(text_run), ["A man."], ["test-0"])
