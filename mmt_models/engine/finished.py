"""A finished model that is trained on stays in its folder, as a run of its own."""

import logging
from dataclasses import replace

from mmt_models.common.tensors import tensors_digest
from mmt_models.common.writing import path_inside, write_file
from mmt_models.engine.record import RUN, WEIGHTS
from mmt_models.engine.run import Run, path_from

log = logging.getLogger(__name__)


def keep_finished(run: Run, step: int) -> None:
    """It translates, and other runs can start from it. Only the checkpoint is left out."""
    record, folder = run.record, path_inside(run.folder, f"step-{step}/{WEIGHTS}").parent
    if RUN.is_at(folder):  # An attempt that was stopped has kept it, with its own max_steps.
        return
    corpus = path_from(folder, run.locate(record.corpus_path))
    features = [path_from(folder, run.locate(path)) for path in record.feature_paths]
    write_file(folder, WEIGHTS, (run.folder / WEIGHTS).read_bytes())
    record = replace(record, corpus_path=corpus, feature_paths=features)
    replace(run, folder=folder, record=record).save()
    log.info(f"The finished model is kept in {folder}.")


def earlier_self(run: Run, digest: str | None) -> Run | None:
    """The kept model whose weights have that digest."""
    kept = (Run.open(path.parent) for path in sorted(run.folder.glob(f"step-*/{RUN.manifest}")))
    return next((one for one in kept if tensors_digest(one.load_weights()) == digest), None)
