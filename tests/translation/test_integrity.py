"""Folders from someone else, files that have been mixed up, and work that must not be lost."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmt_models import write_features
from tests.translation.conftest import NAMES, PAIRS, TINY, contents, edit_json, put

OTHER = {"test_en": list(PAIRS)[::-1][:3], "test_de": list(PAIRS.values())[::-1][:3]}
OTHER["test_images"] = NAMES[:3]


def swap(first, second):
    Path(first).rename("spare")
    Path(second).rename(first)
    Path("spare").rename(second)


def test_a_runs_detector_brings_no_code(project):
    write_features("regions", "regions", NAMES, np.ones((4, 2, 3)))
    assert project.train("run", "--model", "dccn-regional", "--features=regions").status == 0
    put("run/detector/own.py", [f"open({str(Path('ran').absolute())!r}, 'w').close()"])
    classes = {"AutoConfig": "own.Config", "AutoModelForObjectDetection": "own.Model"}
    put("run/detector/config.json", [json.dumps({"model_type": "own", "auto_map": classes})])
    features = json.loads(Path("run/run.json").read_text())["features"]
    features["regions"]["origin"] = {"detector": "run/detector"}
    edit_json("run/run.json", features=features)
    Image.new("RGB", (8, 8)).save("dog.png")
    outcome = project("translate run --image dog.png", stdin=b"Yes\n" * 5_000)
    assert outcome.is_refusal("run/detector", "code of its own") and not Path("ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("metrics.jsonl", "curve.png", ".lock", ".run.json.partial", ".model.safetensors.partial"),
        *("translations/test.de", "translations/inputs.json", "translations/.lock"),
    ],
)
@pytest.mark.usefixtures("with_curve")
def test_a_link_in_a_run_is_never_written_through(project, name):
    assert project.train().status == 0
    put("thesis", ["years of work"])
    Path("run/translations").mkdir()
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to(Path("thesis").absolute())
    assert project.train().status == project("test run").status == 0
    assert Path("thesis").read_text() == "years of work\n"


def test_nor_is_a_linked_folder_or_a_link_in_an_unfinished_corpus(project):
    assert project.train().status == 0
    put("mine/test.de", ["years of work"])
    Path("run/translations").symlink_to(Path("mine").absolute())
    outcome = project("test run")
    assert "BLEU" in outcome.out and "leads out of run" in outcome.err
    put("theirs/.corpus.json.pending", [])
    Path("theirs/train.de").symlink_to(Path("mine/test.de").absolute())
    assert project.prepare("theirs").status == 0
    assert list(contents("mine").values()) == [b"years of work\n"]


@pytest.mark.parametrize(
    ("manifest", "entries"),
    [
        ("corpus/corpus.json", {"splits": {"train": 4, "val": 4, "../../thesis": 4}}),
        ("corpus/corpus.json", {"target": "de/../../../thesis"}),
        ("run/run.json", {"target_language": "de\\..\\thesis"}),
    ],
)
def test_a_name_in_a_manifest_is_no_path(project, manifest, entries):
    assert project.train().status == 0
    edit_json(manifest, **entries)
    assert project("test run").is_refusal("thesis", "not a plain name")


def test_another_runs_files_are_refused_and_the_finished_model_stays(project):
    assert project.train().status == project.train("other", seed=2, merges=9).status == 0
    for name, command in (
        ("checkpoint.safetensors", project.train),
        ("model.safetensors", project.train),
        ("model.safetensors", lambda run: project("test", run)),
        ("source.subwords", lambda run: project("test", run)),
    ):
        shutil.rmtree("mixed", ignore_errors=True)
        shutil.copy(Path("other", name), shutil.copytree("run", "mixed"))
        before = Path("mixed/model.safetensors").read_bytes()
        assert command("mixed").is_refusal(name)
        assert Path("mixed/model.safetensors").read_bytes() == before


def test_damaged_weights_are_refused_and_their_checkpoint_repairs_them(project):
    assert project.train().status == 0
    whole = (path := Path("run/model.safetensors")).read_bytes()
    path.write_bytes(whole[:-400].ljust(len(whole), b"\0"))
    assert project("test run").is_refusal("model.safetensors", "damaged")
    assert project.train().status == 0 and path.read_bytes() == whole


def test_a_checkpoint_of_format_1_never_replaces_a_finished_model(project):
    saved = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", "saved"))
    sizes = "layers=1 width=4 feedforward=4 heads=1 merges=5 max_steps=4 validate_every=2"
    command = "train --corpus saved/corpus --model dccn --recipe demo --out saved/dccn"
    options = [f"--set={one}" for one in f"{sizes} warmup_steps=0".split()]
    options += "--features=saved/grid", "--features=saved/regions"
    earlier = (saved / "dccn/checkpoint.safetensors").read_bytes()
    assert project(command, *options).status == 0
    (saved / "dccn/checkpoint.safetensors").write_bytes(earlier)
    before = contents("saved")
    assert project(command, *options).is_refusal("finished") and contents("saved") == before


def test_swapped_corpus_files_and_shards(project):
    assert project.prepare("other", **OTHER).status == project.train().status == 0
    swap("other/test.de", "other/test.references")
    assert project("test run --corpus other").is_refusal("test.de", "not the file")
    swap("grid/00000.values.npy", "grid/00001.values.npy")
    assert project("test run").is_refusal("grid", "not those that were stored")
    swap("grid/00000.json", "grid/00001.json")
    assert project("test run").is_refusal("grid", "digest")


def test_an_imported_file_that_is_replaced_by_another_of_its_shape(project):
    for name in ("2016.npy", "2017.npy"):
        np.save(name, np.random.default_rng(int(name[:4])).random((4, 3, 2, 2)))
    assert (
        project("import 2016.npy --format multi30k --image-list text/val.images --out in").status
        == 0
    )
    swap("2016.npy", "2017.npy")
    outcome = project.train("run", "--model", "dccn-global", "--features=in")
    assert outcome.is_refusal("2016.npy is not the file")


def test_a_run_resumes_only_on_its_own_validation_set_and_features(project):
    assert project.train().status == project.prepare("other", val_en=["A cat."] * 4).status == 0
    assert project.train("run", "--corpus=other").is_refusal("other validation text")
    write_features("ones", "grid", NAMES, np.ones((4, 4, 3)))
    outcome = project.train("run", "--model", "dccn-global", "--features=ones")
    assert outcome.is_refusal("other pictures")


def test_another_corpus_overwrites_no_translation(project):
    assert project.train().status == project.prepare("other", **OTHER).status == 0

    def lines_by_file():
        return {p.name: p.read_text().count("\n") for p in Path("run/translations").glob("*.de")}

    assert project("test run").status == 0
    ours = Path("run/translations/test.de").read_bytes()
    written = project("test run --corpus other").err.split("Wrote ")[1].split()[0]
    assert Path("run/translations/test.de").read_bytes() == ours
    assert lines_by_file() == {"test.de": 4, Path(written).name: 3}

    shutil.rmtree("run/translations")
    assert project("test run --corpus other").status == project("test run").status == 0
    assert lines_by_file() == {"test.de": 4, Path(written).name: 3}


@pytest.mark.trains
def test_a_table_uses_only_its_own_inputs(project):
    write_features("regions", "regions", NAMES, np.ones((4, 2, 3)))
    table = "reproduce --table lin-1 --recipe demo --seeds 1 --corpus corpus --out out --json"
    options = ["--features=grid", "--features=regions", "--set=iterations=2"]
    options += [f"--set={key}={value}" for key, value in TINY.items()]
    first = project(table, *options)
    settings = {
        p.parts[1]: json.loads(p.read_text())["settings"] for p in Path("out").glob("*/*/run.json")
    }
    assert {row for row in settings if settings[row].get("iterations") == 2} == {"dccn"}
    assert project.prepare("other", **OTHER).status == 0
    assert project("test out/dccn/seed-1 --corpus other").status == 0
    put("out/transformer/seed-1/translations/test.de", PAIRS.values())
    again = project(table, *options)
    assert first.status == 0 and again.out == first.out and again.err.count("Wrote") == 1
    assert project(table, *options, "--set=beta2=0.9", "--set=optimizer=adadelta").is_refusal(
        "beta2"
    )


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_the_score_is_printed_where_the_translation_cannot_be_kept(project, monkeypatch, number):
    assert project.train().status == 0

    def fail(_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        outcome = project("test run")
    assert outcome.out == project("test run").out and os.strerror(number) in outcome.err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_an_output_that_is_a_pipe_a_link_or_the_input(project):
    assert project.train().status == 0
    show = "show run --split test --count 1 --out"
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(
        target=lambda: received.append(Path("pipe").read_bytes()), daemon=True
    )
    reader.start()
    assert project(show, "pipe").status == 0
    reader.join(60)
    Path("link.html").symlink_to("page.html")
    assert project(show, "link.html").status == 0 and Path("link.html").is_symlink()
    assert received == [Path("page.html").read_bytes()] and Path("pipe").is_fifo()

    put("sentences", PAIRS)
    before = contents(".")
    assert project("show run --input sentences --out sentences").is_refusal("also an input")
    assert project(show, "text").is_refusal("is a folder")
    assert project(show, "figure.pdf").is_refusal("HTML", ".html")
    assert contents(".") == before


def test_a_project_may_be_renamed(project, tmp_path):
    assert project.train().status == 0 and str(tmp_path) not in Path("run/run.json").read_text()
    before = project("test run").out
    (tmp_path / "project").rename(tmp_path / "renamed")
    assert project("test", tmp_path / "renamed/run").out == before
    shutil.copytree("run", "old/run")
    assert project("test old/run").is_refusal("--corpus")
    assert project("test old/run --corpus corpus").is_refusal("--features")
    assert project.prepare("old/corpus", train_en=["A cat."] * 4).status == 0
    assert project("test old/run --features grid").is_refusal("--corpus")


def test_the_demo_overwrites_none_of_the_users_text(project, monkeypatch):
    monkeypatch.setattr("mmt_models.tools.demo.show_speed", lambda device: None)
    shutil.rmtree("grid")
    before = contents("text")
    outcome = project("demo --out . --device cpu")
    assert (
        outcome.status == 1 and "not the demo's own" in outcome.err and contents("text") == before
    )
