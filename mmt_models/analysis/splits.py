"""A run on the splits of a corpus: `mmt test`, and the translations that it keeps."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mmt_models.analysis.evaluation import Evaluation, Row
from mmt_models.analysis.outputs import Outputs
from mmt_models.analysis.tables import Table
from mmt_models.common.errors import UserError
from mmt_models.common.folders import digest
from mmt_models.common.settings import SearchSettings, section
from mmt_models.common.tensors import tensors_digest
from mmt_models.data.corpus import REFERENCES, VALIDATION, Corpus
from mmt_models.engine.inputs import Inputs
from mmt_models.engine.mixtures import Ensemble
from mmt_models.engine.run import Run
from mmt_models.engine.translator import Translator

log = logging.getLogger(__name__)


def read_splits(
    translator: Translator, folder: Path | None, names: Sequence[str]
) -> tuple[Corpus, dict[str, Inputs]]:
    """By default: every test set of the corpus of training."""
    corpus, features, splits = translator.run.open_corpus(folder), translator.features, {}
    for name in names or corpus.test_splits or [VALIDATION]:
        text, path = corpus.read(name), corpus.path(name, corpus.source_language)
        features.check_coverage(name, text.pictures)
        splits[name] = Inputs(text, features, str(path))
    return corpus, splits


def score_splits(
    translator: Translator, folder: Path | None, names: Sequence[str], out: Path | None
) -> tuple[list[Row], list[Table]]:
    if out and out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder for the translations.")
    run, (corpus, splits) = translator.run, read_splits(translator, folder, names)
    rows, tables = [], []
    for name, inputs in splits.items():
        output, outputs = translator.best(inputs), Outputs(run.folder, name, corpus.target_language)
        try:
            if out:
                outputs.export(out, output)
            else:
                is_own = _is_own(translator, corpus, inputs)
                outputs.keep(_digest(translator, inputs), output, is_own)
        except UserError as error:
            log.warning(f"The translation of {name} is scored, but not kept. {error}")
        output, references = as_scored(run, corpus, name, output)
        evaluation = Evaluation([(name, [output])], references, raw=run.is_raw)
        evaluation.add_chrf_and_ter()
        rows += evaluation.rows
        tables.append(evaluation.scores_table("split"))
    notes = [scoring_note(run), *(n for t in tables for n in t.notes)]
    return rows, [Table(tables[0].headers, [t.rows[0] for t in tables], [*dict.fromkeys(notes)])]


def translate_once(translator: Translator, corpus: Corpus, name: str, inputs: Inputs) -> list[str]:
    """What the run keeps for just these inputs, or else a translation that it then keeps."""
    key = _digest(translator, inputs)
    outputs = Outputs(translator.run.folder, name, corpus.target_language)
    if (output := outputs.find(key)) is None:
        outputs.keep(key, output := translator.best(inputs), _is_own(translator, corpus, inputs))
    return output


def as_scored(
    run: Run, corpus: Corpus, split: str, output: list[str]
) -> tuple[list[str], list[str]]:
    """A run's output and its references, in the form that its recipe scores."""
    if run.is_raw or run.settings["scoring"] == "tokenized":
        return output, corpus.column(split, corpus.target_language)
    return run.detokenize(output), corpus.column(split, REFERENCES)


def scoring_note(run: Run) -> str:
    return "Cased, as written" if run.is_raw else f"Lower-cased and {run.settings['scoring']}"


def _digest(translator: Translator, inputs: Inputs) -> str:
    """Of all that a translation depends on."""
    search, text = section(SearchSettings, translator.run.settings), inputs.text
    features = {kind: s.fingerprint(text.pictures) for kind, s in inputs.features.stores.items()}
    weights = tensors_digest(translator.model.saved_state())
    return digest([weights, asdict(search), text.source, features])


def _is_own(translator: Translator, corpus: Corpus, inputs: Inputs) -> bool:
    """Whether the model, corpus, features and search are those that the run records."""
    if isinstance(translator.model, Ensemble):
        return False
    run = translator.run
    own = {run.locate(p).resolve() for p in (run.record.corpus_path, *run.record.feature_paths)}
    used = corpus.folder, *(store.folder for store in inputs.features.stores.values())
    now, recorded = (section(SearchSettings, x) for x in (run.settings, run.record.settings))
    return now == recorded and all(folder.resolve() in own for folder in used)
