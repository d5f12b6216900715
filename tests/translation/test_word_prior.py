"""The word prior: its equations, and where it counts."""

from dataclasses import replace

import pytest
import torch

from mmt_experiments.table import read_table
from mmt_models import load
from mmt_models.engine.systems import SYSTEMS, choose_settings
from mmt_models.models import layers, prior
from mmt_models.models.base import Features
from mmt_models.models.prior import WordPrior
from tests.translation.conftest import END, NAMES, PAD, PAIRS, batch_of, put
from tests.translation.test_models import assert_steps_follow_teacher_forcing, make_batch, trained


def pictured(values, target=None, mask=None):
    target = torch.full((len(values), 1), END) if target is None else target
    grid = Features(torch.arange(len(values)), values, mask, None)
    return batch_of(target, target, {"grid": grid})


def fitted(values, target):
    found = WordPrior(values.shape[-1], 20, weight=0.5)
    found.fit(map(pictured, values.split(7), target.split(7)))
    return found


def test_it_follows_its_equations(monkeypatch):
    monkeypatch.setattr(prior, "AXES", 4)
    values, new = torch.randn(40, 3, 6) * torch.arange(1, 7) + 9, torch.randn(5, 3, 6) + 9
    target = torch.randint(4, 20, (40, 5))
    target[::2, 3:] = PAD
    x = values.mean(1).double()
    mean, deviation = x.mean(0), x.std(0, correction=0)
    _, sizes, axes = torch.linalg.svd((x - mean) / deviation / len(x) ** 0.5)
    z, z_new = ((y - mean) / deviation @ axes[:4].T / sizes[:4] for y in (x, new.mean(1)))
    holds = (target[..., None] == torch.arange(20)).any(1).double() * (torch.arange(20) != PAD)
    words = holds.T @ z / (holds.sum(0)[:, None] + 3)
    wanted = 0.5 * (z_new / z_new.square().mean(1, keepdim=True).sqrt() @ words.T).asinh()
    found = fitted(values, target)(pictured(new))
    torch.testing.assert_close(found, wanted.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 30])
def test_pictures_that_are_all_alike_teach_nothing(count):
    alike = fitted(torch.full((count, 3, 6), 0.1), torch.randint(4, 20, (count, 5)))
    assert not alike(pictured(torch.randn(2, 3, 6))).any()


def test_absent_items_never_matter():
    model = fitted(torch.randn(30, 3, 6), torch.randint(4, 20, (30, 5)))
    values, mask = torch.randn(2, 3, 6), torch.tensor([[True, True, False], [False] * 3])
    found = model(pictured(values.where(mask[..., None], torch.nan), mask=mask))
    torch.testing.assert_close(found[:1], model(pictured(values[:1, :2])))
    assert found[0].any() and not found[1].any()


def test_the_search_and_the_scores_have_it_and_training_does_not(monkeypatch):
    monkeypatch.setattr(layers, "CPU_NUMBERS_AT_ONCE", 60)  # The loss then comes in parts.
    model, batch = trained("dccn-global", word_prior=1, dropout=0), make_batch()
    before, in_training = model(batch).objective, model.train()(batch).objective
    model.learn_from_pictures([pictured(torch.randn(30, 4, 6), torch.randint(4, 20, (30, 5)))])
    assert torch.equal(model(batch).objective, in_training)
    assert (model.eval()(batch).objective != before).tolist() == [True, False, True]
    assert_steps_follow_teacher_forcing(model, batch)
    none = pictured(torch.zeros(0, 4, 6)).features
    assert_steps_follow_teacher_forcing(model, replace(batch, features=none))


def test_a_run_stores_it_and_learns_the_same_weights_as_without(project):
    project.train("plain")
    project.train("run", word_prior=1)
    plain, run = load("plain"), load("run")
    weights = {k: x for k, x in run.model.state_dict().items() if not k.startswith("word_prior.")}
    torch.testing.assert_close(weights, plain.model.state_dict(), rtol=0, atol=0)
    batch = pictured(torch.rand(1, 4, 3))
    assert run.model.word_prior(batch).any()
    pairs = list(PAIRS), list(PAIRS.values()), NAMES
    ours, theirs = (sum(x.log_probability for x in one.score(*pairs)) for one in (run, plain))
    assert ours > theirs


def test_captions_in_the_source_s_language_are_left_out(project):
    project.prepare("unused", val_images=["other"] * 4, test_images=["other"] * 4)
    put("en.tsv", [f"{NAMES[0]}\tA cat sits."])
    project("prepare --data text --source en --target de --source-captions en.tsv --out captioned")
    options = "--corpus=captioned", "--allow-missing-pictures"
    for restores in (False, True):
        project.train(
            f"{restores}", *options, word_prior=1, mask_rate=0.5, restore_captions=restores
        )
    assert torch.equal(*(load(run).model.word_prior.words for run in ("False", "True")))


def test_quick_gives_it_to_the_default_model_alone():
    quick = {name: x.recipes["quick"] for name, x in SYSTEMS.items() if "quick" in x.recipes}
    having = [k for k, recipe in quick.items() if recipe.values(k, True).get("word_prior")]
    assert having == ["dccn-global"]


@pytest.mark.parametrize("name", ["lin-1-quick", "lin-2", "masking", "colours"])
def test_no_table_of_readers_has_it(name):
    table, system = read_table(name), SYSTEMS["dccn-global"]
    recipe = system.recipe("quick" if table.recipe == "paper" else table.recipe)
    rows = [row for row in table.rows if row.model == system.name]
    assert rows and not any(choose_settings(system, recipe, x.settings)["word_prior"] for x in rows)
