"""The table that a paper would print: systems by test sets, over seeds."""

from collections.abc import Mapping, Sequence
from statistics import stdev
from typing import Any

from mmt_models.analysis.significance import holm, holm_note, stars
from mmt_models.analysis.tables import Bold, Table

METRICS = {"bleu": "BLEU", "meteor": "METEOR"}


def summary_table(
    figures: Sequence[Mapping[str, Any]], baselines: Mapping[str, str], title: str
) -> Table:
    """`figures` has an entry for each split and row, and `baselines` has each row's baseline."""
    headers, rows = ["system"], {label: [label] for label in baselines}
    tests = {
        _test_of(entry, baselines): entry["p_values"][baselines[entry["hyp"]]]
        for entry in figures
        if baselines[entry["hyp"]] in entry["p_values"]
    }
    corrected = holm(tests)
    for split in dict.fromkeys(entry["split"] for entry in figures):
        entries = [entry for entry in figures if entry["split"] == split]
        for key in (key for key in METRICS if key in entries[0]):
            headers.append(f"{split} {METRICS[key]}")
            best = max(round(entry[key], 2) for entry in entries)  # What prints alike is a tie.
            for entry in entries:
                label, runs, cell = entry["hyp"], entry[f"{key}_by_run"], f"{entry[key]:.2f}"
                cell += f" ± {stdev(runs):.2f}" if len(runs) > 1 else ""
                if key == "bleu" and (marks := stars(corrected.get(_test_of(entry, baselines), 1))):
                    cell += f" {marks}"
                rows[label].append(Bold(cell) if round(entry[key], 2) == best else cell)
    for label, baseline in baselines.items():
        rows[label].append("" if baseline == label else baseline)
    legend = "BLEU differs from that of the row's baseline at * p < 0.05, ** p < 0.01"
    notes = [title, legend + holm_note(len(tests))]
    if figures[0]["runs"] > 1:
        notes.append("After ±: the sample standard deviation over seeds, which the tests count")
    return Table([*headers, "baseline"], list(rows.values()), notes)


def _test_of(entry: Mapping[str, Any], baselines: Mapping[str, str]) -> tuple[str, ...]:
    return entry["split"], *sorted([entry["hyp"], baselines[entry["hyp"]]])
