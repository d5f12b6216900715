"""A table of systems: its cost and its scores. A paper's also has our departures from it."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import stdev
from typing import Any

from msgspec.structs import replace

from mmt_experiments.study import Study
from mmt_experiments.table import Row
from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import TRAIN, VALIDATION
from mmt_models.engine.devices import World, find_device
from mmt_models.engine.record import RUN
from mmt_models.engine.run import Run
from mmt_models.engine.settings import Layer, Recipe
from mmt_models.engine.systems import choose_settings, find_system
from mmt_models.engine.train import Job, make_trainer
from mmt_models.models.errors import log
from mmt_models.tools.analysis.evaluation import Evaluation
from mmt_models.tools.analysis.report import Bold, Table
from mmt_models.tools.analysis.significance import holm, holm_note, marked, stars
from mmt_models.tools.analysis.splits import as_scored, read_splits, scoring_note, translate_once
from mmt_models.tools.masking import TRANSFORMS
from mmt_models.tools.translator import load

TIMED_UPDATES = 3
COLUMNS = {"bleu": "BLEU", "meteor": "METEOR"}
Runs = dict[str, list[list[str]]]  # each row's translations, by seed


class PublishedStudy(Study):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.table.languages or not self.splits:
            # A corpus with none of the paper's test sets is scored on those that it has.
            found = [split for split in self.table.splits if split in self.corpus.sizes]
            if self.table.splits != (VALIDATION,) and set(found) <= {VALIDATION}:
                found += self.corpus.test_splits
            self.splits = tuple(found or [VALIDATION])

    def announcement(self) -> str:
        if self.meteor:
            self.meteor.score(["a"], ["a"], normalised=False)
        with _only_errors():
            updates, seconds = map(sum, zip(*map(self.cost, self.table.rows), strict=True))
        hours = f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:,.0f} minutes"
        lines = list(self.remarks())
        if self.table.languages:
            lines += ["Departures from the paper:", *(f"- {x}" for x in self.departures())]
        return (
            f"{self.table.title}: {len(self.table.rows) * len(self.seeds)} runs of the recipe "
            f"{self.recipe_name}, in {self.out}.\nCost: at most {updates:,} more updates, or about "
            f"{hours} on {find_device(self.device)} at the pace of {TIMED_UPDATES} updates of each "
            "system. Validation and translation come on top."
        ) + "".join(f"\n{line}" for line in lines)

    def remarks(self) -> Iterator[str]:
        """Whatever sets some rows apart."""
        groups: dict[str, list[str]] = {}
        for row in self.table.rows:
            if (recipe := self.recipe_of(row)) != self.recipe:
                groups.setdefault(f"With the recipe {recipe}", []).append(row.label)
            if (kinds := set(self.kinds_of(row) or ())) != set(find_system(row.model).reads):
                read = " and ".join(sorted(kinds))
                groups.setdefault(f"With {read} features", []).append(row.label)
        for row in self.left_out:
            wanted = " and ".join(row.features or find_system(row.model).reads)
            groups.setdefault(f"Left out for lack of {wanted} features", []).append(row.label)
        return (f"{remark}: {', '.join(labels)}." for remark, labels in groups.items())

    def cost(self, row: Row) -> tuple[int, float]:
        """The updates and seconds that the row's unfinished runs may take. It also checks them."""
        system, settings = find_system(row.model), self.settings_of(row)
        splits = {split: self.corpus.read(split) for split in self.splits}
        for split, text in splits.items() if system.translates_with_pictures else ():
            self.features.check_listed(split, text.pictures)
        folders = (self.folder_of(row.label, seed) for seed in self.seeds)
        runs = sum(not (RUN.is_at(one) and Run.open(one).is_finished) for one in folders)
        steps = settings["max_steps"]
        if settings.get("text_stage") and not row.parent:
            steps += system.recipe(self.recipe_of(row)).second_stage_steps(steps)
        if not (updates := runs * steps):
            return 0, 0
        recipe, unwritten = Recipe(self.recipe, (Layer(settings),)), self.out / ".timing"
        stores, allow_missing = self.features_of(row), self.features.allow_missing
        job = Job(self.corpus, system, recipe, unwritten, stores, {}, TRANSFORMS, allow_missing)
        trainer = make_trainer(job, World(find_device(self.device)))
        for split, text in splits.items():
            name = str(self.corpus.path(split, self.corpus.form.source))
            tokens = trainer.run.source_tokenizer.encode(text.source)
            Inputs(text, self.features, name).check_lengths(tokens)
        return updates, updates * trainer.seconds_per_update(TIMED_UPDATES)

    def departures(self) -> Iterator[str]:
        table, corpus, changed = self.table, self.corpus, {}
        for row in (row for row in table.rows if not row.recipe):
            system = find_system(row.model)
            theirs = choose_settings(system, system.recipe(table.recipe), row.settings)
            for key, value in self.settings_of(replace(row, parent=None)).items():
                if value != theirs.get(key, value):
                    changed[f"{key} {value} (not {theirs[key]})"] = True
        if changed:
            name = Path(table.recipe).name
            yield f"Settings other than the recipe {name}'s: {', '.join(changed)}."
        if len(self.seeds) != table.seeds:
            yield f"Runs of each system: {len(self.seeds)}, not {table.seeds}."
        languages, pairs = corpus.form.languages, corpus.sizes[TRAIN]
        if (languages, pairs) != (table.languages, table.training_pairs):
            yield (
                f"The corpus is {languages} with {pairs:,} training pairs, "
                f"not Multi30K's {table.languages} with {table.training_pairs:,}."
            )
        if corpus.form.is_raw:
            yield "The text is cased and not tokenised."
        if corpus.hidden:
            yield "Words of the source are hidden."
        if self.splits != table.splits:
            yield f"Scores are on {', '.join(self.splits)}, not on {', '.join(table.splits)}."
        for split in (TRAIN, *self.splits):
            covered = sum(name in self.features for name in corpus.read(split).pictures)
            if covered < corpus.sizes[split]:
                yield f"{split}: {covered:,} of {corpus.sizes[split]:,} sentences have a picture."
        for kind, spec in self.features.specs.items():
            keys = "backbone", "detector", "format", "generator"
            origin = ", ".join(str(spec.origin[key]) for key in keys if key in spec.origin)
            papers = f" The paper's are {table.features[kind]}." if kind in table.features else ""
            yield f"The {kind} features are {spec.items:,} x {spec.width:,}, from {origin}.{papers}"
        yield "Subwords come from SentencePiece's BPE, learnt for each language where not joint."
        yield "BLEU and its tests come from sacrebleu's statistics, not from MultEval."
        if not self.meteor:
            yield "There is no METEOR without --meteor."
        elif not self.meteor.paraphrases:
            yield "METEOR is without paraphrases, so it cannot be compared with the paper's."
        yield from table.departures

    def run(self) -> tuple[list[dict[str, Any]], list[Table]]:
        outputs: dict[str, Runs] = {split: {} for split in self.splits}
        for seed, row in product(self.seeds, self.table.rows):
            log.info(f"\n{row.label}, seed {seed}")
            translator = load(self.train_row(row, seed, self.corpus), device=self.device)
            corpus, splits = read_splits(translator, self.corpus.folder, self.splits)
            for name, inputs in splits.items():
                output = translate_once(translator, corpus, name, inputs)
                outputs[name].setdefault(row.label, []).append(output)
        figures, tables = [], []
        is_comparable = self.table.languages in ("", self.corpus.form.languages)
        for split in self.splits:
            evaluation = self.evaluate(split, outputs[split])
            for row, ours in zip(self.table.rows, evaluation.rows, strict=True):
                for key, published in (("bleu", row.bleu), ("meteor", row.meteor)):
                    pairs = zip(self.table.splits, published, strict=False)
                    by_split = {name: score for name, score in pairs if math.isfinite(score)}
                    ours[f"published_{key}"] = by_split.get(split) if is_comparable else None
                figures.append({"split": split, **ours})
            tables.append(self.beside_published(split, evaluation))
        baselines = {row.label: row.baseline or self.table.baselines[0] for row in self.table.rows}
        summary = summary_table(figures, baselines, self.title)
        notes = [*summary.notes, *([self.meteor.signature] if self.meteor else []), *self.remarks()]
        return figures, [summary._replace(notes=notes), *tables]

    def evaluate(self, split: str, outputs: Runs) -> Evaluation:
        """Every row is scored as the first row's recipe says, so that they can be compared."""
        systems, run = [], Run.open(self.folder_of(self.table.rows[0].label, 1))
        for label, by_seed in outputs.items():
            scored = [as_scored(run, self.corpus, split, output) for output in by_seed]
            systems.append((label, [output for output, _ in scored]))
        evaluation = Evaluation(systems, scored[0][1], raw=run.form.is_raw)
        own = [(row.label, row.baseline) for row in self.table.rows if row.baseline]
        evaluation.add_tests(self.table.baselines, "randomisation", own)
        evaluation.notes.insert(0, scoring_note(run))
        if self.meteor:
            evaluation.add_meteor(self.meteor)
        return evaluation

    def beside_published(self, split: str, evaluation: Evaluation) -> Table:
        own = (row.baseline for row in self.table.rows if row.baseline)
        baselines = dict.fromkeys([*self.table.baselines, *own])
        columns = {"bleu": "BLEU", "published_bleu": "published"}
        if self.meteor:
            columns |= {"meteor": "METEOR", "published_meteor": "published"}
        filled = {key for row in evaluation.rows for key in row if row[key] is not None}
        columns = {key: header for key, header in columns.items() if key in filled}
        digits, rows = {key: 1 if key.startswith("published") else 2 for key in columns}, []
        for row in evaluation.rows:
            scores = ["" if row[key] is None else f"{row[key]:.{digits[key]}f}" for key in columns]
            rows.append([row["hyp"], *scores, *(marked(row["p_holm"].get(b)) for b in baselines)])
        headers = [split, *columns.values(), *(f"p against {name}" for name in baselines)]
        return Table(headers, rows, [self.title, *evaluation.notes])


