"""`mmt reproduce`, which an entry point in pyproject.toml adds to the commands of `mmt`."""

import sys
from argparse import Namespace

from mmt_models.models.errors import UserError
from mmt_models.tools.cli import arguments as a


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
    from mmt_experiments.masking import MaskingStudy
    from mmt_experiments.published import PublishedStudy
    from mmt_experiments.table import read_table
    from mmt_models.engine.corpus import Corpus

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
