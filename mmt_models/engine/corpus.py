"""The corpus: parallel text and picture names, by split."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmt_models.engine.files import MAX_CHARACTERS, decode_lines, encode_lines, write_file
from mmt_models.engine.folders import Format, digest
from mmt_models.engine.text import RAW, TOKENIZER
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
        manifest = self.manifest = CORPUS.parse(folder, content, Manifest)
        self.folder, self.sizes, self.hidden = folder, manifest.splits, manifest.hidden
        self.source_language, self.target_language = manifest.source, manifest.target
        CORPUS.check_names(folder, manifest.source, manifest.target, *self.sizes)

    @property
    def languages(self) -> str:
        return f"{self.source_language}-{self.target_language}"

    @property
    def is_raw(self) -> bool:
        return self.manifest.tokenizer == RAW

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.sizes if name not in (TRAIN, VALIDATION, CAPTIONS)]

    def read(self, name: str) -> Split:
        suffixes = self.source_language, self.target_language, IMAGES
        return Split(*(self.column(name, suffix) for suffix in suffixes))

    def path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{VALIDATION if name == 'valid' else name}.{suffix}"

    def column(self, name: str, suffix: str) -> list[str]:
        name, path = VALIDATION if name == "valid" else name, self.path(name, suffix)
        if name not in self.sizes:
            raise UserError(f"{self.folder} has no split {name}. It has {', '.join(self.sizes)}.")
        digests = self.manifest.digests
        wanted = None if digests is None else digests.get(path.name, "")
        content = io.BytesIO(CORPUS.read_file(self.folder, path.name, wanted))
        lines = list(decode_lines(content, str(path), MAX_TOKENIZED))
        if len(lines) != self.sizes[name]:
            cause = f"{path.name} has {len(lines):,} lines where {self.sizes[name]} were prepared"
            raise CORPUS.damaged(self.folder, cause)
        return lines


def write_corpus(
    out: Path,
    source: str,
    target: str,
    splits: dict[str, Columns],
    hidden: dict[str, list[str]] | None = None,
    tokenizer: int = TOKENIZER,
) -> Corpus:
    """Writing the same corpus again changes nothing. Another one is never overwritten."""
    sizes = {name: len(columns[source]) for name, columns in splits.items()}
    manifest: dict[str, Any] = {"source": source, "target": target, "splits": sizes}
    manifest["hidden"] = hidden or {}
    files = [(name, *column) for name, columns in splits.items() for column in columns.items()]
    with CORPUS.writing(out):
        if not CORPUS.is_at(out):
            digests = {}
            for name, suffix, lines in files:
                write_file(out, f"{name}.{suffix}", content := encode_lines(lines))
                digests[f"{name}.{suffix}"] = digest(content)
            CORPUS.write(out, manifest | {"tokenizer": tokenizer, "digests": digests})
    corpus = Corpus(out)
    is_alike = manifest.items() <= vars(corpus.manifest).items()
    is_alike &= corpus.is_raw == (tokenizer == RAW)
    if not is_alike or any(corpus.column(n, s) != lines for n, s, lines in files):
        raise UserError(f"{out} already holds another corpus. Remove it, or choose another folder.")
    for name, columns in splits.items():
        named = sum(map(bool, columns[IMAGES]))
        log.info(f"{name}: {sizes[name]:,} sentences, {named:,} name a picture")
    return corpus
