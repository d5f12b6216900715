"""Whether the text given to `evaluate` is raw or tokenised. Taken for the other, BLEU is off."""

import logging
from collections.abc import Mapping, Sequence

import regex
from sacrebleu.metrics import BLEU

from mmt_models.common.errors import UserError
from mmt_models.data.moses import ESCAPE, bleu_tokenizer, unescape

log = logging.getLogger(__name__)

RAW, TOKENISED, MIXED = "raw", "tokenised", "partly raw and partly tokenised"
# Raw French has a space before its high marks too.
MARK_APART = regex.compile(r"(?V1) [\p{Term}--[!?:;]](?: |$)")
MARK_JOINED = regex.compile(r"[\p{L}\p{M}\d]\p{Term}(?: |$)")
CLEAR_MAJORITY = 3  # times as many lines; an abbreviation keeps its dot in either form
Texts = Mapping[str, Sequence[str]]  # by name


def form_of(lines: Sequence[str]) -> str | None:
    """None if no line has punctuation that tells."""
    apart = joined = 0
    for line in lines:
        if MARK_APART.search(line):
            apart += 1
        elif MARK_JOINED.search(unescape(line)):
            joined += 1
        elif ESCAPE.search(line):
            apart += 1
    if not (apart or joined):
        return None
    if max(apart, joined) < CLEAR_MAJORITY * min(apart, joined):
        return MIXED
    return TOKENISED if apart > joined else RAW


def is_raw(references: Texts, outputs: Texts, tokenize: str | None) -> bool:
    """How to score them. Without the user's `tokenize`, an unclear form is refused."""
    texts, (first, lines) = {**references, **outputs}, next(iter(references.items()))
    forms = {name: form for name in texts if (form := form_of(texts[name]))}
    _warn_of_misfits(texts, first)
    if tokenize:
        scored_as = TOKENISED if tokenize == "none" else RAW
        for name in (name for name, form in forms.items() if form != scored_as):
            log.warning(f"{name} looks {forms[name]}, but --tokenize scores it as {scored_as}.")
        return scored_as == RAW and forms.get(first) != TOKENISED
    if bleu_tokenizer(lines) != "none":  # Such a script is split alike in either form.
        return forms.get(first) == RAW
    if MIXED in forms.values() or len(set(forms.values())) > 1:
        raise _unclear(", and ".join(f"{name} looks {form}" for name, form in forms.items()))
    if forms:
        return RAW in forms.values()
    split = BLEU().tokenizer
    if any(split(line) != line for text in texts.values() for line in text):
        raise _unclear("no full stop or comma shows whether the text is raw or tokenised")
    return False


def _unclear(cause: str) -> UserError:
    return UserError(
        f"The form of the text is unclear: {cause}. Give all in one form, or name it: --tokenize "
        "13a for raw text, and --tokenize none for tokenised text."
    )


def _warn_of_misfits(texts: Texts, reference: str) -> None:
    def is_cased(name: str) -> bool:
        return sum(line != line.lower() for line in texts[name]) > len(texts[name]) / 4

    for name, lines in texts.items():
        if is_cased(name) != is_cased(reference):
            cased, other = (name, reference) if is_cased(name) else (reference, name)
            log.warning(f"{cased} has capitals and {other} has hardly any, but case counts.")
        if sum("@@ " in line for line in lines) > len(lines) / 100:
            log.warning(f"{name} seems to hold subwords, marked with @@. Join them first.")
