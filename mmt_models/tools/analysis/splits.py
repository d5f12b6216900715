"""A run on the splits of a corpus: `mmt test`, and the translations that it keeps."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import msgspec

from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import REFERENCES, VALIDATION, Corpus
from mmt_models.engine.files import encode_lines, write_file
from mmt_models.engine.folders import digest, encode_json, locked, tensors_digest
from mmt_models.engine.mixtures import Ensemble
from mmt_models.engine.run import Run
from mmt_models.models.errors import UserError, log
from mmt_models.models.search import SearchSettings
from mmt_models.models.settings import section
from mmt_models.tools.analysis.effect import effect_line, measure_effect
from mmt_models.tools.analysis.evaluation import Evaluation, Row, scores_table
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.translator import Translator

DECODING = 2  # Raised when the same weights come to give other text, so that none is reused.
FOLDER, INDEX = "translations", "inputs.json"  # It maps the inputs' digest to their output's.


class Outputs:
    """The translations that a run keeps, each tied to its inputs. None is ever overwritten."""

    def __init__(self, translator: Translator, corpus: Corpus, split: str, inputs: Inputs) -> None:
        self.run, self.split, self.language = translator.run.folder, split, corpus.form.target
        self.name = ".".join([f"{FOLDER}/{split}", *_differences(translator, corpus, inputs)])
        search, text = section(SearchSettings, translator.run.settings), inputs.text
        features = {k: s.fingerprint(text.pictures) for k, s in inputs.features.stores.items()}
        weights = tensors_digest(translator.model.saved_state())
        self.key = digest([DECODING, weights, asdict(search), text.source, features])

    def find(self) -> list[str] | None:
        if wanted := self._index().get(self.key):
            for name in (self._name(), self._name(wanted)):
                if (content := self._read(name)) is not None and digest(content) == wanted:
                    return content.decode().split("\n")[:-1]
        return None

    def keep(self, lines: Sequence[str]) -> None:
        """An earlier translation of that name moves to one with its digest."""
        content, name = encode_lines(lines), self._name()
        with _keeping(self.split), locked(self.run, f"{FOLDER}/.lock", timeout=60):
            if (old := self._read(name)) not in (None, content):
                write_file(self.run, self._name(digest(old)), old or b"")
                log.info(f"The earlier translation is now {self.run / self._name(digest(old))}")
            write_file(self.run, name, content)
            if self.find() is None:  # Another device may round otherwise: the first counts.
                index = self._index() | {self.key: digest(content)}
                write_file(self.run, f"{FOLDER}/{INDEX}", encode_json(index))
            log.info(f"Wrote {self.run / name}")

    def _name(self, content_digest: str = "") -> str:
        return ".".join(filter(None, (self.name, content_digest[:12], self.language)))

    def _read(self, name: str) -> bytes | None:
        path = self.run / name
        return path.read_bytes() if path.is_file() and not path.is_symlink() else None

    def _index(self) -> dict[str, str]:
        """A damaged one costs only the time to translate again."""
        try:
            return msgspec.json.decode(self._read(f"{FOLDER}/{INDEX}") or "{}", type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return {}


def read_splits(
    translator: Translator, folder: Path | None, names: Sequence[str]
) -> tuple[Corpus, dict[str, Inputs]]:
    """By default: every test set of the corpus of training."""
    corpus, features, splits = translator.run.open_corpus(folder), translator.features, {}
    for name in names or corpus.test_splits or [VALIDATION]:
        text, path = corpus.read(name), corpus.path(name, corpus.form.source)
        features.check_coverage(name, text.pictures)
        splits[name] = Inputs(text, features, str(path))
        translator.check_characters(splits[name])
    return corpus, splits


def score_splits(
    translator: Translator, folder: Path | None, names: Sequence[str], out: Path | None
) -> tuple[list[Row], list[Table]]:
    if out and out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder for the translations.")
    run, (corpus, splits) = translator.run, read_splits(translator, folder, names)
    rows, notes, effects = [], [], []
    for name, inputs in splits.items():
        output = translator.best(inputs)
        if out:
            _export(out, name, corpus.form.target, output)
        else:
            Outputs(translator, corpus, name, inputs).keep(output)
        output, references = as_scored(run, corpus, name, output)
        evaluation = Evaluation([(name, [output])], references, raw=run.form.is_raw)
        evaluation.add_chrf_and_ter()
        if effect := measure_effect(translator, inputs):
            evaluation.rows[0]["picture_effect"] = effect
            effects.append(effect_line(name, effect))
        rows += evaluation.rows
        notes += evaluation.notes
    table = scores_table(rows, list(dict.fromkeys(notes)), "split")
    return rows, [table._replace(notes=[scoring_note(run), *table.notes, *effects])]


def _export(folder: Path, split: str, language: str, lines: Sequence[str]) -> None:
    """Into a folder of the user's, where another file may have the plain name."""
    content, path = encode_lines(lines), folder / f"{split}.{language}"
    if path.exists() and not (path.is_file() and path.read_bytes() == content):
        path = folder / f"{split}.{digest(content)[:12]}.{language}"
    with _keeping(split):
        write_file(folder, path.name, content)
        log.info(f"Wrote {path}")


def translate_once(translator: Translator, corpus: Corpus, name: str, inputs: Inputs) -> list[str]:
    """What the run keeps for just these inputs, or else a translation that it then keeps."""
    outputs = Outputs(translator, corpus, name, inputs)
    if (output := outputs.find()) is None:
        outputs.keep(output := translator.best(inputs))
    return output


@contextmanager
def _keeping(name: str) -> Iterator[None]:
    """A folder that cannot be written costs no score."""
    try:
        yield
    except UserError as error:
        log.warning(f"The translation of {name} is scored, but not kept. {error}")


def as_scored(
    run: Run, corpus: Corpus, split: str, output: list[str]
) -> tuple[list[str], list[str]]:
    """A run's output and its references, in the form that its recipe scores."""
    if run.form.is_raw or run.settings["scoring"] == "tokenized":
        return output, corpus.column(split, corpus.form.target)
    return run.form.detokenize(output), corpus.column(split, REFERENCES)


def scoring_note(run: Run) -> str:
    return "Cased, as written" if run.form.is_raw else f"Lower-cased and {run.settings['scoring']}"


def _differences(translator: Translator, corpus: Corpus, inputs: Inputs) -> Iterator[str]:
    """From the model, search, corpus and features that the run records, as parts of a name."""
    run, model = translator.run, translator.model
    if isinstance(model, Ensemble):
        yield _named("ensemble", (one.folder for one in model.runs))
    now, own = (asdict(section(SearchSettings, x)) for x in (run.settings, run.record.settings))
    for key, value in now.items():
        if value != own[key]:
            yield key.replace("_", "-") + str(value).removesuffix(".0")
    usual = run.locate(run.record.corpus_path).resolve()
    if corpus.folder.resolve() != usual and (usual.exists() or not run.was_trained_on(corpus)):
        yield _named("corpus", [corpus.folder])
    stores = {run.locate(path).resolve() for path in run.record.feature_paths}
    used = [store.folder for store in inputs.features.stores.values()]
    if others := [folder for folder in used if folder.resolve() not in stores]:
        yield _named("features", others)


def _named(kind: str, folders: Iterable[Path]) -> str:
    names = "+".join(re.sub(r"\W+", "-", folder.resolve().name) for folder in folders)
    return f"{kind}-{names}".encode()[:60].decode(errors="ignore")  # A file's name has 255 bytes.
