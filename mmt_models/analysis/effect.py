"""How much the picture moves a model: the line that `mmt test` and `mmt probe` print."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmt_models.analysis.metrics import ratio
from mmt_models.analysis.significance import SEED, compare, describe
from mmt_models.data.names import picture_key
from mmt_models.engine.inputs import Inputs
from mmt_models.engine.translator import Likelihood, Translator

Effect = dict[str, Any]  # as --json prints it


def wrong_pictures(pictures: Sequence[str]) -> list[str]:
    """Each distinct picture takes the place of the next in a shuffled ring, so none stays."""
    distinct = {picture_key(picture): picture for picture in pictures}
    ring = np.random.default_rng(SEED).permutation(list(distinct.values())).tolist()
    following = dict(zip(map(picture_key, ring), ring[1:] + ring[:1], strict=True))
    return [following[picture_key(picture)] for picture in pictures]


def pictured_lines(inputs: Inputs) -> list[int]:
    return [line for line, name in enumerate(inputs.text.pictures) if name in inputs.features]


def with_wrong_pictures(inputs: Inputs) -> Inputs | None:
    """Each line that has a picture gets another's. None if there are no two to exchange."""
    names, lines = inputs.text.pictures, pictured_lines(inputs)
    if len({picture_key(names[line]) for line in lines}) < 2:
        return None
    wrong = dict(zip(lines, wrong_pictures([names[line] for line in lines]), strict=True))
    return inputs.with_pictures([wrong.get(line, "") for line in range(len(names))])


def measure_effect(translator: Translator, inputs: Inputs) -> Effect | None:
    """It scores the references twice, and searches for no translation. None without pictures."""
    right = inputs.only(pictured_lines(inputs))
    if not (translator.run.translates_with_pictures and (wrong := with_wrong_pictures(right))):
        return None
    return effect_of(translator.likelihoods(right), translator.likelihoods(wrong))


def effect_of(right: Sequence[Likelihood], wrong: Sequence[Likelihood]) -> Effect:
    """In nats a sentence. Moves up and down cancel in the `gain`, and add up in `moved`."""
    ours, theirs = (np.array([one.log_probability for one in some]) for some in (right, wrong))
    ones = np.ones(len(ours))
    gain = compare(ratio(theirs, ones), ratio(ours, ones))
    return {"sentences": len(ours), "moved": float(abs(ours - theirs).mean()), "gain": gain}


def effect_line(split: str, effect: Effect) -> str:
    gain, count = effect["gain"], effect["sentences"]
    changed = f", and changes {effect['changed']:,} translations" if "changed" in effect else ""
    return (
        f"{split}, right against wrong picture in {count:,} sentences: it moves a reference's "
        f"log-probability by {effect['moved']:.3f} on average, for a net gain of "
        f"{describe(gain, '+.3f')}, p={gain['p_value']:.4f}{changed}."
    )
