"""`mmt evaluate`, which needs no model."""

from argparse import Namespace
from pathlib import Path

from mmt_models.engine.files import check_output
from mmt_models.models.errors import UserError
from mmt_models.tools.cli import arguments as a

TESTS = ["bootstrap", "randomisation"]
TOKENIZERS = ["none", "13a", "intl", "char", "zh", "ja-mecab", "ko-mecab"]


@a.command(
    a.required_path("--ref", "a file of references", action="append"),
    a.repeated("--hyp", "a system's output", dest="systems", metavar="FILE"),
    a.repeated(
        "--system",
        "a name and each run's output",
        dest="systems",
        nargs="+",
        metavar=("NAME", "FILE"),
    ),
    a.repeated("--baseline", "a system to test the others against; by default the first"),
    a.option("--test", "by default bootstrap, or with several runs randomisation", choices=TESTS),
    a.option(
        "--tokenize", "BLEU's tokeniser; by default 13a for raw text, else none", choices=TOKENIZERS
    ),
    a.path("--source", "the source text, for scores by its length"),
    a.path("--plot", "draw those scores into a .png, .svg or .pdf"),
    a.option("--differences", "list so many sentences where two systems differ most", type=a.count),
    a.option("--language", "for METEOR: the target language, such as de"),
    *(*a.METEOR, *a.FORMAT),
)
def evaluate(args: Namespace) -> None:
    """score translations, with intervals and paired tests"""
    from mmt_models.tools.analysis.evaluation import Evaluation, is_raw, read_files, scores_table
    from mmt_models.tools.analysis.report import check_plot_path, plot_by_length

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
    meteor = a.meteor(args, args.language)
    if args.plot:
        check_plot_path(args.plot)
        check_output(args.plot, [*args.ref, *outputs, args.source])
        if not args.source:
            raise UserError("--plot draws scores by the source's length. Give --source.")
    lines = read_files(args.ref, [*outputs, *filter(None, [args.source])])
    wanted, given_texts = ({str(p): lines[p] for p in paths} for paths in (args.ref, outputs))
    raw = is_raw(wanted, given_texts, args.tokenize)
    systems = [(name, [lines[Path(file)] for file in files]) for name, *files in given]
    references = (lines[path] for path in args.ref)
    evaluation = Evaluation(systems, *references, tokenize=args.tokenize, raw=raw)
    evaluation.add_tests(args.baseline, args.test)
    evaluation.add_chrf_and_ter()
    if meteor:
        evaluation.add_meteor(meteor)
    tables, source = [scores_table(evaluation.rows, evaluation.notes)], lines.get(args.source)
    if source:
        tables.append(evaluation.by_length(source))
    if args.differences:
        tables.append(evaluation.differences(args.differences, source))
    if args.plot:
        plot_by_length({row["hyp"]: row["by_length"] for row in evaluation.rows}, args.plot)
    a.print_results(args, evaluation.rows, tables)
