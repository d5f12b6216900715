"""`mmt show`."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmt_models import load, routing_weights, write_features
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.models.base import FeatureSpec
from mmt_models.tools.analysis.page import cell_boxes
from tests.programs import run
from tests.translation.conftest import put

MARKUP = "</script><img src=x onerror=alert(1)><!--"


def data_of(page):
    text = page.read_text(encoding="utf-8")
    assert (
        not re.search(r"https?:|\bsrc=|\bhref=", text.replace("src=x", "")) and "<!--" not in text
    )
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])["sentences"]


@pytest.fixture
def page(mmt, dccn_run, data, tmp_path):
    """Two sentences with a picture, and markup in a sentence, a picture's name and a class's."""
    copy, regions = (shutil.copytree(x, tmp_path / x.name) for x in (dccn_run, data / "regions"))
    for path in (copy / "run.json", regions / "store.json"):
        path.write_text(
            re.sub(
                r'"(\w+) (ring|dot|bar|post|frame|wedge|stripe|circle)"',
                r'"\1 <b>\2"',
                path.read_text(),
            )
        )
    write_lines(tmp_path / "list", ["test-0", "", f"{MARKUP}/test-1"])
    inputs = "--features", data / "grid", "--features", regions, "--image-list", tmp_path / "list"
    stdin = f"A man sees the ring.\nNo picture.\nA man's {MARKUP}\n".encode()
    outcome = mmt(
        "show",
        copy,
        *inputs,
        "--images",
        data / "pictures",
        "--out",
        tmp_path / "page.html",
        stdin=stdin,
    )
    assert outcome.status == 0, outcome.err
    return tmp_path / "page.html"


def test_the_page_holds_each_words_routing(page):
    first, second = data_of(page)
    assert second["picture"] == f"{MARKUP}/test-1" and second["source"].startswith(
        "a man 's < / script >"
    )
    assert first["photo"].startswith("data:image/jpeg;base64,") and first["reference"] is None
    assert len(first["gate"]) == len(first["words"]) and all(0 < a < 1 for a in first["gate"])
    for reading in first["readings"]:
        weight, c, rho = (np.array(reading["maps"][key]) for key in ("weight", "c", "rho"))
        items = len(reading["boxes"])
        assert c.shape == (3, len(first["words"]), items) and np.allclose(c.sum(-1), 1, atol=1e-3)
        assert np.allclose(weight, c + rho / items**0.5, atol=1e-4) and np.ptp(rho, axis=1).any()
    assert first["readings"][0]["boxes"][6] == [0.5, 0.25, 0.75, 0.5]


def test_sentences_from_the_corpus(mmt, dccn_run, text_run, data, tmp_path):
    out = "--out", tmp_path / "page.html"
    assert (
        "without their photograph" in mmt("show", dccn_run, "--split=test", "--count=2", *out).err
    )
    first, _ = data_of(tmp_path / "page.html")
    wanted = load(dccn_run).translate([first["source"]], ["test-0"], tokenized=True)
    assert [" ".join(first["words"])] == wanted
    assert first["translation"] == wanted[0]
    assert [first["without_picture"]] == load(dccn_run).translate([first["source"]], tokenized=True)
    assert first["reference"] == read_lines(data / "corpus/test.de")[0]
    assert mmt("show", dccn_run, *out, stdin=b"a man\n").is_refusal("--image-list")
    assert mmt("show", text_run, "--split=test", *out).is_refusal("no context-guided routing")


@pytest.mark.parametrize("placement", ["context", "encoder"])
def test_the_words_are_those_that_read_the_picture(mmt, command, data, tmp_path, placement):
    assert command("dccn-global", "grid", placement=placement, gated_ones=8).status == 0
    mmt("show", tmp_path / "run", "--split=test", "--count=1", "--out", tmp_path / "page.html")
    (sentence,) = data_of(tmp_path / "page.html")
    source = read_lines(data / "corpus/test.en")[0]
    assert (" ".join(sentence["words"]) == source) == (placement == "encoder")
    assert np.shape(sentence["readings"][0]["maps"]["c"]) == (3, len(sentence["words"]), 16)


def test_raw_text_is_shown_as_it_is_written(project):
    line = "Tom &amp; Jerry &lt;3."
    project.prepare("unused", test_en=[line] * 4, test_de=[line] * 4)
    project("prepare --data text --source en --target de --raw --out cased")
    assert project.train("run", "--corpus=cased").status == 0
    assert project("show run --split test --count 1 --out page.html").status == 0
    (sentence,) = data_of(Path("page.html"))
    assert sentence["source"] == sentence["reference"] == line


def test_a_picture_of_zeros_is_none(project):
    write_features("grid", "grid", ["blank"], np.zeros((1, 4, 3)))
    assert project.train().status == 0
    put("list", ["blank", "1.jpg"])
    command = "show run --image-list list --count 1 --out page.html"
    assert project(command, stdin=b"A dog.\nA cat.\n").status == 0
    assert [sentence["picture"] for sentence in data_of(Path("page.html"))] == ["1.jpg"]
    assert routing_weights(load("run"), ["A dog."], ["blank"]) == [None]


@pytest.fixture
def cropped_page(project):
    """Multi30K's grids show the central 0.875 of the short side of this dark 2:1 photograph."""
    np.save("x.npy", np.random.default_rng(0).random((4, 3, 2, 2)))
    project("import x.npy --format multi30k --image-list text/val.images --out x")
    Path("photos").mkdir()
    Image.linear_gradient("L").point(lambda x: x // 12).resize((400, 200)).save("photos/0.png")
    assert project.train("run", "--model", "dccn-global", "--features=x").status == 0
    assert project("show run --split test --count 1 --images photos --out page.html").status == 0
    return Path("page.html").absolute()


def test_the_page_knows_what_was_seen_and_lightens_a_dark_photograph(cropped_page):
    (sentence,) = data_of(cropped_page)
    seen = sentence["readings"][0]["seen"]
    assert seen == pytest.approx([0.28125, 0.0625, 0.71875, 0.9375], abs=1e-4)
    photo, backdrop = (
        np.mean(Image.open(io.BytesIO(base64.b64decode(sentence[key].partition(",")[2]))))
        for key in ("photo", "backdrop")
    )
    assert photo < 15 and backdrop == pytest.approx(63 + 192 / 1.7, abs=5)


def test_cells_lie_where_the_backbone_looked():
    centre = FeatureSpec("grid", 5, 1, origin={"crop_pct": 0.5, "crop_mode": "center"})
    token, top_left, *_, bottom_right = cell_boxes(centre, (200, 100))
    assert (token, top_left, bottom_right) == (
        None,
        [0.375, 0.25, 0.5, 0.5],
        [0.5, 0.5, 0.625, 0.75],
    )
    assert cell_boxes(FeatureSpec("grid", 7, 1), (9, 9)) is None


def title_in_a_browser(page, folder):
    # Containers allow no sandbox, and the page is ours. It needs no network, so it gets none.
    browser = "chromium", "--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"
    dom = run(*browser, f"--user-data-dir={folder / 'profile'}", "--dump-dom", page.as_uri()).stdout
    return json.loads(re.search(r"<title>(.*?)</title>", dom)[1])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_cells_have_the_colours_of_the_bar_and_the_rest_is_hatched(cropped_page, tmp_path):
    with cropped_page.open("a", encoding="utf-8") as file:
        file.write("""<script>
const all = selector => [...document.querySelectorAll(selector)];
document.title = JSON.stringify([
  all(".cell").map(cell => [Number(cell.title.split(": ")[1]), cell.style.backgroundColor]),
  all(".scale span").map(span => span.textContent), all(".frame img")[0].style.clipPath,
]);
</script>""")
    cells, (low, _, high, hatched), clip = title_in_a_browser(cropped_page, tmp_path)
    assert [float(low.split()[1]), "rgb(68, 1, 84)"] in cells and len(cells) == 12
    assert [float(high), "rgb(253, 231, 37)"] in cells and "not seen" in hatched
    assert clip.startswith("inset(6.25% 28.1")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(page, tmp_path):
    """A script of ours points at a word, changes the quantity, and reports what it sees."""
    with page.open("a", encoding="utf-8") as file:
        file.write("""<script>
const section = document.querySelector("section"), views = [section.innerHTML];
section.querySelectorAll("button")[3].dispatchEvent(new Event("mouseenter"));
views.push(section.querySelector(".panels").innerHTML);
quantity.value = "rho", quantity.dispatchEvent(new Event("change"));
views.push(section.querySelector(".panels").innerHTML);
const count = selector => document.querySelectorAll(selector).length;
document.title = JSON.stringify([
  new Set(views).size, section.querySelector("[aria-pressed=true]").textContent, count("figure"),
  count("img"), count("meter"), count("b, [onerror]"),
  section.nextSibling.querySelector("figcaption").textContent.length,
  document.querySelector(".item span").textContent.includes("<b>"),
]);
</script>""")
    first, second = data_of(page)
    report = title_in_a_browser(page, tmp_path)
    assert report == [3, first["words"][3], 14, 14, 2, 0, len(second["picture"]), True]
