"""Files of captions: neither a picture's name nor a header ever becomes a caption."""

from pathlib import Path

import pytest

from mmt_models.engine.corpus import CAPTIONS, Corpus
from tests.translation.conftest import put

TEXTS = ["A dog runs.", "Rain"]


def prepared(project, rows):
    project.prepare("unused", train_images=["park", "street"] * 2)
    put("en.tsv", map("\t".join, rows))
    command = "prepare --data text --source en --target de --raw --source-captions en.tsv --out out"
    return project(command)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("header", [None, ("image_id", "caption"), ("File name", "English text")])
@pytest.mark.parametrize(
    "names",
    [["my dog.jpg", "b.png#1"], ["park", "elsewhere"], ["41", "42"], ["im-a", "im-b"]],
    ids=["files", "of the corpus", "numbers", "words"],
)
def test_either_order_with_or_without_a_header(project, names, header, is_swapped):
    rows = [*filter(None, [header]), *zip(names, TEXTS, strict=True)]
    assert prepared(project, [row[::-1] if is_swapped else row for row in rows]).status == 0
    captions = Corpus(Path("out")).read(CAPTIONS)
    assert (captions.pictures, captions.source) == (names, TEXTS)


def test_a_header_picks_two_of_several_columns(project):
    rows = [("comment_number", "comment", "", "image_name"), ("0", "A dog runs.", "", "a.jpg")]
    assert prepared(project, rows).status == 0
    captions = Corpus(Path("out")).read(CAPTIONS)
    assert (captions.pictures, captions.source) == (["a.jpg"], ["A dog runs."])


def test_a_header_in_any_language_above_file_names(project):
    outcome = prepared(project, [("Bild", "Beschreibung"), ("a.jpg", "A dog runs.")])
    assert "line 1, is taken as a header" in outcome.err
    assert Corpus(Path("out")).read(CAPTIONS).source == ["A dog runs."]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("a.jpg", "A dog."), ("A cat.", "b.jpg")], ["first on line 1", "last on line 2"]),
        ([("a.jpg", "A dog."), ("b.jpg", "c.jpg")], ["line 2", "in place of a caption"]),
        ([("x", "一只狗")], ["which column", "extension"]),
        ([("image", "caption")], ["no captions"]),
        ([("image", "caption"), ("a.jpg", "A dog", "runs.")], ["line 2", "nothing else"]),
    ],
)
def test_what_is_ambiguous_is_refused(project, rows, words):
    assert prepared(project, rows).is_refusal(*words) and not Path("out").exists()
