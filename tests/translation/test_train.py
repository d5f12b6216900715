"""`mmt train`."""

import json
import re
import shutil

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from mmt_models import load, prepare, train
from mmt_models.engine.batches import Example, training_batches
from mmt_models.engine.checkpoint import Checkpoints
from mmt_models.engine.files import read_lines
from mmt_models.engine.settings import TrainingSettings
from mmt_models.engine.systems import SYSTEMS
from mmt_models.engine.trainer import Trainer, learning_rate
from mmt_models.models.dccn import DCCN
from mmt_models.tools.analysis.report import plot_curve
from tests.programs import python
from tests.translation.conftest import (
    PLAIN_STEPS,
    RECURRENT,
    SMALL,
    TRANSFORMERS,
    changed_corpus,
    contents,
    metrics,
    one_of_each_family,
    switch_off,
)

pytestmark = pytest.mark.trains

PRINTED = {"softmax_over": "outputs", "scale": "none", "bias": False, "placement": "output"}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *(
            pytest.param(*case.values, {}, marks=case.marks)
            for case in one_of_each_family([*TRANSFORMERS, *RECURRENT])
        ),
        pytest.param("dccn", PRINTED, marks=pytest.mark.slow),
        pytest.param("dccn-global", {"grid_reader": "mean"}, marks=pytest.mark.slow),
    ],
)
def test_it_learns_to_read_the_source(command, data, run, model, settings):
    """A model of the target's language alone would score the wrong sources as well as the right."""
    # The norm that follows encoder-attention's sub-layer makes it learn slowly.
    usual = (80, 0.01) if model in TRANSFORMERS else (130, 0.03)
    steps, rate = (250, 0.005) if model == "encoder-attention" else usual
    outcome = command(model, *SYSTEMS[model].reads, max_steps=steps, learning_rate=rate, **settings)
    assert outcome.status == 0 and "Device: " in outcome.err
    source, target, pictures = (read_lines(data / f"text/val.{x}") for x in ("en", "de", "images"))
    translator = load(run, device="cpu")
    right, wrong, blind = (
        sum(one.log_probability for one in translator.score(lines, target, names)) / len(source)
        for lines, names in (
            (source, pictures),
            (source[1:] + source[:1], pictures),
            (source, None),
        )
    )
    assert right > wrong + 1
    system = SYSTEMS[model]
    assert (blind != right) == bool(system.reads and system.translates_with_pictures)


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.1, "routing_dropout": 0.2, "feature_dropout": 0.3, "fast_dropout": True}
        | {"picture_dropout": 0.5},
        {
            "optimizer": "adadelta",
            "batch_unit": "sentences",
            "batch_size": 30,
            "loss_per": "sentence",
        },
        {"keep_by": "bleu", "average": 2, "joint_vocabulary": False},
        {"precision": "fp16", "accumulate": 2, "shuffle": False, "dropout": 0.1},
    ],
)
@pytest.mark.first_case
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


