"""Text in many scripts, text that is tokenised already, and its scores."""

# ruff: noqa: RUF001

import json
import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from sacrebleu import corpus_bleu, corpus_chrf, corpus_ter

from tests.translation.conftest import PAIRS, contents, put

# A sentence, and one of its words that must stay whole.
SENTENCES = {
    "am": ("ውሻው በፓርኩ ውስጥ ይሮጣል።", "ይሮጣል"),
    "ar": ("الكَلْبُ يَجْرِي، هَلْ تَرَاهُ؟", "الكَلْبُ"),
    "bn": ("কুকুরটি র\u200d্যাকের পাশে দৌড়ায়।", "র\u200d্যাকের"),
    "ca": ("l'home va al col·legi.", "col·legi"),
    "cs": ("muž a 2 psi stojí u domu 12.", "stojí"),
    "de": ("ein mann isst bei mcdonald's, oder?", "isst"),
    "el": ("ο σκύλος τρέχει στο πάρκο.", "σκύλος"),
    "es": ("¿corre el niño, o no?", "niño"),
    "fa": ("سگ در پارک می\u200cدود، نه؟", "می\u200cدود"),
    "fi": ("koira juoksee vaa'an luo.", "juoksee"),
    "fr": ("l'homme joue aujourd'hui avec 2 chiens.", "homme"),
    "he": ("הַכֶּלֶב שֶׁל צה״ל רָץ.", "צה״ל"),
    "hi": ("कुत्ता पार्क में दौड़ रहा है।", "कुत्ता"),
    "hy": ("շունը վազու՞մ է։", "վազու՞մ"),
    "ja": ("犬が「コーヒー」を見て、走る。", "コーヒー"),
    "km": ("ឆ្កែកំពុងរត់។", "ឆ្កែកំពុងរត់"),
    "ko": ("개가 공원에서 달린다.", "공원에서"),
    "my": ("ခွေးက ပြေးနေသည်။", "ခွေးက"),
    "nl": ("twee auto's en drie foto's.", "twee"),
    "ru": ("соба\u0301ка бежи\u0301т в па\u0301рк.", "соба\u0301ка"),
    "si": ("ශ්\u200dරී ලංකාවේ බල්ලෙක්.", "ශ්\u200dරී"),
    "sv": ("hunden 👩\u200d👩\u200d👧 springer.", "👩\u200d👩\u200d👧"),
    "ta": ("நாய் பூங்காவில் ஓடுகிறது.", "பூங்காவில்"),
    "th": ("สุนัขวิ่งเล่นที่นี่ ทุกวัน", "สุนัขวิ่งเล่นที่นี่"),
    "tr": ("köpek istanbul'da ve izmir'de koşuyor.", "koşuyor"),
    "uk": ("пес б'є м'яч.", "пес"),
    "ur": ("کتا پارک میں دوڑ رہا ہے۔", "پارک"),
    "vi": ("con chó chạy trong công viên.", "chạy"),
    "yo": ("ọ\u0300rẹ\u0301 mi ń sáré.", "ọ\u0300rẹ\u0301"),
    "zh": ("一只狗在跑，猫在睡觉。", "一只狗在跑"),
}


def lines_of(name):
    return Path(name).read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("language", SENTENCES)
def test_tokenising_and_detokenising_give_the_sentence_back(project, language):
    """The references of text that is tokenised already are its detokenised lines."""
    sentence, word = (unicodedata.normalize("NFC", text) for text in SENTENCES[language])
    assert project.prepare("raw", language, **{language: [sentence, *["xyz."] * 3]}).status == 0
    tokens = lines_of(f"raw/test.{language}")
    assert word in tokens[0].split()
    assert project.prepare("again", language, **{language: tokens}).status == 0
    assert lines_of(f"again/test.{language}") == tokens
    assert lines_of("again/test.references")[0] == sentence


def test_turkish_has_its_own_lower_case(project):
    assert project.prepare("tr", "tr", tr=["\u0130zmir I\u011fd\u0131r."] * 4).status == 0
    assert lines_of("tr/test.tr")[0] == "izmir \u0131\u011fd\u0131r ."


def test_text_that_is_tokenised_already_gives_the_same_corpus_and_scores(project):
    raw = {
        "en": ['A girl\'s kite [red] is "high" up.', "Cats & dogs.", "A dog.", "Two 5 < 6."],
        "fr": ["Le cerf-volant d'une fille.", "Chats & chiens.", 'Un "chien" court.', "L'eau."],
    }
    assert project.prepare("raw", "fr", **raw).status == 0
    tokens = {language: lines_of(f"raw/test.{language}") for language in raw}
    assert tokens["fr"][0] == "le cerf-volant d&apos; une fille ."
    assert project.prepare("again", "fr", **tokens).status == 0
    assert sorted(contents("again").values()) == sorted(contents("raw").values())
    assert project.train("run", "--corpus=raw").status == 0
    for language, lines in raw.items():
        put(f"raw.{language}", lines)
    scored = project("score run --input raw.en --hyp raw.fr").out
    assert scored and project("score run --input raw/test.en --hyp raw/test.fr").out == scored


def test_the_official_tokens_of_multi30k_stay_as_they_are(project, shared):
    folder = shared / "multi30k/data/task1/tok"
    files = {side: lines_of(folder / f"val.lc.norm.tok.{side}") for side in ("en", "fr")}
    assert project.prepare("tok", "fr", **files, images=[""] * 1_014).status == 0
    assert {side: lines_of(f"tok/test.{side}") for side in files} == files


