"""Picture files as people have them, through `mmt features`, `translate` and `show`."""

import base64
import io
import json
import os
import re
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, JpegImagePlugin
from safetensors.torch import save_file

from mmt_models import write_features
from tests.translation.conftest import NAMES, edit_json, put


def photo(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(2, size=(2, 3, 3)) * 255
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def save(name, picture, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    picture.save(name, **options)


def backbone(architecture, size):
    network = timm.create_model(architecture).eval()
    config = {"input_size": [3, size, size], "crop_pct": 1.0, "mean": [0] * 3, "std": [1] * 3}
    config["fixed_input_size"] = "vit" in architecture
    put("net/config.json", [json.dumps({"architecture": architecture, "pretrained_cfg": config})])
    save_file(network.state_dict(), "net/model.safetensors")
    return network


@pytest.fixture
def extract(project):
    backbone("test_resnet", 32)
    command = "features --kind grid --backbone local-dir:net --device cpu --images"
    return lambda images, out="store": project(command, images, "--out", out)


def stored(store="store"):
    """Each picture's features, from the files that docs/mmt/formats.md describes."""
    found = {}
    for path in Path(store).glob("0*.json"):
        if names := json.loads(path.read_text(encoding="utf-8"))["pictures"]:
            found |= zip(names, np.load(path.with_suffix(".values.npy")), strict=True)
    return found


def as_format_1(store):
    shards = [json.loads(path.read_text()) for path in sorted(Path(store).glob("0*.json"))]
    shards = [{key: shard[key] for key in ("parts", "pictures")} for shard in shards]
    edit_json(f"{store}/store.json", format=1, shards=shards)


@pytest.mark.parametrize("is_old", [False, True])
def test_other_pictures_under_a_stores_names_are_refused(extract, is_old):
    save("train/0.png", photo(0))
    save("test/0.png", photo(1))
    save("test/new.png", photo(2))
    assert extract("train").status == 0
    if is_old:
        as_format_1("store")
    assert extract("test").is_refusal("1 other pictures", "test/0.png")
    assert extract(".").is_refusal("train/0.png", "test/0.png") and list(stored()) == ["0"]
    shutil.copy("train/0.png", "test")
    assert extract("test").status == 0 and set(stored()) == {"0", "new"}


def test_equal_copies_and_hidden_folders_are_no_conflict(extract):
    save("photos/a.png", photo(0))
    save("photos/again/a.png", photo(0))
    save("photos/.thumbnails/a.png", photo(0, (6, 4)))
    assert extract("photos").status == 0 and list(stored()) == ["a"]
    assert extract(shutil.make_archive("all", "zip", "photos"), "zipped").status == 0


def test_a_mistyped_path_does_not_get_a_training_picture(project, extract):
    for number, name in enumerate(NAMES):
        save(f"photos/train/{name}", photo(number))
    shutil.copytree("photos/train", "copies")
    assert extract("photos").status == extract("copies").status == 0
    assert project.train("run", "--model", "dccn-global", "--features=store").status == 0

    def translate(name):
        put("list", [name])
        return project("translate run --image-list list --allow-missing-pictures", stdin=b"a dog")

    assert translate("tset/0.jpg").is_refusal("tset/0.jpg", "photos/train")
    assert translate("other/train/0.jpg").is_refusal("photos/train")
    for name in ("0.png", "train/0.jpg", "moved/photos/train/0.jpg", "moved\\copies\\0.jpg"):
        assert "1 of 1 sentences have a picture" in translate(name).err
    assert project.prepare("other", test_images=["test/0.jpg", "", "", ""]).status == 0
    assert project("test run --corpus other").is_refusal("test/0.jpg", "photos/train")


def odd_exif():
    """An orientation of 6, and a resolution that is stored as text."""
    fields = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI", 282, 2, 3) + b"72\0\0"
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + bytes(4)


def test_every_picture_is_read_as_it_is_shown_or_else_named(extract):
    upright, exif = photo(0), Image.Exif()
    on_its_side, exif[274] = upright.transpose(Image.Transpose.ROTATE_90), 6
    save("photos/plain.png", upright)
    save("photos/odd.png", on_its_side, exif=odd_exif())
    save("photos/turned.tif", on_its_side, exif=exif)
    save("photos/palette.gif", upright.quantize())
    save("photos/portable.ppm", upright)
    save("photos/lossy.jfif", upright, format="JPEG")
    save("elsewhere/linked.png", upright)
    Path("photos/link").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../photos")
    Path("photos/broken.png").symlink_to("nowhere")
    ramp = np.tile(np.linspace(0.1, 0.9, 32), (32, 1))
    save("photos/floats.tif", Image.fromarray(ramp.astype(np.float32)))
    save("photos/integers.tif", Image.fromarray((ramp * 65_535).astype(np.int32)))
    put("photos/phone.heic", ["not read"])
    put("photos/program.jpg", ["%!PS-Adobe-3.0 EPSF-3.0", "%%BoundingBox: 0 0 8 8"])
    outcome, found = extract("photos"), stored()
    assert set(found) == {"plain", "odd", "turned", "palette", "portable", "lossy", "linked"}
    assert all(
        np.allclose(found[name], found["plain"], atol=1e-2) for name in found.keys() - {"lossy"}
    )
    for name in ("broken.png", "floats.tif", "integers.tif", "phone.heic", "program.jpg"):
        assert outcome.err.count(name) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf_8(extract):
    save("photos/a.png", photo(0))
    save(os.fsdecode(b"photos/caf\xe9.png"), photo(1))
    assert "not UTF-8" in extract("photos").err and list(stored()) == ["a"]


def test_zip_files_with_utf_8_names_and_with_damage(extract):
    save("a.png", photo(0))
    with zipfile.ZipFile("photos.zip", "w", zipfile.ZIP_LZMA) as archive:
        for name in ("bad.png", "cafXX.png"):
            archive.write("a.png", name)
    content = Path("photos.zip").read_bytes().replace(b"XX.png", "é.png".encode())
    Path("photos.zip").write_bytes(content[:60] + b"xxxx" + content[64:])
    assert "bad.png, which cannot be read" in extract("photos.zip").err
    assert list(stored()) == ["café"]
    Path("photos.zip").write_bytes(content.replace(b"PK\1\2", bytes(4)))
    assert extract("photos.zip").is_refusal("photos.zip", "zip file")


def page_of(name="page.html"):
    text = Path(name).read_text(encoding="utf-8")
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])["sentences"]


