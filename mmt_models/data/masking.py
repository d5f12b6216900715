"""Gaps in the source, which only the picture can fill."""

from collections.abc import Mapping, Sequence

import regex
import torch

GAP = "[mask]"  # in raw and in tokenised text
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_SPACED = rf"[\w--{_UNSPACED}]"
# In raw or tokenised text. A gap is no word, and nor is a Moses escape such as &apos;s.
WORD = regex.compile(
    rf"(?V1)(?:\[mask\]|&#?\w+;\w*)(*SKIP)(*FAIL)|(?={_UNSPACED})\X|{_SPACED}+(?:-{_SPACED}+)*"
)


def mask_words(lines: Sequence[str], rate: float, own_rates: Mapping[str, float] = {}) -> list[str]:
    """Each word becomes a gap with that probability, or with the one given for its lower case."""
    draws = iter(torch.rand(sum(map(len, lines))).tolist())

    def mask(word: regex.Match[str]) -> str:
        return GAP if next(draws) < own_rates.get(word[0].lower(), rate) else word[0]

    return [WORD.sub(mask, line) for line in lines]
