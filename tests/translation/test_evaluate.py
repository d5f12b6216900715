"""`mmt evaluate`: its scores, tests, tables and warnings."""

import json
import os
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from mmt_models.engine.files import write_lines
from mmt_models.engine.metrics import Metric, ratio
from mmt_models.tools.analysis.report import Table, render
from mmt_models.tools.analysis.significance import (
    approximate_randomisation,
    interval,
    paired_bootstrap,
)

REFERENCES = [" ".join(f"w{i + k}" for k in range(6 + i % 17)) + " ." for i in range(60)]


def noisy(share, seed):
    random = np.random.default_rng(seed)
    return [
        " ".join("x" if w != "." and random.random() < share else w for w in line.split())
        for line in REFERENCES
    ]


@pytest.fixture
def evaluate(mmt, tmp_path, monkeypatch):
    """Keywords are files to write first."""
    monkeypatch.chdir(tmp_path)

    def run(*options, **files):
        for name, lines in ({"ref": REFERENCES} | files).items():
            write_lines(Path(name), lines)
        return mmt("evaluate", "--ref", "ref", *options)

    return run


def test_a_case_worked_by_hand(evaluate):
    files = {"ref": ["a b c d e"], "hyp": ["a b c d x"], "same": ["a b c d x"]}
    first, second = json.loads(evaluate("--hyp=hyp", "--hyp=same", "--json", **files).out)
    assert first["hyp"] == "hyp" and 0 < first["chrf"] < 100
    assert first["bleu"] == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert (first["ter"], first["p_value"], second["p_value"]) == (20, None, 1)
    assert evaluate("--hyp=hyp", ref=["a"], hyp=["a", "b"]).is_refusal("ref has 1", "hyp has 2")


@pytest.mark.parametrize("test", ["bootstrap", "randomisation"])
@pytest.mark.usefixtures("all_trials")
def test_the_published_scores_and_verdicts(mmt, shared, test):
    reference = shared / "multi30k/data/task1/tok/test_2016_flickr.lc.norm.tok.fr"
    files = [next((shared / "outputs").rglob(f"{name}*")) for name in ("ikd", "mmt", "transformer")]
    outcome = mmt(
        "evaluate", "--ref", reference, *(f"--hyp={f}" for f in files), "--json", "--test", test
    )
    rows = json.loads(outcome.out)
    assert [round(row["bleu"], 2) for row in rows] == [62.52, 62.05, 61.65]
    assert rows[2]["p_value"] < 0.05 < rows[1]["p_value"]


@pytest.mark.usefixtures("all_trials")
def test_the_bootstrap_and_its_interval_are_sacrebleus():
    systems = [("a", noisy(0.2, 0)), ("b", noisy(0.22, 1))]
    metric = BLEU(tokenize="none", force=True, references=[REFERENCES])
    _, theirs = PairedTest(systems, {"BLEU": metric}, None, "bs", 1_000)()[1]["BLEU"]
    a, b = (Metric("BLEU", REFERENCES).measure([lines]) for _, lines in systems)
    assert paired_bootstrap(a, b) == pytest.approx(theirs.p_value, abs=0.002)
    low, high = interval(b)
    assert low < b.score < high and (high - low) / 2 == pytest.approx(theirs.ci, abs=0.1)


@pytest.mark.usefixtures("all_trials")
def test_randomisation_agrees_with_all_swaps_enumerated_and_counts_ties():
    gains = np.array([[1, 1, 0, 1], [1, -1, 1, 1]])  # of two runs, by sentence

    def runs(totals):
        return ratio([], [])._replace(statistics=np.stack([totals, np.ones_like(totals)], -1))

    swaps = [abs(gains.sum(0) @ signs) >= gains.sum() for signs in product((1, -1), repeat=4)]
    assert approximate_randomisation(runs(0 * gains), runs(gains)) == pytest.approx(
        np.mean(swaps), abs=0.01
    )
    one_differs = runs(np.array([[1, 0, 0]])), runs(np.zeros((1, 3)))
    assert approximate_randomisation(*one_differs) == 1


def test_several_runs_against_several_baselines(evaluate):
    shares = {"weak": 0.4, "good": 0.1, "ours": 0.1}
    files = {
        f"{name}{run}": noisy(share, [run, ord(name[0])])
        for name, share in shares.items()
        for run in (1, 2, 3)
    }
    options = [word for name in shares for word in ("--system", name, *(name + n for n in "123"))]
    baselines = "--baseline=weak", "--baseline=good"
    *_, ours = json.loads(evaluate(*options, *baselines, "--json", **files).out)
    assert ours["runs"] == 3 and ours["bleu"] == pytest.approx(np.mean(ours["bleu_by_run"]))
    assert ours["p_value"] == ours["p_values"]["weak"] < 0.01 and ours["p_values"]["good"] > 0.05
    text = evaluate(*options[:10]).out
    assert "**" in text.splitlines()[3] and "randomisation" in text and "tok:none" in text
    assert evaluate(*options, "--hyp=weak1").is_refusal("equally many", "weak1 has 1")
    assert evaluate(*options, "--baseline=other").is_refusal("other", "weak, good, ours")
    assert evaluate("--system", "alone").is_refusal("--system NAME FILE")


