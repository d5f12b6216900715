"""`mmt translate`, `score` and `test`."""

import gzip
import json
import math
import re
import shutil
from itertools import count, groupby, islice
from pathlib import Path

import numpy as np
import pytest

from mmt_models import UserError, load
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.engine.text import TextForm
from mmt_models.tools.analysis.effect import wrong_pictures
from mmt_models.tools.analysis.splits import read_splits
from mmt_models.tools.translator import BUFFER_SIZE, Line
from tests.programs import python
from tests.translation.conftest import NAMES, put
from tests.translation.test_prepare import SAVED_AS

SENTENCE = "A man sees the ring."


def test_the_same_by_file_standard_input_python_and_one_by_one(mmt, dccn_run, data):
    source, listed = data / "text/test.en", data / "text/test.images"
    by_file = mmt("translate", dccn_run, "--input", source, "--image-list", listed).out.splitlines()
    piped = mmt("translate", dccn_run, "--image-list", listed, stdin=source.read_bytes())
    translator, sentences, pictures = load(dccn_run), read_lines(source), read_lines(listed)
    alone = [translator.translate([s], [p])[0] for s, p in zip(sentences, pictures, strict=True)]
    assert by_file == piped.out.splitlines() == translator.translate(sentences, pictures) == alone
    assert len(by_file) == 12 and all(line.endswith(".") and " ." not in line for line in by_file)


def test_a_blank_line_keeps_its_place_and_its_picture(mmt, dccn_run, tmp_path):
    first, third = load(dccn_run).n_best([SENTENCE] * 2, ["train-0", "train-1"], n=1)
    write_lines(tmp_path / "list", ["train-0", "train-0", "train-1"])
    stdin = f"{SENTENCE}\n\n{SENTENCE}\n\n".encode()
    out = mmt(
        "translate", dccn_run, "--image-list", tmp_path / "list", "--n-best=1", stdin=stdin
    ).out
    _, scores, texts = zip(*(line.split("\t") for line in out.splitlines()), strict=True)
    assert texts == (first[0].text, "", third[0].text) and scores[0] != scores[2]
    assert list(map(float, scores)) == pytest.approx([first[0].score, 0, third[0].score], abs=1e-4)


def test_pictures_are_never_ignored_without_a_word(mmt, dccn_run, text_run, data, tmp_path):
    write_lines(tmp_path / "list", ["test-0"])
    stdin, listed = SENTENCE.encode(), ("--image-list", tmp_path / "list")
    assert "No pictures are named" in mmt("translate", dccn_run, stdin=stdin).err
    assert "pictures are not used" in mmt("translate", text_run, *listed, stdin=stdin).err
    assert "features are not used" in mmt("translate", text_run, "--features", data / "grid").err


def test_subword_marks_in_the_input_are_mentioned(mmt, text_run):
    outcome = mmt("translate", text_run, stdin=b"a man\na wo@@ man\n")
    assert "holds @@ on line 2" in outcome.err and outcome.out.count("\n") == 2


def test_mistakes(mmt, dccn_run, data, tmp_path):
    def translate(*options, stdin=b"one\ntwo\n"):
        return mmt("translate", dccn_run, *options, stdin=stdin)

    listed = tmp_path / "list"
    write_lines(listed, ["test-0", "lost"])
    assert translate("--image-list", listed, stdin=b"a\n" * 10).is_refusal("has 10", "has 2")
    assert translate("--image-list", listed).is_refusal("lost", "--allow-missing-pictures")
    assert translate("--image-list", listed, "--allow-missing-pictures").out.count("\n") == 2
    assert translate("--input", tmp_path / "lost.txt").is_refusal("lost.txt", "holds: list")
    assert translate("--input", tmp_path).is_refusal(str(tmp_path))
    assert translate(stdin="grün".encode("latin-1")).is_refusal("standard input", "UTF-8")
    assert translate(stdin=b"a\n" + b"ring " * 600).is_refusal("Line 2", "512")
    assert translate(stdin=b"a" * 10**6).is_refusal("line 1", "10,000")
    assert translate("--image", data / "pictures/test-0.png").is_refusal("did not come from")
    assert translate("--features", data / "grid").is_refusal("grid and regions")
    assert mmt("translate", data / "corpus").is_refusal("not a run", "mmt train")
    with pytest.raises(UserError, match="2 sentences and 1 pictures"):
        load(dccn_run).translate(["a", "b"], ["test-0"])


