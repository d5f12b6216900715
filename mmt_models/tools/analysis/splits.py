"""A run on the splits of a corpus: `mmt test`, and the translations that it keeps."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import REFERENCES, TRAIN, VALIDATION, Corpus
from mmt_models.engine.files import encode_lines, write_file
from mmt_models.engine.folders import digest, encode_json, locked, tensors_digest
from mmt_models.engine.mixtures import Ensemble
from mmt_models.engine.run import Run
from mmt_models.models.errors import UserError, log
from mmt_models.models.search import SearchSettings
from mmt_models.models.settings import section
from mmt_models.tools.analysis.effect import effect_line, measure_effect
from mmt_models.tools.analysis.evaluation import Evaluation, Row
from mmt_models.tools.analysis.report import Table
from mmt_models.tools.translator import Translator

DECODING = 2  # Raised when the same weights come to give other text, so that none is reused.
FOLDER, INDEX = "translations", "inputs.json"  # It maps the inputs' digest to their output's.


@dataclass(frozen=True)
class Outputs:
    """The translations that a run keeps, each tied to its inputs. None is ever overwritten."""

    run: Path
    name: str  # the split's, and then what differs from the run's own settings
    language: str

    def find(self, inputs: str) -> list[str] | None:
        if wanted := self._index().get(inputs):
            for name in (self._name(), self._name(wanted)):
                if (content := self._read(name)) is not None and digest(content) == wanted:
                    return content.decode().split("\n")[:-1]
        return None

    def keep(self, inputs: str, lines: Sequence[str]) -> None:
        """An earlier translation of that name moves to one with its digest."""
        content, name = encode_lines(lines), self._name()
        with locked(self.run, f"{FOLDER}/.lock", timeout=60):
            if (old := self._read(name)) not in (None, content):
                write_file(self.run, self._name(digest(old)), old or b"")
                log.info(f"The earlier translation is now {self.run / self._name(digest(old))}")
            write_file(self.run, name, content)
            if self.find(inputs) is None:  # Another device may round otherwise: the first counts.
                index = self._index() | {inputs: digest(content)}
                write_file(self.run, f"{FOLDER}/{INDEX}", encode_json(index))
        log.info(f"Wrote {self.run / name}")

    def export(self, folder: Path, lines: Sequence[str]) -> None:
        """Into a folder of the user's, where another file may have the plain name."""
        content, path = encode_lines(lines), folder / Path(self._name()).name
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            path = folder / Path(self._name(digest(content))).name
        write_file(folder, path.name, content)
        log.info(f"Wrote {path}")

    def _name(self, content_digest: str = "") -> str:
        parts = self.name, content_digest[:12], self.language
        return f"{FOLDER}/{'.'.join(filter(None, parts))}"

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
        text, path = corpus.read(name), corpus.path(name, corpus.source_language)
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
    rows, tables, effects = [], [], []
    for name, inputs in splits.items():
        output = translator.best(inputs)
        with _keeping(name):
            if out:
                Outputs(run.folder, name, corpus.target_language).export(out, output)
            else:
                _outputs(translator, corpus, name, inputs).keep(_digest(translator, inputs), output)
        output, references = as_scored(run, corpus, name, output)
        evaluation = Evaluation([(name, [output])], references, raw=run.is_raw)
        evaluation.add_chrf_and_ter()
        if effect := measure_effect(translator, inputs):
            evaluation.rows[0]["picture_effect"] = effect
            effects.append(effect_line(name, effect))
        rows += evaluation.rows
        tables.append(evaluation.scores_table("split"))
    notes = [scoring_note(run), *(n for t in tables for n in t.notes), *effects]
    return rows, [Table(tables[0].headers, [t.rows[0] for t in tables], [*dict.fromkeys(notes)])]


def translate_once(translator: Translator, corpus: Corpus, name: str, inputs: Inputs) -> list[str]:
    """What the run keeps for just these inputs, or else a translation that it then keeps."""
    key, outputs = _digest(translator, inputs), _outputs(translator, corpus, name, inputs)
    if (output := outputs.find(key)) is None:
        output = translator.best(inputs)
        with _keeping(name):
            outputs.keep(key, output)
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
    return digest([DECODING, weights, asdict(search), text.source, features])


def _outputs(translator: Translator, corpus: Corpus, name: str, inputs: Inputs) -> Outputs:
    name = ".".join([name, *_differences(translator, corpus, inputs)])
    return Outputs(translator.run.folder, name, corpus.target_language)


def _differences(translator: Translator, corpus: Corpus, inputs: Inputs) -> Iterator[str]:
    """From the model, search, corpus and features that the run records, as parts of a name."""
    run, model = translator.run, translator.model
    if isinstance(model, Ensemble):
        yield _named("ensemble", (one.folder for one in model.runs))
    now, own = (asdict(section(SearchSettings, x)) for x in (run.settings, run.record.settings))
    for key, value in now.items():
        if value != own[key]:
            yield key.replace("_", "-") + str(value).removesuffix(".0")
    if corpus.folder.resolve() != (recorded := run.locate(run.record.corpus_path).resolve()):
        has_moved = not recorded.exists() and corpus.read(TRAIN).digest() == run.record.data_digest
        if not has_moved:
            yield _named("corpus", [corpus.folder])
    stores = {run.locate(path).resolve() for path in run.record.feature_paths}
    if used := [
        x.folder for x in inputs.features.stores.values() if x.folder.resolve() not in stores
    ]:
        yield _named("features", used)


def _named(kind: str, folders: Iterable[Path]) -> str:
    names = "+".join(re.sub(r"\W+", "-", folder.resolve().name) for folder in folders)
    return f"{kind}-{names}".encode()[:60].decode(errors="ignore")  # A file's name has 255 bytes.
