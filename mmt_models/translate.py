"""Lines in, lines out."""

import logging
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import torch
from tqdm import tqdm

from mmt_models.data.batches import Stores, check_coverage, collate, group_by_length
from mmt_models.data.corpus import VALIDATION, Corpus
from mmt_models.data.text import detokenize, tokenize, warn_of_subword_marks
from mmt_models.errors import UserError
from mmt_models.files import clean_line, write_lines
from mmt_models.models.base import Model
from mmt_models.run import Run, find_device
from mmt_models.search import beam_search
from mmt_models.settings import SearchSettings, section

log = logging.getLogger(__name__)

BATCH_TOKENS = 2_048
MAX_SUBWORDS = 512
MAX_CHARACTERS = 10_000


class Translator:
    """A trained run, ready to translate. `load` makes one."""

    def __init__(self, run: Run, model: Model, stores: Stores) -> None:
        self._run, self._model, self._stores = run, model, stores

    def translate(
        self,
        sentences: Sequence[str],
        pictures: Sequence[str | None] | None = None,
        *,
        tokenized: bool = False,
        allow_missing_pictures: bool = False,
    ) -> list[str]:
        """One lower-cased translation for each raw sentence; a blank one stays blank.

        `pictures` names each sentence's picture in the features, with "" or None for none.
        """
        if isinstance(sentences, str) or isinstance(pictures, str):
            raise TypeError("sentences and pictures must be lists of strings, got a string")
        record = self._run.record
        if pictures is None and self._stores:
            log.warning(f"No pictures are named, so {record.model} translates the text alone.")
        if pictures is not None and not self._stores:
            log.warning(f"{record.model} reads text only, so the pictures are not used.")
        names = [""] * len(sentences) if pictures is None else [name or "" for name in pictures]
        if len(names) != len(sentences):
            raise UserError(f"There are {len(sentences):,} sentences and {len(names):,} pictures.")
        check_coverage("the input", names, self._stores, allow_missing_pictures)
        _check_lengths(sentences, MAX_CHARACTERS, "characters")
        warn_of_subword_marks(sentences, "The input")
        source = tokenize(map(clean_line, sentences), record.source_language)
        output = translate_tokenized(self._run, self._model, self._stores, source, names)
        return output if tokenized else detokenize(output, record.target_language)


def load(
    run: str | PathLike[str],
    features: Sequence[str | PathLike[str]] = (),
    *,
    device: str | torch.device | None = None,
) -> Translator:
    """Opens a run folder. `features` are stores; by default those that it was trained with."""
    opened = Run.open(Path(run))
    stores = opened.open_stores([Path(path) for path in features])
    return Translator(opened, opened.load_model(find_device(device)), stores)


def translate_tokenized(
    run: Run, model: Model, stores: Stores, source: Sequence[str], pictures: Sequence[str]
) -> list[str]:
    examples = run.encode(source, [""] * len(source), pictures)
    _check_lengths([example.source for example in examples], MAX_SUBWORDS, "subwords")
    settings, device = section(SearchSettings, run.record.settings), next(model.parameters()).device
    output = [""] * len(source)
    with tqdm(total=len(source), desc="translate", unit="line", leave=False, delay=1) as progress:
        for group in group_by_length(examples, BATCH_TOKENS, "tokens"):
            if lines := [line for line in group if examples[line].source]:
                batch = collate([examples[line] for line in lines], stores, device)
                limits = torch.tensor([2 * len(examples[n].source) + 10 for n in lines]).to(device)
                found = beam_search(
                    model, batch, limits, settings, [run.target_subwords.bare_space]
                )
                for line, tokens in zip(lines, found, strict=True):
                    if not tokens:
                        raise UserError(
                            f"The model's scores for line {line + 1} are not finite. Look for an "
                            "infinite value or a NaN in its picture's features or in the weights."
                        )
                    output[line] = run.target_subwords.decode(tokens)
            progress.update(len(group))
    return output


def translate_splits(
    folder: Path,
    splits: Sequence[str],
    corpus_path: Path | None,
    features: Sequence[Path],
    allow_missing_pictures: bool,
    device: str | None,
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Translates a corpus's splits into the run folder. Yields names, output and references."""
    run = Run.open(folder)
    corpus = Corpus(corpus_path or Path(run.record.corpus_path))
    languages = f"{corpus.source_language}-{corpus.target_language}"
    if languages != (wanted := f"{run.record.source_language}-{run.record.target_language}"):
        raise UserError(f"{corpus.folder} is {languages}, but {folder} translates {wanted}.")
    stores = run.open_stores(features)
    texts = {name: corpus.read(name) for name in splits or corpus.test_splits or [VALIDATION]}
    for name, text in texts.items():
        check_coverage(name, text.pictures, stores, allow_missing_pictures)
    model = run.load_model(find_device(device))
    for name, text in texts.items():
        output = translate_tokenized(run, model, stores, text.source, text.pictures)
        path = folder / "translations" / f"{name}.{corpus.target_language}"
        write_lines(path, output)
        log.info(f"Wrote {path}")
        yield name, output, text.target


def _check_lengths(lines: Sequence[Sequence[object]], limit: int, unit: str) -> None:
    for number, line in enumerate(lines, 1):
        if len(line) > limit:
            raise UserError(
                f"Line {number} has {len(line):,} {unit}, and the limit is {limit:,}. "
                "Put one sentence on each line."
            )