def test_a_large_photograph_is_never_decoded_at_full_size(project, extract, monkeypatch):
    save("photos/0.jpg", photo(0, (4_200, 2_800)))
    save("photos/small.jpg", photo(0, (420, 280)))
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda x: sizes.append(x.size) or load(x)
    )
    assert extract("photos").status == project.train().status == 0
    assert project("show run --split test --count 1 --images photos --out page.html").status == 0
    large, small = (stored()[name].astype(float) for name in ("0", "small"))
    assert max(sizes) == (1_050, 700) and np.linalg.norm(large - small) < 0.05 * np.linalg.norm(
        small
    )
    shown = base64.b64decode(page_of()[0]["photo"].partition(",")[2])
    assert Image.open(io.BytesIO(shown)).size == (512, 341)


def test_a_vits_grid_is_its_output_and_an_old_store_keeps_its_recipe(project, extract):
    network, picture = backbone("test_vit", 160), photo(0, (160, 160))
    save("photos/a.png", picture)
    assert extract("photos").status == 0
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        output = network.forward_features(pixels)[0, 1:]
        (unnormed,) = network.forward_intermediates(
            pixels, 1, output_fmt="NLC", intermediates_only=True
        )
    np.testing.assert_allclose(stored()["a"], output, atol=5e-3)

    spec = json.loads(Path("store/store.json").read_text())["spec"]
    del spec["origin"]["norm"]
    put("old/store.json", [json.dumps({"format": 1, "spec": spec, "shards": []})])
    assert extract("photos", "old").status == 0
    np.testing.assert_allclose(stored("old")["a"], unnormed[0], atol=5e-3)


def test_a_model_of_transformers_named_as_timms(extract):
    save("photos/a.png", photo(0))
    put("net/config.json", [json.dumps({"model_type": "dinov2"})])
    assert extract("photos").is_refusal("not a model of timm", "facebook/dinov2-small")


@pytest.mark.parametrize(
    ("tokens", "first_cell"), [(100, None), (577, [1 / 6, 0, 7 / 36, 1 / 24]), (0, None)]
)
def test_show_draws_cells_only_where_their_place_is_known(project, tokens, first_cell):
    if tokens:
        torch.save(torch.rand(4, tokens, 2), "x.pth")
        project("import x.pth --format fairseq-mmt --image-list text/val.images --out x")
    else:
        write_features("x", "grid", NAMES, np.ones((4, 49, 2)))
    save("photos/0.png", photo(0))
    assert project.train("run", "--model", "dccn-global", "--features=x").status == 0
    assert project("show run --split test --count 1 --images photos --out page.html").status == 0
    boxes = page_of()[0]["readings"][0]["boxes"]
    assert boxes[1] == pytest.approx(first_cell, abs=1e-4) if first_cell else boxes is None


def test_show_with_unknown_whole_words_and_a_line_without_words(project):
    whole = {"placement": "encoder", "joint_vocabulary": False, "split_source": False}
    assert project.train(**whole).status == 0
    put("list", ["0.jpg"])
    show = "show run --image-list list --out page.html"
    assert project(show, stdin=b"Camels chase dog.").status == 0
    assert " ".join(page_of()[0]["words"]) == "camels chase dog ."
    assert project(show, stdin="\u2581".encode()).is_refusal("both a sentence and a picture")
