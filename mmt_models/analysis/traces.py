"""What routing did at each word of a translation."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from mmt_models.common.errors import UserError
from mmt_models.data.batches import collate, has_picture
from mmt_models.data.moses import unescape
from mmt_models.data.names import picture_key
from mmt_models.data.tokenizer import WORD_START
from mmt_models.decoding import Engine
from mmt_models.engine.translator import Line, Pipeline
from mmt_models.features.pictures import Loadable, find_pictures, load_or_leave_out
from mmt_models.features.temporary import Picture
from mmt_models.models.fusion import PictureReader
from mmt_models.models.readers import RoutingReader
from mmt_models.splits import Exam

log = logging.getLogger(__name__)

BETA_POWERS = {"mean": 1, "sqrt": 0.5, "none": 0}
PHOTO_PIXELS = 512


class Traced(NamedTuple):
    sentence: dict[str, Any]  # as the page's script reads it
    photo: Image.Image | None


def trace_split(exam: Exam, split: str, images: Path | None, count: int) -> list[Traced]:
    engine, text = exam.engine, exam.texts[split]
    pairs = zip(text.source, text.pictures, strict=True)
    usable = ((engine, s, p, p) for s, p in pairs if s and has_picture(p, engine.stores))
    return _trace_some(engine.model, usable, images, count)


def trace_lines(
    pipeline: Pipeline, lines: Iterable[Line], images: Path | None, count: int, allow_missing: bool
) -> list[Traced]:
    def usable() -> Iterator[tuple[Engine, str, str, Picture]]:
        for engine, some, sources, names in pipeline.portions(lines, allow_missing, count):
            for line, source, name in zip(some, sources, names, strict=True):
                if source and line.picture and has_picture(name, engine.stores):
                    yield engine, source, name, line.picture

    return _trace_some(pipeline.model, usable(), images, count)


def _trace_some(
    model: nn.Module,
    sentences: Iterable[tuple[Engine, str, str, Picture]],
    images: Path | None,
    count: int,
) -> list[Traced]:
    if not any(isinstance(module, RoutingReader) for module in model.modules()):
        raise UserError("This model does no context-guided routing. Show a run of dccn, say.")
    traces = []
    with ExitStack() as stack:
        files = stack.enter_context(find_pictures(images)) if images else {}
        for engine, source, name, picture in islice(sentences, count):
            if isinstance(picture, str):
                copies = files.get(picture_key(picture), [])
                file: Loadable | None = next(iter(copies), None)
                label = picture
            else:
                file, label = picture, Path(str(picture)).name
            if photo := load_or_leave_out(file) if file else None:
                photo.thumbnail((PHOTO_PIXELS, PHOTO_PIXELS))
            traces.append(Traced(trace(engine, source, name) | {"picture": label}, photo))
    if not traces:
        raise UserError("No line has both a sentence and a picture. Give --image-list or --split.")
    if lacking := sum(traced.photo is None for traced in traces):
        log.warning(f"{lacking} of the sentences are shown without their photograph: see --images.")
    return traces


@torch.no_grad()
def trace(engine: Engine, source: str, picture: str) -> dict[str, Any]:
    """Translates, then reads the translation back with each routing layer watched."""
    run, (output,) = engine.run, engine.translate([source], [picture])
    (example,) = run.encode([source], [output], [picture])
    batch = collate([example], engine.stores, engine.device)
    # Of several layers that read, this is the last.
    picture_reader = next(m for m in engine.model.modules() if isinstance(m, PictureReader))
    seen: dict[nn.Module, tuple[Any, Tensor]] = {}
    with ExitStack() as hooks:
        for module in picture_reader.children():
            hooks.enter_context(
                module.register_forward_hook(lambda m, given, out: seen.update({m: (given, out)}))
            )
        with run.decoding_precision(engine.device):
            engine.model(batch)

    # A reader in the encoder gates the source's words, not the translation's.
    is_in_encoder = run.record.settings["placement"] == "encoder"
    pieces = (
        run.source_subwords.pieces(source) if is_in_encoder else run.target_subwords.pieces(output)
    )
    words: list[str] = []  # Unknown words in a row are one token, and so stay together.
    places = []
    for piece in pieces:
        if piece.startswith(WORD_START) or not words:
            words.append("")
        words[-1] += piece.replace(WORD_START, " ")
        places.append(len(words) - 1)
    shares = nn.functional.one_hot(torch.tensor(places)).T.double()
    shares /= shares.sum(1, keepdim=True)

    def by_word(x: Tensor) -> list[Any]:
        """From [..., tokens, n], the mean over each word's subwords."""
        return (shares @ x[..., : len(pieces), :].cpu().double()).round(decimals=5).tolist()

    readings = []
    for kind, reader in picture_reader.readers.items():
        if isinstance(reader, RoutingReader):
            (states, capsules, mask), _ = seen[reader]
            present, routing, context = mask[0], reader.routing, reader.context_of(states)
            with run.decoding_precision(engine.device):
                traced = routing.trace(context, capsules, mask)
            c, rho = (x[:, 0].float().mean(2)[..., present] for x in traced)
            n = max(int(present.sum()), 1)
            alpha = 1 / n if routing.softmax_over == "outputs" and routing.scale != "none" else 1
            weights = alpha * c + n ** -BETA_POWERS[routing.scale] * rho
            _, values, _, boxes = batch.features[kind]
            names = run.specs[kind].class_names
            readings.append(
                {
                    "kind": kind,
                    "maps": {"weight": by_word(weights), "c": by_word(c), "rho": by_word(rho)},
                    "items": present.nonzero()[:, 0].tolist(),
                    "boxes": None if boxes is None else boxes[0, present].tolist(),
                    "labels": [names[i] for i in values[0, present].argmax(-1)] if names else None,
                }
            )
    gate = picture_reader.gate
    return {
        "source": unescape(output if is_in_encoder else source),
        "words": [unescape(word.strip()) for word in words],
        "readings": readings,
        "gate": gate and [a for (a,) in by_word(seen[gate][1][0].sigmoid().mean(-1, keepdim=True))],
    }
