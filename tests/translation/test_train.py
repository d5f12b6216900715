"""`mmt train`."""

import json
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from mmt_models import load, train
from mmt_models.checkpoint import Checkpoints
from mmt_models.data.batches import Example, training_batches
from mmt_models.models.base import SYSTEMS
from mmt_models.settings import TrainingSettings
from mmt_models.trainer import Trainer, learning_rate
from tests.programs import python
from tests.translation.conftest import SMALL


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(mmt, data, run):
    def train_with(model, *features, options=(), **settings):
        sets = [f"--set={k}={v}" for k, v in (SMALL | {"max_steps": 4} | settings).items()]
        stores = [f"--features={data / store}" for store in features]
        fixed = "--corpus", data / "corpus", "--recipe", "demo", "--out", run
        return mmt("train", *fixed, "--model", model, *stores, *sets, *options)

    return train_with


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("model", SYSTEMS)
def test_the_loss_halves_within_100_steps(command, run, model):
    outcome = command(
        model, *SYSTEMS[model].reads, max_steps=100, validate_every=10, learning_rate=0.01
    )
    assert outcome.status == 0 and "Device: " in outcome.err and "back end" in outcome.err
    assert metrics(run)[-1]["train_nll"] < metrics(run)[0]["train_nll"] / 2


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.1, "routing_dropout": 0.2, "feature_dropout": 0.3},
        {
            "optimizer": "adadelta",
            "batch_unit": "sentences",
            "batch_size": 30,
            "loss_per": "sentence",
        },
        {"keep_by": "bleu", "average": 2, "joint_vocabulary": False},
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(data, tmp_path, monkeypatch, settings):
    settings = SMALL | {"max_steps": 30, "validate_every": 8} | settings

    def train_into(name):
        train(
            data / "corpus",
            "dccn-global",
            "demo",
            tmp_path / name,
            [data / "grid"],
            settings,
            device="cpu",
        )
        return load_file(tmp_path / name / "model.safetensors")

    straight, update = train_into("straight"), Trainer.update
    for fatal_step in (3, 21):

        def die(self, examples, step, fatal_step=fatal_step):
            if step == fatal_step:
                raise KeyboardInterrupt
            return update(self, examples, step)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "update", die)
            train_into("resumed")
    assert [entry["step"] for entry in metrics(tmp_path / "resumed")] == [8, 16]
    torch.testing.assert_close(train_into("resumed"), straight, rtol=0, atol=0)
    assert [entry["step"] for entry in metrics(tmp_path / "resumed")] == [8, 16, 24, 30]


def test_the_final_weights_are_the_mean_of_the_kept_ones(command, run, monkeypatch):
    seen, save = [], Checkpoints.save

    def note_and_save(self, progress):
        seen.append(self.model.target_embeddings.detach().cpu().clone())
        save(self, progress)

    monkeypatch.setattr(Checkpoints, "save", note_and_save)
    assert command("transformer", validate_every=1, average=2).status == 0
    found = load_file(run / "model.safetensors")["target_embeddings"]
    torch.testing.assert_close(found, (seen[2] + seen[3]) / 2)


