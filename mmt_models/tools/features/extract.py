"""`mmt features`: from picture files to each kind of feature, in a store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from mmt_models.engine.files import progress_bar
from mmt_models.engine.store import SHARD_PICTURES, STORE, FeatureStore, name_conflict
from mmt_models.models.base import FeatureSpec
from mmt_models.models.errors import UserError, log
from mmt_models.tools.features.networks import (
    MOST_REGIONS,
    WHOLE_VIEW,
    Backbone,
    Detector,
    Regions,
    VisionEncoder,
)
from mmt_models.tools.features.pictures import (
    SHORT_SIDE,
    Loadable,
    file_digest,
    find_pictures,
    load_or_leave_out,
)

MOST_OBJECTS = 4
Images = Mapping[str, Image.Image]  # by name
COMPARED_PICTURES = 16
SAME_FEATURES = 0.2  # a relative difference above what rounding or shrinking a picture makes


@dataclass(frozen=True)
class Method:
    """How features are made."""

    kind: str
    backbone: str = "resnet50.a1_in1k"
    size: int | None = None
    detector: str = "facebook/detr-resnet-50"
    detector_size: int = 224
    norm: bool = True  # see Backbone
    crop: bool = False  # the backbone's own central crop, in place of the whole picture

    def kept_by(self, spec: FeatureSpec) -> "Method":
        """With the choices that an existing store keeps unasked."""
        crop = self.crop or not WHOLE_VIEW.items() <= spec.origin.items()
        return replace(self, norm=spec.origin.get("norm", False), crop=crop)

    def load_backbone(self, device: torch.device) -> Backbone | VisionEncoder:
        """timm's names have no slash, unless they begin with a source such as hf-hub:."""
        name, pooled = self.backbone, self.kind != "grid"
        is_timms = name.startswith(("hf-hub:", "hf_hub:", "local-dir:", "timm/"))
        if not is_timms and ("/" in name or (Path(name) / "config.json").is_file()):
            return VisionEncoder(name, self.size, pooled, device, self.crop)
        name = name.removeprefix("timm/")
        return Backbone(name, self.size, pooled, device, self.norm, self.crop)

    @classmethod
    def of(cls, spec: FeatureSpec) -> "Method":
        networks = {k: spec.origin[k] for k in ("backbone", "detector") if k in spec.origin}
        if not networks:
            raise UserError(
                f"The run's {spec.kind} features did not come from `mmt features`, so they cannot "
                "be made from picture files. Give --features with a store of these pictures."
            )
        size = spec.origin.get("input_size", [None])[-1]
        detector_size = spec.origin.get("detector_size", cls.detector_size)
        return cls(spec.kind, size=size, detector_size=detector_size, **networks).kept_by(spec)


class Extractor(Protocol):
    spec: FeatureSpec
    short_side: int  # of the pictures that it needs

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        """The `values`, and any `mask` and `boxes`, with a row for each picture."""


class BackboneExtractor:
    def __init__(self, method: Method, device: torch.device) -> None:
        self.network = network = method.load_backbone(device)
        self.short_side = max(SHORT_SIDE, 2 * network.origin["input_size"][-1])
        self.spec = FeatureSpec(method.kind, network.items, network.width, origin=network.origin)

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        return {"values": self.network(list(pictures.values())).half()}


class RegionExtractor:
    def __init__(self, method: Method, device: torch.device) -> None:
        self.detector = Detector(method.detector, method.detector_size, device)
        self.short_side = max(SHORT_SIDE, 2 * method.detector_size)
        names = self.detector.class_names
        self.spec = FeatureSpec("regions", MOST_REGIONS, len(names), names, self.detector.origin)

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        return _padded(self.detector(list(pictures.values())), MOST_REGIONS)


class StoredRegions:
    """Answers as a detector does, from a store that it has filled."""

    def __init__(self, store: FeatureStore) -> None:
        if store.spec.kind != "regions" or "boxes" not in store.parts:
            raise UserError(f"{store.folder} holds no regions with boxes.")
        self.store, self.spec, self.short_side = store, store.spec, SHORT_SIDE

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        for name in pictures:
            if name not in self.store:
                raise UserError(f"{self.store.folder} lacks {name}. Add it with `mmt features`.")
        _, values, mask, boxes = self.store.lookup(list(pictures))
        assert boxes is not None
        present = torch.ones(values.shape[:2], dtype=torch.bool) if mask is None else mask
        return {"values": values, "mask": present, "boxes": boxes}


class CropExtractor:
    """The pooled vector of the whole picture, then those of its objects."""

    def __init__(self, method: Method, regions: Extractor, device: torch.device) -> None:
        self.regions = regions
        self.network = method.load_backbone(device)
        origin = self.network.origin | regions.spec.origin
        self.short_side = max(regions.short_side, 4 * origin["input_size"][-1])  # for small objects
        self.spec = FeatureSpec("crops", 1 + MOST_OBJECTS, self.network.width, origin=origin)

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        found = self.regions(pictures)
        rows = zip(found["values"], found["boxes"], found["mask"], strict=True)
        boxes = [object_boxes(Regions(classes[mask], box[mask])) for classes, box, mask in rows]
        side, crops = self.spec.origin["input_size"][-1], []
        for picture, corners in zip(pictures.values(), boxes, strict=True):
            # An object is stretched to a square, so that a central crop keeps its ends.
            objects = [_crop(picture, box).resize((side, side)) for box in corners[1:].tolist()]
            crops += [picture, *objects]
        vectors = self.network(crops)[:, 0].split([len(corners) for corners in boxes])
        return _padded(list(zip(vectors, boxes, strict=True)), self.spec.items)


