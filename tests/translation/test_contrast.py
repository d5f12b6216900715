"""`mmt contrast`, on files in CoMMuTE's layout."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmt_models import load, write_features
from tests.translation.conftest import NAMES, put
from tests.translation.test_pictures import backbone, photo, save

SENSES = ["Die Bank.", "Das Ufer.", "Der Maulwurf.", "Das Muttermal."]
SOURCE = ["The bank."] * 2 + ["The mole."] * 2
SWAPPED = [SENSES[i ^ 1] for i in range(4)]
LEARNS = {"width": 32, "max_steps": 80, "learning_rate": 0.02, "gated_ones": 8, "standardize": True}


def write_pairs(source=SOURCE, correct=SENSES, incorrect=SWAPPED, pictures=NAMES):
    files = {"src.en": source, "correct.de": correct, "incorrect.de": incorrect}
    for name, lines in (files | {"img.order": pictures}).items():
        put(f"commute/en-de/{name}", lines)


@pytest.fixture
def contrast(project):
    project.prepare("senses", en=SOURCE, de=SENSES)
    for seed, name in enumerate(NAMES):
        save(f"photos/{name}", photo(seed))
    write_pairs()
    return lambda *options, run="run": project("contrast --data commute --json", run, *options)


def accuracy(outcome):
    report = json.loads(outcome.out)
    return report["pairs"], report["accuracy"]["score"], report["both_right"]["score"]


def test_a_model_that_reads_the_photographs(project, contrast):
    backbone("test_resnet", 32)
    project("features --kind grid --backbone local-dir:net --images photos --out seen")
    options = "--model", "dccn-global", "--features=seen", "--corpus=senses"
    assert project.train("run", *options, **LEARNS).status == 0
    shutil.make_archive("photos", "zip", "photos")
    for pictures in ("--images=photos", "--images=photos.zip", "--features=seen"):
        assert accuracy(contrast(pictures)) == (2, 100, 100)
    write_pairs(pictures=[*NAMES[:2], *NAMES[:1:-1]])
    outcome = contrast("--images=photos")
    assert accuracy(outcome) == (2, 50, 50)
    assert json.loads(outcome.out)["accuracy"]["interval"] == [0, 100]  # Pairs are drawn whole.

    Path("photos/3.jpg").write_text("no picture")
    outcome = contrast("--images=photos")
    assert accuracy(outcome) == (1, 100, 100) and "Left out 1 of 2 pairs" in outcome.err
    Path("photos/0.jpg").unlink()
    assert contrast("--images=photos").is_refusal("No pair", "0.jpg")
    assert contrast().is_refusal("--images")
    assert contrast("--images=photos", "--features=seen").is_refusal("one of them")


def test_a_model_without_pictures_gets_exactly_half(project, contrast):
    project.train("run", "--model", "transformer")
    assert accuracy(contrast()) == accuracy(contrast("--images=photos")) == (2, 50, 0)
    write_pairs(correct=["Ÿ.", "Ž."] * 2, incorrect=["Ž.", "Ÿ."] * 2)  # Both are unknown: a tie.
    assert accuracy(contrast()) == (2, 50, 0)
    assert "50.0 (50.0 to 50.0)" in project("contrast run --data commute/en-de").out
    write_features("alike", "grid", NAMES, np.ones((4, 2, 3)))
    project.train("blind", "--model", "dccn-global", "--features=alike")
    write_pairs()
    assert accuracy(contrast("--features=alike", run="blind")) == (2, 50, 0)


def test_a_pair_whose_translations_do_not_swap_exactly_is_scored_line_by_line(project, contrast):
    """As in the English-French set."""
    project.train("run", "--model", "transformer", "--corpus=senses", max_steps=30, width=32)
    write_pairs(incorrect=[SENSES[1], "Ÿ Ÿ Ÿ", *SWAPPED[2:]])
    source = ["The bank."] * 3
    first, second, odd = (
        x.log_probability / x.tokens for x in load("run").score(source, [*SENSES[:2], "Ÿ Ÿ Ÿ"])
    )
    assert accuracy(contrast())[:2] == (2, 25 * (1 + (first > second) + (second > odd)))


def test_the_published_files(project, contrast, shared):
    project.train("run", "--model", "transformer")
    options = "--data", shared / "commute", "--images", shared / "commute/images.zip", "--json"
    assert accuracy(project("contrast run", *options)) == (138, 50, 0)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"source": SOURCE[:3]}, ["Line counts differ"]),
        ({"source": [*SOURCE[:3], "The bank."]}, ["Lines 3 and 4", "no pair"]),
        ({"incorrect": SENSES[::-1]}, ["Lines 1 and 2"]),
        ({"pictures": ["", *NAMES[1:]]}, ["Lines 1 and 2"]),
        ({"source": ["a"], "correct": ["b"], "incorrect": ["c"], "pictures": ["d"]}, ["takes two"]),
    ],
)
def test_files_that_hold_no_pairs(project, contrast, files, words):
    project.train("run", "--model", "transformer")
    write_pairs(**files)
    assert contrast().is_refusal(*words)
