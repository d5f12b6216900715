"""The corpus: parallel text and picture names, by split."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmt_models.engine.files import MAX_CHARACTERS, decode_lines, encode_lines, write_file
from mmt_models.engine.folders import Format, digest
from mmt_models.engine.text import TextForm
from mmt_models.models.errors import UserError, log

CORPUS = Format("corpus", "corpus.json", 2, "mmt prepare")
TRAIN, VALIDATION = "train", "val"
CAPTIONS = "train.captions"  # a split of captions without a translation: one side of each is blank
IMAGES, REFERENCES, HIDDEN = SUFFIXES = "images", "references", "hidden"
MAX_TOKENIZED = 8 * MAX_CHARACTERS  # Moses' escapes and spaces lengthen a line.
Columns = dict[str, list[str]]  # a split's lines, by the suffix of their file


@dataclass(frozen=True)
class Split:
    source: list[str]
    target: list[str]
    pictures: list[str]  # empty where a sentence has none

    def digest(self) -> str:
        return digest([self.source, self.target, self.pictures])


@dataclass(frozen=True)
class Manifest:
    """The content of corpus.json."""

    source: str
    target: str
    splits: dict[str, int]
    hidden: dict[str, list[str]]  # each hidden source word, and the target words that translate it
    tokenizer: int  # the version of our Moses rules, or RAW
    digests: dict[str, str] | None


class Corpus:
    def __init__(self, folder: Path) -> None:
        content = CORPUS.read(folder)
        if content["format"] == 1:
            content |= {"tokenizer": 1, "digests": None}
        manifest = CORPUS.parse(folder, content, Manifest)
        self.folder, self.sizes, self.hidden = folder, manifest.splits, manifest.hidden
        self.form = TextForm(manifest.source, manifest.target, manifest.tokenizer)
        self.digests = manifest.digests
        CORPUS.check_names(folder, manifest.source, manifest.target, *self.sizes)

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.sizes if name not in (TRAIN, VALIDATION, CAPTIONS)]

    def read(self, name: str) -> Split:
        suffixes = self.form.source, self.form.target, IMAGES
        return Split(*(self.column(name, suffix) for suffix in suffixes))

    def columns(self, name: str, lines: Sequence[int] | None = None) -> Columns:
        """All of a split's, whole or with just those lines."""
        hidden = [HIDDEN] if self.hidden else []
        suffixes = self.form.source, self.form.target, IMAGES, REFERENCES, *hidden
        whole = {suffix: self.column(name, suffix) for suffix in suffixes}
        return whole if lines is None else {k: [x[n] for n in lines] for k, x in whole.items()}

    def path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{VALIDATION if name == 'valid' else name}.{suffix}"

    def column(self, name: str, suffix: str) -> list[str]:
        name, path = VALIDATION if name == "valid" else name, self.path(name, suffix)
        if name not in self.sizes:
            raise UserError(f"{self.folder} has no split {name}. It has {', '.join(self.sizes)}.")
        wanted = None if self.digests is None else self.digests.get(path.name, "")
        content = io.BytesIO(CORPUS.read_file(self.folder, path.name, wanted))
        lines = list(decode_lines(content, str(path), MAX_TOKENIZED))
        if len(lines) != self.sizes[name]:
            cause = f"{path.name} has {len(lines):,} lines where {self.sizes[name]} were prepared"
            raise CORPUS.damaged(self.folder, cause)
        return lines


def write_corpus(
    out: Path, form: TextForm, splits: dict[str, Columns], hidden: dict[str, list[str]]
) -> Corpus:
    """Writing the same corpus again changes nothing. Another one is never overwritten."""
    sizes = {name: len(columns[IMAGES]) for name, columns in splits.items()}
    files = [(name, *column) for name, columns in splits.items() for column in columns.items()]
    with CORPUS.writing(out):
        if not CORPUS.is_at(out):
            digests = {}
            for name, suffix, lines in files:
                write_file(out, f"{name}.{suffix}", content := encode_lines(lines))
                digests[f"{name}.{suffix}"] = digest(content)
            manifest = Manifest(form.source, form.target, sizes, hidden, form.version, digests)
            CORPUS.write(out, vars(manifest))
    corpus = Corpus(out)
    found = corpus.form.languages, corpus.form.is_raw, corpus.sizes, corpus.hidden
    is_alike = found == (form.languages, form.is_raw, sizes, hidden)
    if not is_alike or any(corpus.column(n, s) != lines for n, s, lines in files):
        raise UserError(f"{out} already holds another corpus. Remove it, or choose another folder.")
    for name, columns in splits.items():
        named = sum(map(bool, columns[IMAGES]))
        log.info(f"{name}: {sizes[name]:,} sentences, {named:,} name a picture")
    return corpus
