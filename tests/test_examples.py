"""The examples that read users' files, on small ones that are made here."""

import gzip
import re
import struct

import pytest
import torch
from PIL import Image

from examples import capsule_classifier, recommender, segmentation
from tests.routing.cases import is_near


def percentages(out):
    return [float(number) for number in re.findall(r"([\d.]+)%", out)]


def write_idx(path, x):
    header = bytes([0, 0, 8, x.dim()]) + struct.pack(f">{x.dim()}I", *x.shape)
    path.write_bytes(gzip.compress(header + x.byte().numpy().tobytes()))


@pytest.fixture
def pictures(tmp_path):
    """A class is the row of a bright bar in noise."""
    for split, count in (("train", 300), ("t10k", 50)):
        labels, x = torch.randint(10, (count,)), torch.randint(80, (count, 28, 28))
        x[torch.arange(count), 2 * labels + 4] = 255
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", x)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    return tmp_path


@pytest.mark.long
def test_capsnet_learns_and_times_both_layers(pictures, capsys):
    capsule_classifier.main([str(pictures), "--steps=40", "--timed-steps=1"])
    out = capsys.readouterr().out
    assert percentages(out)[0] > 80 and re.search(r"capsroute .* ms, plain .* ms", out)


def test_a_missing_or_cut_idx_file_is_named(pictures):
    path = pictures / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1]))
    with pytest.raises(SystemExit, match=r"t10k-labels.* is not a whole IDX file"):
        capsule_classifier.main([str(pictures)])
    path.unlink()
    with pytest.raises(SystemExit, match="has no t10k-labels"):
        capsule_classifier.main([str(pictures)])


@pytest.mark.parametrize("kind", ["capsnet", "mind", "comirec-dr"])
def test_the_plain_layers_compute_the_same(kind):
    if kind == "capsnet":
        model, batch = capsule_classifier.CapsNet(""), torch.randint(256, (3, 28, 28))
    else:
        model, batch = recommender.Recommender(kind, 9, ""), torch.randint(10, (3, 20))
    weight, results = (model.classes if kind == "capsnet" else model.routing).vote_weight, []
    for model.layer in ("capsroute", "plain"):
        torch.manual_seed(1)
        out = model(batch)
        results.append([out, *torch.autograd.grad(out.square().sum(), weight)])
    assert all(map(is_near, *results))


@pytest.mark.long
def test_recommenders_find_tastes_that_popularity_cannot(tmp_path, capsys):
    """Each user keeps to one of 30 groups of 20 items. The file is as Windows saves it."""
    lines = [
        f"u{u}\ti{u // 10 % 30}-{i}" for u in range(4_000) for i in torch.randperm(20)[:8].tolist()
    ]
    path = tmp_path / "events.txt"
    path.write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    recommender.main([str(path), "--steps=80", "--timed-steps=1"])
    out = capsys.readouterr().out
    popular, *learnt = percentages(out)[::2]
    assert popular < 25 and len(learnt) == 3 and min(learnt) > 60 and out.count("a step") == 2


def test_the_plain_segcaps_computes_the_same():
    model, (pictures, _), results = segmentation.SegCaps(""), segmentation.scenes(2), []
    for model.layer in ("capsroute", "plain"):
        out = model(pictures)
        results.append([out, *torch.autograd.grad(out.square().sum(), [*model.parameters()])])
    assert all(map(is_near, *results))


@pytest.mark.long
def test_segcaps_learns_saves_its_masks_and_measures_both_layers(tmp_path, capsys):
    segmentation.main([str(tmp_path / "masks.png"), "--steps=200", "--timed-steps=1"])
    out = capsys.readouterr().out
    assert percentages(out)[0] > 80 and len(re.findall(r"layer: .* ms, .* MB", out)) == 2
    assert Image.open(tmp_path / "masks.png").size == (12 * 48, 3 * 48)


def test_recall_and_ndcg_by_hand():
    scores = torch.arange(100.0, 0, -1)  # Item 9 comes first of those unseen, and 70 misses the 50.
    line = recommender.evaluate(lambda _: scores[None], [[1, 2, 3, 4, 5, 6, 7, 8, 10, 70]])
    assert percentages(line) == [50, 38.69]  # (1 / log2(3)) / (1 + 1 / log2(3))


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "events.txt").write_text("a 1\na,2\n")
    with pytest.raises(SystemExit, match="line 2: expected `user item`"):
        recommender.main([str(tmp_path / "events.txt")])
