"""What the picture does for a model: how much it moves it, and which hidden words it supplies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmt_models.engine.batches import Inputs
from mmt_models.engine.corpus import HIDDEN, Corpus
from mmt_models.engine.metrics import Measured, ratio
from mmt_models.engine.prediction import Likelihood
from mmt_models.engine.store import picture_key
from mmt_models.tools.analysis.significance import SEED, compare, describe
from mmt_models.tools.masking import bare_words, parts
from mmt_models.tools.translator import Translator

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
    gain = compare(ratio(theirs), ratio(ours))
    return {"sentences": len(ours), "moved": float(abs(ours - theirs).mean()), "gain": gain}


def effect_line(split: str, effect: Effect) -> str:
    gain, count = effect["gain"], effect["sentences"]
    changed = f", and changes {effect['changed']:,} translations" if "changed" in effect else ""
    return (
        f"{split}, right against wrong picture in {count:,} sentences: it moves a reference's "
        f"log-probability by {effect['moved']:.3f} on average, for a net gain of "
        f"{describe(gain, '+.3f')}, p={gain['p_value']:.4f}{changed}."
    )


class Answers(NamedTuple):
    asked: int  # hidden words whose translation is in the reference
    strict: int  # named in the reference's form
    relaxed: int  # named in any form


def mark(hidden: str, reference: str, output: str, forms: Mapping[str, list[str]]) -> Answers:
    """One sentence's hidden words. Each word of the output counts once."""
    wanted, keys = parts(reference), []
    for word in hidden.split():
        if key := next((form for form in wanted if form in forms[word]), None):
            wanted.remove(key)
            keys.append((word, key))

    def named(choices: list[Collection[str]]) -> int:
        said = parts(output)
        before = len(said)
        for allowed in choices:
            if found := next((word for word in said if word in allowed), None):
                said.remove(found)
        return before - len(said)

    return Answers(len(keys), named([[key] for _, key in keys]), named([forms[w] for w, _ in keys]))


def measure_hidden(
    corpus: Corpus, split: str, runs: Sequence[Sequence[str]], lines: Sequence[int] | None = None
) -> dict[str, Measured]:
    """The percentage of the hidden words that each run's output names, in all or some lines."""
    hidden, references = (corpus.column(split, x) for x in (HIDDEN, corpus.form.target))
    if lines is not None:
        hidden, references = ([column[n] for n in lines] for column in (hidden, references))
    if corpus.form.is_raw:
        references, runs = bare_words(references), list(map(bare_words, runs))
    keys = hidden, references
    answers = [[mark(*x, corpus.hidden) for x in zip(*keys, run, strict=True)] for run in runs]
    asked, strict, relaxed = np.moveaxis(np.array(answers), -1, 0)
    named = {"hidden_relaxed": relaxed, "hidden_strict": strict}
    return {key: ratio(count, asked, 100) for key, count in named.items()}
