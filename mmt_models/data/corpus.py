"""The corpus: tokenised parallel text and picture names, by split."""

import hashlib
import json
import logging
from dataclasses import astuple, dataclass
from pathlib import Path

from tqdm import tqdm

from mmt_models.data.text import tokenize, warn_of_subword_marks
from mmt_models.errors import UserError
from mmt_models.files import (
    align,
    atomic,
    describe_folder,
    is_vacant,
    read_lines,
    read_manifest,
    write_lines,
    write_manifest,
)

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "corpus.json"
TRAIN, VALIDATION = "train", "val"
IMAGES = "images"


@dataclass(frozen=True)
class Split:
    source: list[str]
    target: list[str]
    pictures: list[str]  # empty where a sentence has none

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()


class Corpus:
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder / MANIFEST, FORMAT, "corpus", "mmt prepare")
        self.folder = folder
        self.source_language: str = manifest["source"]
        self.target_language: str = manifest["target"]
        self.sizes: dict[str, int] = manifest["splits"]

    @property
    def test_splits(self) -> list[str]:
        return [name for name in self.sizes if name not in (TRAIN, VALIDATION)]

    def read(self, name: str) -> Split:
        name = VALIDATION if name == "valid" else name
        if name not in self.sizes:
            raise UserError(f"{self.folder} has no split {name}. It has {', '.join(self.sizes)}.")
        columns = []
        for suffix in (self.source_language, self.target_language, IMAGES):
            path = self.folder / f"{name}.{suffix}"
            columns.append(read_lines(path))
            if len(columns[-1]) != self.sizes[name]:
                raise UserError(
                    f"{path} has {len(columns[-1]):,} lines where {self.sizes[name]:,} were "
                    "prepared. Make the corpus again with `mmt prepare`."
                )
        return Split(*columns)


def prepare_corpus(data: Path, source: str, target: str, out: Path) -> Corpus:
    """Normalises and tokenises the parallel text under `data` into a corpus at `out`."""
    if source == target:
        raise UserError(f"The source and the target are both {source}. Name two languages.")
    if not is_vacant(out) and not (out / MANIFEST).exists():
        raise UserError(f"{out} exists and is not a corpus. Choose another folder.")
    files = _find_splits(data, source, target)
    raw = {name: _read_split(paths) for name, paths in files.items()}
    splits = {
        name: Split(
            tokenize(tqdm(split.source, desc=f"{name}.{source}", leave=False, delay=1), source),
            tokenize(tqdm(split.target, desc=f"{name}.{target}", leave=False, delay=1), target),
            split.pictures,
        )
        for name, split in raw.items()
    }
    if is_vacant(out):
        _write(out, source, target, splits)
    corpus = Corpus(out)
    languages = corpus.source_language, corpus.target_language
    if languages != (source, target) or splits != {n: corpus.read(n) for n in corpus.sizes}:
        raise UserError(f"{out} already holds another corpus. Remove it, or choose another folder.")
    for name, split in splits.items():
        named = sum(map(bool, split.pictures))
        log.info(f"{name}: {len(split.source):,} sentences, {named:,} name a picture")
    return corpus


def _write(out: Path, source: str, target: str, splits: dict[str, Split]) -> None:
    with atomic(out) as scratch:
        for name, split in splits.items():
            for suffix, lines in zip((source, target, IMAGES), astuple(split), strict=True):
                write_lines(scratch / f"{name}.{suffix}", lines)
        sizes = {name: len(split.source) for name, split in splits.items()}
        content = {"source": source, "target": target, "splits": sizes}
        write_manifest(scratch / MANIFEST, FORMAT, content)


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
