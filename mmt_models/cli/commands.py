"""What each command calls and prints. It imports its code only when it runs."""

import json
import logging
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmt_models.common.errors import UserError

if TYPE_CHECKING:
    from mmt_models.analysis.tables import Table
    from mmt_models.engine.translator import Pipeline
    from mmt_models.splits import Exam

log = logging.getLogger(__name__)

OPTIONS_OF_KIND = {
    "grid": ("backbone", "size"),
    "pooled": ("backbone", "size"),
    "regions": ("detector", "detector_size"),
    "crops": ("backbone", "size", "detector", "detector_size", "regions"),
}


def _names_backends(command: Callable[[Namespace], None]) -> Callable[[Namespace], None]:
    @wraps(command)
    def run(args: Namespace) -> None:
        from mmt_models.engine.backends import logging_backends

        with logging_backends():
            command(args)

    return run


def demo(args: Namespace) -> None:
    from mmt_models.demo.show import run_demo

    run_demo(args.out, args.device)


def prepare(args: Namespace) -> None:
    from mmt_models.data.corpus import CORPUS, tokenize_splits, write_corpus
    from mmt_models.preprocess.hiding import find_words, hide_words

    CORPUS.check_usable(args.out)
    words = None if args.hide is None else find_words(args.hide, args.source)
    splits = tokenize_splits(args.data, args.source, args.target)
    hidden = None if words is None else hide_words(splits, args.source, args.target, words)
    write_corpus(args.out, args.source, args.target, splits, hidden)


def features(args: Namespace) -> None:
    from mmt_models.engine.run import find_device
    from mmt_models.features.extract import extract_features
    from mmt_models.features.extractors import Method

    given = {key: getattr(args, key) for key in OPTIONS_OF_KIND["crops"] if getattr(args, key)}
    for key in given:
        if key not in OPTIONS_OF_KIND[args.kind] or (args.regions and "detector" in key):
            other = "--regions" if key in OPTIONS_OF_KIND[args.kind] else f"--kind {args.kind}"
            raise UserError(f"--{key.replace('_', '-')} plays no part with {other}. Leave it out.")
    regions = given.pop("regions", None)
    method = Method(args.kind, **given)
    extract_features(args.images, args.out, method, find_device(args.device), regions)


def import_(args: Namespace) -> None:
    from mmt_models.features.importers import Source, import_features

    source = Source(**{key.name: getattr(args, key.name) for key in fields(Source)})
    import_features(source, args.format, args.image_list, args.out)


def train(args: Namespace) -> None:
    from mmt_models.engine.setup import train

    train(
        args.corpus,
        args.model,
        args.recipe,
        args.out,
        args.features,
        _settings(args),
        allow_missing_pictures=args.allow_missing_pictures,
        device=args.device,
        start_from=args.start_from,
    )


@_names_backends
def test(args: Namespace) -> None:
    from mmt_models.analysis.evaluation import Evaluation
    from mmt_models.splits import as_scored

    exam, rows, tables = _exam(args), [], []
    for split in exam.texts:
        output = exam.translate(split)
        try:
            exam.keep(split, output)
        except UserError as error:
            log.warning(f"The translation of {split} is scored, but not kept. {error}")
        output, references = as_scored(exam.run, exam.corpus, split, output)
        evaluation = Evaluation([(split, [output])], references)
        evaluation.add_chrf_and_ter()
        rows += evaluation.rows
        tables.append(evaluation.scores_table("split"))
    notes = [
        f"Lower-cased and {exam.run.record.settings['scoring']}",
        *dict.fromkeys(n for table in tables for n in table.notes),
    ]
    _print(args, rows, [tables[0]._replace(rows=[t.rows[0] for t in tables], notes=notes)])


@_names_backends
def translate(args: Namespace) -> None:
    from mmt_models.cli.lines import input_lines
    from mmt_models.decoding import Candidate
    from mmt_models.engine.translator import PORTION

    portion = 1 if not args.input and sys.stdin.isatty() else PORTION
    options = args.n_best or 1, args.tokenized, args.allow_missing_pictures, portion
    pipeline = _pipeline(args)
    with input_lines(args, pipeline.run) as lines:
        for number, found in enumerate(pipeline.translate(lines, *options), 1):
            for text, score in found or [Candidate("", 0)]:
                print(f"{number}\t{score:.4f}\t{text}" if args.n_best else text, flush=True)


@_names_backends
def score(args: Namespace) -> None:
    from mmt_models.cli.lines import input_lines

    total, count, options = 0.0, 0, (args.tokenized, args.allow_missing_pictures)
    pipeline = _pipeline(args)
    with input_lines(args, pipeline.run, args.hyp) as lines:
        for log_p, tokens in pipeline.score(lines, *options):
            print(f"{log_p:.4f}\t{tokens}\t{_perplexity(log_p, tokens):.4f}")
            total, count = total + log_p, count + tokens
    summary = f"log-probability {total:.4f}, {count:,} tokens"
    print(f"In all: {summary}, perplexity {_perplexity(total, count):.4f}", file=sys.stderr)


