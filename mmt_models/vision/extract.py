"""Fills a feature store with a timm backbone's grid of each picture."""

import logging
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from tqdm import tqdm

from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.errors import UserError
from mmt_models.run import find_device
from mmt_models.vision.pictures import UNREADABLE, PictureFile, find_pictures, load_picture

log = logging.getLogger(__name__)

GRID_STAGE = 3  # One cell per 16 pixels: res4f in a ResNet-50.
SHARD_PICTURES = 256


class GridExtractor:
    def __init__(self, backbone: str, device: torch.device) -> None:
        try:
            network = timm.create_model(
                backbone, pretrained=True, features_only=True, out_indices=(GRID_STAGE,)
            )
        except (RuntimeError, OSError) as error:
            raise UserError(f"timm could not load the backbone {backbone}: {error}") from None
        self.network = network.eval().to(device, memory_format=torch.channels_last)
        self.device = device
        preprocessing = resolve_model_data_config(network)
        self.transform = create_transform(**preprocessing)
        origin = {"backbone": backbone, "stage": GRID_STAGE} | {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in preprocessing.items()
        }
        _, cells, channels = self([torch.zeros(preprocessing["input_size"])]).shape
        self.spec = FeatureSpec("grid", cells, channels, origin=origin)

    def pixels(self, picture: Image.Image) -> torch.Tensor:
        return self.transform(picture)

    @torch.inference_mode()
    def __call__(self, pixels: list[torch.Tensor]) -> torch.Tensor:
        """[pictures, cells, channels] in half precision, the cells row by row."""
        batch = torch.stack(pixels).to(self.device, memory_format=torch.channels_last)
        (grid,) = self.network(batch)
        return grid.flatten(2).transpose(1, 2).half().cpu()


def extract_grids(images: Path, out: Path, backbone: str, device: str | None) -> None:
    """Adds to the store at `out` each picture under `images` that it lacks."""
    with find_pictures(images) as pictures:
        extractor = GridExtractor(backbone, find_device(device))
        log.info(f"Device: {extractor.device}.")
        store = FeatureStore(out, extractor.spec)
        wanted = [file for file in pictures.values() if file.name not in store]
        with tqdm(total=len(wanted), desc="features", unit="picture") as progress:
            for start in range(0, len(wanted), SHARD_PICTURES):
                _add_shard(store, extractor, wanted[start : start + SHARD_PICTURES], progress)
    if not len(store):
        raise UserError(f"None of the pictures in {images} could be read.")
    log.info(f"{out} holds {len(store):,} pictures.")


def _add_shard(
    store: FeatureStore, extractor: GridExtractor, files: list[PictureFile], progress: tqdm
) -> None:
    # On a CPU, small batches keep the activations in the cache.
    batch_size = 4 if extractor.device.type == "cpu" else 64
    names, grids = [], []
    for start in range(0, len(files), batch_size):
        pixels = []
        for file in files[start : start + batch_size]:
            try:
                pixels.append(extractor.pixels(load_picture(file)))
                names.append(file.name)
            except UNREADABLE as error:
                log.warning(f"Left out {file}, which cannot be read: {error}")
            progress.update()
        if pixels:
            grids.append(extractor(pixels))
    if names:
        store.add(names, torch.cat(grids).numpy())
