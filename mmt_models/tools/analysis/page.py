"""How a model weighed the parts of a picture at each word: as arrays, and as `mmt show`'s page."""

import base64
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image, ImageOps
from torch import Tensor

from mmt_models.engine.batches import Inputs
from mmt_models.engine.files import write_output
from mmt_models.engine.runtime import decoding_autocast
from mmt_models.engine.store import picture_key
from mmt_models.engine.text import unescape
from mmt_models.models.base import FeatureSpec
from mmt_models.models.errors import UserError, log
from mmt_models.tools.analysis.splits import read_splits
from mmt_models.tools.features.pictures import find_pictures, load_or_leave_out
from mmt_models.tools.translator import Line, Picture, Pictures, Translator, as_lines

NO_WEIGHTS = (
    "This model does not weigh the parts of a picture: it has no context-guided routing, and no "
    "other reader with weights. Use a run of dccn or doubly-attention, say."
)
PHOTO_PIXELS = 512
COLOURS = list(map(to_hex, colormaps["viridis"](np.linspace(0, 1, 64))))
WHOLE = [0.0, 0.0, 1.0, 1.0]
MULTI30K_CROP = 224 / 256
VIT_384_TOKENS = 577  # fairseq_mmt's ViT sees the whole central square.
Sentences = Iterator[tuple[Inputs, Picture]]  # each of one line, which has words and a picture


class RoutingWeights(NamedTuple):
    """Each array is a mean over a word's subwords."""

    source: str  # tokenised, as is the translation
    translation: str
    side: str  # "target" or "source": the sentence whose words read the picture
    words: list[str]
    weights: dict[str, np.ndarray]  # by kind of feature, [iterations, words, J, items]
    c: dict[str, np.ndarray]  # as rho, only for the kinds that context-guided routing reads
    rho: dict[str, np.ndarray]
    gate: np.ndarray | None  # [words], the mean share of the first of two kinds


def routing_weights(
    translator: Translator, sentences: Sequence[str], pictures: Pictures
) -> list[RoutingWeights | None]:
    """Translates as `Translator.translate` does. A line without words or a picture gets None."""
    if not translator.run.translates_with_pictures:
        raise UserError(NO_WEIGHTS)
    return [
        trace(translator, inputs.only([line])) if inputs.is_pictured(line) else None
        for some, inputs in translator.read_lines(as_lines(sentences, pictures))
        for line in range(len(some))
    ]


@torch.no_grad()
def trace(translator: Translator, inputs: Inputs) -> RoutingWeights | None:
    """Translates one sentence, then has the model read that translation back.

    None if the run takes the picture for none.
    """
    run, text = translator.run, replace(inputs.text, target=translator.best(inputs))
    batch = run.collate(run.encode(text), inputs.features, translator.device)
    if not all(len(one.rows) for one in batch.features.values()):
        return None
    with decoding_autocast(run, translator.device):
        if not (traced := translator.model.trace(batch)):
            raise UserError(NO_WEIGHTS)
    (source,), (output,) = text.source, text.target
    is_source = traced.side == "source"
    words = run.source_tokenizer.words(source) if is_source else run.target_tokenizer.words(output)
    sizes = [size for _, size in words]

    def by_word(x: Tensor, axis: int) -> np.ndarray:
        parts = x.narrow(axis, 0, sum(sizes)).float().cpu().split(sizes, axis)
        return torch.stack([part.mean(axis) for part in parts], axis).numpy()

    weights, c, rho = (
        {kind: by_word(maps[name][:, 0], 1) for kind, maps in traced.maps.items() if name in maps}
        for name in ("weights", "c", "rho")
    )
    gate = None if traced.gate is None else by_word(traced.gate[0].mean(-1), 0)
    return RoutingWeights(source, output, traced.side, [w for w, _ in words], weights, c, rho, gate)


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
    as_written = str if translator.run.form.is_raw else unescape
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
