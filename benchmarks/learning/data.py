"""The captions of the trials, and DINOv2's grids of their photographs."""

import gzip
import zipfile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModel

SIDE = 112  # pixels, which make a grid of 8 x 8


def read_captions(path: Path) -> dict[str, list[str]]:
    """From lines of `name<TAB>caption`, by the name without its ending."""
    captions: dict[str, list[str]] = {}
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        for line in lines:
            name, caption = line.rstrip("\n").split("\t", 1)
            captions.setdefault(Path(name).stem, []).append(caption)
    return captions


@torch.no_grad()
def read_grids(photos: Path, names: list[str], cache: Path) -> Tensor:
    """[pictures, 64, 384] in float16. They take minutes to make, so `cache` keeps them."""
    if cache.exists() and (kept := torch.load(cache))["names"] == names:
        return kept["grids"]
    model, grids = AutoModel.from_pretrained("facebook/dinov2-small"), []
    with zipfile.ZipFile(photos) as archive:
        files = {Path(name).stem: name for name in archive.namelist()}
        for start in range(0, len(names), 16):
            opened = [Image.open(archive.open(files[name])) for name in names[start : start + 16]]
            x = torch.stack(
                [to_tensor(each.convert("RGB").resize((SIDE, SIDE))) for each in opened]
            )
            x = normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
            grids.append(model(x).last_hidden_state[:, 1:].half())
    cache.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"names": names, "grids": torch.cat(grids)}, cache)
    return torch.cat(grids)