@contextmanager
def _only_errors() -> Iterator[None]:
    """The real runs will say all that the timed ones would."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def summary_table(
    figures: Sequence[Mapping[str, Any]], baselines: Mapping[str, str], title: str
) -> Table:
    """`figures` has an entry for each split and row, and `baselines` has each row's baseline."""
    headers, rows = ["system"], {label: [label] for label in baselines}

    def test_of(entry: Mapping[str, Any]) -> tuple[str, ...]:
        return entry["split"], *sorted([entry["hyp"], baselines[entry["hyp"]]])

    tested = (entry for entry in figures if baselines[entry["hyp"]] in entry["p_values"])
    tests = {test_of(entry): entry["p_values"][baselines[entry["hyp"]]] for entry in tested}
    corrected = holm(tests)
    for split in dict.fromkeys(entry["split"] for entry in figures):
        entries = [entry for entry in figures if entry["split"] == split]
        for key in (key for key in COLUMNS if key in entries[0]):
            headers.append(f"{split} {COLUMNS[key]}")
            best = max(round(entry[key], 2) for entry in entries)  # What prints alike is a tie.
            for entry in entries:
                label, runs, cell = entry["hyp"], entry[f"{key}_by_run"], f"{entry[key]:.2f}"
                cell += f" ± {stdev(runs):.2f}" if len(runs) > 1 else ""
                if key == "bleu" and (marks := stars(corrected.get(test_of(entry), 1))):
                    cell += f" {marks}"
                rows[label].append(Bold(cell) if round(entry[key], 2) == best else cell)
    for label, baseline in baselines.items():
        rows[label].append("" if baseline == label else baseline)
    legend = "BLEU differs from that of the row's baseline at * p < 0.05, ** p < 0.01"
    notes = [title, legend + holm_note(len(tests))]
    if figures[0]["runs"] > 1:
        notes.append("After ±: the sample standard deviation over seeds, which the tests count")
    return Table([*headers, "baseline"], list(rows.values()), notes)
