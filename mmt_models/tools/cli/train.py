"""The commands that train, and the one that lists what can be trained."""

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
