"""How a model weighed the parts of the picture at each word of a translation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.engine.inputs import Inputs, Pictures, as_lines
from mmt_models.engine.runtime import decoding_autocast
from mmt_models.engine.translator import Translator

NO_WEIGHTS = (
    "This model does not weigh the parts of a picture: it has no context-guided routing, and no "
    "other reader with weights. Use a run of dccn or doubly-attention, say."
)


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