def test_by_length_and_the_largest_differences(evaluate):
    worse = [*REFERENCES[:16], "x y z .", *REFERENCES[17:59], REFERENCES[59] + " x"]
    name, options = r"$\nonsense$", ["--source=ref", "--differences=5", "--plot=lengths.svg"]
    outcome = evaluate("--hyp=ref", "--system", name, "worse", *options, "--json", worse=worse)
    _, row = json.loads(outcome.out)
    assert [group for group, bleu in row["by_length"].items() if bleu < 99.999] == ["11-15", "21+"]
    assert [one["line"] for one in row["differences"]] == [17, 60]
    assert name in Path("lengths.svg").read_text(encoding="utf-8")
    assert "x y z ." in evaluate("--hyp=ref", "--hyp=worse", *options).out
    assert evaluate("--hyp=ref", "--plot=a.png").is_refusal("--source")
    assert evaluate("--hyp=ref", "--plot=a.txt", "--source=ref").is_refusal(".png")


def test_cells_stay_text():
    table = Table(["a|b"], [[r"<b>*x*</b> & 5% \input{y} $_"], ["[1] 007\x1b\n"]], ["<i>"])
    markdown, latex = render([table], "markdown"), render([table], "latex")
    assert r"\<b\>\*x\*\</b\> \& 5% \\input{y} \$\_" in markdown and r"a\|b" in markdown
    assert r"\& 5\% \textbackslash{}input\{y\} \$\_" in latex and "{}[1] 007" in latex
    assert r"[1] 007\x1b\n" in render([table]) and markdown.endswith(r"- \<i\>")


@pytest.mark.parametrize(
    ("ref", "hyp", "options", "warning"),
    [
        ("a b .", "a b .", [], None),
        ("A b.", "A b.", ["--tokenize=13a"], None),
        ("a b .", "a b.", ["--tokenize=none"], "hyp looks raw"),
        ("a b.", "a b .", ["--tokenize=13a"], "hyp looks tokenised"),
        ("A b .", "a b .", [], "ref has capitals and hyp has hardly any"),
        ("a b .", "a@@ a b .", [], "hyp seems to hold subwords"),
    ],
)
def test_it_warns_of_files_that_do_not_fit(evaluate, ref, hyp, options, warning):
    outcome = evaluate("--hyp=hyp", *options, ref=[ref], hyp=[hyp])
    assert outcome.status == 0 and (warning in outcome.err if warning else not outcome.err)


@pytest.mark.skipif(sys.platform == "win32", reason="its stand-in for java is a shell script")
def test_meteor_comes_from_the_jar_or_not_at_all(evaluate, tmp_path, monkeypatch):
    """The stand-in prints what the jar's source prints, with the version that the "jar" holds."""
    java = tmp_path / "java"
    java.write_text("""#!/bin/sh
read version < "$5"; echo "Meteor version: $version"
case "$*" in
  *"-l de -norm") echo "Final score:            0.561";;
  *"-l de -m exact stem -w 1.0 0.8") echo "Final score:            0.5";;
  *"-l de -norm -m exact stem -w 1.0 0.8") echo "Final score:            0.54";;
  *"-l de") echo "Final score:            0.525";;
  *) echo "Unknown language" >&2; exit 1;;
esac
""")
    java.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert "meteor" not in evaluate("--hyp=ref", "--json").out.lower()
    options = "--hyp=ref", "--meteor=jar"
    (row,) = json.loads(evaluate(*options, "--language=de", "--json", jar=["1.5"]).out)
    assert (row["meteor"], row["meteor_norm"]) == pytest.approx((52.5, 56.1))
    plain = evaluate(*options, "--language=de", "--no-paraphrases").out
    assert "50.00" in plain and "54.00" in plain and "without paraphrases" in plain
    assert evaluate(*options, "--language=cs", "--no-paraphrases").is_refusal("de and fr")
    assert evaluate("--hyp=ref", "--no-paraphrases").is_refusal("--meteor")
    assert evaluate(*options).is_refusal("--language")
    assert evaluate(*options, "--language=xx").is_refusal("Unknown language")
    assert evaluate(*options, "--language=de", jar=["1.4"]).is_refusal("METEOR 1.4")
    monkeypatch.setenv("PATH", "")
    assert evaluate(*options, "--language=de").is_refusal("needs Java")
