"""`mmt evaluate`: systems of one or more runs, compared on one test set."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mmt_models.analysis.meteor import Meteor
from mmt_models.analysis.metrics import Metric
from mmt_models.analysis.significance import RESAMPLES, SHUFFLES, TESTS, interval, marks
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.common.files import align, read_lines

log = logging.getLogger(__name__)

METRICS = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER"}
METEORS = {"meteor": "METEOR", "meteor_norm": "METEOR -norm"}
LENGTHS = {"1-10": (0, 10), "11-15": (11, 15), "16-20": (16, 20), "21+": (21, np.inf)}
Runs = Sequence[Sequence[str]]  # each run's lines
Row = dict[str, Any]  # a system's figures, as --json prints them


class Evaluation:
    def __init__(
        self,
        systems: Sequence[tuple[str, Runs]],
        *references: Sequence[str],
        tokenize: str | None = None,
    ) -> None:
        self.systems, self.references = systems, references
        self.names = [name for name, _ in systems]
        texts = *references, *(run for _, runs in systems for run in runs)
        self.lowercase = all(line == line.lower() for lines in texts for line in lines)
        metric = Metric("BLEU", *references, tokenize=tokenize, lowercase=self.lowercase)
        self.bleu = [metric.measure(runs) for _, runs in systems]
        self.notes = [metric.signature]
        for name, measured in zip(self.names, self.bleu, strict=True):
            if not measured.statistics[..., -1].any(1).all():  # each line's number of 4-grams
                self.notes.append(f"BLEU is 0 for an output of {name}: no line has four words.")
        self.rows: list[Row] = [
            {"hyp": name, "runs": len(runs), "p_value": None, "p_values": {}}
            for name, runs in systems
        ]
        for row, measured in zip(self.rows, self.bleu, strict=True):
            row |= {"bleu": measured.score, "bleu_by_run": measured.by_run.tolist()}
            row["intervals"] = {"bleu": interval(measured)}

    def add_chrf_and_ter(self) -> None:
        for key in ("chrf", "ter"):
            metric = Metric(METRICS[key], *self.references, lowercase=self.lowercase)
            self.notes.append(metric.signature)
            for row, (_, runs) in zip(self.rows, self.systems, strict=True):
                measured = metric.measure(runs)
                row[key], row["intervals"][key] = measured.score, interval(measured)

    def add_meteor(self, meteor: Meteor) -> None:
        self.notes.append(meteor.signature)
        for row, (_, runs) in zip(self.rows, self.systems, strict=True):
            for key, normalised in zip(METEORS, (False, True), strict=True):
                if meteor.can_normalise or not normalised:
                    scores = (
                        meteor.score(r, *self.references, normalised=normalised) for r in runs
                    )
                    row[key] = fmean(scores)

    def add_tests(self, baselines: Sequence[str] = (), test: str | None = None) -> None:
        """Of each system's BLEU against each baseline's; by default against the first system."""
        if unknown := [name for name in baselines if name not in self.names]:
            raise UserError(
                f"There is no system {unknown[0]}. The systems: {', '.join(self.names)}."
            )
        counts = {len(runs) for _, runs in self.systems}
        test = test or ("bootstrap" if counts == {1} else "randomisation")
        if test == "randomisation" and len(counts) > 1:
            sizes = ", ".join(f"{name} has {len(runs)}" for name, runs in self.systems)
            raise UserError(f"The test pairs runs up, so give each system equally many: {sizes}.")
        places = [self.names.index(name) for name in baselines] or [0]
        for i, row in enumerate(self.rows):
            for place in places:
                if place != i:
                    row["p_values"][self.names[place]] = TESTS[test](self.bleu[place], self.bleu[i])
            row["p_value"] = row["p_values"].get(self.names[places[0]])
        if len(self.rows) > 1:
            trials = RESAMPLES if test == "bootstrap" else SHUFFLES
            self.notes.append(
                f"p: paired {test} test of BLEU, {trials:,} trials; * < 0.05, ** < 0.01"
            )

    def scores_table(self, title: str = "system") -> Table:
        first = self.rows[0]
        columns: dict[str, Callable[[Row], str]] = {title: lambda row: row["hyp"]}
        if any(row["runs"] > 1 for row in self.rows):
            columns["runs"] = lambda row: str(row["runs"])
            columns["BLEU by run"] = lambda row: " ".join(f"{x:.2f}" for x in row["bleu_by_run"])
        for key, title in (METRICS | METEORS).items():
            if key in first:
                columns[title] = _score_cell(key)
        for name in dict.fromkeys(name for row in self.rows for name in row["p_values"]):
            columns[f"p against {name}"] = _p_cell(name)
        rows = [[cell(row) for cell in columns.values()] for row in self.rows]
        return Table(list(columns), rows, ["In brackets: 95% bootstrap intervals", *self.notes])

    def by_length(self, source: Sequence[str]) -> Table:
        """Also adds `by_length` to each row."""
        lengths = np.array([len(line.split()) for line in source])
        groups = {
            name: (lengths >= low) & (lengths <= high) for name, (low, high) in LENGTHS.items()
        }
        groups = {name: chosen for name, chosen in groups.items() if chosen.any()}
        for row, measured in zip(self.rows, self.bleu, strict=True):
            row["by_length"] = {
                name: measured.only(chosen).score for name, chosen in groups.items()
            }
        rows = [
            [name, str(chosen.sum()), *(f"{row['by_length'][name]:.2f}" for row in self.rows)]
            for name, chosen in groups.items()
        ]
        return Table(["source words", "sentences", *self.names], rows, ["BLEU by length"])

    def differences(self, count: int, source: Sequence[str] | None) -> Table:
        """Where the first two systems' chrF differs most. Also adds them to the second's row."""
        if len(self.systems) < 2:
            raise UserError("--differences compares the first two systems. Give a second one.")
        (first, (theirs, *_)), (second, (ours, *_)) = self.systems[:2]
        chrf = Metric("chrF", *self.references).measure([theirs, ours])
        before, after = chrf.scores(chrf.statistics).tolist()
        gains = {n: after[n] - before[n] for n in range(len(ours)) if theirs[n] != ours[n]}
        rows, self.rows[1]["differences"] = [], []
        for line in sorted(gains, key=lambda line: -abs(gains[line]))[:count]:
            self.rows[1]["differences"].append({"line": line + 1, "chrf": gains[line]})
            texts = [
                *(("reference", lines) for lines in self.references),
                (first, theirs),
                (second, ours),
            ]
            for i, (name, lines) in enumerate([("source", source), *texts] if source else texts):
                head = ["", ""] if i else [str(line + 1), f"{gains[line]:+.1f}"]
                rows.append([*head, name, lines[line]])
        return Table(["line", "chrF", "", "sentence"], rows, [f"chrF: {second} minus {first}"])


def _score_cell(key: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        bounds = row["intervals"].get(key)
        return f"{row[key]:.2f}" + (f" ({bounds[0]:.1f} to {bounds[1]:.1f})" if bounds else "")

    return cell


def _p_cell(baseline: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        p_value = row["p_values"].get(baseline)
        return "" if p_value is None else f"{p_value:.4f}{marks(p_value)}"

    return cell


def read_files(references: Sequence[Path], others: Sequence[Path]) -> dict[Path, list[str]]:
    files = {path: read_lines(path) for path in (*references, *others)}
    for reference in references:
        if not any(files[reference]):
            raise UserError(f"{reference} holds no sentences.")
    return dict(zip(files, align({str(p): lines for p, lines in files.items()}), strict=True))


def warn_of_misfits(
    reference: Path, files: Mapping[Path, Sequence[str]], tokenize: str | None
) -> None:
    """Says where a file's tokenisation or case does not fit the way that it is scored."""

    def count(path: Path, pattern: str) -> int:
        return sum(bool(re.search(pattern, line)) for line in files[path])

    def is_cased(path: Path) -> bool:
        return sum(line != line.lower() for line in files[path]) > len(files[path]) / 4

    for path in files:
        split, joined = count(path, r" [.!?]$"), count(path, r"\w[.!?]$")
        if tokenize in (None, "none") and joined > split:
            log.warning(
                f"{path} does not look tokenised, but is scored as if it were. See --tokenize."
            )
        if tokenize not in (None, "none") and split > joined:
            log.warning(f"{path} looks tokenised, but is scored as raw text. See --tokenize.")
        if is_cased(path) != is_cased(reference):
            cased, other = (path, reference) if is_cased(path) else (reference, path)
            log.warning(f"{cased} has capitals and {other} has hardly any, but case counts.")
        if count(path, "@@ ") > len(files[path]) / 100:
            log.warning(f"{path} seems to hold subwords, marked with @@. Join them first.")