def test_max_steps_may_be_raised_and_the_search_changed(command, run, tmp_path):
    pace = {"schedule": "constant", "dropout": 0.1, "validate_every": 2}
    assert command("transformer", **pace).status == 0
    assert "has done 4 of 6 steps" in command("transformer", max_steps=6, beam=2, **pace).err
    assert (
        command("transformer", options=["--out", tmp_path / "6"], max_steps=6, **pace).status == 0
    )
    weights = (load_file(folder / "model.safetensors") for folder in (run, tmp_path / "6"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert command("transformer", **pace).is_refusal("max_steps (6, not 4)")
    assert json.loads((run / "run.json").read_text())["settings"]["beam"] == 2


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
    for batch in training_batches(examples, TrainingSettings(batch_size=50), first_step=0):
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
        (["transformer"], {"picture_dropout": 0.5}, ["picture_dropout", "no effect"]),
        (["transformer"], {"heads": 5}, ["multiple of heads"]),
        (["dccn-global", "grid"], {"precision": "fp16", "scale": "none"}, ["overflows fp16"]),
        (["g+o-txt", "crops"], {"picture_size": 5}, ["picture_size", "16"]),
        (["nmt"], {"options": ["--recipe", "tiny"]}, ["nmt has no recipe tiny", "toyama"]),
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
    names = ["lost.jpg", "", *read_lines(data / "corpus/train.images")[2:]]
    corpus = changed_corpus(data, tmp_path / "corpus", train_images=names)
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


def test_a_run_folder_is_complete_in_itself(dccn_run, data, tmp_path):
    moved = shutil.copytree(dccn_run, tmp_path / "moved")
    (moved / "checkpoint.safetensors").unlink()
    sentence = ["a man sees the ring."], ["test-0"]
    assert load(moved, [data / "grid", data / "regions"]).translate(*sentence) == load(
        dccn_run
    ).translate(*sentence)


def test_a_corpus_of_other_languages_than_the_runs(mmt, command, text_run, data, tmp_path):
    prepare(data / "text", "de", "en", corpus := tmp_path / "reversed")
    words = "is de-en", "translates en-de"
    assert mmt("test", text_run, "--corpus", corpus).is_refusal(*words)
    options = "--corpus", corpus, "--from", text_run
    assert command("transformer", options=options).is_refusal(*words, "same languages")


def test_weights_without_a_checkpoint_are_not_trained_over(command, run):
    assert command("transformer").status == 0
    (run / "checkpoint.safetensors").unlink()
    before = contents(run)
    assert command("transformer", max_steps=9).is_refusal("no checkpoint", "--from")
    assert contents(run) == before


def test_early_stopping_keeps_the_best_and_stays_stopped(command, run, monkeypatch):
    losses, seen = iter([3, 2, 2.5, 1, 1, 1.5, 0]), []

    def validate(self):
        seen.append(self.model.target_embeddings.detach().clone())
        return {"val_nll": next(losses)}

    monkeypatch.setattr(Trainer, "validate", validate)
    for _ in range(2):
        outcome = command("transformer", max_steps=50, validate_every=1, patience=2, keep_by="loss")
        assert "Stopped early" in outcome.err and len(metrics(run)) == 6
    assert torch.equal(load_file(run / "model.safetensors")["target_embeddings"], seen[3])


@pytest.mark.usefixtures("with_curve")
def test_the_log_has_bleu_on_request_and_a_curve(command, run):
    assert command("transformer", validate_every=2, validate_bleu=True).status == 0
    assert [list(entry) for entry in metrics(run)] == 2 * [
        ["step", "train_nll", "val_nll", "val_bleu", "tokens", "seconds"]
    ]
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    nll, bleu = plot_curve(metrics(run)).axes
    assert [line.get_label() for line in nll.lines] == ["train_nll", "val_nll"]
    assert list(bleu.lines[0].get_ydata()) == [entry["val_bleu"] for entry in metrics(run)]


def trained_weights(command, folder, *arguments, **settings):
    outcome = command(*arguments, options=["--out", folder], **PLAIN_STEPS | settings)
    assert outcome.status == 0, outcome.err
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("parts", [3, 40])
def test_accumulation_changes_no_update(command, tmp_path, parts):
    whole = trained_weights(command, tmp_path / "whole", "dccn-global", "grid")
    found = trained_weights(command, tmp_path / "parts", "dccn-global", "grid", accumulate=parts)
    torch.testing.assert_close(found, whole)
    assert metrics(tmp_path / "parts")[0]["tokens"] == metrics(tmp_path / "whole")[0]["tokens"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "model", one_of_each_family(["dccn", "dccn-unguided", "doubly-attention", "g+o-rnn"])
)
def test_mixed_precision_follows_full_precision(command, tmp_path, model, precision):
    losses = []
    for name in ("fp32", precision):
        weights = trained_weights(
            command, tmp_path / name, model, *SYSTEMS[model].reads, precision=name
        )
        losses.append(metrics(tmp_path / name)[0]["train_nll"])
    assert all(x.dtype == torch.float32 for x in weights.values())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)


def test_fine_tuning_starts_from_the_other_runs_weights_and_subwords(mmt, text_run, data, run):
    def tune(*options, model="dccn-global"):
        inputs = "--corpus", data / "corpus", "--features", data / "grid", "--recipe", "demo"
        still = "--set=max_steps=1", "--set=learning_rate=0"
        return mmt("train", *inputs, "--model", model, "--out", run, *still, *options)

    assert tune("--from", text_run, "--set=width=16").is_refusal("shape", "sizes")
    assert tune("--from", text_run, "--set=merges=5").is_refusal("keeps the subwords")
    assert tune("--from", text_run, model="g").is_refusal("shares no weights")
    assert "Newly drawn: picture.grid" in tune("--from", text_run).err
    sentences = read_lines(data / "text/test.en")
    assert load(run).translate(sentences, ["test-0"] * 12) == load(text_run).translate(sentences)
    assert tune().is_refusal("first weights")


def test_inherited_weights_learn_at_their_own_rate(mmt, text_run, data, run):
    inputs = "--corpus", data / "corpus", "--features", data / "grid", "--from", text_run
    settings = "max_steps=1", "warmup_steps=1", "learning_rate=0.01", "inherited_rate=0.25"
    options = "--model=dccn-global", "--recipe=demo", *(f"--set={s}" for s in settings)
    assert mmt("train", *inputs, *options, "--out", run).status == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (text_run, run))
    # Adam's first step moves a weight by the rate, whatever its gradient. W_v starts at 0.
    inherited = max((after[name] - x).abs().max().item() for name, x in before.items())
    new = after["picture.grid.routing.gate_weight"].abs().max().item()
    assert (inherited, new) == pytest.approx((0.0025, 0.01), rel=1e-3)


@pytest.mark.slow
def test_the_demo(tmp_path):
    out = python("-m", "mmt_models", "demo", "--out", tmp_path, TRITON_INTERPRET=None).stdout
    text_only, dccn = map(float, re.findall(r"(?m)^  \w+ +([\d.]+)%$", out))
    assert text_only < 25 and dccn >= 85
    page = (tmp_path / "mmt-demo.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 2 * 6  # each photograph, and its backdrop for the map
    for name in ("dccn", "switched off"):
        run = (
            tmp_path / "dccn" if name == "dccn" else switch_off(tmp_path / "dccn", tmp_path / name)
        )
        verdict = python("-m", "mmt_models", "probe", run).stdout.splitlines()[-1]
        assert ("uses the picture" in verdict) == (name == "dccn")


def test_picture_dropout_takes_whole_pictures_from_training_alone(command, monkeypatch):
    counts, forward = {True: torch.zeros(2), False: torch.zeros(2)}, DCCN.forward

    def count(self, batch):
        rows = batch.features["grid"].rows
        assert torch.equal(rows, batch.features["regions"].rows)
        counts[self.training] += torch.tensor([len(rows), len(batch.source)])
        return forward(self, batch)

    monkeypatch.setattr(DCCN, "forward", count)
    assert command("dccn", "grid", "regions", picture_dropout=0.25, max_steps=20).status == 0
    training, validation = (float(pictures / sentences) for pictures, sentences in counts.values())
    assert training == pytest.approx(0.75, abs=0.07) and validation == 1
