"""Fills a feature store from picture files."""

import logging
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import torch

from mmt_models.common.errors import UserError
from mmt_models.common.progress import progress_bar
from mmt_models.data.shards import STORE
from mmt_models.data.store import SHARD_PICTURES, FeatureStore, name_conflict
from mmt_models.features.extractors import Extractor, Method, make_extractor
from mmt_models.features.pictures import Loadable, file_digest, find_pictures, load_or_leave_out

log = logging.getLogger(__name__)

COMPARED_PICTURES = 16
SAME_FEATURES = 0.2  # a relative difference above what rounding or shrinking a picture makes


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