def test_features_of_another_origin_are_refused(mmt, dccn_run, data, tmp_path):
    grid = shutil.copytree(data / "grid", tmp_path / "grid")
    (grid / "store.json").write_text((grid / "store.json").read_text().replace("mmt demo", "other"))
    outcome = mmt("test", dccn_run, "--features", grid, "--features", data / "regions")
    assert outcome.is_refusal("origin", "other")


def test_utf_8_under_an_ascii_locale(dccn_run):
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    lines = ["a girl touches the ring.", "ß é ř"]
    out = python(
        "-m", "mmt_models", "translate", dccn_run, stdin="\n".join(lines), **ascii_locale
    ).stdout
    assert out.splitlines() == load(dccn_run).translate(lines) and not out.isascii()


def test_test_writes_what_evaluate_scores_alike(mmt, dccn_run, data):
    tested = mmt("test", dccn_run)
    assert "test: 12 of 12 sentences have a picture" in tested.err and "tok:none" in tested.out
    written, reference = dccn_run / "translations/test.de", data / "corpus/test.de"
    (scores,) = json.loads(mmt("evaluate", "--ref", reference, "--hyp", written, "--json").out)
    assert scores["bleu"] > 10 and f"{scores['bleu']:.2f}" in tested.out
    assert len(read_lines(written)) == len(Corpus(data / "corpus").read("test").target)
    assert mmt("test", dccn_run, "--split", "dev").is_refusal("dev", "train, val, test")


def test_n_best_starts_with_the_same_translation(mmt, dccn_run, data):
    inputs = dccn_run, "--input", data / "text/test.en", "--image-list", data / "text/test.images"
    rows = [line.split("\t") for line in mmt("translate", *inputs, "--n-best", 5).out.splitlines()]
    by_line = [list(group) for _, group in groupby(rows, key=lambda row: row[0])]
    assert [best[0][2] for best in by_line] == mmt("translate", *inputs).out.splitlines()
    for best in by_line:
        scores = [float(row[1]) for row in best]
        assert len(best) == 5 and scores == sorted(scores, reverse=True)
    assert mmt("translate", *inputs, "--n-best", 6).is_refusal("beam, 5")


def test_score_gives_what_the_search_found(mmt, dccn_run, data, tmp_path):
    inputs = dccn_run, "--input", data / "text/test.en", "--image-list", data / "text/test.images"
    rows = [line.split("\t") for line in mmt("translate", *inputs, "--n-best", 1).out.splitlines()]
    write_lines(tmp_path / "hyp", [row[2] for row in rows])
    outcome = mmt("score", *inputs, "--hyp", tmp_path / "hyp")
    for line, (_, per_token, text) in zip(outcome.out.splitlines(), rows, strict=True):
        log_p, tokens, perplexity = map(float, line.split("\t"))
        assert log_p / tokens == pytest.approx(float(per_token), abs=1e-3)
        assert perplexity == pytest.approx(math.exp(-log_p / tokens), abs=1e-3)
        assert tokens >= len(text.split()) + 2
    assert "In all: log-probability" in outcome.err
    assert mmt("score", *inputs[:3], "--hyp", tmp_path / "hyp").out != outcome.out
    assert mmt("score", *inputs, "--hyp", data / "text/val.de").is_refusal("has 12", "has 20")


def test_output_comes_long_before_the_input_ends(text_run):
    translator, lines = load(text_run), count()
    endless = (Line(SENTENCE if number % 100 == 0 else "") for number in lines)
    first, second = islice(translator.search_lines(endless, 1, False), 2)
    assert first[0].text and not second and next(lines) == BUFFER_SIZE


def test_the_command_streams_and_counts_lines_across_portions(mmt, text_run):
    outcome = mmt("translate", text_run, stdin=b"\n" * (BUFFER_SIZE + 5) + b"ring " * 600)
    assert (
        outcome.out == "\n" * BUFFER_SIZE
        and f"Line {BUFFER_SIZE + 6} of the input has" in outcome.err
    )


def test_a_run_translates_text_where_its_features_are_gone(dccn_run, tmp_path):
    run = shutil.copytree(dccn_run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"feature_paths": [str(tmp_path / "gone")]}))
    assert load(run).translate([SENTENCE]) == load(dccn_run).translate([SENTENCE])
    with pytest.raises(UserError, match=r"gone\. Name them with --features"):
        load(run).translate([SENTENCE], ["test-0"])


