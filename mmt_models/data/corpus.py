"""The corpus: tokenised parallel text and picture names, by split."""

import io
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmt_models.common.errors import UserError
from mmt_models.common.files import MAX_CHARACTERS, align, decode_lines, describe_folder, read_lines
from mmt_models.common.folders import Format, digest
from mmt_models.common.progress import progress_bar
from mmt_models.common.writing import encode_lines, write_file
from mmt_models.data.moses import TOKENIZER, detokenize, looks_tokenized, normalize, split_words
from mmt_models.data.tokenizer import warn_of_subword_marks

log = logging.getLogger(__name__)

CORPUS = Format("corpus", "corpus.json", 2, "mmt prepare")
TRAIN, VALIDATION = "train", "val"
IMAGES, REFERENCES, HIDDEN = "images", "references", "hidden"
MAX_TOKENIZED = 8 * MAX_CHARACTERS  # Moses' escapes and spaces lengthen a line.
Columns = dict[str, list[str]]  # a split's lines, by the suffix of their file


@dataclass(frozen=True)
class Split:
    source: list[str]
    target: list[str]
    pictures: list[str]  # empty where a sentence has none

    def digest(self) -> str:
        return digest([self.source, self.target, self.pictures])


class Corpus:
    def __init__(self, folder: Path) -> None:
        content = CORPUS.read(folder)
        self.manifest = CORPUS.entries(
            folder, content, source=str, target=str, splits=dict[str, int], hidden=dict[str, list]
        )
        self.tokenizer, self._digests = 1, None
        if content["format"] > 1:
            later = CORPUS.entries(folder, content, tokenizer=int, digests=dict[str, str])
            self.tokenizer, self._digests = later.values()
        self.folder = folder
        self.source_language: str = self.manifest["source"]
        self.target_language: str = self.manifest["target"]
        self.sizes: dict[str, int] = self.manifest["splits"]
        # Each source word that is hidden, and the target words that translate it.
        self.hidden: dict[str, list[str]] = self.manifest["hidden"]
        CORPUS.check_names(folder, self.source_language, self.target_language, *self.sizes)

    @property
    def languages(self) -> str:
        return f"{self.source_language}-{self.target_language}"

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.sizes if name not in (TRAIN, VALIDATION)]

    def read(self, name: str) -> Split:
        suffixes = self.source_language, self.target_language, IMAGES
        return Split(*(self.column(name, suffix) for suffix in suffixes))

    def path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{VALIDATION if name == 'valid' else name}.{suffix}"

    def column(self, name: str, suffix: str) -> list[str]:
        name, path = VALIDATION if name == "valid" else name, self.path(name, suffix)
        if name not in self.sizes:
            raise UserError(f"{self.folder} has no split {name}. It has {', '.join(self.sizes)}.")
        wanted = None if self._digests is None else self._digests.get(path.name, "")
        content = io.BytesIO(CORPUS.read_file(self.folder, path.name, wanted))
        lines = list(decode_lines(content, str(path), MAX_TOKENIZED))
        if len(lines) != self.sizes[name]:
            cause = f"{path.name} has {len(lines):,} lines where {self.sizes[name]} were prepared"
            raise CORPUS.damaged(self.folder, cause)
        return lines


def prepare_corpus(data: Path, source: str, target: str, out: Path) -> Corpus:
    """Normalises and tokenises the parallel text under `data` into a corpus at `out`."""
    return write_corpus(out, source, target, tokenize_splits(data, source, target))


def tokenize_splits(data: Path, source: str, target: str) -> dict[str, Columns]:
    if source == target:
        raise UserError(f"The source and the target are both {source}. Name two languages.")
    if reserved := {source, target} & {IMAGES, REFERENCES, HIDDEN}:
        raise UserError(f"A language cannot be called {reserved.pop()}. Rename its files.")
    raw = {name: _read_split(paths) for name, paths in _find_splits(data, source, target).items()}
    splits = {}
    for name, split in raw.items():
        splits[name] = {IMAGES: split.pictures}
        for language, lines in ((source, split.source), (target, split.target)):
            if is_tokenized := looks_tokenized(lines):
                log.info(f"{name}.{language} is tokenised already.")
            lines = normalize(lines, language, is_tokenized=is_tokenized)
            progress = progress_bar(lines, desc=f"{name}.{language}", leave=False, delay=1)
            tokens = splits[name][language] = split_words(progress, language)
            if language == target:
                splits[name][REFERENCES] = detokenize(tokens, target) if is_tokenized else lines
    return splits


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
    if corpus.manifest != manifest or any(corpus.column(n, s) != lines for n, s, lines in files):
        raise UserError(f"{out} already holds another corpus. Remove it, or choose another folder.")
    for name, columns in splits.items():
        named = sum(map(bool, columns[IMAGES]))
        log.info(f"{name}: {sizes[name]:,} sentences, {named:,} name a picture")
    return corpus


def _read_split(paths: list[Path]) -> Split:
    source, target, *pictures = align({str(path): read_lines(path) for path in paths})
    if not any(s and t for s, t in zip(source, target, strict=True)):
        raise UserError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
    warn_of_subword_marks(source, str(paths[0]))
    warn_of_subword_marks(target, str(paths[1]))
    return Split(source, target, pictures[0] if pictures else [""] * len(source))


def _find_splits(data: Path, source: str, target: str) -> dict[str, list[Path]]:
    """For each split: its source file, its target file, and its picture list if it has one."""
    if not data.is_dir():
        raise UserError(f"{data} is not a folder. {describe_folder(data.parent)}")
    multi30k = next((f for f in (data / "data/task1", data) if (f / "raw").is_dir()), None)
    if multi30k and not any(data.glob(f"{TRAIN}.*")):
        data = multi30k / "raw"
        files = _index(data)
        for path in (multi30k / "image_splits").glob("*.txt"):
            files[path.stem, IMAGES] = path
    else:
        files = _index(data)

    languages = sorted(suffix for name, suffix in files if name == TRAIN and suffix != IMAGES)
    for name in (TRAIN, VALIDATION):
        for language in (source, target):
            if (name, language) not in files:
                others = f"Its training languages: {', '.join(languages)}."
                remedy = (
                    others if languages and language not in languages else describe_folder(data)
                )
                raise UserError(f"{data} has no {name}.{language}, plain or gzipped. {remedy}")
    splits = {}
    named = sorted(name for name, suffix in files if suffix in (source, target))
    for name in dict.fromkeys([TRAIN, VALIDATION, *named]):
        if (name, source) in files and (name, target) in files:
            splits[name] = [files[name, s] for s in (source, target, IMAGES) if (name, s) in files]
        else:
            log.warning(f"Left out the split {name}, which is not in both {source} and {target}.")
    return splits


def _index(folder: Path) -> dict[tuple[str, str], Path]:
    """The `<split>.<suffix>` files of a folder."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        name, _, suffix = path.name.removesuffix(".gz").rpartition(".")
        if not name or name.startswith(".") or not path.is_file():
            continue
        other = files.setdefault((VALIDATION if name == "valid" else name, suffix), path)
        if other != path and read_lines(other) != read_lines(path):
            raise UserError(f"{other} and {path} differ, and are the same split. Remove one.")
    return files