def evaluate(args: Namespace) -> None:
    from mmt_models.analysis.evaluation import Evaluation, read_files, warn_of_misfits
    from mmt_models.analysis.meteor import Meteor
    from mmt_models.analysis.plots import check_plot_path, plot_by_length
    from mmt_models.common.writing import check_output

    given = [[system, system] if isinstance(system, str) else system for system in args.systems]
    if not given or any(len(system) < 2 for system in given):
        raise UserError("Name each system's output: --hyp FILE, or --system NAME FILE...")
    files_of: dict[str, list[str]] = {}
    for name, *files in given:
        if files_of.setdefault(name, files) != files:
            raise UserError(f"Two systems are called {name}. List its runs after one --system.")
    outputs = [Path(file) for _, *files in given for file in files]
    if args.meteor and not args.language:
        raise UserError("METEOR needs the target language. Name it with --language.")
    if args.plot:
        check_plot_path(args.plot)
        check_output(args.plot, [*args.ref, *outputs, args.source])
        if not args.source:
            raise UserError("--plot draws scores by the source's length. Give --source.")
    lines = read_files(args.ref, [*outputs, *filter(None, [args.source])])
    warn_of_misfits(
        args.ref[0], {path: lines[path] for path in (*args.ref, *outputs)}, args.tokenize
    )
    systems = [(name, [lines[Path(file)] for file in files]) for name, *files in given]
    evaluation = Evaluation(systems, *(lines[path] for path in args.ref), tokenize=args.tokenize)
    evaluation.add_tests(args.baseline, args.test)
    evaluation.add_chrf_and_ter()
    if args.meteor:
        evaluation.add_meteor(Meteor(args.meteor, args.language))
    tables, source = [evaluation.scores_table()], lines.get(args.source)
    if source:
        tables.append(evaluation.by_length(source))
    if args.differences:
        tables.append(evaluation.differences(args.differences, source))
    if args.plot:
        plot_by_length({row["hyp"]: row["by_length"] for row in evaluation.rows}, args.plot)
    _print(args, evaluation.rows, tables)


@_names_backends
def probe(args: Namespace) -> None:
    from mmt_models.analysis.probe import probe, probe_tables

    exam = _exam(args)
    reports = [probe(exam, split) for split in exam.texts]
    _print(args, reports, [table for report in reports for table in probe_tables(report)])


@_names_backends
def show(args: Namespace) -> None:
    from mmt_models.analysis.page import check_page_path, write_page
    from mmt_models.analysis.traces import trace_lines, trace_split
    from mmt_models.cli.lines import input_lines
    from mmt_models.common.writing import check_output

    check_page_path(args.out)
    check_output(args.out, [args.input, args.image_list, args.image, args.images, *args.plugin])
    if args.corpus and not args.split:
        raise UserError("--corpus plays no part without --split. Name one.")
    if args.split and (args.input or args.image_list or args.image):
        raise UserError("--split brings its own sentences and pictures. Give it, or give --input.")
    if args.split:
        exam = _exam(args, [args.split])
        run, traces = exam.run, trace_split(exam, args.split, args.images, args.count)
    else:
        pipeline, allow_missing = _pipeline(args), args.allow_missing_pictures
        with input_lines(args, pipeline.run) as lines:
            traces = trace_lines(pipeline, lines, args.images, args.count, allow_missing)
        run = pipeline.run
    write_page(args.out, run, traces)


def reproduce(args: Namespace) -> None:
    from mmt_models.experiments import colours
    from mmt_models.experiments import tables as published
    from mmt_models.experiments.study import Study

    if args.table not in (tables := [*published.TABLES, *colours.TABLES]):
        raise UserError(f"There is no table {args.table}. The tables: {', '.join(tables)}.")
    if args.meteor and args.table in colours.TABLES:
        raise UserError(f"--meteor plays no part in the table {args.table}. Leave it out.")
    given = args.table, args.corpus, args.out, args.features, args.recipe, args.seeds
    options = _settings(args), args.allow_missing_pictures, args.device
    study = (
        colours.ColourStudy(*given, *options)
        if args.table in colours.TABLES
        else Study(*given, *options, args.meteor)
    )
    print(study.announcement(), file=sys.stdout if args.dry_run else sys.stderr, flush=True)
    if not args.dry_run:
        study.run()
        _print(args, *study.results())


def _settings(args: Namespace) -> dict[str, str]:
    keys = [key for key, _ in args.set]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"--set gives {repeated[0]} twice. Give it once.")
    return dict(args.set)


def _perplexity(log_p: float, tokens: int) -> float:
    loss = -log_p / max(tokens, 1)
    return math.exp(loss) if loss < math.log(sys.float_info.max) else math.inf


def _exam(args: Namespace, splits: Sequence[str] = ()) -> "Exam":
    from mmt_models.splits import Exam

    stores, allow_missing = args.features, args.allow_missing_pictures
    return Exam(args.run, splits or args.split, args.corpus, stores, allow_missing, args.device)


def _pipeline(args: Namespace) -> "Pipeline":
    from mmt_models.engine.run import Run, find_device
    from mmt_models.engine.translator import Pipeline

    return Pipeline(Run.open(args.run), args.features, find_device(args.device))


def _print(args: Namespace, figures: Any, tables: Sequence["Table"]) -> None:
    from mmt_models.analysis.tables import render

    if args.format == "json":
        print(json.dumps(figures, indent=1, ensure_ascii=False))
        print(*dict.fromkeys(n for table in tables for n in table.notes), sep="\n", file=sys.stderr)
    else:
        print(render(tables, args.format))
