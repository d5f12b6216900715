"""`train` and `extract_features`, which join the engine to its tools."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmt_models.engine.corpus import Corpus
from mmt_models.engine.devices import Device, find_device, join_world
from mmt_models.engine.files import StrPath
from mmt_models.engine.run import Run
from mmt_models.engine.systems import find_system
from mmt_models.engine.train import Job, run_job
from mmt_models.models.errors import UserError, explain_missing_extra
from mmt_models.models.settings import Settings
from mmt_models.tools.analysis.report import TrainingCurve
from mmt_models.tools.masking import TRANSFORMS

OPTIONS_OF_KIND = {
    "grid": ("backbone", "size", "crop"),
    "pooled": ("backbone", "size", "crop"),
    "regions": ("detector", "detector_size"),
    "crops": ("backbone", "size", "crop", "detector", "detector_size", "regions"),
}


def train(
    corpus: StrPath,
    model: str,
    recipe: StrPath,
    out: StrPath,
    features: Sequence[StrPath] = (),
    settings: Settings | None = None,
    *,
    allow_missing_pictures: bool = False,
    device: Device = None,
    start_from: StrPath | None = None,
) -> None:
    """Trains `model` into the run folder `out`, as `mmt train` does. The same call resumes.

    `recipe` is a name or a TOML file. With `start_from`, training begins with that run's tokenizers
    and weights, and a new optimiser.
    """
    with join_world(device) as world:
        text, system = Corpus(Path(corpus)), find_system(model)
        parent = None if start_from is None else Run.open(Path(start_from))
        choices = features, settings or {}, TRANSFORMS, allow_missing_pictures, parent
        job = Job(text, system, system.recipe(recipe), Path(out), *choices)
        run_job(job, world, TrainingCurve)


def extract_features(
    images: StrPath, kind: str, out: StrPath, *, device: Device = None, **options: Any
) -> None:
    """Adds the pictures of a folder or zip file to the store at `out`, as `mmt features` does.

    The `options` are `backbone`, `size`, `crop`, `detector`, `detector_size` and `regions`.
    """
    if kind not in OPTIONS_OF_KIND:
        raise UserError(f"kind must be one of {', '.join(OPTIONS_OF_KIND)}, not {kind!r}.")
    given = {key: value for key, value in options.items() if value}
    for key in given:
        if key not in OPTIONS_OF_KIND[kind] or ("regions" in given and "detector" in key):
            other = "--regions" if key in OPTIONS_OF_KIND[kind] else f"--kind {kind}"
            raise UserError(f"--{key.replace('_', '-')} plays no part with {other}. Leave it out.")
    regions = Path(given.pop("regions")) if "regions" in given else None
    given |= {key: str(given[key]) for key in ("backbone", "detector") if key in given}  # or a Path
    with explain_missing_extra():
        from mmt_models.tools.features.extract import Method, extract_into_store

        method = Method(kind, **given)
        extract_into_store(Path(images), Path(out), method, find_device(device), regions)
