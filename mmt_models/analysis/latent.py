"""`mmt probe` on a latent model: does the picture reach z, and does the decoder use z?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

from mmt_models.analysis.metrics import Measured, ratio
from mmt_models.analysis.significance import SEED, compare, describe, marked, summarize
from mmt_models.analysis.tables import Table
from mmt_models.engine.inputs import Inputs
from mmt_models.engine.translator import Translator
from mmt_models.models.base import Model

TITLES = {
    "kl": "KL of the posterior from the prior",
    "kl_wrong_picture": "KL of the posterior from that with a wrong picture",
    "nll": "NLL with z at the posterior's mean",
    "rise_wrong_picture": "its rise with z from a wrong picture",
    "rise_prior": "its rise with z from the prior",
    "rise_shuffled": "its rise with z from another sentence",
}


def has_latent(model: Model) -> bool:
    return type(model).latent_distributions is not Model.latent_distributions


@torch.no_grad()
def probe_latent(
    translator: Translator, inputs: Inputs, pictured: Sequence[int], wrong: Inputs | None
) -> dict[str, Any]:
    """In nats a sentence. `wrong` has the `pictured` lines, each with another's picture."""
    q, p = _distributions(translator, inputs)
    nll = _nll(translator, inputs, q.mean)
    figures = {"kl": summarize(_mean(kl_divergence(q, p).sum(1))), "nll": summarize(nll)}
    figures["rise_prior"] = compare(nll, _nll(translator, inputs, p.mean))
    if len(q.mean) > 1:
        ring = np.random.default_rng(SEED).permutation(len(q.mean))
        others = q.mean[np.roll(ring, 1)[ring.argsort()]]  # No sentence keeps its own.
        figures["rise_shuffled"] = compare(nll, _nll(translator, inputs, others))
    if wrong:
        # Both in the same batches, so that rounding does not pass for a move.
        right = inputs.only(pictured)
        q, moved = (_distributions(translator, some)[0] for some in (right, wrong))
        figures["kl_wrong_picture"] = summarize(_mean(kl_divergence(q, moved).sum(1)))
        before, after = (_nll(translator, right, x.mean) for x in (q, moved))
        figures["rise_wrong_picture"] = compare(before, after)
    return figures


def _distributions(translator: Translator, inputs: Inputs) -> tuple[Normal, Normal]:
    """The posterior and the prior, with a row for each line."""
    rows: dict[int, Tensor] = {}
    for lines, batch in translator.batches(inputs, "infer", with_blank=True):
        q, p = translator.model.latent_distributions(batch)
        parts = torch.stack([q.mean, q.stddev, p.mean, p.stddev], dim=1)
        rows.update(zip(lines, parts, strict=True))
    table = torch.stack([rows[line] for line in sorted(rows)])
    return Normal(table[:, 0], table[:, 1]), Normal(table[:, 2], table[:, 3])


def _nll(translator: Translator, inputs: Inputs, z: Tensor) -> Measured:
    nll = z.new_zeros(len(z))
    for lines, batch in translator.batches(inputs, "score", with_blank=True):
        nll[lines] = translator.model.losses_given(batch, z[lines]).terms["nll"]
    return _mean(nll)


def _mean(values: Tensor) -> Measured:
    return ratio(values.tolist(), np.ones(len(values)))


def latent_table(split: str, figures: dict[str, Any]) -> Table:
    rows = [
        [title, describe(figures[key], ".3f"), marked(figures[key].get("p_value"))]
        for key, title in TITLES.items()
        if key in figures
    ]
    note = f"{split}: the rows about a wrong picture count only the sentences that have a picture"
    notes = [note] if "kl_wrong_picture" in figures else [split]
    return Table(["latent", "nats a sentence", "p"], rows, notes)
