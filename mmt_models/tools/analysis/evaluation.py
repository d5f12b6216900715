"""`mmt evaluate`: systems of one or more runs, compared on one test set."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import regex
from sacrebleu.metrics import BLEU

from mmt_models.engine.files import align, clean_line, line_counts_differ, read_lines
from mmt_models.engine.metrics import NORMALISED, Meteor, Metric, bleu_tokenizer
from mmt_models.engine.text import ESCAPE, unescape
from mmt_models.models.errors import UserError, log
from mmt_models.tools.analysis import significance
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.analysis.significance import TESTS, holm, holm_note, interval, marked

METRICS = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER"}
METEORS = {"meteor": "METEOR", "meteor_norm": "METEOR -norm"}
LENGTHS = {"1-10": (0, 10), "11-15": (11, 15), "16-20": (16, 20), "21+": (21, np.inf)}
Lines = Sequence[str]
Runs = Sequence[Lines]
Row = dict[str, Any]  # a system's figures, as --json prints them
AS_WRITTEN, TOKENISED, MIXED = "raw", "tokenised", "partly raw and partly tokenised"
# Raw French has a space before its high marks too.
MARK_APART = regex.compile(r"(?V1) [\p{Term}--[!?:;]](?: |$)")
MARK_JOINED = regex.compile(r"[\p{L}\p{M}\d]\p{Term}(?: |$)")
CLEAR_MAJORITY = 3  # times as many lines; an abbreviation keeps its dot in either form
Texts = Mapping[str, Sequence[str]]  # by name


class Evaluation:
    def __init__(
        self,
        systems: Sequence[tuple[str, Runs]],
        *references: Lines,
        tokenize: str | None = None,
        raw: bool = False,
    ) -> None:
        self.systems, self.references = systems, references
        self.names = [name for name, _ in systems]
        texts = *references, *(run for _, runs in systems for run in runs)
        lowercase = not raw and all(line == line.lower() for lines in texts for line in lines)
        self.metric = partial(Metric, lowercase=lowercase, raw=raw)
        metric = self.metric("BLEU", *references, tokenize=tokenize)
        self.bleu = [metric.measure(runs) for _, runs in systems]
        self.notes = [metric.signature]
        for name, measured in zip(self.names, self.bleu, strict=True):
            if not measured.statistics[..., -1].any(1).all():  # each line's number of 4-grams
                self.notes.append(f"BLEU is 0 for an output of {name}: no line has four words.")
        self.rows: list[Row] = [{"hyp": name, "runs": len(runs)} for name, runs in systems]
        for row, measured in zip(self.rows, self.bleu, strict=True):
            row |= {"p_value": None, "p_values": {}, "p_holm": {}}
            row |= {"bleu": measured.score, "bleu_by_run": measured.by_run.tolist()}
            row["intervals"] = {"bleu": interval(measured)}
            row["signatures"] = {"bleu": metric.signature}

    def add_chrf_and_ter(self) -> None:
        for key in ("chrf", "ter"):
            metric = self.metric(METRICS[key], *self.references)
            self.notes.append(metric.signature)
            for row, (_, runs) in zip(self.rows, self.systems, strict=True):
                measured = metric.measure(runs)
                row[key], row["intervals"][key] = measured.score, interval(measured)
                row["signatures"][key] = metric.signature

    def add_meteor(self, meteor: Meteor) -> None:
        self.notes.append(meteor.signature)
        for row, (_, runs) in zip(self.rows, self.systems, strict=True):
            for key, normalised in zip(METEORS, (False, True), strict=True):
                if meteor.language.lower() in NORMALISED or not normalised:
                    score = partial(meteor.score, normalised=normalised)
                    by_run = [score(run, *self.references) for run in runs]
                    row[key], row[f"{key}_by_run"] = fmean(by_run), by_run

    def add_tests(
        self,
        baselines: Sequence[str] = (),
        test: str | None = None,
        more: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Of each system's BLEU against each baseline's; by default against the first system.

        `more` has further pairs of a system and a baseline.
        """
        if unknown := [name for name in baselines if name not in self.names]:
            raise UserError(f"There is no system {unknown[0]} among {', '.join(self.names)}.")
        counts = {len(runs) for _, runs in self.systems}
        test = test or ("bootstrap" if counts == {1} else "randomisation")
        if test == "randomisation" and len(counts) > 1:
            sizes = ", ".join(f"{name} has {len(runs)}" for name, runs in self.systems)
            raise UserError(f"The test pairs runs up, so give each system equally many: {sizes}.")
        places = [self.names.index(name) for name in baselines] or [0]
        pairs = [(i, place) for i in range(len(self.rows)) for place in places]
        pairs += [(self.names.index(name), self.names.index(other)) for name, other in more]
        pairs = [(i, place) for i, place in pairs if i != place]
        # Two baselines that meet make one test, though it stands in both rows.
        distinct = {frozenset(pair): pair for pair in pairs}
        found = {k: TESTS[test](self.bleu[j], self.bleu[i]) for k, (i, j) in distinct.items()}
        for key, p_values in (("p_values", found), ("p_holm", holm(found))):
            for i, place in pairs:
                self.rows[i][key][self.names[place]] = p_values[frozenset((i, place))]
        for row in self.rows:
            row["p_value"] = row["p_values"].get(self.names[places[0]])
        if found:
            trials = significance.RESAMPLES if test == "bootstrap" else significance.SHUFFLES
            over = "sentences" if counts == {1} else "sentences and seeds"
            self.notes.append(
                f"p: paired {test} test of BLEU over {over}, {trials:,} trials"
                f"{holm_note(len(found))}; * < 0.05, ** < 0.01"
            )

    def by_length(self, source: Sequence[str]) -> Table:
        """Also adds `by_length` to each row."""
        lengths = np.array([len(line.split()) for line in source])
        groups = {k: (lengths >= low) & (lengths <= high) for k, (low, high) in LENGTHS.items()}
        groups = {name: chosen for name, chosen in groups.items() if chosen.any()}
        for row, measured in zip(self.rows, self.bleu, strict=True):
            row["by_length"] = {k: measured.only(chosen).score for k, chosen in groups.items()}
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
            texts = [*(("reference", x) for x in self.references), (first, theirs), (second, ours)]
            for i, (name, lines) in enumerate([("source", source), *texts] if source else texts):
                head = ["", ""] if i else [str(line + 1), f"{gains[line]:+.1f}"]
                rows.append([*head, name, lines[line]])
        return Table(["line", "chrF", "", "sentence"], rows, [f"chrF: {second} minus {first}"])


