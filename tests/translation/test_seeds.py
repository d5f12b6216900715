"""Tests between systems count the luck of their seeds, and the number of tests in a table."""

import json

import numpy as np
import pytest

from mmt_experiments.published import summary_table
from mmt_models.engine.metrics import ratio
from mmt_models.tools.analysis import significance
from mmt_models.tools.analysis.significance import TESTS, compare, holm
from tests.translation.conftest import put
from tests.translation.test_evaluate import REFERENCES, noisy

pytestmark = pytest.mark.usefixtures("all_trials")


def runs(scores, sentences=2_000):
    """Each run has its score on every sentence, so that only the seeds differ."""
    totals = np.repeat(np.array(scores, float)[:, None], sentences, 1)
    return ratio(totals, np.ones_like(totals))


@pytest.mark.parametrize("test", TESTS)
def test_a_lead_within_the_spread_of_the_seeds_gets_welchs_p_value(test):
    """55.2 ± 6.3 against 45.5 ± 7.4 has t = 1.729 with 3.9 degrees of freedom: p = 0.161."""
    p_value = TESTS[test](runs([38.1, 45.5, 52.9]), runs([48.9, 55.2, 61.5]))
    assert p_value == pytest.approx(0.161, abs=0.025)
    assert TESTS[test](runs([45.0, 45.5, 46.0]), runs([54.7, 55.2, 55.7])) < 0.01


def test_a_single_run_is_taken_to_vary_as_the_others_do():
    """t = 4 / (2 sqrt(1 + 1/3)) with 2 degrees of freedom: p = 0.225."""
    assert TESTS["bootstrap"](runs([10]), runs([12, 14, 16])) == pytest.approx(0.225, abs=0.03)


def test_the_same_runs_under_two_conditions_share_their_luck():
    wrong, right = runs([38, 45, 52]), runs([42.9, 50, 57.1])
    lead = compare(wrong, right, same_runs=True)
    assert lead["p_value"] < 0.01
    assert lead["interval"] == pytest.approx([4.75, 5.25], abs=0.05)  # 4.303 x 0.1 / sqrt(3)
    assert compare(wrong, right)["interval"][0] < 0 < 0.05 < compare(wrong, right)["p_value"]


def test_systems_that_differ_only_by_seed_seldom_get_a_star(monkeypatch):
    monkeypatch.setattr(significance, "SHUFFLES", 200)
    random = np.random.default_rng(0)

    def system():
        named = random.random((3, 400)) < random.normal(0.5, 0.07, (3, 1))
        return ratio(named, np.ones_like(named))

    assert np.mean([TESTS["randomisation"](system(), system()) < 0.05 for _ in range(200)]) <= 0.05


def test_holms_correction_worked_by_hand():
    found = holm({"a": 0.04, "b": 0.01, "c": 0.03, "d": 0.005, "e": 0.6})
    assert found == pytest.approx({"d": 0.025, "b": 0.04, "c": 0.09, "a": 0.09, "e": 0.6})
    assert holm({"a": 0.7, "b": 0.8}) == {"a": 1, "b": 1}


def test_evaluate_prints_corrected_values_and_counts_each_pair_once(project):
    for seed, (name, share) in enumerate({"ref": 0, "a": 0.3, "b": 0.25, "c": 0.1}.items()):
        put(name, noisy(share, seed) if share else REFERENCES)
    command = "evaluate --ref ref --hyp a --hyp b --hyp c --baseline a --baseline b"
    a, b, c = json.loads(project(command, "--json").out)
    assert a["p_values"]["b"] == b["p_values"]["a"] == b["p_holm"]["a"] > 1 / 1001
    assert c["p_values"] == {"a": 1 / 1001, "b": 1 / 1001}
    assert c["p_holm"] == pytest.approx({"a": 3 / 1001, "b": 3 / 1001})
    text = project(command).out
    assert text.count("0.0030**") == 2 and "Holm's correction for 3 tests" in text


def test_the_summary_corrects_over_all_its_rows_and_test_sets():
    figures = [
        {"split": split, "hyp": name, "bleu": 1, "bleu_by_run": [1], "runs": 1, "p_values": p}
        for split, least in (("one", 0.004), ("two", 0.02))
        for name, p in {"a": {}, "b": {"a": least}, "c": {"a": 0.5}}.items()
    ]
    table = summary_table(figures, dict.fromkeys("abc", "a"), "Title")
    assert table.rows[1] == ["b", "1.00 *", "1.00", "a"] and "for 4 tests" in table.notes[1]
