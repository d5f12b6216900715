"""`mmt translate`, `test` and `evaluate`."""

import json
import shutil

import pytest

from mmt_models import UserError, load
from mmt_models.data.corpus import Corpus
from mmt_models.files import read_lines, write_lines
from tests.programs import python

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
    translator = load(dccn_run)
    outputs = {translator.translate([SENTENCE], [f"train-{i}"])[0]: f"train-{i}" for i in range(40)}
    (first, first_picture), (third, third_picture), *_ = outputs.items()
    write_lines(tmp_path / "list", [first_picture, first_picture, third_picture])
    stdin = f"{SENTENCE}\n\n{SENTENCE}\n\n".encode()
    outcome = mmt("translate", dccn_run, "--image-list", tmp_path / "list", stdin=stdin)
    assert outcome.out == f"{first}\n\n{third}\n\n"


def test_pictures_are_never_ignored_without_a_word(mmt, dccn_run, text_run, data, tmp_path):
    write_lines(tmp_path / "list", ["test-0"])
    stdin, listed = SENTENCE.encode(), ("--image-list", tmp_path / "list")
    assert "No pictures are named" in mmt("translate", dccn_run, stdin=stdin).err
    assert "pictures are not used" in mmt("translate", text_run, *listed, stdin=stdin).err
    assert "features are not used" in mmt("translate", text_run, "--features", data / "grid").err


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
    assert translate(stdin=b"a" * 10**6).is_refusal("Line 1", "10,000")
    assert translate("--features", data / "grid").is_refusal("grid and regions")
    assert mmt("translate", data / "corpus").is_refusal("not a run", "mmt train")
    with pytest.raises(UserError, match="2 sentences and 1 pictures"):
        load(dccn_run).translate(["a", "b"], ["test-0"])


def test_features_of_another_origin_are_refused(mmt, dccn_run, data, tmp_path):
    grid = shutil.copytree(data / "grid", tmp_path / "grid")
    (grid / "store.json").write_text((grid / "store.json").read_text().replace("mmt demo", "other"))
    outcome = mmt("test", dccn_run, "--features", grid, "--features", data / "regions")
    assert outcome.is_refusal("origin", "other")


@pytest.mark.parametrize("name", ["model.safetensors", "run.json", "source.subwords"])
def test_a_damaged_run(mmt, text_run, tmp_path, name):
    run = shutil.copytree(text_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:100])
    assert mmt("translate", run).is_refusal("damaged")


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


def test_evaluate_on_a_case_worked_by_hand(mmt, tmp_path):
    for name, line in (("ref", "a b c d e"), ("hyp", "a b c d x"), ("same", "a b c d x")):
        write_lines(tmp_path / name, [line])
    hypotheses = "--hyp", tmp_path / "hyp", "--hyp", tmp_path / "same"
    first, second = json.loads(
        mmt("evaluate", "--ref", tmp_path / "ref", *hypotheses, "--json").out
    )
    assert list(first) == ["hyp", "bleu", "chrf", "ter", "p_value"]
    assert first["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert (first["ter"], first["p_value"], second["p_value"]) == (20, None, 1)

    write_lines(tmp_path / "same", ["a", "b"])
    assert mmt("evaluate", "--ref", tmp_path / "ref", *hypotheses).is_refusal(
        "ref has 1", "same has 2"
    )


def test_evaluate_gives_the_published_scores(mmt, shared):
    reference = shared / "multi30k/data/task1/tok/test_2016_flickr.lc.norm.tok.fr"
    files = [next((shared / "outputs").rglob(f"{name}*")) for name in ("ikd", "mmt", "transformer")]
    outcome = mmt("evaluate", "--ref", reference, *(f"--hyp={file}" for file in files), "--json")
    rows = json.loads(outcome.out)
    assert [round(row["bleu"], 2) for row in rows] == [62.52, 62.05, 61.65]
    assert rows[2]["p_value"] < 0.05 < rows[1]["p_value"]
