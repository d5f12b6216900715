"""A run on the splits of a corpus."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mmt_models.data.batches import check_coverage
from mmt_models.data.corpus import REFERENCES, VALIDATION, Corpus
from mmt_models.data.text import detokenize
from mmt_models.decoding import Engine
from mmt_models.files import write_lines
from mmt_models.run import Run, find_device

log = logging.getLogger(__name__)


class Exam:
    """By default: every test set of the corpus of training, with the features of training."""

    def __init__(
        self,
        folder: Path,
        splits: Sequence[str] = (),
        corpus_path: Path | None = None,
        features: Sequence[Path] = (),
        allow_missing_pictures: bool = False,
        device: str | None = None,
    ) -> None:
        run = self.run = Run.open(folder)
        corpus = self.corpus = Corpus(corpus_path or Path(run.record.corpus_path))
        run.check_languages(corpus)
        stores = run.open_stores(features)
        self.texts = {
            name: corpus.read(name) for name in splits or corpus.test_splits or [VALIDATION]
        }
        for name, text in self.texts.items():
            check_coverage(name, text.pictures, stores, allow_missing_pictures)
        self.engine = Engine(run, run.load_model(find_device(device)), stores)

    def translate(self, split: str) -> list[str]:
        """Also writes the tokenised output into the run folder."""
        text = self.texts[split]
        output = self.engine.translate(text.source, text.pictures)
        write_lines(
            path := translation_path(self.run.folder, split, self.corpus.target_language), output
        )
        log.info(f"Wrote {path}")
        return output


def translation_path(run: Path, split: str, language: str) -> Path:
    return run / "translations" / f"{split}.{language}"


def as_scored(
    run: Run, corpus: Corpus, split: str, output: list[str]
) -> tuple[list[str], list[str]]:
    """Tokenised output and its references, in the form that the run's recipe scores."""
    if run.record.settings["scoring"] == "tokenized":
        return output, corpus.column(split, corpus.target_language)
    return detokenize(output, corpus.target_language), corpus.column(split, REFERENCES)
