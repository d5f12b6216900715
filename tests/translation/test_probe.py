"""`mmt probe`, and the hidden words of `mmt prepare --hide`."""

import json
import shutil

import numpy as np
import pytest
import torch

from mmt_models import load, prepare, train, write_features
from mmt_models.engine.batches import FeatureSet
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.models.latent import kl_divergence
from mmt_models.models.tokenizer import GAP
from mmt_models.tools.analysis.effect import mark, measure_effect, wrong_pictures
from mmt_models.tools.analysis.probe import judge, probe_tables
from mmt_models.tools.analysis.splits import read_splits
from mmt_models.tools.demo import COLOURS, generate
from mmt_models.tools.masking import find_words, learn_forms
from tests.translation.conftest import SMALL, changed_corpus, copy_of, switch_off

pytestmark = pytest.mark.trains


@pytest.fixture(scope="module")
def seeing_run(tmp_path_factory):
    """A DCCN that has learnt a task far easier than the demo's: a picture is one colour."""
    folder, colours = tmp_path_factory.mktemp("one colour"), [name for name, _ in COLOURS.values()]
    for split in ("train", "val", "test"):
        write_lines(folder / f"{split}.en", ["he sees the ring."] * 60)
        write_lines(folder / f"{split}.de", [f"er sieht den {name} ring." for name in colours] * 10)
        write_lines(folder / f"{split}.images", colours * 10)
    prepare(folder, "en", "de", folder / "corpus")
    write_features(folder / "grid", "grid", colours, 4 * np.eye(6)[:, None])
    train(
        folder / "corpus",
        "dccn-global",
        "demo",
        folder / "run",
        [folder / "grid"],
        SMALL | {"max_steps": 80},
    )
    return folder / "run"


def test_a_model_that_reads_colours_uses_the_picture(mmt, seeing_run):
    outcome = mmt("probe", seeing_run, "--json")
    (report,) = json.loads(outcome.out)
    assert report["verdict"] == "uses" and "uses the picture" in outcome.err
    bleu = {name: scores["bleu"] for name, scores in report["with_picture"].items()}
    for other in ("wrong", "blank", "none"):
        assert bleu["right"]["score"] > bleu[other]["score"] and bleu[other]["p_value"] < 0.01


def test_one_whose_picture_path_is_switched_off_does_not(mmt, seeing_run, tmp_path):
    out = mmt("probe", switch_off(seeing_run, tmp_path / "off")).out
    assert "uses the picture" not in out and out.count("p=1.0000") == 7
    assert "by 0.000 on average" in out and "changes 0 translations" in out
    assert "Verdict: The set is too small" in out and "no sign" not in out


def test_the_translations_are_kept_and_the_move_is_that_of_the_scores(mmt, seeing_run, tmp_path):
    run = copy_of(seeing_run, tmp_path / "copy")
    (report,) = json.loads(mmt("probe", run, "--json").out)
    translator, text = load(run), Corpus(seeing_run.parent / "corpus").read("test")
    wrong = wrong_pictures(text.pictures)
    kept = {}
    for name, pictures in {"": text.pictures, ".wrong-picture": wrong, ".no-picture": None}.items():
        kept[name] = read_lines(run / f"translations/test{name}.de")
        assert kept[name] == translator.translate(text.source, pictures, tokenized=True)
    assert len(set(read_lines(run / "translations/test.blank-picture.de"))) == 1

    right, other = (translator.score(text.source, text.target, x) for x in (text.pictures, wrong))
    gains = np.array(right)[:, 0] - np.array(other)[:, 0]
    effect = report["picture_effect"]
    assert effect.pop("changed") == sum(map(str.__ne__, kept[""], kept[".wrong-picture"])) > 0
    assert effect["moved"] == pytest.approx(abs(gains).mean()) and effect["sentences"] == 60
    assert effect["gain"]["score"] == pytest.approx(gains.mean()) and gains.mean() > 0.1
    assert effect == measure_effect(translator, read_splits(translator, None, ["test"])[1]["test"])
    assert json.loads(mmt("probe", run, "--json").out)[0]["all"] == report["all"]