def make_extractor(
    method: Method, device: torch.device, regions: FeatureStore | None = None
) -> Extractor:
    if method.kind in ("grid", "pooled"):
        return BackboneExtractor(method, device)
    detector = RegionExtractor(method, device) if regions is None else StoredRegions(regions)
    return CropExtractor(method, detector, device) if method.kind == "crops" else detector


def object_boxes(regions: Regions) -> Tensor:
    """The whole picture, then the first few detections without those whose class has appeared."""
    classes = regions.classes[:MOST_OBJECTS].argmax(-1).tolist()
    firsts = [classes.index(kind) for kind in dict.fromkeys(classes)]
    return torch.cat([torch.tensor([[0.0, 0, 1, 1]]), regions.boxes[firsts]])


def _crop(picture: Image.Image, box: Sequence[float]) -> Image.Image:
    """At least one pixel."""
    width, height = picture.size
    left, top = min(int(box[0] * width), width - 1), min(int(box[1] * height), height - 1)
    right, bottom = math.ceil(box[2] * width), math.ceil(box[3] * height)
    return picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _padded(found: Sequence[tuple[Tensor, Tensor]], items: int) -> dict[str, Tensor]:
    values, boxes = (
        torch.stack([pad(rows, (0, 0, 0, items - len(rows))) for rows in part])
        for part in zip(*found, strict=True)
    )
    mask = torch.arange(items) < torch.tensor([len(rows) for rows, _ in found])[:, None]
    return {"values": values.half(), "mask": mask, "boxes": boxes.float()}


def extract_into_store(
    images: Path, out: Path, method: Method, device: torch.device, regions: Path | None = None
) -> None:
    """Adds to the store at `out` each picture under `images` that it lacks."""
    with find_pictures(images) as pictures:
        log.info(f"Device: {device}.")
        if STORE.is_at(out):
            method = method.kept_by(FeatureStore(out).spec)
        boxes = FeatureStore(regions) if regions else None
        extractor = make_extractor(method, device, boxes)
        store = FeatureStore(out, extractor.spec)
        files = {first.listed_as: first for first, *_ in pictures.values()}
        reading = progress_bar(files.items(), desc="read", unit="picture", leave=False, delay=1)
        sources = {name: found for name, file in reading if (found := file_digest(file))}
        for holder in (store, boxes) if boxes else (store,):
            held = (name for name in sources if name in holder)
            if others := [n for n in held if holder.source(n) not in (None, sources[n])]:
                raise name_conflict(holder.folder, others)
        unknown = {n: files[n] for n in sources if n in store and not store.source(n)}
        _compare_features(store, extractor, unknown)
        fill(store, {n: files[n] for n in sources if n not in store}, extractor, device, sources)
        read = (copies for copies in pictures.values() if copies[0].listed_as in sources)
        store.add_folders([file.listed_as for copies in read for file in copies])
    if not len(store):
        raise UserError(f"None of the pictures in {images} could be read.")
    log.info(f"{out} holds {len(store):,} pictures.")


def _compare_features(
    store: FeatureStore, extractor: Extractor, files: Mapping[str, Loadable]
) -> None:
    """Shards of format 1 do not know their pictures' bytes, so some are extracted again."""
    others = []
    for name in list(files)[:: len(files) // COMPARED_PICTURES + 1]:
        if picture := load_or_leave_out(files[name], extractor.short_side):
            ours, theirs = extractor({name: picture})["values"], store.lookup([name]).values
            if store.spec.kind != "grid":  # The order of detections may differ.
                ours, theirs = (
                    x[:, :1] if store.spec.kind == "crops" else x.amax(1) for x in (ours, theirs)
                )
            if (ours.float() - theirs).norm() > SAME_FEATURES * theirs.float().norm():
                others.append(name)
    if others:
        raise name_conflict(store.folder, others)


def fill(
    store: FeatureStore,
    files: Mapping[str, Loadable],
    extractor: Extractor,
    device: torch.device,
    sources: Mapping[str, str] | None = None,
) -> None:
    """Stores each picture that can be read under its name, and reports the others."""
    # On a CPU, small batches keep the activations in the cache.
    batch_size = 4 if device.type == "cpu" else 32
    waiting = iter(progress_bar(files.items(), desc=store.spec.kind, unit="picture", delay=1))
    for _ in range(0, len(files), SHARD_PICTURES):
        names: list[str] = []
        found = []
        for _ in range(0, SHARD_PICTURES, batch_size):
            pictures = {
                name: picture
                for name, file in islice(waiting, min(batch_size, SHARD_PICTURES))
                if (picture := load_or_leave_out(file, extractor.short_side))
            }
            if pictures:
                names += pictures
                found.append(extractor(pictures))
        if names:
            arrays = {part: torch.cat([f[part] for f in found]).numpy() for part in found[0]}
            store.add(names, sources=sources, **arrays)