def scores_table(figures: Sequence[Row], notes: Sequence[str], title: str = "system") -> Table:
    baselines = dict.fromkeys(name for row in figures for name in row["p_values"])
    has_runs, rows = any(row["runs"] > 1 for row in figures), []
    for row in figures:
        cells = {title: row["hyp"]}
        if has_runs:
            cells["runs"] = str(row["runs"])
            cells["BLEU by run"] = " ".join(f"{x:.2f}" for x in row["bleu_by_run"])
        cells |= {name: f"{row[k]:.2f}" for k, name in (METRICS | METEORS).items() if k in row}
        for key, (low, high) in row["intervals"].items():
            cells[METRICS[key]] += f" ({low:.1f} to {high:.1f})"
        cells |= {f"p against {name}": marked(row["p_holm"].get(name)) for name in baselines}
        rows.append(list(cells.values()))
    legend = "In brackets: 95% bootstrap intervals, over sentences"
    return Table(list(cells), rows, [legend, *notes])


def evaluate(
    systems: Mapping[str, Sequence[str] | Runs],
    *references: Sequence[str],
    baselines: Sequence[str] = (),
    test: str | None = None,
    tokenize: str | None = None,
) -> dict[str, Row]:
    """Each system's scores, as `mmt evaluate --json` gives them, by its name.

    A system is a list of translations, or a list of such lists, one for each of its runs.
    """
    if not (systems and references and all(systems.values()) and all(map(any, references))):
        raise UserError("evaluate needs a system's translations and a list of references.")
    if any(isinstance(lines, str) for lines in (*references, *systems.values())):
        raise TypeError("translations and references must be lists of sentences, got a string")
    if test not in (None, *TESTS):
        raise UserError(f"test must be one of {', '.join(TESTS)}, not {test!r}.")
    runs: dict[str, Any] = {k: [x] if isinstance(x[0], str) else x for k, x in systems.items()}
    runs = {name: [[*map(clean_line, run)] for run in runs[name]] for name in runs}
    wanted = {f"reference {n}": [*map(clean_line, x)] for n, x in enumerate(references, 1)}
    outputs = {f"run {n} of {k}": x for k in runs for n, x in enumerate(runs[k], 1)}
    counts = {name: len(lines) for name, lines in (wanted | outputs).items()}
    if len(set(counts.values())) > 1:
        raise line_counts_differ(counts)
    raw = is_raw(wanted, outputs, tokenize)
    evaluation = Evaluation(list(runs.items()), *wanted.values(), tokenize=tokenize, raw=raw)
    evaluation.add_tests(baselines, test)
    evaluation.add_chrf_and_ter()
    return {row["hyp"]: row for row in evaluation.rows}


