"""The commands that train, and the one that lists what can be trained."""

import sys
from argparse import Namespace

import mmt_models
from mmt_models.models.errors import UserError
from mmt_models.tools.cli import arguments as a


@a.command(a.path("--out", "keep the corpus, features and runs in this folder"), a.DEVICE)
def demo(args: Namespace) -> None:
    """time the routing kernel, then train on generated pictures"""
    from mmt_models.tools.demo import run_demo

    run_demo(args.out, args.device)


@a.command(
    a.option("model", "show this system's settings", nargs="?"),
    a.option("--recipe", "show their values under this recipe, beside the defaults"),
    a.PLUGIN,
)
def list_(args: Namespace) -> None:
    """show the systems and their recipes, or one system's settings"""
    from mmt_models.tools.analysis.report import render
    from mmt_models.tools.cli.listing import list_settings, list_systems

    if args.recipe and not args.model:
        raise UserError("--recipe needs a system, as in `mmt list dccn --recipe quick`.")
    print(render([list_settings(args.model, args.recipe) if args.model else list_systems()]))


@a.command(
    a.required_path("--corpus", "a folder from `mmt prepare`"),
    a.required("--model", "such as transformer, dccn or nmt; `mmt list` shows all"),
    a.required("--recipe", "such as quick, tiny, paper or toyama; or a .toml file"),
    a.required_path("--out", "the run folder"),
    a.path(
        "--from", "begin with this run's subwords and weights", dest="start_from", metavar="RUN"
    ),
    a.SET,
    *a.MODEL,
)
def train(args: Namespace) -> None:
    """train a model; the same command again resumes"""
    given = args.corpus, args.model, args.recipe, args.out, args.features, a.overrides(args)
    mmt_models.train(*given, **a.keywords(args, "allow_missing_pictures", "device", "start_from"))


@a.command(
    a.required("--table", "a .toml file, or one of ours, such as lin-1, toyama-1 or masking"),
    a.required_path("--corpus", "a folder from `mmt prepare`"),
    a.required_path("--out", "the folder for all runs"),
    a.option("--recipe", "a name or a .toml file; by default the table's"),
    a.option("--seeds", "runs of each system; by default the table's", type=a.count),
    a.flag("--dry-run", "only say the cost and the departures"),
    a.path("--contrast", "for a masking table: CoMMuTE's folder; its pictures are in --features"),
    *(a.SET, *a.METEOR, *a.MODEL, *a.FORMAT),
)
def reproduce(args: Namespace) -> None:
    """train and score the systems of a table"""
    from mmt_models.engine.corpus import Corpus
    from mmt_models.tools.experiments.masking import MaskingStudy
    from mmt_models.tools.experiments.published import PublishedStudy
    from mmt_models.tools.experiments.table import read_table

    table = read_table(args.table)
    for name, kind in (("meteor", "published"), ("contrast", "masking")):
        if getattr(args, name) and table.kind != kind:
            raise UserError(f"--{name} plays no part in this table. Leave it out.")
    corpus = Corpus(args.corpus)
    given = table, corpus, args.out, args.features, a.overrides(args), args.recipe, args.seeds
    scoring = a.meteor(args, corpus.form.target), args.contrast
    make = PublishedStudy if table.kind == "published" else MaskingStudy
    study = make(*given, args.allow_missing_pictures, args.device, *scoring)
    print(study.announcement(), file=sys.stdout if args.dry_run else sys.stderr, flush=True)
    if not args.dry_run:
        a.print_results(args, *study.run())
