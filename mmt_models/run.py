"""The run folder: all that a trained model needs, with nothing in it a pickle."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from types import GenericAlias
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from capsroute import ContextRouting, DynamicRouting
from mmt_models.data.batches import Example, Stores
from mmt_models.data.corpus import Corpus
from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.data.text import Subwords, tokenize
from mmt_models.errors import UserError
from mmt_models.files import atomic
from mmt_models.folders import Format
from mmt_models.models.base import SYSTEMS, DataShape, Model, System, find_system
from mmt_models.settings import SHARED_SECTIONS, resolve

log = logging.getLogger(__name__)

RUN = Format("run", "run.json", 1, "mmt train")
WEIGHTS = "model.safetensors"
SOURCE_SUBWORDS, TARGET_SUBWORDS = "source.subwords", "target.subwords"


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
    corpus_path: str
    feature_paths: list[str]
    plugin: str | None  # the name of the file that adds the model
    started_from: str | None  # a digest of the weights


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    source_subwords: Subwords
    target_subwords: Subwords

    @classmethod
    def open(cls, folder: Path) -> "Run":
        types = {
            key.name: key.type.__origin__ if isinstance(key.type, GenericAlias) else key.type
            for key in fields(RunRecord)
        }
        record = RunRecord(**RUN.read(folder, **types))
        if record.plugin and record.model not in SYSTEMS:
            raise UserError(
                f"{folder} needs the plug-in {record.plugin}, which adds the model {record.model}. "
                "Name the file with --plugin, or in Python import it first."
            )
        sections = *SHARED_SECTIONS, *find_system(record.model).sections
        try:
            # A setting that is younger than the run takes its default.
            record.settings.update(resolve(sections, record.settings, {}))
            subwords = [(folder / name).read_bytes() for name in (SOURCE_SUBWORDS, TARGET_SUBWORDS)]
            run = cls(folder, record, *map(Subwords, subwords))
            run.specs  # noqa: B018
        except (FileNotFoundError, RuntimeError, TypeError, UserError) as error:
            raise RUN.damaged(folder, error) from None
        return run

    def save(self) -> None:
        for name, subwords in (
            (SOURCE_SUBWORDS, self.source_subwords),
            (TARGET_SUBWORDS, self.target_subwords),
        ):
            with atomic(self.folder / name) as scratch:
                scratch.write_bytes(subwords.model)
        RUN.write(self.folder, asdict(self.record))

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
            self.source_subwords.encode(tokenize(classes, self.record.source_language)),
        )
        model = self.system.build(self.record.settings, data).to(device)
        log.info(f"Device: {device}. Routing back end: {routing_backend(model)}.")
        return model

    @property
    def is_finished(self) -> bool:
        path = self.folder / WEIGHTS
        return path.exists() and "unfinished_at_step" not in load_tensors(path)[1]

    def load_weights(self) -> dict[str, Tensor]:
        if not (self.folder / WEIGHTS).exists():
            raise UserError(
                f"{self.folder} has no {WEIGHTS} yet. Run its `mmt train` command again."
            )
        weights, metadata = load_tensors(self.folder / WEIGHTS)
        if "unfinished_at_step" in metadata:
            log.warning(f"{self.folder} is unfinished, at step {metadata['unfinished_at_step']}.")
        return weights

    def load_model(self, device: torch.device) -> Model:
        weights = self.load_weights()
        with torch.random.fork_rng(devices=[]):
            model = self.new_model(device)
        load_weights(model, weights, self.folder / WEIGHTS)
        return model.eval()

    def open_stores(self, paths: Sequence[Path]) -> Stores:
        """The given features, or else those of training, if they are what the model reads."""
        if not self.translates_with_pictures:
            if paths:
                log.warning(f"{self.why_no_pictures}, so the features are not used.")
            return {}
        paths = paths or [Path(path) for path in self.record.feature_paths]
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


def routing_backend(model: Model) -> str:
    names = set()
    for module in model.modules():
        try:
            if isinstance(module, ContextRouting):
                no_capsules = module.query_weight.new_empty(0, 0, module.capsule_dim)
                names.add(module.prepare(no_capsules).backend)
            elif isinstance(module, DynamicRouting):
                names.add(module.chosen_backend())
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(str(error)) from None
    return ", ".join(sorted(names)) or "none (this model does not route)"


def find_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"The device {name} cannot be used: {cause}. Try --device cpu.") from None
    return torch.device(name)


def save_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    # safetensors refuses tensors that share memory.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(save(copies, metadata or None))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy it again.") from None


def load_weights(model: Model, weights: dict[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"{path} does not fit its run's settings and subwords: {error!s:.300}"
        ) from None
