"""Training that needs the picture, and the table that measures what the picture is worth."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from mmt_experiments.table import read_table
from mmt_models import load, write_features
from mmt_models.engine.corpus import CAPTIONS, Corpus
from mmt_models.engine.text import SentencePiece
from mmt_models.engine.trainer import Trainer
from mmt_models.tools.masking import mask_words
from tests.translation.conftest import NAMES, put

pytestmark = pytest.mark.trains

COLOURS = {"red": "roten", "green": "grünen", "blue": "blauen", "yellow": "gelben"}
PREPARE = "prepare --data text --source en --target de --out captioned"


def test_whole_words_are_masked_at_the_rate():
    lines = ["a man &apos;s red-haired [mask] , &quot; x &quot; .", "Café, कुत्ता! 小狗 สุนัข"]
    wanted = ["_ _ &apos;s _ _ , &quot; _ &quot; .", "_, _! __ ___"]
    assert [line.replace("[mask]", "_") for line in mask_words(lines, 1)] == wanted
    assert mask_words(lines, 0) == lines
    share = " ".join(mask_words(["one two three four"] * 1000, 0.25)).count("[mask]") / 4000
    assert share == pytest.approx(0.25, abs=0.025)


@pytest.fixture
def batches(monkeypatch):
    """The examples of each update, as the model gets them."""
    seen, add_gradients = [], Trainer.add_gradients

    def spy(self, examples):
        seen.append(examples)
        return add_gradients(self, examples)

    monkeypatch.setattr(Trainer, "add_gradients", spy)
    return seen


def test_masks_are_fresh_and_a_resumed_run_draws_the_same(project, batches):
    settings = {"mask_rate": 0.5, "schedule": "constant"}
    project.train("whole", max_steps=4, **settings)
    whole = list(batches)
    assert len({str(sorted(one.source for one in batch)) for batch in whole}) == 4
    assert len({str(sorted(one.target for one in batch)) for batch in whole}) == 1
    unknown = load("whole").run.source_tokenizer.unknown_id
    assert 5 < sum(one.source.count(unknown) for one in whole[0]) < 15
    project.train("parts", max_steps=2, **settings)
    project.train("parts", max_steps=4, **settings)
    assert batches[4:] == whole


def test_listed_words_have_a_rate_of_their_own():
    assert mask_words(["A Red dog, a red-haired dog"], 0, {"red": 1}) == [
        "A [mask] dog, a red-haired dog"
    ]
    assert mask_words(["A Red dog"], 1, {"red": 0}) == ["[mask] Red [mask]"]


def test_a_list_masks_its_words_and_their_translations_in_captions(project, batches):
    pairs = [(f"a {a} {b}", f"{COLOURS[a]} {b}") for b in ("dog", "ball") for a in COLOURS]
    en, de = zip(*pairs, strict=True)
    project.prepare("unused", en=en, de=de, images=NAMES * 2, val_images=["0.jpg"] * 8)
    put("de.tsv", ["2.jpg\troten dog"])
    Path("text/test.images").unlink()
    project(PREPARE, "--raw", "--target-captions=de.tsv")
    settings = {"mask_list": "Colours, ball", "mask_list_rate": 1, "restore_captions": True}
    project.train("run", "--corpus=captioned", max_steps=1, **settings)
    sources = {load("run").run.source_tokenizer.decode(one.source) for one in batches[0]}
    assert sources == {"a [mask] dog", "a [mask] [mask]", "[mask] dog"}
    assert project.train("new", mask_list="dog,words.txt").is_refusal("mask_list has words.txt")


@pytest.mark.parametrize("whole", [False, True])
def test_a_gap_keeps_its_own_token_where_the_subwords_have_one(whole):
    settings = {"merges": 30, "joint_vocabulary": False, "split_source": not whole}
    for lines, raw in ((["a [mask] dog"] * 3, False), (["a dog"], not whole)):
        tokenizer, _ = SentencePiece.learn(lines, lines, settings | {"raw": raw})
        (tokens,) = tokenizer.encode(["a [mask] [mask] dog"])
        if raw or "[mask]" in lines[0]:
            assert tokenizer.decode(tokens) == "a [mask] [mask] dog"
        assert sum(size for _, size in tokenizer.words("a [mask] [mask] dog")) == len(tokens)


def test_a_table_that_extends_ours_finds_its_recipe_and_a_baseline_that_is_scored(project):
    put("mine/a.toml", ['extends = "masking"', "baselines = []"])
    table = read_table("mine/a.toml")
    assert Path(table.recipe).is_file() and table.baselines == ("text",)


def test_captions_are_restored_and_none_of_a_held_out_picture(project, batches):
    project.prepare("other", val_images=["0.jpg"] * 4, test_images=["1.jpg"] * 4)
    put(
        "en.tsv",
        ["0.jpg\tA leak.", "a/1.png\tA leak.", "", '2.jpg\t"The  Cat runs."\t', "3.jpg\tÿ"],
    )
    Path("de.tsv.gz").write_bytes(gzip.compress("\ufeff3.jpg\tDie Katze rennt.\r\n".encode()))
    outcome = project(PREPARE, "--source-captions=en.tsv", "--target-captions=de.tsv.gz")
    assert "Left out 2 captions" in outcome.err
    corpus = Corpus(Path("captioned"))
    assert corpus.read(CAPTIONS).source == ["the cat runs .", "ÿ", ""]
    assert corpus.test_splits == ["test"]

    restore = {"mask_rate": 0.3, "restore_captions": True}
    assert "Left out 1 captions" in project.train("run", "--corpus=captioned", **restore).err
    tokenizer = load("run").run.target_tokenizer
    found = {tokenizer.decode(one.target): one for one in batches[0]}
    english, german = found["the cat runs ."], found["die katze rennt ."]
    assert len(found) == 6 and (english.picture, german.picture) == ("2.jpg", "3.jpg")
    assert english.source[0] == tokenizer.end_id != german.source[0]

    put("en.tsv", ["2.jpg\tThe dog runs."])
    project(f"{PREPARE}-again", "--source-captions=en.tsv")
    assert project.train("run", "--corpus=captioned-again", **restore).is_refusal("captions")
    assert project.train("new", **restore).is_refusal("no captions", "--source-captions")
    assert project.train("new", restore_captions=True).is_refusal("mask_rate")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["9.jpg\tA dog.", "9.jpg A dog."], ["line 2", "a tab"]),
        (["\tA dog."], ["line 1"]),
        (["9.jpg\tA dog.\t0.7"], ["line 1", "nothing else"]),
        ([""], ["no captions"]),
        (["0.jpg\tA dog."], ["validation or test"]),
    ],
)
def test_a_faulty_file_of_captions(project, lines, words):
    put("en.tsv", lines)
    assert project(PREPARE, "--source-captions=en.tsv").is_refusal(*words)
    assert not Path("captioned").exists()


TABLE = """kind = "masking"
recipe = "demo"
seeds = 2
baselines = ["text"]
rows = [
    { model = "transformer" },
    { model = "transformer", name = "text", parent = "transformer" },
    { model = "dccn-global", parent = "transformer", settings = { gated_ones = 8 } },
]"""


def test_the_scored_rows_can_train_on_the_photographed_sentences_alone(project, batches):
    en, de = (
        [f"{a} {b}." for a in x for b in ("dog", "ball")] for x in (COLOURS, COLOURS.values())
    )
    project.prepare("task", en=en, de=de, images=[*NAMES, "", "", "lost.jpg", "gone.jpg"])
    table = [TABLE.replace("seeds = 2", "seeds = 1"), "photographed_only = true"]
    put("mine.toml", table)
    sets = [f"--set={x}" for x in ("layers=1", "width=32", "max_steps=1", "beam=1")]
    command = "reproduce --table mine.toml --features grid --out out --corpus task"
    assert project(command, *sets).is_refusal("--allow-missing-pictures") and not batches
    assert project(command, *sets, "--allow-missing-pictures").status == 0
    parent, text, reader = (sorted(one.picture for one in batch) for batch in batches)
    assert len(parent) == 8 and text == reader == NAMES
    lines = "\n".join(table).splitlines()
    put("mine.toml", [line for line in lines if "dccn-global" not in line])
    (alone,) = json.loads(project(command, *sets, "--allow-missing-pictures", "--json").out)
    assert alone["name"] == "text" and "test BLEU" in alone["right"]
    put("mine.toml", [x.replace('kind = "masking"', "") for x in table])
    assert project(command).is_refusal("photographed_only", "masking")


@pytest.mark.parametrize("form", [pytest.param([], marks=pytest.mark.slow), ["--raw"]])
def test_the_table_shows_a_reader_filling_the_gaps(project, form):
    things = {"dog": "hund", "ball": "ball"}
    pairs = [(f"{a} {b}", f"{COLOURS[a]} {things[b]}") for b in things for a in COLOURS] * 2
    en, de = ([f"{start} {x[i]}." for x in pairs] for i, start in enumerate(["see a", "sieh den"]))
    project.prepare("unused", en=en, de=de, images=NAMES * 4)
    project("prepare --data text --source en --target de --out task", *form)
    write_features("eye", "grid", NAMES, np.eye(4)[:, None])
    put("en-de/src.en", ["see a [mask] dog."] * 2)
    put("en-de/correct.de", de[:2])
    put("en-de/incorrect.de", de[1::-1])
    put("en-de/img.order", NAMES[:2])
    put("mine.toml", [TABLE])
    settings = {"layers": 1, "width": 32, "max_steps": 60, "warmup_steps": 5, "beam": 1}
    sets = [f"--set={k}={v}" for k, v in (settings | {"mask_rate": 0.4}).items()]
    command = "reproduce --table mine.toml --features eye --out out --contrast . --corpus"

    text, routing = json.loads(project(command, "task", *sets, "--json").out)
    assert [path.name for path in Path("out/transformer").iterdir()] == ["seed-1"]
    assert text["right"]["test colours"]["by_run"] == [25, 25] and not text["wrong"]
    assert text["right"]["contrast"]["score"] == 50
    assert routing["right"]["test colours"]["score"] == 100
    assert routing["wrong"]["test colours"]["score"] == 0
    assert routing["right"]["test nouns"]["score"] == 50  # The picture does not show them.
    assert routing["differences"]["text"]["test colours"]["score"] == 75
    assert not form or routing["right"]["contrast"]["score"] == 100
    printed = project(command, "task", *sets).out
    assert "dccn-global, wrong pictures" in printed and "dccn-global - text" in printed
    assert project(command, "out/hidden-nouns", *sets).is_refusal("without --hide")
    put("mine.toml", [TABLE.replace('["text"]', '["transformer"]')])
    assert project(command, "task").is_refusal("cannot be a baseline")
