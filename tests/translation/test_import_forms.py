"""The forms in which other toolkits' files and networks really come."""

import base64
import gzip
from pathlib import Path

import numpy as np
import pytest
import tables
import torch
import transformers
from PIL import Image

from mmt_models.engine.corpus import Corpus
from mmt_models.engine.store import FeatureStore
from tests.translation.conftest import NAMES, put
from tests.translation.test_large_stores import Runs, tsv_row
from tests.translation.test_whole_picture import SIZES, SQUARE


def values(*names, store="store"):
    return FeatureStore(Path(store)).lookup(names).values


def from_tsv(project, rows, name="x.tsv"):
    content = "".join(f"{row}\n" for row in rows).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    put("list", ["7.jpg", "8.jpg"])
    return project("import --format bottom-up --image-list list --out store", name)


def written_by_python_3(row, encode=base64.b64encode):
    fields = row.split("\t")
    return "\t".join([*fields[:4], *(repr(encode(base64.b64decode(x))) for x in fields[4:])])


ROWS = [tsv_row(7, 36), tsv_row(8, 36)]
TSV_FORMS = {
    "gzipped.tsv.gz": ROWS,
    "bytes.tsv": list(map(written_by_python_3, ROWS)),
    "wrapped.tsv": [written_by_python_3(row, base64.encodebytes) for row in ROWS],
    "quoted.tsv": ["\t".join(f'"{x}"' for x in row.split("\t")) for row in ROWS],
    "cut.tsv": [ROWS[0], tsv_row(9, 36)[:-7], "10\t200", ROWS[1]],
    "written-again.tsv": [ROWS[0], ROWS[1][:-7], ROWS[1]],
}


@pytest.mark.parametrize("name", TSV_FORMS)
def test_a_tsv_file_in_each_form(project, name):
    assert from_tsv(project, TSV_FORMS[name], name).status == 0
    assert torch.equal(values("7", "8"), torch.tensor([7.0, 8]).view(2, 1, 1).expand(2, 36, 2))


def test_a_tsv_file_that_cannot_give_a_listed_picture(project):
    assert from_tsv(project, [ROWS[0], "8\t200"]).is_refusal("line 2", "2 fields", "off the list")
    assert from_tsv(project, [ROWS[0].replace("\t", ",")]).is_refusal("line 1", "with tabs")
    assert from_tsv(project, [tsv_row(7.5, 1)]).is_refusal("none of the pictures", "id is 7.5")
    assert not Path("store").exists()


GRID = np.arange(4 * 7 * 7 * 2, dtype=np.float32).reshape(4, 7, 7, 2)  # rows, columns, channels
FLAT = GRID.swapaxes(1, 2).reshape(4, -1)


def ragged(file, rows, atom=None):
    array = file.create_vlarray("/", "local_feats", atom or tables.Float32Atom())
    for row in rows:
        array.append(row)


def plain(array):
    return lambda file: file.create_array("/", "local_feats", array)


HDF5_FORMS = {
    "lists": plain(FLAT.tolist()),
    "integers": plain(FLAT.astype(np.int32)),
    "cells": plain(GRID.reshape(4, 49, 2)),
    "rows and columns": plain(GRID),
    "channels first": plain(GRID.transpose(0, 3, 1, 2).copy()),
    "variable length": lambda file: ragged(file, FLAT),
    "vector atoms": lambda file: file.create_earray(
        "/", "local_feats", tables.Float32Atom(shape=(98,)), (0,)
    ).append(FLAT),
    "table": lambda file: file.create_table("/", "local_feats", FLAT.view([("x", "f4", 98)])[:, 0]),
    "link": lambda file: file.create_soft_link(
        "/", "local_feats", file.create_array("/", "x", FLAT)
    ),
}


def from_hdf5(project, write):
    with tables.open_file("x.hdf5", "w") as file:
        write(file)
    return project("import x.hdf5 --format multimodal-nmt --image-list text/val.images --out store")


