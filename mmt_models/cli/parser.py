"""Every command's arguments."""

from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mmt_models.cli import commands

KINDS = ["grid", "pooled", "regions", "crops"]
STORES_OF_TRAINING = "by default the stores of training"


class Once(Action):
    """Stores a value, as argparse does by default, but does not let a later one replace it."""

    def __call__(self, _: ArgumentParser, args: Namespace, value: Any, flag: Any = None) -> None:
        given = vars(args).setdefault("given", set())
        if self.dest in given:
            raise ArgumentError(self, "is given twice. Give it once.")
        given.add(self.dest)
        setattr(args, self.dest, self.const if self.nargs == 0 else value)


class Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:
        print(f"mmt {version('capsroute')}")
        parser.exit()


def make_parser() -> ArgumentParser:
    parser = ArgumentParser("mmt", description="Translate a sentence with the help of its picture.")
    parser.add_argument("--version", action=Version, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        # Without abbreviations, a later option cannot break a command that works today.
        sub = subparsers.add_parser(
            function.__name__.rstrip("_"), help=summary, description=summary, allow_abbrev=False
        )
        sub.register("action", None, Once)
        sub.register("action", "store_true", partial(Once, nargs=0, const=True, default=False))
        sub.set_defaults(function=function)
        return sub

    demo(command(commands.demo, "time the routing kernel, then train on generated pictures"))
    prepare(command(commands.prepare, "normalise and tokenise parallel text into a corpus"))
    features(command(commands.features, "extract visual features into a store, or add to one"))
    import_(command(commands.import_, "make another toolkit's feature file usable as a store"))
    train(command(commands.train, "train a model; the same command again resumes"))
    test(command(commands.test, "translate a corpus's test sets and score them"))
    translate(command(commands.translate, "translate raw sentences, one line out for each line in"))
    score(command(commands.score, "give the log-probability and perplexity of translations"))
    evaluate(command(commands.evaluate, "score translations, with intervals and paired tests"))
    probe(command(commands.probe, "find out whether a model uses the picture"))
    show(command(commands.show, "write a page that shows the routing over each picture"))
    reproduce(command(commands.reproduce, "train and score the systems of a table"))
    return parser


def demo(sub: ArgumentParser) -> None:
    sub.add_argument("--out", type=Path, help="keep the corpus, features and runs in this folder")
    _device(sub)


def prepare(sub: ArgumentParser) -> None:
    data = "a clone of multi30k/dataset, or a folder of <split>.<language> and <split>.images files"
    sub.add_argument("--data", type=Path, required=True, help=data)
    sub.add_argument("--source", required=True, help="language, such as en")
    sub.add_argument("--target", required=True, help="language, such as de")
    sub.add_argument("--out", type=Path, required=True, help="the corpus folder to make")
    hide = "hide source words, for `mmt probe`: colours, people, nouns, or a file that lists them"
    sub.add_argument("--hide", metavar="WORDS", help=hide)


def features(sub: ArgumentParser) -> None:
    sub.add_argument("--images", type=Path, required=True, help="a folder or zip file of pictures")
    sub.add_argument("--kind", choices=KINDS, required=True)
    sub.add_argument("--out", type=Path, required=True, help="the store's folder")
    sub.add_argument("--backbone", help="a timm model; by default resnet50.a1_in1k")
    sub.add_argument("--size", type=pixels, help="the backbone's input; by default its own")
    sub.add_argument(
        "--detector", help="a DETR of transformers; by default facebook/detr-resnet-50"
    )
    sub.add_argument("--detector-size", type=pixels, help="the detector's input; by default 224")
    sub.add_argument("--regions", type=Path, help="for crops: take the boxes from this store")
    _device(sub)


def import_(sub: ArgumentParser) -> None:
    sub.add_argument("file", type=Path, help="a .npy, .pth, .hdf5 or .tsv file")
    sub.add_argument(
        "--format",
        choices=["multi30k", "mm-dccn", "fairseq-mmt", "multimodal-nmt", "bottom-up", "npy"],
        required=True,
        type=lambda name: name.lower().replace("_", "-"),
    )
    sub.add_argument(
        "--image-list",
        type=Path,
        required=True,
        help="the picture of each row; for bottom-up, those to import",
    )
    sub.add_argument("--out", type=Path, required=True, help="the store to make or add to")
    sub.add_argument(
        "--axes", help="for npy: n pictures, c channels, h w rows and columns, t items"
    )
    sub.add_argument("--kind", choices=KINDS, help="by default pooled, or with items grid")
    sub.add_argument("--items", type=count, help="keep only each picture's first items")
    sub.add_argument(
        "--mask", type=Path, help="[pictures, items]; by default where the format has it"
    )
    sub.add_argument("--mask-means", choices=["present", "padding"], help="for npy: what a 1 marks")
    sub.add_argument("--class-names", type=Path, help="for regions that are class distributions")
    sub.add_argument("--vocabulary", type=Path, help="for mm-dccn: the word of each id, from 0")


def train(sub: ArgumentParser) -> None:
    sub.add_argument("--corpus", type=Path, required=True, help="from `mmt prepare`")
    sub.add_argument("--model", required=True, help="such as transformer, dccn or nmt")
    sub.add_argument("--recipe", required=True, help="such as quick, tiny, paper or toyama")
    sub.add_argument("--out", type=Path, required=True, help="the run folder")
    start = "begin with this run's subwords and weights"
    sub.add_argument("--from", dest="start_from", type=Path, metavar="RUN", help=start)
    _set(sub)
    _model_options(sub, "a store for each kind of feature that the model reads")


def test(sub: ArgumentParser) -> None:
    _run_on_corpus(sub)
    _format(sub)


def translate(sub: ArgumentParser) -> None:
    _run_on_lines(sub)
    sub.add_argument("--tokenized", action="store_true", help="leave the output tokenised")
    n_best = "print each line's N best as: line number, score, translation"
    sub.add_argument("--n-best", type=count, metavar="N", help=n_best)


def score(sub: ArgumentParser) -> None:
    _run_on_lines(sub)
    sub.add_argument("--hyp", type=Path, required=True, help="a translation of each line")
    sub.add_argument("--tokenized", action="store_true", help="they are tokenised already")


def evaluate(sub: ArgumentParser) -> None:
    sub.add_argument(
        "--ref", type=Path, action="append", required=True, help="references; repeat it for several"
    )
    systems: dict[str, Any] = {"dest": "systems", "action": "append", "default": []}
    sub.add_argument("--hyp", **systems, metavar="FILE", help="a system's output")
    runs = "a system's name, then the output of each of its runs"
    sub.add_argument("--system", **systems, nargs="+", metavar=("NAME", "FILE"), help=runs)
    baseline = "a system to test the others against; by default the first"
    sub.add_argument("--baseline", action="append", default=[], metavar="NAME", help=baseline)
    sub.add_argument(
        "--test",
        choices=["bootstrap", "randomisation"],
        help="by default bootstrap, or with several runs randomisation",
    )
    sub.add_argument(
        "--tokenize",
        choices=["none", "13a", "intl", "char", "zh", "ja-mecab", "ko-mecab"],
        help="BLEU's tokeniser; by default none, or zh or char for text without spaces",
    )
    sub.add_argument("--source", type=Path, help="the source text, for scores by its length")
    sub.add_argument("--plot", type=Path, help="draw those scores into a .png, .svg or .pdf")
    differences = "list the N sentences on which the first two systems differ most"
    sub.add_argument("--differences", type=count, metavar="N", help=differences)
    _meteor(sub)
    sub.add_argument("--language", help="for METEOR: the target language, such as de")
    _format(sub)


def probe(sub: ArgumentParser) -> None:
    _run_on_corpus(sub)
    _format(sub)


def show(sub: ArgumentParser) -> None:
    _run_on_lines(sub)
    sub.add_argument("--split", help="take the sentences from the corpus, those with a picture")
    sub.add_argument("--corpus", type=Path, help="by default the one of training")
    sub.add_argument("--count", type=count, default=20, help="sentences to show (%(default)s)")
    sub.add_argument("--out", type=Path, required=True, help="the HTML file to write")


def reproduce(sub: ArgumentParser) -> None:
    tables = "lin-1, lin-2, lin-3, lin-sweep or toyama-1; or our own, colours or colour-trials"
    sub.add_argument("--table", required=True, help=tables)
    sub.add_argument("--corpus", type=Path, required=True, help="from `mmt prepare`")
    sub.add_argument("--out", type=Path, required=True, help="the folder for all runs")
    sub.add_argument("--recipe", help="by default the paper's")
    sub.add_argument("--seeds", type=count, help="runs of each system; by default as in the paper")
    sub.add_argument("--dry-run", action="store_true", help="only say the cost and the departures")
    _set(sub)
    _meteor(sub)
    _model_options(sub, "a store for each kind of feature that the table's systems read")
    _format(sub)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def pixels(text: str) -> int:
    if not 32 <= count(text) <= 2_048:
        raise ArgumentTypeError(f"expected 32 to 2048 pixels, got {text}")
    return int(text)


def key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip(), value


def _device(sub: ArgumentParser) -> None:
    sub.add_argument("--device", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")


def _set(sub: ArgumentParser) -> None:
    sub.add_argument(
        "--set",
        type=key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting of the recipe, such as max_steps or seed",
    )


def _model_options(sub: ArgumentParser, stores: str) -> None:
    sub.add_argument("--features", type=Path, action="append", default=[], help=stores)
    sub.add_argument(
        "--allow-missing-pictures",
        action="store_true",
        help="treat a listed picture that the features lack as no picture; a run remembers it",
    )
    plugin = "a Python file of yours that adds a model"
    sub.add_argument(
        "--plugin", type=Path, action="append", default=[], metavar="FILE", help=plugin
    )
    _device(sub)


def _run_on_corpus(sub: ArgumentParser) -> None:
    sub.add_argument("run", type=Path, help="from `mmt train`")
    sub.add_argument("--split", action="append", default=[], help="by default every test set")
    sub.add_argument("--corpus", type=Path, help="by default the one of training")
    _model_options(sub, STORES_OF_TRAINING)


def _run_on_lines(sub: ArgumentParser) -> None:
    sub.add_argument("run", type=Path, help="from `mmt train`")
    sub.add_argument("--input", type=Path, help="raw sentences; by default standard input")
    pictures = sub.add_mutually_exclusive_group()
    listed = "each line's picture, by name or as a path; a blank line for none"
    pictures.add_argument("--image-list", type=Path, help=listed)
    pictures.add_argument("--image", type=Path, help="one picture file for all lines")
    sub.add_argument(
        "--images", type=Path, help="a folder or zip file that holds the listed pictures"
    )
    _model_options(sub, STORES_OF_TRAINING)


def _meteor(sub: ArgumentParser) -> None:
    sub.add_argument("--meteor", type=Path, metavar="JAR", help="the official meteor-1.5.jar")


def _format(sub: ArgumentParser) -> None:
    styles = ["text", "markdown", "latex", "json"]
    sub.add_argument("--format", choices=styles, default="text")
    sub.add_argument("--json", dest="format", nargs=0, const="json", help="--format json")