def test_sentences_with_a_picture_are_also_scored_apart(mmt, dccn_run, text_run, data, tmp_path):
    names = [f"test-{i}" if i < 5 else "" for i in range(12)]
    corpus = changed_corpus(data, tmp_path / "some", test_images=names)
    out = mmt("probe", dccn_run, "--corpus", corpus).out
    assert "all 12 sentences" in out and "the 5 sentences with a picture" in out
    corpus = changed_corpus(data, tmp_path / "one", test_images=["test-0"] * 12)
    assert "Too few" in mmt("probe", dccn_run, "--corpus", corpus).out
    assert mmt("probe", text_run).is_refusal("reads text only", "--hide")


def test_a_picture_that_misleads_hurts(mmt, seeing_run, tmp_path):
    """Every reference is what the model says without a picture, so a picture can only harm."""
    folder, plain = tmp_path / "text", load(seeing_run).translate(["he sees the ring."])
    folder.mkdir()
    for path in seeing_run.parent.glob("*.*"):
        shutil.copy(path, folder)
    write_lines(folder / "test.de", plain * 60)
    prepare(folder, "en", "de", tmp_path / "corpus")
    outcome = mmt("probe", seeing_run, "--corpus", tmp_path / "corpus", "--json")
    (report,) = json.loads(outcome.out)
    assert (report["verdict"], report["hurts"]) == ("hurts", True)
    assert "The picture hurts" in outcome.err


@pytest.mark.parametrize(
    ("wrong", "none", "verdict", "hurts"),
    [
        ((38, 0.9), (40, 0.01), "hurts", True),
        ((38, 0.9), (40, 0.2), "ignores", False),
        ((38, 0.9), (30, 0.01), "ignores", False),
        ((30, 0.01), (40, 0.01), "uses", True),
    ],
)
def test_harm_must_be_significant_and_is_told_beside_use(wrong, none, verdict, hurts):
    figures = {
        name: {
            key: {"score": score, "interval": (0, 99), "p_value": p}
            for key in ("bleu", "log_probability")
        }
        for name, (score, p) in {"right": (38, 1), "wrong": wrong, "none": none}.items()
    }
    report = judge(figures, "bleu", 300)
    assert report == {"verdict": verdict, "hurts": hurts}
    assert judge(figures, "bleu", 16)["verdict"] == verdict.replace("ignores", "too small")
    report |= {"split": "test", "sentences": 9, "pictured": 9, "with_picture": figures}
    assert ("hurts" in probe_tables(report)[-1].notes[-1]) == hurts


def test_the_figures_of_a_latent_model(mmt, command, data, run, tmp_path):
    assert command("g", "pooled", beam=1, max_output_length=4).status == 0
    corpus = changed_corpus(data, tmp_path / "two", test_images=["test-0", "test-1"] + [""] * 10)
    moved = shutil.copytree(data / "pooled", tmp_path / "moved")
    outcome = mmt("probe", run, "--corpus", corpus, "--features", moved, "--json")
    (report,) = json.loads(outcome.out)
    assert report["verdict"] == "blind" and "not used" not in outcome.err
    found = {key: entry["score"] for key, entry in report["latent"].items()}

    translator, text = load(run, device="cpu"), Corpus(corpus).read("test")
    model, features = translator.model, FeatureSet.open([moved])
    batch = translator.run.collate(translator.run.encode(text), features, translator.device)
    q, kl = model.infer(batch, model.encode(batch))
    nll = model.losses_given(batch, q.mean).terms["nll"].mean().item()
    batch.features["pooled"].rows.copy_(torch.tensor([1, 0]))
    swapped, _ = model.infer(batch, model.encode(batch))
    assert found["kl"] == pytest.approx(kl.sum(1).mean().item(), rel=1e-3)
    assert found["nll"] == pytest.approx(nll)
    assert found["nll"] + found["rise_prior"] == pytest.approx(
        model(batch).terms["nll"].mean().item()
    )
    shift = kl_divergence(q, swapped)[:2].sum(1).mean().item()
    assert shift > 0.01 and found["kl_wrong_picture"] == pytest.approx(shift, rel=1e-3)


