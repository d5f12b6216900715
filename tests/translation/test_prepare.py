"""`mmt prepare`."""

import errno
import gzip
import os
import unicodedata
from itertools import count

import pytest

from mmt_models.engine.corpus import Corpus, Split
from mmt_models.engine.files import read_lines
from mmt_models.engine.text import SentencePiece, TextForm
from tests.translation.conftest import unless_given

FILES = {
    "en": "A man's dog runs.\nTwo \u201ccafés\u201d, closed!\nA child.\n",
    "de": "Der Hund eines Mannes läuft.\nZwei Cafés, geschlossen!\nEin Kind.\n",
    "images": "a.jpg\nb.jpg\n\n",
}
WANTED = Split(
    ["a man &apos;s dog runs .", "two &quot; cafés , &quot; closed !", "a child ."],
    ["der hund eines mannes läuft .", "zwei cafés , geschlossen !", "ein kind ."],
    ["a.jpg", "b.jpg", ""],
)
SAVED_AS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines at the end": lambda text: (text + "\n \n" * len(text)).encode(),
    "no last newline": lambda text: (text if text.endswith("\n\n") else text[:-1]).encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "joined files": lambda text: (
        text.replace("\n", "\u200b\n\ufeff").removesuffix("\ufeff").encode()
    ),
    "odd spaces": lambda text: text.replace(" ", "\t\u00a0\u2028").replace("\n", " \n").encode(),
}


@pytest.fixture
def text(tmp_path):
    folder = tmp_path / "my text"
    folder.mkdir()
    for split in ("train", "valid", "extra"):
        for suffix, content in FILES.items():
            (folder / f"{split}.{suffix}").write_bytes(content.encode())
    return folder


@pytest.fixture
def prepare(mmt, text, tmp_path):
    def run(*options):
        flags = unless_given(options, data=text, source="en", target="de", out=tmp_path / "corpus")
        return mmt("prepare", *flags)

    return run


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_as_people_save_it(prepare, text, tmp_path, form):
    for suffix, content in FILES.items():
        (text / f"train.{suffix}").write_bytes(SAVED_AS[form](content))
        (text / f"valid.{suffix}").unlink()
        (text / f"valid.{suffix}.gz").write_bytes(gzip.compress(SAVED_AS[form](content)))
    assert prepare().status == 0
    corpus = Corpus(tmp_path / "corpus")
    assert corpus.read("train") == corpus.read("val") == WANTED
    assert corpus.test_splits == ["extra"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("extra.de", b"eins\nzwei\n", ["extra.en has 3", "extra.de has 2"]),
        ("train.images", b"a.jpg\n", ["train.en has 3", "train.images has 1"]),
        ("train.de", FILES["de"].encode("cp1252"), ["train.de", "Save it as UTF-8"]),
        ("train.de", FILES["de"].encode("utf-16"), ["train.de", "Save it as UTF-8"]),
        ("train.en", b"a\0\n\0b\0\n\0c\0", ["train.en", "UTF-8"]),
        ("train.en", b"\n\n\n", ["no pair of sentences"]),
        ("train.en", b"a\n" + b"b" * 10**7, ["train.en, line 2", "10,000 characters"]),
        ("train.en.gz", b"not gzip", ["train.en.gz", "gzip"]),
        ("val.en", b"other\ntext\nhere\n", ["val.en", "valid.en", "Remove one"]),
        ("valid.de", None, ["no val.de"]),
    ],
)
def test_bad_files_leave_nothing_behind(prepare, text, tmp_path, name, content, words):
    if content is None:
        (text / name).unlink()
    else:
        (text / name).write_bytes(content)
    assert prepare().is_refusal(*words)
    assert list(tmp_path.iterdir()) == [text]


def test_a_language_or_folder_that_is_not_there(prepare, tmp_path):
    assert prepare("--target", "fr").is_refusal("train.fr", "de, en")
    assert prepare("--data", tmp_path / "nowhere").is_refusal("nowhere", "my text")


def test_it_may_be_repeated_but_overwrites_nothing(prepare, text, tmp_path):
    assert prepare().status == prepare().status == 0
    assert prepare("--source", "de", "--target", "en").is_refusal("another corpus")
    assert prepare("--out", text).is_refusal("not a corpus")
    assert Corpus(tmp_path / "corpus").read("train") == WANTED


def test_it_goes_on_after_a_failed_write(prepare, tmp_path, monkeypatch):
    def fail_at_the_fifth(_, calls=count(1)):  # noqa: B008
        if next(calls) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_at_the_fifth)
    assert prepare().is_refusal("No space left", "run the command again")
    assert prepare().status == 0 and Corpus(tmp_path / "corpus").read("extra") == WANTED


def test_subword_marks_are_mentioned(prepare, text):
    (text / "train.en").write_text("a\nrun@@ ning\nb\n")
    assert "train.en holds @@ on line 2" in prepare().err


def test_subwords_give_the_text_back():
    lines = [*WANTED.source, *WANTED.target, "a@@ b ß ř"]
    subwords, _ = SentencePiece.learn(lines[:3], lines[3:], {"merges": 20})
    assert [subwords.decode(tokens) for tokens in subwords.encode(lines)] == lines


@pytest.mark.parametrize("language", ["en", "de"])
def test_tokens_are_the_official_ones_of_multi30k(shared, language):
    task = shared / "multi30k/data/task1"
    raw = read_lines(task / f"raw/test_2016_flickr.{language}.gz")
    official = read_lines(task / f"tok/test_2016_flickr.lc.norm.tok.{language}")
    assert sum(map(str.__ne__, TextForm("en", language).tokenize(raw, language), official)) <= 1


def test_the_layout_of_multi30k(mmt, text, tmp_path):
    task = tmp_path / "dataset/data/task1"
    for folder in ("raw", "image_splits"):
        (task / folder).mkdir(parents=True)
    for split in ("train", "val"):
        (task / f"image_splits/{split}.txt").write_bytes(FILES["images"].encode())
        for language in ("en", "de"):
            (task / f"raw/{split}.{language}.gz").write_bytes(
                gzip.compress(FILES[language].encode())
            )
    (task / "raw/test_2018.en.gz").write_bytes(gzip.compress(b"alone\n"))
    languages = "--source", "en", "--target", "de"
    outcome = mmt("prepare", "--data", tmp_path / "dataset", *languages, "--out", tmp_path / "out")
    assert "Left out the split test_2018" in outcome.err
    assert Corpus(tmp_path / "out").read("val") == WANTED
