"""A run on the splits of a corpus."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from torch import Tensor

from mmt_models.common.folders import digest
from mmt_models.common.settings import SearchSettings, section
from mmt_models.common.tensors import tensors_digest
from mmt_models.data.batches import check_coverage
from mmt_models.data.corpus import REFERENCES, VALIDATION, Corpus
from mmt_models.data.moses import detokenize
from mmt_models.decoding import Engine, check_lengths
from mmt_models.engine.outputs import Outputs
from mmt_models.engine.run import Run, find_device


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
        corpus = self.corpus = run.open_corpus(corpus_path)
        self.stores, self.device = run.open_stores(features), find_device(device)
        self.texts = {
            name: corpus.read(name) for name in splits or corpus.test_splits or [VALIDATION]
        }
        allow_missing = allow_missing_pictures or run.record.allow_missing_pictures
        for name, text in self.texts.items():
            check_coverage(name, text.pictures, self.stores, allow_missing)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.run, self.run.load_model(self.device, self.weights), self.stores)

    def translate(self, split: str, pictures: Sequence[str] | None = None) -> list[str]:
        """Tokenised, with the split's own pictures or with these."""
        text, path = self.texts[split], self.corpus.path(split, self.corpus.source_language)
        check_lengths(self.run.source_subwords.encode(text.source), path)
        return self.engine.translate(text.source, pictures or text.pictures)

    def keep(self, split: str, output: Sequence[str]) -> None:
        self._outputs(split).keep(self._inputs(split, None), output, self._is_own)

    def translate_once(
        self, split: str, pictures: Sequence[str] | None = None, name: str | None = None
    ) -> list[str]:
        """What the run keeps for just these inputs, or else a translation that it then keeps."""
        outputs, inputs = self._outputs(name or split), self._inputs(split, pictures)
        if (output := outputs.find(inputs)) is None:
            output = self.translate(split, pictures)
            outputs.keep(inputs, output, self._is_own)
        return output

    def _outputs(self, name: str) -> Outputs:
        return Outputs(self.run.folder, name, self.corpus.target_language)

    def _inputs(self, split: str, pictures: Sequence[str] | None) -> str:
        text, search = self.texts[split], section(SearchSettings, self.run.record.settings)
        features = {k: s.fingerprint(pictures or text.pictures) for k, s in self.stores.items()}
        return digest([self._weights_digest, asdict(search), text.source, features])

    @cached_property
    def _weights_digest(self) -> str:
        return tensors_digest(self.weights)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Read once, since training may be writing newer ones."""
        return self.run.load_weights()

    @property
    def _is_own(self) -> bool:
        record = self.run.record
        own = {self.run.locate(p).resolve() for p in (record.corpus_path, *record.feature_paths)}
        used = self.corpus.folder, *(store.folder for store in self.stores.values())
        return all(folder.resolve() in own for folder in used)


def as_scored(
    run: Run, corpus: Corpus, split: str, output: list[str]
) -> tuple[list[str], list[str]]:
    """Tokenised output and its references, in the form that the run's recipe scores."""
    if run.record.settings["scoring"] == "tokenized":
        return output, corpus.column(split, corpus.target_language)
    return detokenize(output, corpus.target_language), corpus.column(split, REFERENCES)