def read_files(references: Sequence[Path], others: Sequence[Path]) -> dict[Path, list[str]]:
    files = {path: read_lines(path) for path in (*references, *others)}
    for reference in references:
        if not any(files[reference]):
            raise UserError(f"{reference} holds no sentences.")
    return dict(zip(files, align({str(p): lines for p, lines in files.items()}), strict=True))


def form_of(lines: Sequence[str]) -> str | None:
    """None if no line has punctuation that tells."""
    apart = joined = 0
    for line in lines:
        if MARK_APART.search(line):
            apart += 1
        elif MARK_JOINED.search(unescape(line)):
            joined += 1
        elif ESCAPE.search(line):
            apart += 1
    if not (apart or joined):
        return None
    if max(apart, joined) < CLEAR_MAJORITY * min(apart, joined):
        return MIXED
    return TOKENISED if apart > joined else AS_WRITTEN


def is_raw(references: Texts, outputs: Texts, tokenize: str | None) -> bool:
    """BLEU is off if one form is taken for the other, so an unclear form needs `tokenize`."""
    texts, (first, lines) = {**references, **outputs}, next(iter(references.items()))
    forms = {name: form for name in texts if (form := form_of(texts[name]))}
    _warn_of_misfits(texts, first)
    if tokenize:
        scored_as = TOKENISED if tokenize == "none" else AS_WRITTEN
        for name in (name for name, form in forms.items() if form != scored_as):
            log.warning(f"{name} looks {forms[name]}, but --tokenize scores it as {scored_as}.")
        return scored_as == AS_WRITTEN and forms.get(first) != TOKENISED
    if bleu_tokenizer(lines) != "none":  # Such a script is split alike in either form.
        return forms.get(first) == AS_WRITTEN
    if MIXED in forms.values() or len(set(forms.values())) > 1:
        raise _unclear(", and ".join(f"{name} looks {form}" for name, form in forms.items()))
    if forms:
        return AS_WRITTEN in forms.values()
    split = BLEU().tokenizer
    if any(split(line) != line for text in texts.values() for line in text):
        raise _unclear("no full stop or comma shows whether the text is raw or tokenised")
    return False


def _unclear(cause: str) -> UserError:
    return UserError(
        f"The form of the text is unclear: {cause}. Give all in one form, or name it: --tokenize "
        "13a for raw text, and --tokenize none for tokenised text."
    )


def _warn_of_misfits(texts: Texts, reference: str) -> None:
    def is_cased(name: str) -> bool:
        return sum(line != line.lower() for line in texts[name]) > len(texts[name]) / 4

    for name, lines in texts.items():
        if is_cased(name) != is_cased(reference):
            cased, other = (name, reference) if is_cased(name) else (reference, name)
            log.warning(f"{cased} has capitals and {other} has hardly any, but case counts.")
        if sum("@@ " in line for line in lines) > len(lines) / 100:
            log.warning(f"{name} seems to hold subwords, marked with @@. Join them first.")
