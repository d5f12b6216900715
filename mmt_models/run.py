"""The run folder: all that a trained model needs, with nothing in it a pickle."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from capsroute import ContextRouting
from mmt_models.data.batches import Example, Stores
from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.data.text import Subwords, tokenize
from mmt_models.errors import UserError
from mmt_models.files import atomic, read_manifest, write_manifest
from mmt_models.models.base import SYSTEMS, DataShape, Model, System, find_system

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "run.json"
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


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    source_subwords: Subwords
    target_subwords: Subwords

    @classmethod
    def open(cls, folder: Path) -> "Run":
        content = read_manifest(folder / MANIFEST, FORMAT, "run", "mmt train")
        del content["format"]
        try:
            subwords = [(folder / name).read_bytes() for name in (SOURCE_SUBWORDS, TARGET_SUBWORDS)]
            return cls(folder, RunRecord(**content), *map(Subwords, subwords))
        except (FileNotFoundError, RuntimeError, TypeError) as error:
            raise UserError(f"The run {folder} is damaged ({error}). Copy it again.") from None

    def create(self) -> None:
        with atomic(self.folder) as scratch:
            write_manifest(scratch / MANIFEST, FORMAT, asdict(self.record))
            (scratch / SOURCE_SUBWORDS).write_bytes(self.source_subwords.model)
            (scratch / TARGET_SUBWORDS).write_bytes(self.target_subwords.model)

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
        model = find_system(self.record.model).build(self.record.settings, data).to(device)
        log.info(f"Device: {device}. Routing back end: {routing_backend(model)}.")
        return model

    def load_model(self, device: torch.device) -> Model:
        if not (self.folder / WEIGHTS).exists():
            raise UserError(
                f"{self.folder} has no {WEIGHTS} yet. Run its `mmt train` command again."
            )
        weights, metadata = load_tensors(self.folder / WEIGHTS)
        if "unfinished_at_step" in metadata:
            log.warning(f"{self.folder} is unfinished, at step {metadata['unfinished_at_step']}.")
        with torch.random.fork_rng(devices=[]):
            model = self.new_model(device)
        load_weights(model, weights, self.folder / WEIGHTS)
        return model.eval()

    def open_stores(self, paths: Sequence[Path]) -> Stores:
        """The given features, or else those of training, if they are what the model reads."""
        if not self.specs:
            if paths:
                log.warning(f"{self.record.model} reads text only, so the features are not used.")
            return {}
        paths = paths or [Path(path) for path in self.record.feature_paths]
        stores = open_stores(find_system(self.record.model), paths)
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
    if set(stores) != set(system.reads):
        fitting = [other.name for other in SYSTEMS.values() if set(other.reads) == set(stores)]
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
        if isinstance(module, ContextRouting):
            try:
                no_capsules = module.query_weight.new_empty(0, 0, module.capsule_dim)
                names.add(module.prepare(no_capsules).backend)
            except (RuntimeError, ValueError) as error:
                raise UserError(str(error)) from None
    return ", ".join(sorted(names)) or "none (text only)"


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
    with atomic(path) as scratch:
        scratch.write_bytes(save({k: v.contiguous() for k, v in tensors.items()}, metadata or None))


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
        raise UserError(f"{path} does not fit the settings in {MANIFEST}: {error!s:.300}") from None
