"""`mmt features` and the store. The networks are real ones, with random weights."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from mmt_models import UserError, load, train, write_features
from mmt_models.engine.files import write_lines
from mmt_models.engine.store import FeatureStore, picture_key
from mmt_models.models.base import FeatureSpec
from mmt_models.tools.features import extract as extraction
from mmt_models.tools.features.extract import object_boxes
from mmt_models.tools.features.networks import Regions, surest_regions
from mmt_models.tools.features.pictures import load_or_leave_out, load_picture
from tests.translation.conftest import SMALL, changed_corpus, unless_given

SMALL_BACKBONE = "--backbone", "test_resnet", "--size", 64


@pytest.fixture
def extract(mmt, monkeypatch, tmp_path):
    create_model = timm.create_model

    def without_download(name, pretrained=False, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    return lambda images, *options: mmt(
        "features", "--images", images, *unless_given(options, kind="grid", out=tmp_path / "store")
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
    assert extract(photos, *SMALL_BACKBONE).status == 0
    shutil.copy(photos / "black.png", photos / "new.png")
    assert (
        extract(shutil.make_archive(tmp_path / "all", "zip", photos), *SMALL_BACKBONE).status == 0
    )
    store = FeatureStore(tmp_path / "store")
    torch.testing.assert_close(*store.lookup(["new", "black"]).values)
    assert len(store) == 3
    assert extract(photos).is_refusal("holds other features")


def test_what_cannot_be_extracted_leaves_no_store(extract, photos, tmp_path):
    assert extract(tmp_path / "nowhere").is_refusal("nowhere", "my photos")
    assert extract(photos / "black.png").is_refusal("neither a folder nor a zip")
    assert extract(photos, "--backbone", "nonsense").is_refusal("nonsense")
    Image.new("RGB", (8, 8)).save(photos / "black.webp")
    assert extract(photos).is_refusal("black.png", "black.webp")
    for file in photos.glob("[bt][lo]*"):
        file.unlink()
    assert extract(photos, *SMALL_BACKBONE).is_refusal("could be read")
    assert list(tmp_path.iterdir()) == [photos]


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned by a quarter
    Image.new("CMYK", (4, 2), (0, 255, 255, 0)).save(tmp_path / "red.jpg", exif=exif)
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    red = load_picture(tmp_path / "red.jpg")
    assert red.size == (2, 4) and red.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)
    assert load_picture(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("name", "mode", "colour"),
    [
        ("a.png", "L", 128),
        ("a.png", "I;16", 128 << 8),
        ("a.webp", "RGB", (128,) * 3),
        ("a.png", "LA", (0, 127)),
    ],
)
def test_every_grey_is_the_same_grey(tmp_path, name, mode, colour):
    Image.new(mode, (2, 2), colour).save(tmp_path / name)
    assert load_picture(tmp_path / name).getpixel((0, 0)) == pytest.approx((128,) * 3, abs=2)


@pytest.mark.parametrize("size", [(12_000, 12_000), (100_000, 100_000), (1, 50_000)])
def test_an_absurd_size_is_refused_from_the_header(extract, photos, size):
    png = (photos / "black.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + png[24:29]
    (photos / "huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    outcome = extract(photos, *SMALL_BACKBONE)
    assert outcome.status == 0 and "limit" in outcome.err.partition("huge.png")[2]


@pytest.mark.parametrize(
    ("backbone", "size", "kind", "shape"),
    [
        ("resnet18", 64, "pooled", (1, 512)),
        ("test_vit", 64, "grid", (16, 64)),
        ("test_vit", 64, "pooled", (1, 64)),
        ("test_convnext", 96, "grid", (36, 48)),
        ("test_mambaout", 96, "grid", (36, 48)),  # Its channels come last.
    ],
)
def test_other_backbones(extract, photos, tmp_path, backbone, size, kind, shape):
    assert extract(photos, "--backbone", backbone, "--size", size, "--kind", kind).status == 0
    assert FeatureStore(tmp_path / "store").lookup(["black"]).values.shape == (1, *shape)


def test_a_stopped_extraction_resumes(extract, photos, tmp_path, monkeypatch):
    for number in range(6):
        shutil.copy(photos / "black.png", photos / f"{number}.png")
    loaded = []

    def load_or_stop(file, short_side):
        loaded.append(Path(file.name).name)
        if len(loaded) == 6:
            raise KeyboardInterrupt
        return load_or_leave_out(file)

    monkeypatch.setattr(extraction, "SHARD_PICTURES", 4)
    monkeypatch.setattr(extraction, "load_or_leave_out", load_or_stop)
    assert extract(photos, *SMALL_BACKBONE).status == 130
    assert extract(photos, *SMALL_BACKBONE).status == 0
    assert len(FeatureStore(tmp_path / "store")) == 8 and loaded.count("0.png") == 1


def test_the_surest_regions_and_the_objects_to_crop():
    chances = torch.tensor([[0.6, 0.2], [0.9, 0.0], [0.1, 0.7], [0.8, 0.1], [0.4, 0.1]])
    left, right = [0.0, 0, 0.5, 1], [0.5, 0, 1, 1]
    regions = surest_regions(chances, torch.tensor([right, left, left, left, [0.0, 0, 1, 0.1]]))
    torch.testing.assert_close(
        regions.classes, torch.tensor([[1, 0], [0.125, 0.875], [0.75, 0.25]])
    )
    assert regions.boxes.tolist() == [left, left, right]
    assert object_boxes(regions).tolist() == [[0, 0, 1, 1], left, left]
    assert len(object_boxes(Regions(chances[:0], regions.boxes[:0]))) == 1


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """A folder with a tiny DETR that is sure of cats and dogs."""
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 12}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(["N/A", "cat", "dog"])), **sizes
    )
    torch.manual_seed(0)
    network, folder = transformers.DetrForObjectDetection(config), tmp_path_factory.mktemp("detr")
    network.class_labels_classifier.bias.data = torch.tensor([0.0, 1, 4, 0])
    network.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)
    return "--detector", folder, "--detector-size", 32


def test_regions_and_crops(extract, photos, tmp_path, detector):
    def made(kind, name, *options):
        outcome = extract(photos, "--kind", kind, "--out", tmp_path / name, *options)
        assert outcome.status == 0, outcome.err
        return FeatureStore(tmp_path / name), FeatureStore(tmp_path / name).lookup(["top right"])

    store, regions = made("regions", "regions", *detector)
    assert store.spec.class_names == ["cat", "dog"] and store.spec.origin["detector_size"] == 32
    assert regions.values.shape == (1, 10, 2) and regions.mask[0, 0] and not regions.mask[0, -1]
    assert regions.values[0, 0].sum().item() == pytest.approx(1, abs=1e-3)
    assert 0 <= regions.boxes[0, 0, 0] < regions.boxes[0, 0, 2] <= 1

    store, crops = made("crops", "crops", *SMALL_BACKBONE, *detector)
    assert crops.mask.tolist() == [[True, True, False, False, False]]
    torch.testing.assert_close(
        crops.values[:, :1], made("pooled", "pooled", *SMALL_BACKBONE)[1].values
    )
    again, same = made("crops", "again", *SMALL_BACKBONE, "--regions", tmp_path / "regions")
    assert again.spec == store.spec and torch.equal(same.values, crops.values)
    assert extract(photos, *detector).is_refusal("--detector plays no part with --kind grid")


def test_translate_takes_picture_files(mmt, extract, data, tmp_path, detector):
    pictures = shutil.copytree(data / "pictures", tmp_path / "pictures")
    names = [f"test-{number % 6}" for number in range(400)]
    corpus = changed_corpus(data, tmp_path / "corpus", train_images=names, val_images=names[:20])
    stores = [tmp_path / "store", tmp_path / "regions"]
    assert extract(pictures, *SMALL_BACKBONE).status == 0
    assert extract(pictures, "--kind", "regions", "--out", stores[1], *detector).status == 0
    run = tmp_path / "run"
    train(corpus, "dccn-attend-both", "demo", run, stores, SMALL | {"max_steps": 1})
    write_lines(tmp_path / "hyp", ["ein mann"] * 3)

    def scores(names, *options):
        write_lines(tmp_path / "list", names)
        inputs = "--image-list", tmp_path / "list", "--hyp", tmp_path / "hyp"
        outcome = mmt("score", run, *inputs, *options, stdin=b"a man\n" * 3)
        return (
            outcome
            if outcome.status
            else [float(line.split()[0]) for line in outcome.out.splitlines()]
        )

    stored = scores(["test-0", "", "test-1"])
    assert len(set(stored)) == 3
    (pictures / "test-0.png").rename(pictures / "new.png")
    assert scores(["pictures/new.png", "", "test-1"]) == pytest.approx(stored, abs=1e-3)
    for store in stores:
        shutil.rmtree(store)
    archive = shutil.make_archive(pictures, "zip", pictures)
    assert scores(["new.jpg", "", "test-1"], "--images", archive) == pytest.approx(stored, abs=1e-3)
    with Image.open(pictures / "new.png") as image:
        by_file, in_memory = load(run).translate(["a man"] * 2, [pictures / "new.png", image])
    assert by_file and by_file == in_memory
    with pytest.raises(UserError, match="not ndarray"):
        load(run).translate(["a man"], [np.zeros((8, 8, 3))])
    assert scores(["other/new.png", "", ""], "--images", pictures).is_refusal("is from pictures")
    assert scores(["lost", "", ""], "--images", pictures).is_refusal("lacks lost")
    assert scores(["hyp", "", ""]).is_refusal("cannot be read", "hyp")


def test_a_store_from_the_users_arrays(tmp_path):
    values, mask = torch.rand(2, 3, 2, dtype=torch.bfloat16), [[True, False, True]] * 2
    extras = {"mask": mask, "boxes": np.full((2, 3, 4), 0.5), "class_names": ["cat", "dog"]}
    for names in (["a.jpg", "b.jpg"], ["c", "d"]):
        write_features(tmp_path / "store", "regions", names, values, **extras)
    found = FeatureStore(tmp_path / "store").lookup(["d", "a"])
    assert torch.equal(found.values, values.flip(0).float()) and found.mask.tolist() == mask
    for change, message in (
        ({"names": ["e", "a.png"]}, "already in"),
        ({"names": ["e"]}, r"shape \[1, items, width\]"),
        ({"mask": np.ones((2, 3))}, "bool"),
        ({"mask": None}, "have values, mask, boxes"),
        ({"boxes": np.full((2, 3, 4), 17)}, "not pixels"),
        ({"values": values / 0}, "finite"),
        ({"class_names": ["cat", "cow"]}, "class_names is"),
    ):
        with pytest.raises(UserError, match=message):
            write_features(
                tmp_path / "store",
                "regions",
                **{"names": ["e", "f"], "values": values} | extras | change,
            )
    assert len(FeatureStore(tmp_path / "store")) == 4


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
    with pytest.raises(UserError, match=r"damaged \(shard 1"):
        FeatureStore(tmp_path / "store").lookup(["c"])
    (tmp_path / "store/store.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade"):
        FeatureStore(tmp_path / "store")
