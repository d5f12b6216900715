"""`mmt prepare`: finds the parallel text in a folder, and any captions, and tokenises them."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from mmt_models.engine.corpus import (
    CAPTIONS,
    CORPUS,
    IMAGES,
    REFERENCES,
    SUFFIXES,
    TRAIN,
    VALIDATION,
    Columns,
    Split,
    write_corpus,
)
from mmt_models.engine.files import (
    StrPath,
    align,
    clean_line,
    describe_folder,
    progress_bar,
    read_lines,
    stream_lines,
)
from mmt_models.engine.store import PICTURE_SUFFIX, picture_key
from mmt_models.engine.text import RAW, TOKENIZER, TextForm, looks_tokenized, warn_of_subword_marks
from mmt_models.models.errors import UserError, log
from mmt_models.tools.masking import find_words, hide_words

NAMES_HEADING = re.compile(r"(?i)((image|img|picture|photo|file|name|id|path)s?[ _-]?)+")
TEXT_HEADING = re.compile(r"(?i)(caption|comment|description|sentence|text)s?")
Rows = dict[int, list[str]]  # two fields, by line number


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
    CORPUS.check_usable(Path(out))
    words = None if hide is None else find_words(str(hide), source)
    paths = _find_splits(Path(data), source, target)
    found = {name: _read_split(files) for name, files in paths.items()}
    captions = _read_captions(source_captions, target_captions, found)
    form = TextForm(source, target, RAW if raw else TOKENIZER)
    splits = {name: _tokenize(name, split, form) for name, split in found.items()}
    hidden = {} if words is None else hide_words(splits, form, words)
    if captions:  # A hidden word could not be restored.
        splits[CAPTIONS] = _tokenize(CAPTIONS, captions, form)
    write_corpus(Path(out), form, splits, hidden)


def _tokenize(name: str, split: Split, form: TextForm) -> Columns:
    columns = {IMAGES: split.pictures}
    for language, lines in ((form.source, split.source), (form.target, split.target)):
        is_split = looks_tokenized(lines)
        if is_split and form.is_raw:
            log.warning(f"{name}.{language} looks tokenised, and --raw keeps it so.")
        elif is_split:
            log.info(f"{name}.{language} is tokenised already.")
        lines = form.normalize(lines, language, is_split)
        progress = progress_bar(lines, desc=f"{name}.{language}", leave=False, delay=1)
        tokens = columns[language] = form.split_words(progress, language)
        if language == form.target:
            columns[REFERENCES] = form.detokenize(tokens) if is_split else lines
    return columns


def _read_split(paths: list[Path]) -> Split:
    source, target, *pictures = align({str(path): read_lines(path) for path in paths})
    if not any(s and t for s, t in zip(source, target, strict=True)):
        raise UserError(f"{paths[0]} and {paths[1]} hold no pair of sentences.")
    warn_of_subword_marks(source, str(paths[0]))
    warn_of_subword_marks(target, str(paths[1]))
    return Split(source, target, pictures[0] if pictures else [""] * len(source))


def _find_splits(data: Path, source: str, target: str) -> dict[str, list[Path]]:
    """For each split: its source file, its target file, and its picture list if it has one."""
    if source == target:
        raise UserError(f"The source and the target are both {source}. Name two languages.")
    if reserved := {source, target} & set(SUFFIXES):
        raise UserError(f"A language cannot be called {reserved.pop()}. Rename its files.")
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
    if CAPTIONS in splits:
        raise UserError(f"A split cannot be called {CAPTIONS}. Rename its files.")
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


def _read_captions(
    source: StrPath | None, target: StrPath | None, splits: Mapping[str, Split]
) -> Split | None:
    """One side of each line is blank. Those of a validation or test picture would be a leak."""
    if source is None and target is None:
        return None
    keys = {name: set(map(picture_key, split.pictures)) for name, split in splits.items()}
    known = set().union(*keys.values())
    rows = [(caption, "", name) for name, caption in _named_captions(source, known)]
    rows += [("", caption, name) for name, caption in _named_captions(target, known)]
    held_out = set().union(*(some for name, some in keys.items() if name != TRAIN))
    kept = [row for row in rows if picture_key(row[2]) not in held_out]
    if not kept:
        raise UserError("Every caption is of a validation or test picture. Give others.")
    if len(kept) < len(rows):
        log.warning(f"Left out {len(rows) - len(kept):,} captions of validation or test pictures.")
    return Split(*map(list, zip(*kept, strict=True)))


def _named_captions(path: StrPath | None, known: Collection[str]) -> list[tuple[str, str]]:
    """Each picture's name and caption, whichever column comes first, and without a header."""
    if path is None:
        return []

    def is_name(field: str) -> bool:
        return picture_key(field) in known or bool(PICTURE_SUFFIX.search(field.partition("#")[0]))

    rows = _rows(Path(path))
    if rows and not any(map(is_name, first := rows[min(rows)])):
        others = [any(map(is_name, fields)) for fields in rows.values()][1:]
        if any(map(NAMES_HEADING.fullmatch, first)) or (others and all(others)):
            log.info(f"{path}, line {min(rows)}, is taken as a header.")
            del rows[min(rows)]
    if not rows:
        raise UserError(f"{path} holds no captions.")
    for test in (is_name, str.isdecimal, lambda field: " " not in field):
        if (column := _column_of_names(path, rows, test)) is not None:
            break
    else:
        raise UserError(
            f"Nothing shows which column of {path} names the pictures. Write the names with their "
            "extension, as in 42.jpg."
        )
    for number, fields in rows.items():
        if PICTURE_SUFFIX.search(fields[1 - column]):
            raise UserError(f"{path}, line {number}, has a picture's name in place of a caption.")
    return [(fields[column], fields[1 - column]) for fields in rows.values()]


def _column_of_names(path: StrPath, rows: Rows, is_name: Callable[[str], bool]) -> int | None:
    """By the lines in which just one field passes for a name."""
    first_lines: dict[int, int] = {}
    for number, (left, right) in rows.items():
        if is_name(left) != is_name(right):
            first_lines.setdefault(int(is_name(right)), number)
    if len(first_lines) > 1:
        raise UserError(
            f"{path} seems to name the picture first on line {first_lines[0]}, and last on line "
            f"{first_lines[1]}. Keep to one order, and write the names with their extension."
        )
    return next(iter(first_lines), None)


def _rows(path: Path) -> Rows:
    rows, columns, width = Rows(), None, 0
    for number, line in enumerate(stream_lines(path, clean=str), 1):
        fields = [_unquoted(clean_line(field)) for field in line.split("\t")]
        if not rows:  # A header can pick two of several columns.
            headings = NAMES_HEADING, TEXT_HEADING
            found = [[n for n, x in enumerate(fields) if one.fullmatch(x)] for one in headings]
            columns = found[0] + found[1] if len(found[0]) == len(found[1]) == 1 else None
            width = len(fields)
        filled = [x for n, x in enumerate(fields) if x and (columns is None or n in columns)]
        if len(filled) == 2 and not (columns and any(fields[width:])):
            rows[number] = filled
        elif any(fields):
            raise UserError(
                f"{path}, line {number}, must hold a picture's name, a tab and a caption, and "
                "nothing else. More columns need a header that calls these image and caption."
            )
    return rows


def _unquoted(field: str) -> str:
    """A spreadsheet puts quotes around some fields, and doubles those inside them."""
    return field[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', field) else field
