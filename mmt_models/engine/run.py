"""The run folder: all that a trained model needs, with nothing in it a pickle."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmt_models.engine.batches import Example, FeatureSet, pad_tokens
from mmt_models.engine.corpus import TRAIN, Corpus, Split
from mmt_models.engine.files import path_inside, write_file
from mmt_models.engine.folders import DamagedTensors, digest, load_tensors
from mmt_models.engine.record import RUN, WEIGHTS, RunRecord, read_record
from mmt_models.engine.settings import RUN_TIME_KEYS
from mmt_models.engine.systems import SYSTEMS, System, check_used, find_system
from mmt_models.engine.text import TextForm
from mmt_models.models.base import Batch
from mmt_models.models.errors import UserError, log
from mmt_models.models.settings import Settings
from mmt_models.models.tokenizer import Tokenizer

UNFINISHED = "unfinished_at_step"  # in its metadata
TEXT_STAGE = "text-stage"  # the run inside it that is its first stage, if it has two
TOKENIZERS = "source.subwords", "target.subwords"


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    source_tokenizer: Tokenizer
    target_tokenizer: Tokenizer
    choices: Settings = field(default_factory=dict)  # of one command, which the folder never holds

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if RUN.is_at(folder / TEXT_STAGE) and not RUN.is_at(folder):
            raise UserError(
                f"{folder} is still in its first stage, and has seen no picture. Repeat its `mmt "
                f"train` command to go on, or use the text-only run {folder / TEXT_STAGE}."
            )
        record = read_record(folder)
        RUN.check_names(folder, record.source_language, record.target_language, *record.features)
        if record.plugin and record.model not in SYSTEMS:
            raise UserError(
                f"{folder} needs the plug-in {record.plugin}, which adds the model {record.model}. "
                "Name the file with --plugin, or in Python import it first."
            )
        system, tokenizers = find_system(record.model), []
        is_unlisted = record.first_format == 1 and record.digests is None
        for name in TOKENIZERS:
            wanted = None if is_unlisted else (record.digests or {}).get(name, "")
            try:
                tokenizers.append(system.tokenizer.from_bytes(RUN.read_file(folder, name, wanted)))
            except ValueError as error:
                raise RUN.damaged(folder, f"{name}: {error}") from None
        try:  # A setting that is younger than the run takes its default.
            settings = system.resolve(recorded(record.settings))
        except UserError as error:
            raise RUN.damaged(folder, error) from None
        return cls(folder, replace(record, settings=settings), tokenizers[0], tokenizers[1])

    def save(self) -> None:
        digests, tokenizers = {}, (self.source_tokenizer, self.target_tokenizer)
        for name, tokenizer in zip(TOKENIZERS, tokenizers, strict=True):
            write_file(self.folder, name, content := tokenizer.to_bytes())
            digests[name] = digest(content)
        record = replace(self.record, settings=recorded(self.record.settings), digests=digests)
        RUN.write(self.folder, asdict(record))

    @property
    def system(self) -> System:
        return find_system(self.record.model)

    @property
    def settings(self) -> Settings:
        return {**self.record.settings, **self.choices}

    def with_choices(self, choices: Settings) -> "Run":
        check_used(self.system, choices, self.settings)
        settings = self.system.resolve({**self.settings, **choices})
        return replace(self, choices={key: settings[key] for key in (*self.choices, *choices)})

    @property
    def translates_with_pictures(self) -> bool:
        return bool(self.record.features) and self.system.translates_with_pictures

    @property
    def why_no_pictures(self) -> str:
        why = "sees pictures in training only" if self.record.features else "reads text only"
        return f"{self.record.model} {why}"

    @property
    def form(self) -> TextForm:
        record = self.record
        return TextForm(record.source_language, record.target_language, record.tokenizer)

    def encode(self, text: Split) -> list[Example]:
        source = self.source_tokenizer.encode(text.source)
        target = self.target_tokenizer.encode_target(text.target)
        rows = zip(source, target, text.pictures, text.source, strict=True)
        return [Example(*row) for row in rows]

    def collate(
        self,
        examples: Sequence[Example],
        features: FeatureSet,
        device: torch.device,
        is_training: bool = False,
    ) -> Batch:
        source, target, pictures, *_ = zip(*examples, strict=True)
        found = features.lookup(pictures)
        if not is_training:  # The pictures of training are what sets the bounds.
            for kind in found.keys() & self.record.picture_sizes.keys():
                found[kind] = self.record.picture_sizes[kind].bound(found[kind])
        return Batch(
            *pad_tokens(source, self.source_tokenizer, device),
            *pad_tokens(target, self.target_tokenizer, device),
            {kind: one.to(device) for kind, one in found.items()},
        )

    def load(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The weights or the checkpoint with its metadata, if they are this run's."""
        tensors, metadata = load_tensors(self.folder / name)
        if metadata.get("run") != self.record.id:
            raise UserError(f"{self.folder / name} belongs to another run. Put this run's back.")
        return tensors, metadata

    @property
    def is_finished(self) -> bool:
        """Not if its weights are missing or damaged, which training puts right."""
        try:
            return UNFINISHED not in self.load(WEIGHTS)[1]
        except DamagedTensors:
            return False

    def load_weights(self) -> dict[str, Tensor]:
        if not (self.folder / WEIGHTS).exists():
            raise UserError(f"{self.folder} has no {WEIGHTS} yet. Run `mmt train` on it again.")
        weights, metadata = self.load(WEIGHTS)
        if UNFINISHED in metadata:
            log.warning(f"{self.folder} is unfinished, at step {metadata[UNFINISHED]}.")
        return weights

    def locate(self, path: str) -> Path:
        """A path of run.json."""
        return Path(os.path.normpath(self.folder.resolve() / path))

    def open_corpus(self, folder: Path | None) -> Corpus:
        """The given corpus, or else that of training."""
        if folder is None:
            folder = self.locate(self.record.corpus_path)
            if not (folder.exists() and self.was_trained_on(Corpus(folder))):
                raise UserError(
                    f"The corpus of {self.folder} is no longer at {folder}. Name it with --corpus."
                )
        corpus = Corpus(folder)
        self.check_languages(corpus)
        return corpus

    def was_trained_on(self, corpus: Corpus) -> bool:
        return corpus.read(TRAIN).digest() == self.record.data_digest

    def check_languages(self, corpus: Corpus, remedy: str = "") -> None:
        ours, theirs = self.form, corpus.form
        if theirs.languages != ours.languages:
            raise UserError(
                f"{corpus.folder} is {theirs.languages}, but {self.folder} translates "
                f"{ours.languages}. {remedy}".rstrip()
            )
        if theirs.is_raw != ours.is_raw:
            forms = ("tokenised", "raw") if ours.is_raw else ("raw", "tokenised")
            raise UserError(
                f"{corpus.folder} holds {forms[0]} text, but {self.folder} was trained on "
                f"{forms[1]} text. Prepare the corpus {'with' if ours.is_raw else 'without'} --raw."
            )

    def open_features(self, paths: Sequence[Path], as_in_training: bool = False) -> FeatureSet:
        """The given ones, or else those of training. By default, only if translation uses them."""
        if not (self.record.features if as_in_training else self.translates_with_pictures):
            if paths:
                log.warning(f"{self.why_no_pictures}, so the features are not used.")
            return FeatureSet(self.record.features)
        if not paths:
            paths = list(map(self.locate, self.record.feature_paths))
            if gone := [path for path in paths if not path.exists()]:
                raise UserError(
                    f"The features of {self.folder} are no longer at {gone[0]}. Name them with "
                    "--features."
                )
        features = FeatureSet.open(paths)
        self.system.check_kinds(features.specs, self.record.features)
        for kind, store in features.stores.items():
            for key in ("width", "class_names", "origin"):
                found, wanted = getattr(store.spec, key), getattr(self.record.features[kind], key)
                if found != wanted:
                    raise UserError(
                        f"{store.folder} has {key} {found!s:.300}, but {self.folder} was trained "
                        f"on {wanted!s:.300}. Make the features as they were made for training."
                    )
        return features


def recorded(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in RUN_TIME_KEYS}


def path_from(run: Path, folder: Path) -> str:
    """Relative, so that both can move together, unless all that they share is the root."""
    run, folder = run.resolve(), folder.resolve()
    is_near = run.parts[:2] == folder.parts[:2]
    return Path(os.path.relpath(folder, run) if is_near else folder).as_posix()


def keep_finished(run: Run, step: int) -> None:
    """It translates, and other runs can start from it. Only the checkpoint is left out."""
    record, folder = run.record, path_inside(run.folder, f"step-{step}/{WEIGHTS}").parent
    if RUN.is_at(folder):  # An attempt that was stopped has kept it, with its own max_steps.
        return
    corpus = path_from(folder, run.locate(record.corpus_path))
    features = [path_from(folder, run.locate(path)) for path in record.feature_paths]
    write_file(folder, WEIGHTS, (run.folder / WEIGHTS).read_bytes())
    record = replace(record, corpus_path=corpus, feature_paths=features)
    replace(run, folder=folder, record=record).save()
    log.info(f"The finished model is kept in {folder}.")