@pytest.mark.parametrize("form", HDF5_FORMS)
def test_an_hdf5_file_in_each_form(project, form):
    assert from_hdf5(project, HDF5_FORMS[form]).status == 0
    assert values(*NAMES).tolist() == GRID.reshape(4, 49, 2).tolist()


@pytest.mark.filterwarnings("ignore:serializing objects with pickle")
def test_hdf5_arrays_that_are_no_grids(project):
    uneven = [*FLAT[:3], np.ones(49)]
    assert from_hdf5(project, lambda file: ragged(file, uneven)).is_refusal("Rows 1 and 4")
    assert from_hdf5(project, plain(np.ones((4, 7, 7, 7)))).is_refusal("(7, 7, 7)", "--format npy")
    assert from_hdf5(project, plain(np.ones((4, 50)))).is_refusal("(50,)", "7 x 7 cells")
    outcome = from_hdf5(project, lambda file: ragged(file, [Runs()] * 4, tables.ObjectAtom()))
    assert outcome.is_refusal("rows of numbers") and not Path("ran").exists()


def test_3ams_picture_lists(project):
    for split in ("train", "val"):
        Path(f"text/{split}.images").rename(f"text/images-{split}.txt")
    Path("text/test.images").rename("text/pictures of the test")
    outcome = project("prepare --data text --source en --target de --out other")
    corpus = Corpus(Path("other"))
    assert corpus.read("train").pictures == corpus.read("val").pictures == NAMES
    assert "text has no test.images." in outcome.err and not any(corpus.read("test").pictures)


@pytest.fixture
def photo(project):
    Path("photos").mkdir()
    (photo := Image.effect_noise((32, 32), 80).convert("RGB")).save("photos/a.png")
    torch.manual_seed(0)
    return photo


@pytest.mark.parametrize("mask_ratio", [0.0, 0.75])
def test_vit_mae_gives_every_patch_in_its_place(project, photo, mask_ratio):
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(**SIZES, mask_ratio=mask_ratio))
    processor = transformers.ViTImageProcessor(size=SQUARE)
    network.save_pretrained("net")
    processor.save_pretrained("net")
    network.config.mask_ratio = 0.0
    found = network.eval()(**processor(photo, return_tensors="pt"))  # in an order of its own
    token, patches = found.last_hidden_state[0].detach().split([1, 16])
    for kind, wanted in (("grid", patches[found.ids_restore[0]]), ("pooled", token)):
        project(f"features --images photos --backbone net --kind {kind} --out {kind}s")
        torch.testing.assert_close(values("a", store=f"{kind}s")[0], wanted.half())


def test_an_encoder_that_draws_lots_is_refused(project, photo, monkeypatch):
    transformers.ViTModel(transformers.ViTConfig(**SIZES, hidden_dropout_prob=0.5)).save_pretrained(
        "net"
    )
    transformers.ViTImageProcessor(size=SQUARE).save_pretrained("net")
    monkeypatch.setattr(transformers.ViTModel, "eval", lambda self: self.train())
    outcome = project("features --images photos --backbone net --kind grid --out store")
    assert outcome.is_refusal("differently each time")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_detector_that_was_saved_in_half_precision(project, photo, dtype):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    config = transformers.DetrConfig(backbone_config=backbone, **sizes)
    network = transformers.DetrForObjectDetection(config)
    network.class_labels_classifier.bias.data = torch.tensor([1.0, 4, 0])
    for name, stored in (("half", dtype), ("full", torch.float32)):  # the same rounded weights
        network.to(stored).save_pretrained(name)
        transformers.DetrImageProcessor().save_pretrained(name)
        command = f"features --images photos --kind regions --detector-size 32 --detector {name}"
        assert project(command, "--out", f"{name} store").status == 0
    half, full = (values("a", store=f"{name} store") for name in ("half", "full"))
    assert half.any() and torch.equal(half, full)
