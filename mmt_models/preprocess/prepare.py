"""`mmt prepare`: finds the parallel text in a folder, and tokenises it."""

import logging
from pathlib import Path

from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath, align, describe_folder, read_lines
from mmt_models.common.progress import progress_bar
from mmt_models.data import corpus, moses
from mmt_models.data.corpus import CAPTIONS, IMAGES, REFERENCES, TRAIN, VALIDATION, Columns, Split
from mmt_models.preprocess.captions import read_captions
from mmt_models.preprocess.hiding import find_words, hide_words

log = logging.getLogger(__name__)


def prepare(
    data: StrPath,
    source: str,
    target: str,
    out: StrPath,
    *,
    raw: bool = False,
    hide: StrPath | None = None,
    source_captions: StrPath | None = None,
    target_captions: StrPath | None = None,
) -> None:
    """Makes a corpus at `out` from the parallel text under `data`.

    The text is lower-cased, normalised and tokenised, unless `raw` keeps it as it is written.
    `hide` names source words to hide: "colours", "people", "nouns", or a file that lists them.
    The captions are files with a picture's name, a tab and a caption on each line.
    """
    corpus.CORPUS.check_usable(Path(out))
    words = None if hide is None else find_words(str(hide), source)
    found = read_splits(Path(data), source, target)
    captions = read_captions(source_captions, target_captions, found)
    version = moses.RAW if raw else moses.TOKENIZER
    splits = {name: _tokenize(name, x, source, target, version) for name, x in found.items()}
    hidden = None if words is None else hide_words(splits, source, target, words, raw)
    if captions:  # A hidden word could not be restored.
        splits[CAPTIONS] = _tokenize(CAPTIONS, captions, source, target, version)
    corpus.write_corpus(Path(out), source, target, splits, hidden, version)


def read_splits(data: Path, source: str, target: str) -> dict[str, Split]:
    if source == target:
        raise UserError(f"The source and the target are both {source}. Name two languages.")
    if reserved := {source, target} & set(corpus.SUFFIXES):
        raise UserError(f"A language cannot be called {reserved.pop()}. Rename its files.")
    paths = _find_splits(data, source, target)
    if CAPTIONS in paths:
        raise UserError(f"A split cannot be called {CAPTIONS}. Rename its files.")
    return {name: _read_split(files) for name, files in paths.items()}


def _tokenize(name: str, split: Split, source: str, target: str, version: int) -> Columns:
    columns = {IMAGES: split.pictures}
    for language, lines in ((source, split.source), (target, split.target)):
        is_tokenized = moses.looks_tokenized(lines)
        if is_tokenized and version == moses.RAW:
            log.warning(f"{name}.{language} looks tokenised, and --raw keeps it so.")
        elif is_tokenized:
            log.info(f"{name}.{language} is tokenised already.")
        lines = moses.normalize(lines, language, version, is_tokenized)
        progress = progress_bar(lines, desc=f"{name}.{language}", leave=False, delay=1)
        tokens = columns[language] = moses.split_words(progress, language, version)
        if language == target:
            is_split = is_tokenized and version != moses.RAW
            columns[REFERENCES] = moses.detokenize(tokens, target) if is_split else lines
    return columns


def _read_split(paths: list[Path]) -> Split:
    source, target, *pictures = align({str(path): read_lines(path) for path in paths})
    if not any(s and t for s, t in zip(source, target, strict=True)):
        raise UserError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
    moses.warn_of_subword_marks(source, str(paths[0]))
    moses.warn_of_subword_marks(target, str(paths[1]))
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
        for (name, suffix), path in list(files.items()):  # as 3AM names its lists
            if name.startswith("images-") and suffix == "txt":
                split = name.removeprefix("images-")
                files.setdefault((VALIDATION if split == "valid" else split, IMAGES), path)

    languages = sorted(suffix for name, suffix in files if name == TRAIN and suffix != IMAGES)
    for name in (TRAIN, VALIDATION):
        for language in (source, target):
            if (name, language) not in files:
                others = f"Its training languages: {', '.join(languages)}."
                remedy = describe_folder(data) if language in languages or not languages else others
                raise UserError(f"{data} has no {name}.{language}, plain or gzipped. {remedy}")
    splits = {}
    named = sorted(name for name, suffix in files if suffix in (source, target))
    for name in dict.fromkeys([TRAIN, VALIDATION, *named]):
        if (name, source) in files and (name, target) in files:
            splits[name] = [files[name, s] for s in (source, target, IMAGES) if (name, s) in files]
        else:
            log.warning(f"Left out the split {name}, which is not in both {source} and {target}.")
    if unlisted := [f"{name}.{IMAGES}" for name in splits if (name, IMAGES) not in files]:
        log.info(
            f"{data} has no {', '.join(unlisted)}. Such a file names each line's picture, and "
            "without it a split has none."
        )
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