def test_an_epoch_holds_each_example_once_within_the_batch_size():
    examples = [Example([0] * (i % 7), [0] * (i % 11), str(i)) for i in range(200)]
    seen = []
    for batch in training_batches(examples, 50, "tokens", seed=1, first_step=0):
        assert len(batch) * max(max(len(e.source), len(e.target)) + 1 for e in batch) <= 50
        seen += [int(example.picture) for example in batch]
        if len(seen) >= 400:
            break
    assert sorted(seen[:200]) == sorted(seen[200:]) == list(range(200)) and seen[:200] != seen[200:]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("inverse-sqrt", [0.5, 1, 0.5]), ("linear", [0.5, 1, 0.25]), ("constant", [0.5, 1, 1])],
)
def test_schedules(schedule, rates):
    settings = TrainingSettings(learning_rate=1.0, warmup_steps=4, max_steps=19, schedule=schedule)
    assert [learning_rate(step, settings) for step in (2, 4, 16)] == rates


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["dcnn"], {}, ["dcnn", "dccn-global"]),
        (["dccn", "grid"], {}, ["grid and regions", "dccn-global"]),
        (["dccn-global"], {}, ["no features", "transformer"]),
        (["transformer", "grid"], {}, ["reads no features", "dccn-global"]),
        (["dccn-global", "grid", "grid"], {}, ["both hold grid"]),
        (["dccn-global", "nothing"], {}, ["nothing", "mmt features"]),
        (["dccn-global", "grid"], {"backend": "cpu", "iterations": 9}, ["up to 8"]),
        (["transformer"], {"max_step": 5}, ["max_step", "Did you mean max_steps"]),
        (["transformer"], {"dropout": "1"}, ["dropout", "below 1"]),
        (["transformer"], {"seed": "one"}, ["seed", "whole number"]),
        (["transformer"], {"prenorm": "perhaps"}, ["true or false"]),
        (["transformer"], {"heads": 5}, ["multiple of heads"]),
        (["transformer"], {"max_length": 1}, ["max_length"]),
        (["transformer"], {"options": ["--recipe", "slow"]}, ["slow", "quick"]),
        (["transformer"], {"options": ["--corpus", "nothing"]}, ["mmt prepare"]),
        (["transformer"], {"options": ["--device", "cuda:99"]}, ["cuda:99"]),
    ],
)
def test_a_mistake_leaves_no_run(command, run, arguments, settings, words):
    assert command(*arguments, **settings).is_refusal(*words)
    assert not list(run.parent.iterdir())


def test_pictures_that_the_features_lack(command, data, tmp_path):
    corpus = shutil.copytree(data / "corpus", tmp_path / "corpus")
    names = (corpus / "train.images").read_text().splitlines()
    (corpus / "train.images").write_text("\n".join(["lost.jpg", "", *names[2:]]))
    options = ["--corpus", corpus]
    assert command("dccn-global", "grid", options=options).is_refusal(
        "lacks 1 ", "lost.jpg", "--allow"
    )
    outcome = command("dccn-global", "grid", options=[*options, "--allow-missing-pictures"])
    assert outcome.status == 0 and "398 of 400 sentences have a picture" in outcome.err


def test_a_run_folder_is_never_taken_over(command, run, data):
    assert command("transformer").status == 0
    before = (run / "model.safetensors").read_bytes()
    assert command("transformer", seed=2).is_refusal("seed (1, not 2)")
    assert command("dccn-global", "grid").is_refusal("model")
    assert command("transformer", options=["--out", data / "text"]).is_refusal("not a run")
    with FileLock(run / ".lock"):
        assert command("transformer").is_refusal("Another process")
    assert "4 of 4 steps" in command("transformer").err
    assert (run / "model.safetensors").read_bytes() == before


def test_a_huge_learning_rate_spares_the_last_good_weights(command, run):
    outcome = command(
        "transformer", learning_rate=1e12, warmup_steps=0, validate_every=1, max_steps=50
    )
    assert outcome.is_refusal("not finite", "learning_rate")
    assert all(
        x.isfinite().all() for file in run.glob("*.safetensors") for x in load_file(file).values()
    )


def test_an_infinite_feature_is_named(command, data, tmp_path):
    grid = shutil.copytree(data / "grid", tmp_path / "grid")
    np.load(grid / "00000.values.npy", mmap_mode="r+")[17, 0, 0] = np.inf
    assert command("dccn-global", grid, max_steps=50).is_refusal("train-17", "not finite")


def test_a_run_folder_is_complete_in_itself(dccn_run, data, tmp_path):
    moved = shutil.copytree(dccn_run, tmp_path / "moved")
    (moved / "checkpoint.safetensors").unlink()
    sentence = ["a man sees the ring."], ["test-0"]
    assert load(moved).translate(*sentence) == load(dccn_run).translate(*sentence)


@pytest.mark.slow
def test_the_demo():
    *_, text_only, dccn = python(
        "-m", "mmt_models", "demo", TRITON_INTERPRET=None
    ).stdout.splitlines()
    assert float(text_only.split()[1][:-1]) < 25 and float(dccn.split()[1][:-1]) >= 85
