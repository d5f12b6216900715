"""`mmt reproduce --table colours`, on a task in which a picture is one colour."""

import json

import numpy as np
import pytest

from mmt_experiments.masking import divide
from mmt_models import write_features
from mmt_models.engine.batches import FeatureSet
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.engine.trainer import Trainer
from mmt_models.tools.cli import main
from tests.translation.conftest import SMALL, metrics

pytestmark = pytest.mark.trains

COLOURS = {"red": "roten", "green": "grünen", "blue": "blauen", "yellow": "gelben"}
ARMS = ["text", "mean", "attention", "routing"]
NAMED = "final hidden"
PICTURES, PHOTOGRAPHED = 160, 120


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Two sentences for each picture. The last 40 pictures are missing from the store."""
    folder = tmp_path_factory.mktemp("colours")
    for split, count in (("train", PICTURES), ("val", 4)):
        pictures = [*range(count)] * 2
        pairs = [list(COLOURS.items())[picture % 4] for picture in pictures]
        write_lines(folder / f"{split}.en", [f"he sees the {en} ring." for en, _ in pairs])
        write_lines(folder / f"{split}.de", [f"er sieht den {de} ring." for _, de in pairs])
        write_lines(folder / f"{split}.images", [f"{picture}.jpg" for picture in pictures])
    options = f"--data={folder}", "--source=en", "--target=de", "--hide=colours"
    assert main(["prepare", *options, f"--out={folder / 'corpus'}"]) == 0
    for name, count in (("grid", PHOTOGRAPHED), ("few", 11)):
        values = np.eye(4)[np.arange(count) % 4, None]
        write_features(folder / name, "grid", list(map(str, range(count))), values)
    return folder


@pytest.fixture
def study(mmt, task, tmp_path):
    def run(table, *options, steps=2, corpus=task / "corpus", store="grid"):
        settings = SMALL | {"layers": 2, "max_steps": steps, "beam": 1}
        sets = [f"--set={key}={value}" for key, value in settings.items()]
        inputs = "--corpus", corpus, "--features", task / store, "--allow-missing-pictures"
        fixed = "--recipe=demo", "--device=cpu", "--out", tmp_path
        return mmt("reproduce", "--table", table, *inputs, *fixed, *sets, *options)

    return run


def test_no_picture_is_on_both_sides(task):
    corpus = Corpus(task / "corpus")
    division = divide(corpus, FeatureSet.open([task / "grid"]))
    names = corpus.column("train", "images")
    training, photographed, tuning, final = ({names[i] for i in lines} for lines in division)
    assert list(map(len, (training, photographed, tuning, final))) == [100, 60, 20, 40]
    assert len(training | tuning | final) == PICTURES and photographed < training
    assert sorted(division.training + division.tuning + division.final) == [*range(2 * PICTURES)]


@pytest.mark.long
def test_readers_name_the_colours_and_lose_them_with_wrong_pictures(study, tmp_path):
    outcome = study("colours", "--seeds=1", "--json", steps=60)
    rows = {row["name"]: row for row in json.loads(outcome.out)}
    assert list(rows) == ARMS and not rows["text"]["wrong"]
    assert (
        rows["text"]["right"][NAMED]["score"] < 45 and rows["routing"]["wrong"][NAMED]["score"] < 45
    )
    assert [rows[arm]["right"][NAMED]["score"] for arm in ("mean", "attention", "routing")] == [
        100
    ] * 3
    differences = rows["routing"]["differences"]
    lead = differences["text"][NAMED]
    assert lead["score"] == pytest.approx(100 - rows["text"]["right"][NAMED]["score"])
    assert lead["interval"][0] < lead["score"] < lead["interval"][1] and lead["p_value"] < 0.01
    assert differences["attention"][NAMED] == {"score": 0, "interval": [0, 0], "p_value": 1}

    runs = [tmp_path / arm / "seed-1" for arm in ARMS]
    assert len({(metrics(run)[-1]["step"], metrics(run)[-1]["tokens"]) for run in runs}) == 1
    for run in (tmp_path / "start", *runs):
        corpus = run / json.loads((run / "run.json").read_text())["corpus_path"]
        seen, *unseen = (set(read_lines(corpus / f"{s}.images")) for s in ("train", "val", "final"))
        assert not seen & set.union(*unseen)


def test_it_resumes_and_refuses_other_settings(study, tmp_path, monkeypatch):
    first = study("colours", "--seeds=2")
    assert "80 for the final comparison" in first.err and "routing - mean" in first.out
    monkeypatch.setattr(Trainer, "update", None)
    (tmp_path / "routing/seed-2/translations/final.right.de").unlink()
    assert study("colours", "--seeds=2").out == first.out
    assert study("colours", steps=3).is_refusal("max_steps (2, not 3)")
    write_lines(tmp_path / "mean/seed-1/translations/final.right.de", ["one line"])
    assert study("colours", "--seeds=2").out == first.out


def test_what_it_refuses_before_writing_anything(study, data, tmp_path):
    assert "12 runs of 2 updates" in study("colours", "--dry-run").out
    assert study("colours", corpus=data / "corpus").is_refusal("hides no words", "--hide colours")
    assert study("colours", store="few").is_refusal("hold 11", "at least 12")
    assert study("colours", "--set=grid_reader=mean").is_refusal("varies grid_reader")
    assert study("colours", "--meteor=meteor.jar").is_refusal("--meteor plays no part")
    assert not list(tmp_path.iterdir())
