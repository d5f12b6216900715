"""`mmt import`, on small files in each toolkit's layout."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import UserError
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.engine.store import FeatureStore
from tests.programs import python

# Picture n has 1000 n + 100 c + 10 h + w in channel c of the cell in row h and column w.
GRID = np.tensordot([1000, 100, 10, 1], np.indices((2, 3, 2, 2)), 1).astype(np.float16)
SECOND_GRID = [[1000 + cell + 100 * c for c in range(3)] for cell in (0, 1, 10, 11)]
OBJECTS = np.zeros((2, 2, 3, 2), np.float32)
OBJECTS[..., 0], OBJECTS[..., 1] = [3, 1, 3], [0.5, 0.25, 0.125]
OBJECTS[1, 1] = np.nan  # padding


@pytest.fixture
def imported(mmt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("list"), ["a.jpg", "b.jpg#7", "", ""])
    write_lines(Path("classes"), ["cat,kitten", "fire hydrant", "dog"])
    write_lines(Path("vocabulary"), ["<unk> 0", "hydr@@ 5", "a 9", "cat 2"])

    def run(array, format_name, *options, name="x.npy"):
        if array is not None:
            torch.save(array, name) if name.endswith(".pth") else np.save(name, array)
        return mmt(
            "import",
            name,
            "--format",
            format_name,
            "--image-list",
            "list",
            "--out",
            "store",
            *options,
        )

    return run


def second():
    return FeatureStore(Path("store")).lookup(["b"])


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (GRID, ["multi30k"]),
        (GRID.transpose(0, 3, 2, 1).astype(">f8"), ["npy", "--axes", "nwhc"]),
        (np.asfortranarray(GRID.reshape(2, 3, 4).transpose(2, 0, 1)), ["npy", "--axes", "tnc"]),
    ],
)
def test_cells_come_out_row_by_row_and_nothing_is_copied(imported, array, options):
    assert imported(array, *options).status == 0
    assert second().values.tolist() == [SECOND_GRID]
    assert FeatureStore(Path("store")).spec.kind == "grid" and not list(Path("store").glob("*.npy"))


def test_splits_add_up_and_a_repeat_changes_nothing(imported):
    pooled = np.array([[1, 2], [3, 4]], np.float16)
    assert imported(pooled, "multi30k").status == imported(None, "multi30k").status == 0
    assert imported(pooled + 4, "multi30k", name="y.npy").is_refusal("already has 2", "a.jpg")
    write_lines(Path("list"), ["c", "d"])
    assert imported(None, "multi30k", name="y.npy").status == 0
    store = FeatureStore(Path("store"))
    assert store.spec.kind == "pooled" and store.lookup(["d", "a"]).values.tolist() == [
        [[7, 8]],
        [[1, 2]],
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fairseq_mmt_with_its_mask_where_true_is_padding(imported, dtype):
    torch.save(torch.tensor([[False, False], [False, True]]), "test1_mask.pth")
    assert (
        imported(torch.arange(12).view(2, 2, 3).to(dtype), "fairseq_mmt", name="test1.pth").status
        == 0
    )
    assert second().values.tolist() == [[[6, 7, 8], [9, 10, 11]]] and second().mask.tolist() == [
        [True, False]
    ]


class Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pth_file_runs_no_code(imported):
    assert imported(Runs(), "fairseq-mmt", name="x.pth").is_refusal("one bare tensor")
    assert not Path("ran").exists()
    torch.save(torch.ones(2, 3), "old.pth", _use_new_zipfile_serialization=False)
    assert imported(None, "fairseq-mmt", name="old.pth").is_refusal("save it again")


@pytest.mark.parametrize(
    ("option", "names", "wanted"),
    [
        ("--class-names=classes", ["cat", "fire hydrant", "dog"], [0.5, 0.25, 0.125]),
        ("--vocabulary=vocabulary", ["<unk>", "hydr", "a", "cat"], [0, 0.25, 0, 0.625]),
    ],
)
def test_mm_dccn_objects_where_1_is_padding(imported, option, names, wanted):
    assert imported(OBJECTS, "mm-dccn", option, name="train_obj.npy").is_refusal(
        "train_obj_mask.npy"
    )
    np.save("train_obj_mask.npy", np.array([[0.0, 0], [0, 1]]))
    assert imported(None, "mm-dccn", name="train_obj.npy").is_refusal(
        "--vocabulary", "--class-names"
    )
    assert imported(None, "mm-dccn", option, name="train_obj.npy").status == 0
    assert FeatureStore(Path("store")).spec.class_names == names
    assert second().values[0, 0].tolist() == wanted and second().mask.tolist() == [[True, False]]


def test_ids_that_do_not_fit(imported):
    np.save("x_mask.npy", np.array([[0, 0], [0, 1]]))
    reordered = OBJECTS.copy()
    reordered[0, 1, :, 0] = 1, 3, 9
    assert imported(reordered, "mm-dccn", "--class-names=classes").is_refusal("one order")
    assert imported(reordered, "mm-dccn", "--vocabulary=vocabulary").is_refusal("id 9", "4 words")
    assert imported(OBJECTS, "mm-dccn", "--class-names=vocabulary").is_refusal(
        "4 names", "3 classes"
    )


@pytest.mark.parametrize(("means", "present"), [("present", True), ("padding", False)])
def test_a_mask_means_what_the_user_says(imported, means, present):
    np.save("mask.npy", np.array([[1, 1, 1], [1, 0, 0]]))
    options = "--axes=ntc", "--mask=mask.npy", "--kind=regions", "--items=2"
    assert imported(np.ones((2, 3, 5)), "npy", *options).is_refusal("--mask-means")
    assert imported(None, "npy", *options, f"--mask-means={means}").status == 0
    assert second().mask.tolist() == [[present, not present]]


@pytest.mark.parametrize(
    ("array", "options", "words"),
    [
        (GRID, ["npy"], ["(2, 3, 2, 2)", "Which axis", "--axes"]),
        (GRID, ["npy", "--axes=ntc"], ["Which axis"]),
        (GRID.transpose(0, 2, 3, 1), ["multi30k"], ["(2, 2, 2, 3)", "--format npy"]),
        (GRID.reshape(2, 3, 4), ["multi30k"], ["(2, 3, 4)", "--axes"]),
        (GRID, ["multi30k", "--axes=nhwc"], ["its own axes"]),
        (GRID, ["multi30k", "--kind=pooled"], ["4 items"]),
        (np.ones((10, 3)), ["multi30k"], ["list has 4", "x.npy has 10"]),
        (np.ones((1, 3)), ["multi30k"], ["list has 2", "x.npy has 1"]),
        (np.array([[{}], [{}]]), ["multi30k"], ["not a whole .npy"]),
        (np.array([["a"], ["b"]]), ["multi30k"], ["not real numbers"]),
        (None, ["multi30k"], ["x.npy does not exist"]),
    ],
)
def test_nothing_is_guessed(imported, array, options, words):
    assert imported(array, *options).is_refusal(*words)
    assert not Path("store").exists()


def test_a_file_that_moves_or_changes(imported, tmp_path, tmp_path_factory):
    assert imported(GRID, "multi30k").status == 0
    together = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "both")
    np.save("x.npy", GRID[:1])
    with pytest.raises(UserError, match="now has"):
        second()
    Path("x.npy").unlink()
    with pytest.raises(UserError, match=r"x\.npy, which is gone"):
        second()
    assert FeatureStore(together / "store").lookup(["b"]).values.tolist() == [SECOND_GRID]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_on_a_grid_file_of_multi30ks_size_takes_little_memory(imported, data):
    """The file is sparse, so it takes no disk. Its rows in use are spread over all 11.6 GB."""
    np.lib.format.open_memmap("x.npy", "w+", np.float16, (29_000, 1_024, 14, 14))
    names = [f"unused-{row}" for row in range(29_000)]
    names[: 420 * 69 : 69] = read_lines(data / "corpus/train.images") + read_lines(
        data / "corpus/val.images"
    )
    write_lines(Path("list"), names)
    assert imported(None, "multi30k").status == 0
    program = """
import re, sys, threading, time, mmt_models
peak = [0]
def watch():
    while not time.sleep(0.01):
        peak.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
threading.Thread(target=watch, daemon=True).start()
corpus, store, run = sys.argv[1:]
mmt_models.train(corpus, "dccn-global", "quick", run, [store], {"max_steps": 4}, device="cpu")
print(max(peak) * 1024)
"""
    peak = python(
        "-c", program, data / "corpus", Path("store").resolve(), Path("run").resolve()
    ).stdout
    assert 1e8 < int(peak) < 3e9
