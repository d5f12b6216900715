"""Recipe files, `mmt list`, and the choices that are no part of a run."""

import json
import re
from pathlib import Path

import pytest

from mmt_models import load
from mmt_models.engine.systems import SYSTEMS
from tests.programs import ROOT
from tests.translation.conftest import PAIRS, contents, put
from tests.translation.test_checks import settings_of

RECIPE = """\
extends = "demo"  # für Tests
learning_rate = 3e-3
iterations = 2

[fine_tuning]
learning_rate = 0.001
label_smoothing = 0.2

[models.transformer]
dropout = 0.25
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_recipe_file(project, encoding, newline):
    Path("my recipe.toml").write_text(RECIPE, encoding, newline=newline)
    recipe = "--recipe=my recipe.toml"
    assert project.train("text-only", recipe, "--model", "transformer").status == 0
    assert project.train("tuned", recipe, "--from=text-only").status == 0
    first, second = settings_of("text-only"), settings_of("tuned")
    assert (first["learning_rate"], first["dropout"], first["schedule"]) == (3e-3, 0.25, "linear")
    assert (second["learning_rate"], second["iterations"]) == (1e-3, 2)
    assert (first["label_smoothing"], second["label_smoothing"]) == (0.1, 0.2)
    Path("my recipe.toml").unlink()
    assert project("test tuned").status == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"max_step = 5", ["max_step", "mine.toml", "Did you mean max_steps"]),
        (b"[training]\nseed = 5", ["no setting training"]),
        (b"schedule = linear", ["mine.toml", "line 1", '"text"']),
        (b"seed = 1.5", ["seed", "whole number"]),
        (b"seed = [1, 2]", ["seed", "whole number"]),
        (b'extends = "quik"', ["quik", "quick"]),
        (b"fine_tuning = 3", ["mine.toml", "fine_tuning"]),
        (b"[models.dcnn]\nseed = 2", ["no model dcnn"]),
        ("# für".encode("cp1252"), ["mine.toml", "UTF-8"]),
        (b"# nothing", ["mine.toml is empty"]),
        (None, ["mine.toml does not exist"]),
    ],
)
def test_a_faulty_recipe_file(project, content, words):
    if content:
        Path("mine.toml").write_bytes(content)
    assert project.train("run", "--recipe=mine.toml").is_refusal(*words)
    assert not Path("run").exists()


def rows_of(outcome):
    assert outcome.status == 0, outcome.err
    rows = [re.split(r"  +", line) for line in outcome.out.partition("\n\n")[0].splitlines()[2:]]
    return {name: cells for name, *cells in rows}


def test_list_shows_systems_recipes_and_settings(mmt):
    systems = rows_of(mmt("list", "--plugin", ROOT / "examples/gated_fusion.py"))
    assert systems["g"] == ["pooled", "vnmt", "demo, quick, toyama, toyama-code"]
    assert systems["gated-fusion"][0] == "pooled"
    assert rows_of(mmt("list", "imagination"))["margin"] == ["0.1", "a number, at least 0"]
    quick = rows_of(mmt("list", "dccn-attend-grid", "--recipe=quick"))
    assert quick["max_steps"][:2] == ["8000", "6400"] and quick["grid_reader"][0] == "attention"
    assert "iterations" in quick and "iterations" not in rows_of(mmt("list", "transformer"))
    assert mmt("list", "dcnn").is_refusal("no model dcnn")
    assert mmt("list", "--recipe=quick").is_refusal("needs a system")


def test_every_recipe_fits_its_systems_and_every_setting_is_documented(mmt):
    pages = "models", "training", "pretrained"
    docs = "".join((ROOT / f"docs/mmt/{page}.md").read_text("utf-8") for page in pages)
    for name, system in SYSTEMS.items():
        for recipe in system.recipes:
            keys = rows_of(mmt("list", name, "--recipe", recipe))
            assert [key for key in keys if f"`{key}`" not in docs] == []


def test_the_search_and_the_back_end_are_chosen_for_each_command(project):
    assert project.train(max_steps=8, learning_rate=0.03).status == 0
    put("source", PAIRS)
    before, translate = contents("run"), "translate run --input source --n-best"
    assert project(translate, 3).is_refusal("beam, 1")
    plain, divided = (project(translate, 3, "--beam=3", f"--length-penalty={x}") for x in (0, 1))
    assert plain.out.count("\n") == 12 and float(plain.out.split()[1]) < float(
        divided.out.split()[1]
    )
    assert project(translate, 1, "--length-penalty=nan").is_refusal("length_penalty", "at least 0")
    assert "back end: reference" in project("probe run --beam 2 --backend reference").err
    assert project(translate, 1, "--backend=fast").is_refusal("backend", "auto", "reference")
    assert len(load("run", beam=4).n_best(["A dog."], n=4)[0]) == 4
    assert {name: x for name, x in contents("run").items() if "translations" not in name} == before


def test_another_search_or_folder_overwrites_no_translation(project):
    assert project.train().status == project("test run").status == 0
    own, corpus = Path("run/translations/test.de").read_bytes(), contents("corpus")
    wider = project("test run --beam 5 --length-penalty 0 --json")
    written = Path(re.search(r"Wrote (.*)", wider.err)[1])
    assert written.read_bytes() != own == Path("run/translations/test.de").read_bytes()
    assert json.loads(wider.out)[0]["hyp"] == "test"

    before = contents("run")
    assert (
        project("test run --out new/folder").status == project("test run --out corpus").status == 0
    )
    assert list(contents("new").items()) == [(str(Path("new/folder/test.de")), own)]
    assert corpus.items() < contents("corpus").items() and contents("run") == before
    assert project("test run --out corpus/test.de").is_refusal("is a file")
