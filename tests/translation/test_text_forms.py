"""`evaluate` scores raw and tokenised text each in its own way, and never guesses."""

import json

import pytest
import sacrebleu

import mmt_models
from mmt_models.engine.files import read_lines
from mmt_models.engine.text import TextForm
from tests.translation.conftest import put

tokenize = TextForm("en", "de").tokenize
RAW = ["Ein Hund rennt, und Dr. Li lacht.", 'Die Katze sitzt auf der "Matte".', "Wo ist er hin?"]
OUTPUT = ["Ein Hund rennt und Dr. Li lacht.", "Die Katze sitzt auf der Matte.", "Wo ist er?"]


def scored(project, reference, output, *options):
    put("ref", reference)
    put("hyp", output)
    outcome = project("evaluate --ref ref --hyp hyp --json", *options)
    return outcome if outcome.status else json.loads(outcome.out)[0]


@pytest.mark.parametrize(
    ("reference", "output"),
    [
        (RAW, OUTPUT),
        ([line.lower() for line in RAW], [line.lower() for line in OUTPUT]),
        (["Où est le chien ?", "Il dort, là : ici !"], ["Où est le chat ?", "Il dort là : ici !"]),
        (["Tom &amp; Jerry sehen fern."], ["Tom & Jerry sehen fern."]),
    ],
    ids=["cased", "lower case", "French", "entity"],
)
def test_raw_text_gets_sacrebleus_defaults(project, reference, output):
    row, metric = scored(project, reference, output), sacrebleu.BLEU()
    assert row["bleu"] == pytest.approx(metric.corpus_score(output, [reference]).score)
    assert row["chrf"] == pytest.approx(sacrebleu.corpus_chrf(output, [reference]).score)
    assert row["signatures"]["bleu"] == f"BLEU|{metric.get_signature()}"
    assert json.dumps(mmt_models.evaluate({"hyp": output}, reference)["hyp"]) == json.dumps(row)
    assert scored(project, reference, output, "--tokenize=13a") == row


def test_the_score_is_that_of_mmt_test(project):
    project("prepare --data text --source en --target de --raw --out cased")
    settings = {"width": 32, "max_steps": 40, "learning_rate": 0.02, "max_output_length": 30}
    assert project.train("run", "--model", "transformer", "--corpus=cased", **settings).status == 0
    (tested,) = json.loads(project("test run --json").out)
    command = "evaluate --ref text/test.de --hyp run/translations/test.de --json"
    assert json.loads(project(command).out) == [tested | {"hyp": "run/translations/test.de"}]
    assert tested["bleu"] > 0 and "tok:13a" in tested["signatures"]["bleu"]


def test_tokenised_text_is_split_at_its_spaces(project):
    row = scored(project, tokenize(RAW, "de"), tokenize(OUTPUT, "de"))
    assert "case:lc|eff:no|tok:none" in row["signatures"]["bleu"]


@pytest.mark.parametrize(
    ("reference", "output", "cause"),
    [
        (RAW, tokenize(OUTPUT, "de"), "looks tokenised"),
        (tokenize(RAW, "de"), OUTPUT, "looks raw"),
        (["a b c .", "a b c."], ["a b c", "a b c"], "partly raw"),
        (["a (big) dog"], ["a dog"], "no full stop"),
    ],
)
def test_an_unclear_form_is_refused(project, reference, output, cause):
    assert scored(project, reference, output).is_refusal(cause, "--tokenize 13a")
    with pytest.raises(mmt_models.UserError, match=cause):
        mmt_models.evaluate({"hyp": output}, reference)
    assert "tok:none" in scored(project, reference, output, "--tokenize=none")["signatures"]["bleu"]


@pytest.mark.parametrize("language", ["en", "de", "fr"])
def test_multi30k_in_both_forms(shared, language):
    for name, wanted in (("raw/val.{}.gz", "tok:13a"), ("tok/val.lc.norm.tok.{}", "tok:none")):
        lines = read_lines(shared / "multi30k/data/task1" / name.format(language))[:100]
        assert wanted in mmt_models.evaluate({"a": lines}, lines)["a"]["signatures"]["bleu"]
