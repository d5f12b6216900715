"""`mmt show`'s page: one HTML file that needs nothing else."""

import base64
import io
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image, ImageOps

from mmt_models.analysis.splits import read_splits
from mmt_models.analysis.traces import NO_WEIGHTS, RoutingWeights, trace
from mmt_models.common.errors import UserError
from mmt_models.common.writing import write_output
from mmt_models.data.moses import unescape
from mmt_models.data.names import picture_key
from mmt_models.data.store import FeatureSpec
from mmt_models.engine.inputs import Inputs, Line
from mmt_models.engine.translator import Translator
from mmt_models.features.pictures import find_pictures, load_or_leave_out
from mmt_models.features.temporary import Picture

log = logging.getLogger(__name__)

PHOTO_PIXELS = 512
COLOURS = list(map(to_hex, colormaps["viridis"](np.linspace(0, 1, 64))))
WHOLE = [0.0, 0.0, 1.0, 1.0]
MULTI30K_CROP = 224 / 256
VIT_384_TOKENS = 577  # fairseq_mmt's ViT sees the whole central square.
Sentences = Iterator[tuple[Inputs, Picture]]  # each of one line, which has words and a picture


def check_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ""):
        raise UserError(f"The page is HTML, so {path} must end in .html. A browser can print it.")


def sentences_of_split(translator: Translator, corpus: Path | None, split: str) -> Sentences:
    inputs = read_splits(translator, corpus, [split])[1][split]
    for line, name in enumerate(inputs.text.pictures):
        if inputs.is_pictured(line):
            yield inputs.only([line]), name


def sentences_of_lines(translator: Translator, lines: Iterable[Line], count: int) -> Sentences:
    for some, inputs in translator.read_lines(lines, buffer_size=count):
        for number, line in enumerate(some):
            if line.picture and inputs.is_pictured(number):
                yield inputs.only([number]), line.picture


def write_page(
    path: Path, translator: Translator, sentences: Sentences, images: Path | None, count: int
) -> None:
    if not translator.run.translates_with_pictures:
        raise UserError(NO_WEIGHTS)
    shown = []
    with ExitStack() as stack:
        found = stack.enter_context(find_pictures(images)) if images else {}
        traces = ((one, picture, x) for one, picture in sentences if (x := trace(translator, one)))
        for inputs, picture, traced in islice(traces, count):
            copies = found.get(picture_key(picture)) if isinstance(picture, str) else [picture]
            photo = load_or_leave_out(copies[0]) if copies else None
            label = picture if isinstance(picture, str) else Path(str(picture)).name
            shown.append(_describe(translator, inputs, traced, photo) | {"picture": label})
    if not shown:
        raise UserError("No line has both a sentence and a picture. Give --image-list or --split.")
    if lacking := sum(sentence["photo"] is None for sentence in shown):
        log.warning(f"{lacking} of the sentences are shown without their photograph: see --images.")
    record = translator.run.record
    about = {"model": record.model, "kinds": sorted(record.features), "colours": COLOURS}
    data = json.dumps(about | {"sentences": shown})
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # Without a "<", no text can end the script element that holds it.
    write_output(path, template.replace("/*DATA*/", data.replace("<", r"\u003c")).encode())
    log.info(f"Wrote {path}")


def _describe(
    translator: Translator, inputs: Inputs, traced: RoutingWeights, photo: Image.Image | None
) -> dict[str, Any]:
    """One sentence, as the page's script reads it."""
    features, readings = inputs.features.lookup(inputs.text.pictures), []
    if photo:
        photo.thumbnail((PHOTO_PIXELS, PHOTO_PIXELS))
    for kind in traced.weights:
        (_, values, mask, boxes), spec = features[kind], inputs.features.specs[kind]
        items = [i for i in range(spec.items) if mask is None or mask[0, i]]
        size = photo.size if photo else (1, 1)
        places = cell_boxes(spec, size) if boxes is None else boxes[0].tolist()
        maps = {"weight": traced.weights, "c": traced.c, "rho": traced.rho}
        means = {k: _listed(x[kind].mean(2)[..., items]) for k, x in maps.items() if kind in x}
        names = spec.class_names
        labels = [names[i] for i in values[0, items].argmax(-1)] if names else None
        seen = _outline(places) if places and boxes is None else WHOLE
        reading = {"kind": kind, "maps": means, "items": items, "labels": labels, "seen": seen}
        readings.append(reading | {"boxes": places and [places[i] for i in items]})
    (alone,) = translator.best(inputs.with_pictures([""]))
    as_written = str if translator.run.is_raw else unescape
    return {
        "source": as_written(traced.source),
        "translation": as_written(traced.translation),
        "without_picture": as_written(alone),
        "reference": as_written(inputs.text.target[0]) or None,
        "side": traced.side,
        "words": list(map(as_written, traced.words)),
        "readings": readings,
        "gate": None if traced.gate is None else _listed(traced.gate),
        "photo": photo and _data_url(photo),
        "backdrop": photo and _data_url(_backdrop(photo)),
    }


def _listed(values: np.ndarray) -> Any:
    return values.astype(float).round(6).tolist()


def _outline(cells: Sequence[Any]) -> list[float]:
    corners = np.array([cell for cell in cells if cell])
    return [*corners[:, :2].min(0).tolist(), *corners[:, 2:].max(0).tolist()]


def _backdrop(photo: Image.Image) -> Image.Image:
    """Grey, and never black, so that the colours over a dark photograph are those of the bar."""
    return ImageOps.autocontrast(photo.convert("L")).point(lambda x: 63 + 192 * (x / 255) ** 0.7)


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
