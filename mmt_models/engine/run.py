"""The run folder: all that a trained model needs, with nothing in it a pickle."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.common.folders import Format, digest
from mmt_models.common.settings import RUN_TIME_KEYS, SHARED_SECTIONS, resolve
from mmt_models.common.tensors import Saved, load_tensors
from mmt_models.common.writing import write_file
from mmt_models.data.batches import Example, Stores
from mmt_models.data.corpus import TRAIN, Corpus
from mmt_models.data.moses import tokenize
from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.data.tokenizer import Subwords
from mmt_models.engine.backends import check_backends
from mmt_models.models.base import SYSTEMS, DataShape, Model, System, find_system

log = logging.getLogger(__name__)

RUN = Format("run", "run.json", 2, "mmt train")
WEIGHTS = "model.safetensors"
UNFINISHED = "unfinished_at_step"  # in its metadata
SOURCE_SUBWORDS, TARGET_SUBWORDS = "source.subwords", "target.subwords"
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json."""

    model: str
    recipe: str
    settings: dict[str, Any]
    source_language: str
    target_language: str
    features: dict[str, dict[str, Any]]  # each kind's FeatureSpec
    data_digest: str
    corpus_path: str  # from the run's folder, as are the features'
    feature_paths: list[str]
    plugin: str | None  # the name of the file that adds the model
    started_from: str | None  # a digest of the weights
    tokenizer: int
    allow_missing_pictures: bool
    validation_digest: str | None
    pictures_digest: str | None
    id: str | None  # which the run's weights and checkpoint carry; None if it began in format 1


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    source_subwords: Subwords
    target_subwords: Subwords

    @classmethod
    def open(cls, folder: Path) -> "Run":
        content = RUN.read(folder)
        if content["format"] == 1:
            content = _from_format_1(folder, content)
        record = RunRecord(
            **RUN.entries(folder, content, **{f.name: f.type for f in fields(RunRecord)})
        )
        (digests,) = RUN.entries(folder, content, digests=dict[str, str | None]).values()
        RUN.check_names(folder, record.source_language, record.target_language, *record.features)
        if record.plugin and record.model not in SYSTEMS:
            raise UserError(
                f"{folder} needs the plug-in {record.plugin}, which adds the model {record.model}. "
                "Name the file with --plugin, or in Python import it first."
            )
        sections = *SHARED_SECTIONS, *find_system(record.model).sections
        subwords = []
        for name in (SOURCE_SUBWORDS, TARGET_SUBWORDS):
            try:
                subwords.append(Subwords(RUN.read_file(folder, name, digests.get(name, ""))))
            except RuntimeError:
                raise RUN.damaged(folder, f"{name} is not a SentencePiece model") from None
        run = cls(folder, record, *subwords)
        try:
            # A setting that the run does not use, or that is younger, takes its default.
            record.settings.update(resolve(sections, _recorded(record.settings), {}))
            run.specs  # noqa: B018
        except (TypeError, UserError) as error:
            raise RUN.damaged(folder, error) from None
        return run

    def save(self) -> None:
        files = {SOURCE_SUBWORDS: self.source_subwords, TARGET_SUBWORDS: self.target_subwords}
        for name, subwords in files.items():
            write_file(self.folder, name, subwords.model)
        digests = {name: digest(subwords.model) for name, subwords in files.items()}
        settings = used_settings(self.record)
        RUN.write(self.folder, asdict(self.record) | {"settings": settings, "digests": digests})

    def locate(self, path: str) -> Path:
        """A path of run.json."""
        return Path(os.path.normpath(self.folder.resolve() / path))

    def open_corpus(self, folder: Path | None) -> Corpus:
        """The given corpus, or else that of training."""
        if folder is None:
            folder = self.locate(self.record.corpus_path)
            if (
                not folder.exists()
                or Corpus(folder).read(TRAIN).digest() != self.record.data_digest
            ):
                raise UserError(
                    f"The corpus of {self.folder} is no longer at {folder}. Name it with --corpus."
                )
        corpus = Corpus(folder)
        self.check_languages(corpus)
        return corpus

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        dtype = PRECISIONS[self.record.settings["precision"]]
        return torch.autocast(device.type, dtype, enabled=dtype is not None)

    def decoding_precision(self, device: torch.device) -> AbstractContextManager[Any]:
        """That of training, on a GPU. Most CPUs are far slower in 16 bits."""
        return self.autocast(device) if device.type == "cuda" else nullcontext()

    def tokenize(self, lines: Sequence[str], language: str) -> list[str]:
        return tokenize(lines, language, self.record.tokenizer)

    @property
    def system(self) -> System:
        return find_system(self.record.model)

    def check_languages(self, corpus: Corpus, remedy: str = "") -> None:
        ours = f"{self.record.source_language}-{self.record.target_language}"
        if corpus.languages != ours:
            cause = f"{corpus.folder} is {corpus.languages}, but {self.folder} translates {ours}."
            raise UserError(f"{cause} {remedy}".rstrip())

    @property
    def translates_with_pictures(self) -> bool:
        return bool(self.record.features) and self.system.translates_with_pictures

    @property
    def why_no_pictures(self) -> str:
        why = "sees pictures in training only" if self.record.features else "reads text only"
        return f"{self.record.model} {why}"

    @property
    def specs(self) -> dict[str, FeatureSpec]:
        return {kind: FeatureSpec(**spec) for kind, spec in self.record.features.items()}

    def encode(
        self, source: Sequence[str], target: Sequence[str], pictures: Sequence[str]
    ) -> list[Example]:
        columns = self.source_subwords.encode(source), self.target_subwords.encode(target), pictures
        return [Example(*row) for row in zip(*columns, strict=True)]

    def new_model(self, device: torch.device) -> Model:
        """The run's model with fresh weights."""
        classes = [name for spec in self.specs.values() for name in spec.class_names]
        data = DataShape(
            len(self.source_subwords),
            len(self.target_subwords),
            self.specs,
            self.source_subwords.encode(self.tokenize(classes, self.record.source_language)),
        )
        model = self.system.build(self.record.settings, data).to(device)
        check_backends(model)
        log.info(f"Device: {device}.")
        return model

    def load(self, name: str) -> Saved:
        """The weights or the checkpoint, if they are this run's."""
        saved = load_tensors(self.folder / name)
        if saved.metadata.get("run") != self.record.id:
            raise UserError(f"{self.folder / name} belongs to another run. Put this run's back.")
        return saved

    @property
    def is_finished(self) -> bool:
        return (self.folder / WEIGHTS).exists() and UNFINISHED not in self.load(WEIGHTS).metadata

    def load_weights(self) -> dict[str, Tensor]:
        if not (self.folder / WEIGHTS).exists():
            raise UserError(
                f"{self.folder} has no {WEIGHTS} yet. Run its `mmt train` command again."
            )
        weights, metadata = self.load(WEIGHTS)
        if UNFINISHED in metadata:
            log.warning(f"{self.folder} is unfinished, at step {metadata[UNFINISHED]}.")
        return weights

    def load_model(self, device: torch.device, weights: dict[str, Tensor] | None = None) -> Model:
        weights = weights or self.load_weights()
        with torch.random.fork_rng(devices=[]), self.decoding_precision(device):
            model = self.new_model(device)
        load_weights(model, weights, self.folder / WEIGHTS)
        return model.eval()

    def open_stores(self, paths: Sequence[Path]) -> Stores:
        """The given features, or else those of training, if they are what the model reads."""
        if not self.translates_with_pictures:
            if paths:
                log.warning(f"{self.why_no_pictures}, so the features are not used.")
            return {}
        if not paths:
            paths = list(map(self.locate, self.record.feature_paths))
            if gone := [path for path in paths if not path.exists()]:
                raise UserError(
                    f"The features of {self.folder} are no longer at {gone[0]}. Name them with "
                    "--features."
                )
        stores = open_stores(self.system, paths)
        for kind, store in stores.items():
            for key in ("width", "class_names", "origin"):
                found, wanted = getattr(store.spec, key), getattr(self.specs[kind], key)
                if found != wanted:
                    raise UserError(
                        f"{store.folder} has {key} {found!s:.300}, but {self.folder} was trained "
                        f"on {wanted!s:.300}. Make the features as they were made for training."
                    )
        return stores


