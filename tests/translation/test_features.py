"""`mmt features` and the store. The backbone is a real timm model with random weights."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from mmt_models import UserError
from mmt_models.data.store import FeatureSpec, FeatureStore, picture_key
from mmt_models.vision.pictures import load_picture


@pytest.fixture
def extract(mmt, monkeypatch, tmp_path):
    create_model = timm.create_model

    def without_download(name, pretrained, **options):
        torch.manual_seed(0)
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    return lambda images, *options: mmt(
        "features", "--images", images, "--kind", "grid", "--out", tmp_path / "store", *options
    )


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "my photos"
    folder.mkdir()
    pixels = np.zeros((240, 240, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "black.png")
    pixels[:40, -40:] = 255
    Image.fromarray(pixels).save(folder / "top right.PNG")
    (folder / "broken.jpg").write_bytes(b"not a picture")
    return folder


def test_a_grid_is_resnet_50s_third_stage_row_by_row(extract, photos, tmp_path):
    outcome = extract(photos)
    assert outcome.status == 0 and "broken.jpg" in outcome.err
    store = FeatureStore(tmp_path / "store")
    assert (len(store), store.spec.items, store.spec.width) == (2, 196, 1024)
    assert store.spec.origin["backbone"] == "resnet50.a1_in1k"
    black, marked = store.lookup(["black.jpg", "top right"]).values.float()
    change = (marked - black).norm(dim=1).view(14, 14)
    assert change[:3, -3:].sum() > 0 and change[-3:].sum() == change[:, :3].sum() == 0


def test_a_second_call_adds_from_a_zip(extract, photos, tmp_path):
    small = "--backbone", "resnet18"
    assert extract(photos, *small).status == 0
    shutil.copy(photos / "black.png", photos / "new.png")
    assert extract(shutil.make_archive(tmp_path / "all", "zip", photos), *small).status == 0
    store = FeatureStore(tmp_path / "store")
    torch.testing.assert_close(*store.lookup(["new", "black"]).values)
    assert len(store) == 3
    assert extract(photos).is_refusal("holds other features")


def test_what_cannot_be_extracted_leaves_no_store(extract, photos, tmp_path):
    assert extract(tmp_path / "nowhere").is_refusal("nowhere", "my photos")
    assert extract(photos / "black.png").is_refusal("neither a folder nor a zip")
    assert extract(photos, "--backbone", "nonsense").is_refusal("nonsense")
    shutil.copy(photos / "black.png", photos / "black.webp")
    assert extract(photos).is_refusal("black.png", "black.webp")
    for file in photos.glob("[bt][lo]*"):
        file.unlink()
    assert extract(photos, "--backbone", "resnet18").is_refusal("could be read")
    assert list(tmp_path.iterdir()) == [photos]


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned by a quarter
    Image.new("CMYK", (4, 2), (0, 255, 255, 0)).save(tmp_path / "red.jpg", exif=exif)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    red = load_picture(tmp_path / "red.jpg")
    assert red.size == (2, 4) and red.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)
    assert load_picture(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a.1", "a.1.jpg", "a.1.WEBP", "x/a.1.png", "x\\a.1.jpg#367"])
def test_one_picture_by_many_names(name):
    assert picture_key(name) == "a.1"


def test_a_store_answers_for_just_the_rows_with_a_picture(tmp_path):
    store = FeatureStore(tmp_path / "store", FeatureSpec("grid", 1, 1))
    store.add(["a", "b"], np.array([[[1.0]], [[2.0]]], np.float32))
    store.add(["c"], np.array([[[3.0]]], np.float32))
    found = FeatureStore(tmp_path / "store").lookup(["c.jpg", "", "unknown", "a"])
    assert found.rows.tolist() == [0, 3] and found.values.flatten().tolist() == [3, 1]

    (tmp_path / "store/00001.values.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(UserError, match="Shard 1"):
        FeatureStore(tmp_path / "store")
    (tmp_path / "store/store.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        FeatureStore(tmp_path / "store")
