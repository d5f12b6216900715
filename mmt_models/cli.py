"""The `mmt` command. It only parses, and imports a command's code when that runs."""

import io
import json
import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from mmt_models.errors import UserError, explain_missing_extra
from mmt_models.files import align, decode_lines, read_lines


def demo(args: Namespace) -> None:
    from mmt_models.demo.show import run_demo

    run_demo(args.out, args.device)


def prepare(args: Namespace) -> None:
    from mmt_models.data.corpus import prepare_corpus

    prepare_corpus(args.data, args.source, args.target, args.out)


def features(args: Namespace) -> None:
    from mmt_models.vision.extract import extract_grids

    extract_grids(args.images, args.out, args.backbone, args.device)


def train(args: Namespace) -> None:
    from mmt_models.training import train

    train(
        args.corpus,
        args.model,
        args.recipe,
        args.out,
        args.features,
        dict(args.set),
        allow_missing_pictures=args.allow_missing_pictures,
        device=args.device,
    )


def test(args: Namespace) -> None:
    from mmt_models.analysis.metrics import format_table, score
    from mmt_models.translate import translate_splits

    rows = []
    for name, output, references in translate_splits(
        args.run, args.split, args.corpus, args.features, args.allow_missing_pictures, args.device
    ):
        scores, signatures = score([(name, output)], references)
        rows += scores
    print(format_table(rows, signatures))


def translate(args: Namespace) -> None:
    from mmt_models.translate import load

    translator = load(args.run, args.features, device=args.device)
    name = str(args.input or "standard input")
    lines = read_lines(args.input) if args.input else list(decode_lines(sys.stdin.buffer, name))
    pictures = None
    if args.image_list:
        _, listed = align({name: lines, f"the list {args.image_list}": read_lines(args.image_list)})
        pictures = listed + [""] * (len(lines) - len(listed))
    for line in translator.translate(
        lines,
        pictures,
        tokenized=args.tokenized,
        allow_missing_pictures=args.allow_missing_pictures,
    ):
        print(line)


def evaluate(args: Namespace) -> None:
    from mmt_models.analysis.metrics import evaluate, format_table

    rows, signatures = evaluate(args.ref, args.hyp, args.tokenize)
    if args.json:
        print(json.dumps([asdict(row) for row in rows], indent=1))
        print(*signatures, sep="\n", file=sys.stderr)
    else:
        print(format_table(rows, signatures))


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip(), value


def make_parser() -> ArgumentParser:
    parser = ArgumentParser("mmt", description="Translate a sentence with the help of its picture.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        # Without abbreviations, a later option cannot break a command that works today.
        sub = commands.add_parser(
            function.__name__, help=summary, description=summary, allow_abbrev=False
        )
        sub.set_defaults(function=function)
        return sub

    def add_device(sub: ArgumentParser) -> None:
        sub.add_argument(
            "--device", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one"
        )

    def add_model_options(sub: ArgumentParser, stores: str) -> None:
        sub.add_argument("--features", type=Path, action="append", default=[], help=stores)
        sub.add_argument(
            "--allow-missing-pictures",
            action="store_true",
            help="treat a listed picture that the features lack as no picture",
        )
        add_device(sub)

    sub = command(demo, "time the routing kernel, then train on generated pictures")
    sub.add_argument("--out", type=Path, help="keep the corpus, features and runs in this folder")
    add_device(sub)

    sub = command(prepare, "normalise and tokenise parallel text into a corpus")
    data = "a clone of multi30k/dataset, or a folder of <split>.<language> and <split>.images files"
    sub.add_argument("--data", type=Path, required=True, help=data)
    sub.add_argument("--source", required=True, help="language, such as en")
    sub.add_argument("--target", required=True, help="language, such as de")
    sub.add_argument("--out", type=Path, required=True, help="the corpus folder to make")

    sub = command(features, "extract visual features into a store, or add to one")
    sub.add_argument("--images", type=Path, required=True, help="a folder or zip file of pictures")
    sub.add_argument("--kind", choices=["grid"], required=True)
    sub.add_argument("--out", type=Path, required=True, help="the store's folder")
    sub.add_argument("--backbone", default="resnet50.a1_in1k", help="a timm model (%(default)s)")
    add_device(sub)

    sub = command(train, "train a model; the same command again resumes")
    sub.add_argument("--corpus", type=Path, required=True, help="from `mmt prepare`")
    sub.add_argument("--model", required=True, help="transformer, dccn, dccn-global, dccn-regional")
    sub.add_argument("--recipe", required=True, help="quick, tiny, paper, paper-stable, demo")
    sub.add_argument("--out", type=Path, required=True, help="the run folder")
    sub.add_argument(
        "--set",
        type=key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting of the recipe, such as max_steps or seed",
    )
    add_model_options(sub, "a store for each kind of feature that the model reads")

    sub = command(test, "translate a corpus's test sets and score them")
    sub.add_argument("run", type=Path, help="from `mmt train`")
    sub.add_argument("--split", action="append", default=[], help="by default every test set")
    sub.add_argument("--corpus", type=Path, help="by default the one of training")
    add_model_options(sub, "by default the stores of training")

    sub = command(translate, "translate raw sentences, one line out for each line in")
    sub.add_argument("run", type=Path, help="from `mmt train`")
    sub.add_argument("--input", type=Path, help="by default standard input")
    sub.add_argument("--image-list", type=Path, help="each line's picture; a blank line for none")
    sub.add_argument("--tokenized", action="store_true", help="leave the output tokenised")
    add_model_options(sub, "by default the stores of training")

    sub = command(evaluate, "score translations: BLEU, chrF, TER and a paired test")
    sub.add_argument("--ref", type=Path, required=True, help="the references")
    sub.add_argument("--hyp", type=Path, action="append", required=True, help="a system's output")
    sub.add_argument(
        "--tokenize",
        choices=["none", "13a", "intl", "char", "zh"],
        default="none",
        help="BLEU's tokeniser; the default, none, is for tokenised files",
    )
    sub.add_argument("--json", action="store_true", help="print a list with one object a system")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    log, handler = logging.getLogger("mmt_models"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with explain_missing_extra():
            args.function(args)
    except (UserError, OSError) as error:
        print(f"mmt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mmt: stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
    return 0