def test_a_carriage_return_inside_a_line_and_blank_last_lines_in_one_file(project):
    source, target = list(PAIRS), list(PAIRS.values())
    source[0], target[2] = source[0].replace(" ", "\r"), target[2].replace(" ", "\r", 1)
    assert project.prepare("stray", en=source, de=[*target, "", ""]).status == 0
    assert sorted(contents("stray").values()) == sorted(contents("corpus").values())
    assert project.train().status == 0
    put("clean.en", PAIRS)
    put("clean.de", PAIRS.values())
    put("stray.en", [*source, ""])
    clean = project("score run --input clean.en --hyp clean.de")
    assert project("score run --input stray.en --hyp clean.de")[1:] == clean[1:]
    assert project("score run --input stray.en --hyp text/test.de")[1:] == clean[1:]


def evaluate(project, *options, **files):
    for name, lines in files.items():
        put(name, lines)
    outcome = project("evaluate --json", *options)
    return json.loads(outcome.out), outcome.err


def test_escapes_count_as_one_character_and_the_signature_has_the_case(project):
    reference, output = 'l\' homme dit " oui " .', "l' enfant dit ' non \" ."
    escaped = [line.replace("'", "&apos;").replace('"', "&quot;") for line in (reference, output)]
    (row,), notes = evaluate(project, "--ref=ref", "--hyp=hyp", ref=escaped[:1], hyp=escaped[1:])
    assert row["chrf"] == pytest.approx(corpus_chrf([output], [[reference]]).score)
    assert row["ter"] == pytest.approx(corpus_ter([output], [[reference]]).score)
    assert notes.count("case:lc") == 3 and "case:mixed" not in notes
    assert evaluate(project, "--ref=ref", "--hyp=hyp", hyp=[output])[0] == [row]
    assert "case:mixed" in evaluate(project, "--ref=ref", "--hyp=hyp", hyp=["L' homme ."])[1]


@pytest.mark.parametrize(
    ("reference", "output", "tokenize"),
    [
        ("一只狗在公园里睡觉 。", "一只猫在公园里睡觉 。", "zh"),
        ("いぬがこうえんで寝ている 。", "ねこがこうえんで寝ている 。", "char"),
        ("สุนัขนอนอยู่ในสวน", "แมวนอนอยู่ในสวน", "char"),
        ("一只 狗 在 公园 里 睡觉 。", "一只 猫 在 公园 里 睡觉 。", "none"),
    ],
)
def test_bleu_of_text_without_spaces(project, reference, output, tokenize):
    (row,), notes = evaluate(project, "--ref=ref", "--hyp=hyp", ref=[reference], hyp=[output])
    wanted = corpus_bleu([output], [[reference]], tokenize=tokenize).score
    assert row["bleu"] == pytest.approx(wanted) and wanted > 40 and row["ter"] < 40
    assert f"tok:{tokenize}|" in notes


def test_a_perfect_chinese_translation_gets_100_in_validation_and_test(project):
    assert project.prepare("zh", "zh", zh=["一只狗在公园里睡觉。"] * 4).status == 0
    pace = {"max_steps": 40, "learning_rate": 0.03, "max_output_length": 20}
    assert project.train("run", "--corpus=zh", validate_bleu=True, **pace).status == 0
    (row,), (validation,) = (
        json.loads(project("test run --json").out),
        lines_of("run/metrics.jsonl"),
    )
    assert (row["bleu"], json.loads(validation)["val_bleu"]) == pytest.approx((100, 100))


def test_a_note_says_why_short_lines_get_bleu_0(project):
    (row,), notes = evaluate(project, "--ref=ref", "--hyp=ref", ref=["guten morgen"])
    assert row["bleu"] == 0 and "no line has four words" in notes
    assert "four words" not in evaluate(project, "--ref=ref", "--hyp=ref", ref=["a b c d"])[1]


def test_several_references(project):
    files = {"one": ["a b c d e ."], "two": ["a b x y z ."], "hyp": ["a b x y e ."]}
    (row,), notes = evaluate(project, "--ref=one", "--ref=two", "--hyp=hyp", **files)
    wanted = corpus_bleu(files["hyp"], [files["one"], files["two"]], tokenize="none").score
    assert row["bleu"] == pytest.approx(wanted) and "nrefs:2" in notes


def test_listing_the_same_outputs_again_adds_no_evidence(project):
    random, words = np.random.default_rng(1), np.array(list("abcdefghij"))
    files = {
        name: [" ".join(np.where(random.random(10) < share, "x", words)) for _ in range(40)]
        for name, share in (("ref", 0), ("a", 0.2), ("b", 0.17))
    }
    p_values = []
    for times in (1, 3, 5):
        systems = "--system", "a", *"a" * times, "--system", "b", *"b" * times
        rows, _ = evaluate(project, "--ref=ref", "--test=randomisation", *systems, **files)
        p_values.append(rows[1]["p_value"])
    assert p_values[0] == p_values[1] == p_values[2] and 0.05 < p_values[0] < 0.9


@pytest.mark.skipif(sys.platform == "win32", reason="its stand-in for java is a shell script")
def test_meteor_gets_unescaped_text_and_no_norm_where_it_has_none(project, monkeypatch):
    refusal = 'case "$*" in *-norm*) exit 1;; esac'
    answer = 'echo "Meteor version: 1.5"; echo "Final score: 0.5"'
    put("bin/java", ["#!/bin/sh", refusal, 'cat "$6" "$7" > seen; echo "$8 $9" >> seen', answer])
    Path("bin/java").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    options = "--ref=one", "--ref=two", "--hyp=one", "--meteor=jar", "--language=it"
    (row,), _ = evaluate(project, *options, one=["l&apos; a", "b"], two=["c", "d"], jar=[])
    assert row["meteor"] == 50 and "meteor_norm" not in row
    assert lines_of("seen") == ["l' a", "b", "l' a", "c", "b", "d", "-r 2"]