@pytest.mark.parametrize("form", SAVED_AS)
def test_input_and_lists_as_people_save_them(mmt, dccn_run, data, tmp_path, form):
    text, names = "A girl sees the café.\nA man finds the ring.\n", "test-0.jpg\nmy photos/test-1\n"
    (tmp_path / "my list.gz").write_bytes(gzip.compress(SAVED_AS[form](names)))
    listed = "--image-list", tmp_path / "my list.gz"
    found = mmt("translate", dccn_run, *listed, stdin=SAVED_AS[form](text)).out
    assert found.rstrip("\n").split("\n") == load(dccn_run).translate(
        text.splitlines(), ["test-0", "test-1"]
    )


def test_the_runs_leave_to_miss_pictures_holds_for_its_corpus_alone(project):
    project.prepare("partial", images=[*NAMES[:3], "absent.jpg"])
    assert project.train("run", "--corpus=partial", "--allow-missing-pictures").status == 0
    assert "3 of 4 sentences have a picture" in project("test run").err
    put("list", ["0.jpg", "l.jpg"])
    put("source", ["A dog."] * 2)
    put("photos/0.jpg", [])
    for command in ("translate", "score --hyp source", "show --out page.html"):
        outcome = project(f"{command} run --input source --image-list list")
        assert outcome.is_refusal("l.jpg", "--allow-missing-pictures")
    translate = "translate run --input source --image-list list"
    assert project(translate, "--images=photos").is_refusal("photos lacks l.jpg")
    assert project(translate, "--allow-missing-pictures").out.count("\n") == 2


def test_the_plain_name_is_for_the_runs_own_settings(project):
    assert project.train().status == project.train("second run", seed=2).status == 0
    shutil.copytree("grid", "copy")
    shutil.copytree("corpus", "other")
    names = {
        "test.ensemble-run+second-run.de": ["second run"],
        "test.beam10.de": ["--beam=10"],
        "test.length-penalty0.guidance1.5.de": ["--guidance=1.5", "--length-penalty=0"],
        "test.corpus-other.features-copy.de": ["--corpus=other", "--features=copy"],
        "test.de": ["--beam=1", "--guidance=1", "--corpus=corpus", "--features=grid"],
    }
    for number, (name, options) in enumerate(names.items(), 1):
        assert f"Wrote {Path('run/translations', name)}\n" in project("test run", *options).err
        assert len(list(Path("run/translations").glob("*.de"))) == number
    Path("corpus").rename("moved")
    assert "test.de\n" in project("test run --corpus moved").err


def test_test_says_how_much_the_picture_moved_the_model(mmt, dccn_run, text_run, data):
    text, translator = Corpus(data / "corpus").read("test"), load(dccn_run)
    right, wrong = (
        np.array([x[0] for x in translator.score(text.source, text.target, names, tokenized=True)])
        for names in (text.pictures, wrong_pictures(text.pictures))
    )
    moved = abs(right - wrong).mean()
    (row,) = json.loads(mmt("test", dccn_run, "--json").out)
    assert row["picture_effect"]["moved"] == pytest.approx(moved, rel=1e-3)
    assert f"log-probability by {row['picture_effect']['moved']:.3f}" in mmt("test", dccn_run).out
    assert "wrong picture" not in mmt("test", text_run).out


def test_an_unseen_letter_is_read_without_its_accent(text_run):
    accented, plain = load(text_run).score(["A mán sees the ring.", SENTENCE], ["ein mann ."] * 2)
    assert accented == pytest.approx(plain)


def test_a_message_about_some_lines_has_their_numbers_in_the_file(project):
    assert project.train(max_output_length=2).status == 0
    _, splits = read_splits(load("run"), None, ["test"])
    assert splits["test"].only([1, 3]).where(1).startswith("line 4 of ")
    assert re.search(r"lines 1, 2, 3, 4 of .*test.en is cut .* is 2\.", project("test run").err)


@pytest.mark.parametrize(
    ("language", "line", "tokens"),
    [
        ("en", "The [MASK]'s hat, [mask].", "the [mask] &apos;s hat , [mask] ."),
        ("en", "a [mask]-haired man [sic]", "a [mask]-haired man &#91; sic &#93;"),
        ("fr", "L'[mask] court.", "l&apos; [mask] court ."),
    ],
)
def test_moses_takes_a_gap_for_a_word(language, line, tokens):
    assert TextForm("en", language).tokenize([line, tokens], language) == [tokens] * 2
