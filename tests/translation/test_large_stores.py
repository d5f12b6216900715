"""Stores and imports at their real size, and the formats that are copied in."""

import base64
import json
import pickle
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tables
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mmt_models import UserError, write_features
from tests.translation.conftest import NAMES, contents, put

needs_limits = pytest.mark.skipif(sys.platform == "win32", reason="sets a resource limit")


@contextmanager
def limited(name, value):
    import resource

    before = resource.getrlimit(kind := getattr(resource, name))
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@needs_limits
def test_31_000_pictures_under_a_limit_of_256_open_files(project):
    parts = {"mask": np.ones((250, 2), bool), "boxes": np.zeros((250, 2, 4))}
    every_shard = [f"{250 * shard}.jpg" for shard in range(124)]
    text = {"en": ["A dog."] * 124, "de": ["Ein Hund."] * 124, "images": every_shard}
    assert project.prepare("wide", **text).status == 0
    with limited("RLIMIT_NOFILE", 256):
        for first in range(0, 31_000, 250):
            names = [f"{number}.jpg" for number in range(first, first + 250)]
            write_features("all", "regions", names, np.ones((250, 2, 4)), **parts)
        options = "--model", "dccn-regional", "--features=all", "--corpus=wide"
        assert project.train("run", *options).status == 0
        assert "124 of 124 sentences have a picture" in project("test run").err


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes in /proc/self/io")
def test_a_call_of_write_features_reads_and_writes_no_more_in_a_larger_store(tmp_path):
    def bytes_moved(numbers):
        def total():
            return sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))

        before = total()
        for number in numbers:
            write_features(tmp_path, "pooled", [f"{number:03}"], np.ones((1, 2)))
        return total() - before

    _, early, _, late = map(bytes_moved, (range(10), range(10, 20), range(20, 90), range(90, 100)))
    assert late < 1.1 * early


def test_a_store_that_is_replaced_between_two_calls(tmp_path):
    for store, names in (("store", "ab"), ("other", "cde")):
        for name in names:
            write_features(tmp_path / store, "pooled", [name], np.ones((1, 2)))
    shutil.copytree(tmp_path / "other", tmp_path / "store", dirs_exist_ok=True)
    with pytest.raises(UserError, match="already in"):
        write_features(tmp_path / "store", "pooled", ["c"], np.ones((1, 2)))
    write_features(tmp_path / "store", "pooled", ["a"], np.ones((1, 2)))
    shutil.rmtree(tmp_path / "store")
    write_features(tmp_path / "store", "pooled", ["a"], np.ones((1, 3)))
    assert json.loads((tmp_path / "store/store.json").read_text())["shards"] == 1


@needs_limits
def test_a_full_disk_is_named(tmp_path):
    with limited("RLIMIT_FSIZE", 50_000), pytest.raises(UserError, match="File too large"):
        write_features(tmp_path, "grid", ["a"], np.ones((1, 196, 1_024)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
@pytest.mark.slow
def test_a_pth_file_that_is_larger_than_memory(project):
    with FakeTensorMode():
        features = torch.empty(29_000, 577, 768)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(features, "train.pth")
    put("list", range(29_000))
    outcome = project("import train.pth --format fairseq-mmt --image-list list --out large")
    assert "29,000 pictures: grid, 577 x 768" in outcome.err


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float64])
def test_a_pth_file_of_any_type_and_layout_has_the_features_of_its_copy(project, dtype):
    values = torch.randint(8, (5, 3, 4)).to(dtype)[1:].transpose(1, 2)
    torch.save(values, "x.pth")
    torch.save(values.float().contiguous(), "copy.pth")
    for name in ("x", "copy"):
        project(f"import {name}.pth --format fairseq-mmt --image-list text/val.images --out {name}")
    assert project.train("run", "--model", "dccn-global", "--features=copy").status == 0
    score = "score run --input text/val.en --hyp text/val.de --image-list text/val.images"
    assert project(score, "--features=x").out == project(score).out != ""


def test_a_flattened_grid_is_not_taken_for_a_pooled_vector(project):
    np.save("flat.npy", np.zeros((4, 100_352), np.float16))
    outcome = project("import flat.npy --format multi30k --image-list text/val.images --out flat")
    assert outcome.is_refusal("7 x 7 x 2,048", "14 x 14 x 512", "multimodal-nmt", "nwhc")


class Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_multimodal_nmts_hdf5_file(project):
    # Picture n has 1000 n + 100 c + 10 h + w, stored as column, row, channel.
    grid = np.tensordot([1000, 1, 10, 100], np.indices((4, 7, 7, 2)), 1)
    arrays = {"local_feats": grid.reshape(4, -1), "global_feats": np.arange(12).reshape(4, 3)}
    with tables.open_file("x.hdf5", "w") as file:
        for name, array in arrays.items():
            options = {"shape": (0, array.shape[1]), "filters": tables.Filters(5, "blosc")}
            node = file.create_earray("/", name, tables.Float32Atom(), **options)
            node.append(array)
            node.attrs.note = file.root._v_attrs.note = np.bytes_(pickle.dumps(Runs(), 0))
    command = "import x.hdf5 --format multimodal-nmt --image-list"
    for _ in range(2):
        assert "4 pictures: grid, 49 x 2" in project(command, "text/val.images", "--out=cells").err
    assert project(command, "text/val.images", "--kind=pooled", "--out=pooled").status == 0
    cells = np.load("cells/00000.values.npy")
    assert cells[1, [0, 1, 7]].tolist() == [[1000, 1100], [1001, 1101], [1010, 1110]]
    assert (
        np.load("pooled/00000.values.npy")[1].tolist() == [[3, 4, 5]] and not Path("ran").exists()
    )
    assert project.train("run", "--model", "dccn-global", "--features=cells").status == 0

    put("reversed", NAMES[::-1])
    put("short", NAMES[:3])
    assert project(command, "reversed", "--out=cells").is_refusal("other pictures", "3.jpg")
    assert project(command, "short", "--out=new").is_refusal("has 3", "has 4")
    Path("x.hdf5").write_bytes(Path("x.hdf5").read_bytes()[:2_000])
    assert project(command, "reversed", "--out=new").is_refusal("not a whole HDF5 file")


def tsv_row(image_id, boxes, width=2):
    corners, values = [[20, 10, 100, 50]] * boxes, np.full((boxes, width), image_id)
    fields = (base64.b64encode(np.array(x, "<f4").tobytes()).decode() for x in (corners, values))
    return "\t".join([str(image_id), "200", "100", str(boxes), *fields])


def test_bottom_up_attentions_tsv_file(project):
    """Its fields exceed the csv module's default limit."""
    rows = [tsv_row(number, boxes, 2_048) for number, boxes in ((7, 20), (9, 10), (42, 11))]
    Path("x.tsv").write_text("\r\n".join([*rows, "", ""]), encoding="utf-8-sig")
    put("list", ["COCO_val2014_000000000042.jpg#3", "7.jpg", "8.jpg"])
    command = "import x.tsv --format bottom-up --image-list list --out"
    outcome = project(command, "boxes")
    assert "2 pictures: regions, 100 x 2,048" in outcome.err and "8.jpg" in outcome.err
    pictures = json.loads(Path("boxes/00000.json").read_text())["pictures"]
    values, mask, boxes = (np.load(f"boxes/00000.{p}.npy") for p in ("values", "mask", "boxes"))
    assert pictures == ["7", "COCO_val2014_000000000042"] and mask.sum(1).tolist() == [20, 11]
    assert values[:, 0, 0].tolist() == [7, 42]
    assert boxes[1, 0].tolist() == pytest.approx([0.1, 0.1, 0.5, 0.5])
    before = contents("boxes")
    assert project(command, "boxes").status == 0 and contents("boxes") == before
    assert "regions, 5 x" in project(command, "five", "--items=5").err

    put("x.tsv", [tsv_row(7, 36), tsv_row(8, 36)[:-7]])
    assert project(command, "cut").is_refusal("x.tsv, line 2") and not Path("cut").exists()
    put("x.tsv", [tsv_row(7, 36, width=0)])
    assert project(command, "empty").is_refusal("line 1", "5 fields")
    put("x.tsv", [tsv_row(7, 36) + "\t"])
    assert "regions, 36 x 2 " in project(command, "fixed").err
    put("list", ["1.jpg"])
    assert project(command, "none").is_refusal("none of the pictures")
