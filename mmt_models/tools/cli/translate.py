"""The commands that run a trained model."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import mmt_models
from mmt_models.engine.files import check_output
from mmt_models.models.errors import UserError
from mmt_models.tools.cli import arguments as a

LINES = (
    a.path("--input", "raw sentences; by default standard input"),
    a.path("--image-list", "each line's picture, by name or as a path; a blank line for none"),
    a.path("--image", "one picture file for all lines"),
    a.path("--images", "a folder or zip file that holds the listed pictures"),
)


@contextmanager
def loaded(args: Namespace, with_stores: bool = True) -> Iterator["mmt_models.Translator"]:
    from mmt_models.engine.runtime import logging_backends

    names = "device", "beam", "length_penalty", "guidance", "backend", "allow_missing_pictures"
    with logging_backends():
        yield mmt_models.load(
            args.run, args.features if with_stores else (), **a.keywords(args, *names)
        )


@a.command(
    *(*a.RUNS, *a.SPLITS, *a.SEARCH, *a.FORMAT),
    a.path("--out", "the folder for the translations; by default RUN/translations"),
)
def test(args: Namespace) -> None:
    """translate a corpus's test sets and score them"""
    from mmt_models.tools.analysis.splits import score_splits

    with loaded(args) as translator:
        a.print_results(args, *score_splits(translator, args.corpus, args.split, args.out))


@a.command(
    *(*a.RUNS, *LINES, *a.SEARCH),
    a.flag("--tokenized", "leave the output tokenised"),
    a.option(
        "--n-best", "print each line's N best: number, score, text", type=a.count, metavar="N"
    ),
)
def translate(args: Namespace) -> None:
    """translate raw sentences, one line out for each line in"""
    from mmt_models.engine.prediction import Candidate
    from mmt_models.tools.cli.lines import input_lines
    from mmt_models.tools.translator import BUFFER_SIZE

    size = 1 if not args.input and sys.stdin.isatty() else BUFFER_SIZE
    with loaded(args) as translator, input_lines(args, translator.allow_missing) as lines:
        results = translator.search_lines(lines, args.n_best or 1, args.tokenized, buffer_size=size)
        for number, found in enumerate(results, 1):
            for text, score in found or [Candidate("", 0)]:
                print(f"{number}\t{score:.4f}\t{text}" if args.n_best else text, flush=True)


@a.command(
    *(*a.RUNS, *LINES),
    a.required_path("--hyp", "a translation of each line"),
    a.flag("--tokenized", "they are tokenised already"),
)
def score(args: Namespace) -> None:
    """give the log-probability and perplexity of translations"""
    from mmt_models.tools.cli.lines import input_lines

    total, count = 0.0, 0
    with loaded(args) as translator, input_lines(args, translator.allow_missing, args.hyp) as lines:
        for log_p, tokens in translator.score_lines(lines, args.tokenized):
            print(f"{log_p:.4f}\t{tokens}\t{_perplexity(log_p, tokens):.4f}")
            total, count = total + log_p, count + tokens
        summary = f"log-probability {total:.4f}, {count:,} tokens"
        print(f"In all: {summary}, perplexity {_perplexity(total, count):.4f}", file=sys.stderr)


def _perplexity(log_p: float, tokens: int) -> float:
    loss = -log_p / max(tokens, 1)
    return math.exp(loss) if loss < math.log(sys.float_info.max) else math.inf


@a.command(*a.RUNS, *a.SPLITS, *a.SEARCH, *a.FORMAT)
def probe(args: Namespace) -> None:
    """find out whether a model uses the picture"""
    from mmt_models.tools.analysis.probe import has_latent, probe, probe_tables
    from mmt_models.tools.analysis.splits import read_splits

    with loaded(args, with_stores=False) as translator:  # A latent model reads those of training.
        translator.features = translator.open_features(args.features, has_latent(translator.model))
        corpus, splits = read_splits(translator, args.corpus, args.split)
        reports = [probe(translator, corpus, name, inputs) for name, inputs in splits.items()]
        a.print_results(args, reports, [table for one in reports for table in probe_tables(one)])


@a.command(
    *(*a.RUNS, *a.FORMAT),
    a.required_path("--data", "CoMMuTE's folder, or that of one pair of languages"),
    a.path("--images", "a folder or zip file that holds the pictures"),
)
def contrast(args: Namespace) -> None:
    """count how often the picture picks the right one of two translations"""
    from mmt_models.tools.analysis.contrast import contrast_report, marks_of_folder

    if args.features and args.images:
        raise UserError("The pictures come from --images or from --features. Give one of them.")
    with loaded(args) as translator:
        marks = marks_of_folder(translator, args.data, args.images, is_stored=bool(args.features))
        a.print_results(args, *contrast_report(marks))


@a.command(
    *(*a.RUN, *LINES, *a.SEARCH, a.CORPUS),
    a.option("--split", "take the sentences from the corpus, those with a picture"),
    a.option("--count", "sentences to show (%(default)s)", type=a.count, default=20),
    a.required_path("--out", "the HTML file to write"),
)
def show(args: Namespace) -> None:
    """write a page that shows where the model looked in each picture"""
    from mmt_models.tools.analysis import page
    from mmt_models.tools.cli.lines import input_lines

    if args.out.suffix.lower() not in (".html", ".htm", ""):
        raise UserError(
            f"The page is HTML, so {args.out} must end in .html. A browser can print it."
        )
    check_output(args.out, [args.input, args.image_list, args.image, args.images, *args.plugin])
    if args.corpus and not args.split:
        raise UserError("--corpus plays no part without --split. Name one.")
    if args.split and (args.input or args.image_list or args.image):
        raise UserError("--split brings its own sentences and pictures. Give it, or give --input.")
    with loaded(args) as translator:
        if args.split:
            sentences = page.sentences_of_split(translator, args.corpus, args.split)
            page.write_page(args.out, translator, sentences, args.images, args.count)
            return
        with input_lines(args, translator.allow_missing) as lines:
            sentences = page.sentences_of_lines(translator, lines, args.count)
            page.write_page(args.out, translator, sentences, args.images, args.count)
