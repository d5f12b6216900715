"""A backbone sees all of a picture, and a store that was made with a central crop keeps it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmt_models.engine.store import FeatureStore
from mmt_models.tools.features.extract import Extractor
from tests.translation.conftest import put
from tests.translation.test_pictures import backbone

CPU = torch.device("cpu")
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


@pytest.fixture(params=["local-dir:net", "net"], ids=["timm", "transformers"])
def network(request, tmp_path, monkeypatch):
    """Its own preprocessing keeps the central 0.8 of the short side."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if request.param == "net":
        transformers.Dinov2Model(transformers.Dinov2Config(**SIZES)).save_pretrained("net")
        processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=SQUARE)
        processor.save_pretrained("net")
    else:
        backbone("test_resnet", 32)
        config = json.loads(Path("net/config.json").read_text())
        config["pretrained_cfg"] |= {"crop_pct": 0.8, "classifier": "fc"}
        put("net/config.json", [json.dumps(config)])
    return request.param


def save_photos(folder, size):
    """A grey picture, and four with a white line along one edge."""
    Path(folder).mkdir()
    edges = {"left": np.s_[:, :4], "right": np.s_[:, -4:], "top": np.s_[:4], "low": np.s_[-4:]}
    for name, edge in {"grey": np.s_[:0], **edges}.items():
        pixels = np.full((size[1], size[0], 3), 100, np.uint8)
        pixels[edge] = 255
        Image.fromarray(pixels).save(f"{folder}/{folder}-{name}.png")
    return [f"{folder}-{name}" for name in ("grey", *edges)]


def edges_seen(names):
    grey, *others = FeatureStore(Path("store")).lookup(names).values
    return sum(not torch.equal(grey, other) for other in others)


@pytest.mark.parametrize("kind", ["grid", "pooled"])
@pytest.mark.parametrize("size", [(160, 90), (90, 160)])
def test_every_edge_of_a_photograph_is_seen(mmt, network, kind, size):
    names = save_photos("a", size)
    outcome = mmt("features", "--images=a", "--kind", kind, "--backbone", network, "--out=store")
    assert outcome.status == 0 and edges_seen(names) == 4


def test_a_store_with_a_central_crop_keeps_it(mmt, network):
    save_photos("a", (160, 90))
    options = "--kind=grid", "--backbone", network
    assert mmt("features", "--images=a", *options, "--crop", "--out=store").status == 0
    assert mmt("features", "--images=a", *options, "--out=whole").status == 0
    assert mmt("features", "--images=a", *options, "--crop", "--out=whole").is_refusal("other")
    names = save_photos("b", (160, 90))
    outcome = mmt("features", "--images=b", *options, "--out=store")
    spec = FeatureStore(Path("store")).spec
    assert outcome.status == 0 and edges_seen(names) == 0
    assert (spec.origin["crop_pct"], spec.origin["crop_mode"]) == (0.8, "center")
    assert Extractor.of(spec, CPU).spec == spec  # as `translate --image` does