@pytest.mark.parametrize("model", [["vnmt"], ["latent-mmt", "pooled"]], ids=str)
def test_a_posterior_that_never_sees_the_picture(mmt, command, run, model):
    assert command(*model, beam=1, max_output_length=4).status == 0
    outcome = mmt("probe", run)
    assert "z from another sentence" in outcome.out
    moves = [line for line in outcome.out.splitlines() if "that with a wrong picture" in line]
    assert ["0.000 (0.000 to 0.000)" in line for line in moves] == [True] * len(model[1:])


def test_no_sentence_keeps_its_picture():
    pictures = ["a.jpg", "b", "a", "c.jpg.png", "b"]
    wrong = wrong_pictures(pictures)
    assert all(x[0] != y[0] for x, y in zip(pictures, wrong, strict=True)) and set(wrong) <= set(
        pictures
    )


@pytest.fixture
def coloured_text(tmp_path):
    """The demo's text, but with the colours in the English too."""
    for split, scenes in generate(tmp_path, {"train": 400, "val": 20, "test": 12}).items():
        lines = []
        for english, _, objects in scenes:
            for colour, shape, _ in objects:
                english = english.replace(f"the {shape}", f"the {colour} {shape}")
            lines.append(english)
        write_lines(tmp_path / f"text/{split}.en", lines)
    return tmp_path / "text"


def test_hidden_words_from_prepare_to_probe(
    mmt, command, coloured_text, data, dccn_run, run, tmp_path
):
    def prepare(words):
        languages = "--source", "en", "--target", "de"
        return mmt(
            "prepare",
            "--data",
            coloured_text,
            *languages,
            "--out",
            tmp_path / "hidden",
            "--hide",
            words,
        )

    assert prepare("shapes").is_refusal("colours, people, nouns")
    write_lines(tmp_path / "words", ["zebra"])
    assert prepare(tmp_path / "words").is_refusal("no translation", "zebra")
    write_lines(tmp_path / "words", map(str.title, COLOURS))
    assert prepare(tmp_path / "words").status == 0
    corpus = Corpus(tmp_path / "hidden")
    assert corpus.hidden == {colour: [german] for colour, (german, _) in COLOURS.items()}
    source = corpus.read("test").source
    assert [line.replace(f"{GAP} ", "") for line in source] == Corpus(data / "corpus").read(
        "test"
    ).source

    assert command("transformer", options=["--corpus", corpus.folder]).status == 0
    (blind,), (seeing,) = (
        json.loads(mmt("probe", r, "--corpus", corpus.folder, "--json").out)
        for r in (run, dccn_run)
    )
    assert blind["verdict"] == "blind" and list(blind["all"]) == ["none"]
    assert seeing["with_picture"]["wrong"]["hidden_relaxed"]["words"] == " ".join(source).count(GAP)


def test_marking_worked_by_hand():
    forms = {"red": ["rot", "rote", "roten"], "white": ["weißen"], "tan": ["beige"]}
    reference = "ein rot-weißen ball , rote schuhe"
    assert mark("red white red tan", reference, reference, forms) == (3, 3, 3)
    assert mark("red white red tan", reference, "ein roten ball , beige schuhe", forms) == (3, 0, 1)
    assert mark("", reference, reference, forms) == (0, 0, 0)


@pytest.mark.parametrize(("words", "theirs"), [("colours", "color"), ("people", "people")])
def test_our_answer_keys_beside_the_published_ones(shared, words, theirs):
    """Those of Li et al. (2022) list the reference's word for each hidden one, or "-"."""
    train, test = (
        [
            read_lines(shared / f"multi30k/data/task1/tok/{split}.lc.norm.tok.{language}")
            for language in ("en", "de")
        ]
        for split in ("train", "test_2016_flickr")
    )
    forms = learn_forms(*train, hidden := find_words(words, "en"))
    keys = read_lines(shared / f"masking/keys/en2de/2016/restrict.{theirs}")
    marks = [
        mark(" ".join(w for w in source.split() if w in hidden), reference, key, forms)
        for source, reference, key in zip(*test, keys, strict=True)
    ]
    published = sum(word not in ("-", "-1") for key in keys for word in key.split())
    asked, agreed = sum(one.asked for one in marks), sum(one.strict for one in marks)
    assert agreed > 0.95 * asked and agreed > 0.9 * published, (asked, agreed, published)