def path_from(run: Path, folder: Path) -> str:
    """Relative, so that both can move together, unless all that they share is the root."""
    run, folder = run.resolve(), folder.resolve()
    is_near = run.parts[:2] == folder.parts[:2]
    return Path(os.path.relpath(folder, run) if is_near else folder).as_posix()


def used_settings(record: RunRecord) -> dict[str, Any]:
    return _recorded(find_system(record.model).used(record.settings))


def _recorded(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in RUN_TIME_KEYS}


def _from_format_1(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """It has absolute paths. If they are gone, the run's whole project may have moved."""
    paths = RUN.entries(folder, content, corpus_path=str, feature_paths=list[str])

    def found(path: str) -> str:
        beside = folder.resolve().parent / Path(path).name
        return str(beside) if not os.path.exists(path) and beside.exists() else path  # noqa: PTH110

    return content | {
        "corpus_path": found(paths["corpus_path"]),
        "feature_paths": list(map(found, paths["feature_paths"])),
        "tokenizer": 1,
        "allow_missing_pictures": False,
        "digests": dict.fromkeys((SOURCE_SUBWORDS, TARGET_SUBWORDS)),
    }


def open_stores(system: System, paths: Sequence[Path]) -> Stores:
    """One store for each kind of feature that the system reads, and no others."""
    stores: dict[str, FeatureStore] = {}
    for store in map(FeatureStore, paths):
        if (other := stores.setdefault(store.spec.kind, store)) is not store:
            raise UserError(
                f"{other.folder} and {store.folder} both hold {store.spec.kind} features. Give one "
                "store of each kind; `mmt features` adds pictures to an existing store."
            )
    if not system.accepts(stores):
        related = (other for other in SYSTEMS.values() if other.family == system.family)
        fitting = [other.name for other in related if other.accepts(stores)]
        raise UserError(
            f"{system.name} reads {_kinds(system.reads)}, but --features gives {_kinds(stores)}. "
            "Change --features" + (f", or use the model {fitting[0]}." if fitting else ".")
        )
    return stores


def _kinds(kinds: Stores | Sequence[str]) -> str:
    return f"{' and '.join(kinds) or 'no'} features"


def find_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"The device {name} cannot be used: {cause}. Try --device cpu.") from None
    return torch.device(name)


def load_weights(model: Model, weights: dict[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit its run's settings and subwords: {error!s:.300}"
        ) from None
