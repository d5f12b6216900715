"""Settings of the wrong type or size, in recipes and in run.json, and some at their edges."""

import json
from pathlib import Path

import pytest
import torch

from mmt_models import DataSpec, PictureReader, Transformer, add_system, load
from mmt_models.models.base import Features, FeatureSpec
from tests.translation.conftest import END, batch_of, edit_json, metrics, put


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('mask_list = ["colours", "dog"]', ["mask_list must be text, not a list", '"one, two"']),
        ("mask_list = true", ["mask_list must be text, not a bool"]),
        ("seed = { a = 1 }", ["seed must be a whole number", "not a dict"]),
        ("seed = " + "[" * 3000 + "]" * 3000, ["mine.toml", "too deeply"]),
        ("seed" + ".a" * 900 + " = 1", ["seed must be a whole number"]),
    ],
    ids=["list", "bool", "table", "deep list", "deep table"],
)
def test_a_recipe_with_a_value_of_another_type(project, line, words):
    put("mine.toml", ['extends = "demo"', line])
    assert project.train("run", "--recipe=mine.toml").is_refusal(*words)


def test_a_run_json_with_a_wrong_type_or_an_endless_loop(project):
    project.train()
    record = json.loads(Path("run/run.json").read_text())
    for key, value in (("iterations", 10**8), ("layers", 10**8), ("width", 10**12), ("beam", [1])):
        edit_json("run/run.json", settings=record["settings"] | {key: value})
        assert project("test run").is_refusal("damaged", f"{key} must be a whole number")
    for key in record:
        for value in ([[]], 1.5):
            edit_json("run/run.json", **record | {key: value})
            assert project("test run").is_refusal("damaged"), key
    Path("run/run.json").write_text("[" * 100_000)
    assert project("test run").is_refusal("damaged")


def test_a_run_of_no_steps_is_the_model_that_it_starts_from(project):
    text = "--model", "transformer"
    project.train("parent", *text)
    for _ in range(2):
        assert project.train("same", *text, "--from=parent", max_steps=0).status == 0
    (entry,) = metrics(Path("same"))
    assert (entry["step"], entry["val_nll"]) == (0, metrics(Path("parent"))[-1]["val_nll"])
    same, parent = load("same"), load("parent")
    torch.testing.assert_close(same.model.state_dict(), parent.model.state_dict(), rtol=0, atol=0)
    assert same.run.is_finished and project("test same").status == 0
    assert project.train("same", *text, "--from=parent", max_steps=2).status == 0
    assert [entry["step"] for entry in metrics(Path("same"))] == [0, 2]


@pytest.mark.parametrize(("precision", "remedy"), [("fp16", "precision=bf16"), ("fp32", "lower")])
def test_an_overflow_names_the_likely_cause(project, precision, remedy):
    class Overflowing(Transformer):
        def forward(self, batch):
            losses = super().forward(batch)
            return losses._replace(objective=losses.objective * torch.inf)

    add_system("overflowing", Overflowing, base="transformer")
    outcome = project.train("run", "--model", "overflowing", precision=precision)
    assert outcome.is_refusal(remedy) and ("learning_rate" in outcome.err) == (precision == "fp32")


@pytest.mark.parametrize("reader", ["routing", "attention", "agreement", "mean"])
def test_a_picture_reader_needs_no_setting_of_training(reader):
    data = DataSpec(None, None, {"grid": FeatureSpec("grid", 4, 6)})
    picture = PictureReader({"grid_reader": reader}, data, 8)
    features = {"grid": Features(torch.tensor([0]), torch.randn(1, 4, 6), None, None)}
    cache = picture.look(batch_of([[END]], [[END]], features), torch.zeros(5, 8))
    assert picture(torch.randn(1, 3, 8), cache).shape == (1, 3, 8)


def test_a_run_records_the_plugin_and_not_the_module_that_it_imports(project, monkeypatch):
    monkeypatch.syspath_prepend(".")
    register = "def register(name): m.add_system(name, m.Transformer, base='transformer')"
    put("my_registering.py", ["import mmt_models as m", register])
    put("mine.py", ["from my_registering import register", "register('mine')"])
    assert project.train("run", "--model", "mine", "--plugin=mine.py").status == 0
    assert json.loads(Path("run/run.json").read_text())["plugin"] == "mine.py"
