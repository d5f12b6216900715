"""`mmt show`'s page: one HTML file that needs nothing else."""

import base64
import io
import json
import logging
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from PIL import Image

from mmt_models.analysis.traces import Traced
from mmt_models.common.errors import UserError
from mmt_models.common.writing import write_output
from mmt_models.data.store import FeatureSpec
from mmt_models.engine.run import Run

log = logging.getLogger(__name__)

MULTI30K_CROP = 224 / 256
VIT_384_TOKENS = 577  # fairseq_mmt's ViT sees the whole central square.


def check_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ""):
        raise UserError(f"The page is HTML, so {path} must end in .html. A browser can print it.")


def write_page(path: Path, run: Run, traces: Sequence[Traced]) -> None:
    sentences = []
    for sentence, photo in traces:
        size = photo.size if photo else (1, 1)
        for reading in sentence["readings"]:
            if reading["boxes"] is None and (cells := cell_boxes(run.specs[reading["kind"]], size)):
                reading["boxes"] = [cells[item] for item in reading["items"]]
        sentences.append(sentence | {"photo": photo and _data_url(photo)})
    # Without a "<", no text can end the script element that holds it.
    data = json.dumps({"model": run.record.model, "sentences": sentences}).replace("<", r"\u003c")
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    write_output(path, template.replace("/*DATA*/", data).encode())
    log.info(f"Wrote {path}")


def cell_boxes(spec: FeatureSpec, photo_size: tuple[int, int]) -> list[Any] | None:
    """Where a square grid's cells lie in the photograph, if it is known what the backbone saw."""
    side = math.isqrt(spec.items)
    extra = spec.items - side**2  # A vision transformer's class token comes first, and is nowhere.
    origin = _known_view(spec)
    if spec.kind != "grid" or extra > 1 or origin is None:
        return None
    crop = origin["crop_pct"]
    if origin.get("crop_mode") == "squash":
        width = height = crop
    else:
        seen = (max if origin.get("crop_mode") == "border" else min)(photo_size) * crop
        width, height = (seen / length for length in photo_size)
    xs, ys = ([0.5 + span * (i / side - 0.5) for i in range(side + 1)] for span in (width, height))
    cells = [[xs[x], ys[y], xs[x + 1], ys[y + 1]] for y in range(side) for x in range(side)]
    return [None] * extra + [[round(edge, 4) for edge in cell] for cell in cells]


def _known_view(spec: FeatureSpec) -> dict[str, Any] | None:
    """In the terms of timm's preprocessing."""
    origin = spec.origin
    if "crop_pct" in origin:
        return origin if len(set(origin.get("input_size", ())[1:])) < 2 else None
    if origin.get("format") == "multi30k":
        return {"crop_pct": MULTI30K_CROP}
    if origin.get("format") == "fairseq-mmt" and spec.items == VIT_384_TOKENS:
        return {"crop_pct": 1}
    return {"crop_pct": 1, "crop_mode": "squash"} if "generator" in origin else None


def _data_url(photo: Image.Image) -> str:
    encoded = io.BytesIO()
    photo.save(encoded, "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
