"""Fills a feature store from picture files."""

import logging
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from mmt_models.data.store import FeatureStore
from mmt_models.errors import UserError
from mmt_models.vision.extractors import Extractor, Method, make_extractor
from mmt_models.vision.pictures import UNREADABLE, PictureFile, find_pictures, load_picture

log = logging.getLogger(__name__)

SHARD_PICTURES = 256


def extract_features(
    images: Path, out: Path, method: Method, device: torch.device, regions: Path | None = None
) -> None:
    """Adds to the store at `out` each picture under `images` that it lacks."""
    with find_pictures(images) as pictures:
        log.info(f"Device: {device}.")
        extractor = make_extractor(method, device, FeatureStore(regions) if regions else None)
        store = FeatureStore(out, extractor.spec)
        wanted = {file.name: file for file in pictures.values() if file.name not in store}
        fill(store, extractor, wanted, device)
    if not len(store):
        raise UserError(f"None of the pictures in {images} could be read.")
    log.info(f"{out} holds {len(store):,} pictures.")


def fill(
    store: FeatureStore,
    extractor: Extractor,
    files: Mapping[str, PictureFile],
    device: torch.device,
) -> None:
    """Stores each file that can be read under its name, and reports the others."""
    # On a CPU, small batches keep the activations in the cache.
    batch_size = 4 if device.type == "cpu" else 32
    waiting = iter(tqdm(files.items(), desc=store.spec.kind, unit="picture", delay=1))
    for _ in range(0, len(files), SHARD_PICTURES):
        names: list[str] = []
        found = []
        for _ in range(0, SHARD_PICTURES, batch_size):
            pictures = {}
            for name, file in islice(waiting, min(batch_size, SHARD_PICTURES)):
                try:
                    pictures[name] = load_picture(file)
                except UNREADABLE as error:
                    log.warning(f"Left out {file}, which cannot be read: {error}")
            if pictures:
                names += pictures
                found.append(extractor(pictures))
        if names:
            store.add(names, **{k: torch.cat([f[k] for f in found]).numpy() for k in found[0]})
