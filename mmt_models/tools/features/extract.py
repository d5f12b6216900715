"""`mmt features`: from picture files to each kind of feature, in a store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from mmt_models.engine.files import progress_bar
from mmt_models.engine.store import SHARD_PICTURES, STORE, FeatureStore, name_conflict, sample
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


class Extractor:
    """Makes one kind of feature with a backbone, a detector, or for crops both."""

    def __init__(self, method: Method, device: torch.device, regions: FeatureStore | None) -> None:
        """A store of `regions` takes the place of the detector that has filled it."""
        self.device, self.regions, kind, origin = device, regions, method.kind, {}
        self.short_side = SHORT_SIDE  # of the pictures that it needs
        if regions is not None:
            if regions.spec.kind != "regions" or "boxes" not in regions.parts:
                raise UserError(f"{regions.folder} holds no regions with boxes.")
            origin = regions.spec.origin
        elif kind in ("regions", "crops"):
            self.detector = Detector(method.detector, method.detector_size, device)
            self.short_side, origin = max(SHORT_SIDE, 2 * self.detector.size), self.detector.origin
        if kind == "regions":
            names = self.detector.class_names
            self.spec = FeatureSpec(kind, MOST_REGIONS, len(names), names, origin)
        else:
            self.backbone = network = method.load_backbone(device)
            # A small object needs more of the picture's pixels.
            items, zoom = (1 + MOST_OBJECTS, 4) if kind == "crops" else (network.items, 2)
            self.spec = FeatureSpec(kind, items, network.width, origin=network.origin | origin)
            self.short_side = max(self.short_side, zoom * network.origin["input_size"][-1])

    @classmethod
    def of(cls, spec: FeatureSpec, device: torch.device) -> "Extractor":
        """The one that made a run's features."""
        names = "backbone", "detector", "detector_size"
        if not (made_by := {key: spec.origin[key] for key in names if key in spec.origin}):
            raise UserError(
                f"The run's {spec.kind} features did not come from `mmt features`, so they cannot "
                "be made from picture files. Give --features with a store of these pictures."
            )
        method = Method(spec.kind, size=spec.origin.get("input_size", [None])[-1], **made_by)
        if (extractor := cls(method.kept_by(spec), device, None)).spec != spec:
            raise UserError(
                f"The {spec.kind} features would now be made as {extractor.spec.origin}, but the "
                f"run was trained on {spec.origin}. Give --features."
            )
        return extractor

    def __call__(self, pictures: Images) -> dict[str, Tensor]:
        """The `values`, and any `mask` and `boxes`, with a row for each picture."""
        if self.spec.kind in ("grid", "pooled"):
            return {"values": self.backbone(list(pictures.values())).half()}
        if self.spec.kind == "regions":
            return _padded(self._detect(pictures), MOST_REGIONS)
        boxes = list(map(object_boxes, self._detect(pictures)))
        side, crops = self.spec.origin["input_size"][-1], []
        for picture, corners in zip(pictures.values(), boxes, strict=True):
            # An object is stretched to a square, so that a central crop keeps its ends.
            objects = [_crop(picture, box).resize((side, side)) for box in corners[1:].tolist()]
            crops += [picture, *objects]
        vectors = self.backbone(crops)[:, 0].split([len(corners) for corners in boxes])
        return _padded(list(zip(vectors, boxes, strict=True)), self.spec.items)

    def _detect(self, pictures: Images) -> list[Regions]:
        if self.regions is None:  # Rounded as in a store, so that both choose the same objects.
            return [Regions(x.half(), boxes) for x, boxes in self.detector(list(pictures.values()))]
        if lacking := [name for name in pictures if name not in self.regions]:
            raise UserError(
                f"{self.regions.folder} lacks {lacking[0]}. Add it with `mmt features`."
            )
        _, values, mask, boxes = self.regions.lookup(list(pictures))
        assert boxes is not None
        rows = enumerate([slice(None)] * len(values) if mask is None else mask)
        return [Regions(values[n, present], boxes[n, present]) for n, present in rows]

    def fill(
        self, store: FeatureStore, files: Mapping[str, Loadable], sources: Mapping[str, str] = {}
    ) -> None:
        """Stores each picture that can be read under its name, and reports the others."""
        # On a CPU, small batches keep the activations in the cache.
        batch_size = min(4 if self.device.type == "cpu" else 32, SHARD_PICTURES)
        waiting = iter(progress_bar(files.items(), desc=store.spec.kind, unit="picture", delay=1))
        for _ in range(0, len(files), SHARD_PICTURES):
            names, found = list[str](), []
            for _ in range(0, SHARD_PICTURES, batch_size):
                some = islice(waiting, batch_size)
                pictures = {n: x for n, f in some if (x := load_or_leave_out(f, self.short_side))}
                if pictures:
                    names += pictures
                    found.append(self(pictures))
            if names:
                arrays = {part: torch.cat([f[part] for f in found]).numpy() for part in found[0]}
                store.add(names, sources=sources, **arrays)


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
        extractor = Extractor(method, device, boxes)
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
        extractor.fill(store, {n: files[n] for n in sources if n not in store}, sources)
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
    for name in sample(list(files), COMPARED_PICTURES):
        if picture := load_or_leave_out(files[name], extractor.short_side):
            ours, theirs = extractor({name: picture})["values"], store.lookup([name]).values
            if store.spec.kind == "crops":  # The order of detections may differ.
                ours, theirs = ours[:, :1], theirs[:, :1]
            elif store.spec.kind == "regions":
                ours, theirs = ours.amax(1), theirs.amax(1)
            if (ours.float() - theirs).norm() > SAME_FEATURES * theirs.float().norm():
                others.append(name)
    if others:
        raise name_conflict(store.folder, others)
