"""Moses' lower-cased, normalised tokens, with words kept whole in every script."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache

import regex
from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

from mmt_models.common.files import clean_line, first_few
from mmt_models.data.masking import GAP

log = logging.getLogger(__name__)

# Version 1 is plain sacremoses. A run must go on getting the tokens that it was trained on.
TOKENIZER = 2
RAW = 0  # in place of a version: the text stays as it is written
WORD_START = "\u2581"  # SentencePiece's mark for a space, which no text may hold
GAP_WORD = "gAP"  # Moses sees a gap as this word, which no lower-cased text holds.
SPLIT_AT_APOSTROPHES = ("en", "fr", "it", "de", "cs")  # as Multi30K's official tokens are
ESCAPE = re.compile(r"&(apos|quot|lt|gt|#91|#93|#124);")
ENDS_SPLIT, ENDS_JOINED = re.compile(r" \.$"), re.compile(r"\w\.$")

_LETTER = r"[\p{L}\p{M}]"
_WIDE = r"\u3001-\u3003\u3008-\u3011\u3014-\u301f\u30fb\uff01-\uff0f\uff1a-\uff20\uff5e"
# Between letters, such marks as Catalan's middle dot and Hebrew's gershayim belong to the word.
_INSIDE = rf"(?<={_LETTER})[\p{{Po}}--[\p{{ASCII}}\p{{Term}}{_WIDE}]]{_LETTER}"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
# The spaces that Moses' detokeniser leaves at the punctuation of other scripts.
STRAY_SPACE = regex.compile(
    rf"(?V1) (?=[[\p{{Term}}--\p{{ASCII}}]{_WIDE}\u05f3\u055d\u0f0b])|(?<=[{_WIDE}]) "
    rf'|(?<={_UNSPACED}) (?=")|(?<=") (?={_UNSPACED})'
)
LONE_APOSTROPHE = regex.compile(rf"(?<={_LETTER}) &apos; (?={_LETTER})")
HANGUL = regex.compile(r"\p{Hangul}")
# For scripts without spaces: a run of one, the mean length above which its runs are not words,
# and sacrebleu's tokeniser.
UNSPACED = (
    (regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]+"), 3, "zh"),
    (regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]+"), 8, "char"),
)
KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


def _primary(language: str) -> str:
    return re.split("[-_]", language.lower())[0]


@cache
def _tokenizer(language: str, version: int) -> MosesTokenizer:
    tokenizer = MosesTokenizer(language)
    if version > 1:
        kept = r"\p{Alphabetic}\p{Nd}\p{M}\u200c\u200d\s.'`,\-"
        symbol = regex.compile(rf"(?V1)(?=[^{kept}])(?!{_INSIDE})(\X)")
        tokenizer.PAD_NOT_ISALNUM = symbol, r" \1 "
        if _primary(language) not in SPLIT_AT_APOSTROPHES:
            outside = regex.compile(rf"(?<![\p{{L}}\p{{M}}\d])'|'(?!{_LETTER})")
            tokenizer.NON_SPECIFIC_APOSTROPHE = outside, " ' "
    return tokenizer


@cache
def _detokenizer(language: str) -> MosesDetokenizer:
    return MosesDetokenizer(language)


def unescape(line: str) -> str:
    return _detokenizer("").unescape_xml(line) if "&" in line else line


def looks_tokenized(lines: Sequence[str]) -> bool:
    split, joined = (sum(map(bool, map(p.search, lines))) for p in (ENDS_SPLIT, ENDS_JOINED))
    return split > joined


def _without_escapes(line: str, language: str, is_tokenized: bool) -> str:
    """Tokens as text from which Moses makes those very tokens."""
    # Raw text from the web holds &amp; too, and Multi30K's official tokens keep that one.
    is_tokenized |= bool(ENDS_SPLIT.search(line)) and "&amp;" in line.split()
    if not (is_tokenized or ESCAPE.search(line)):
        return line
    line = unescape(line).replace(" @-@ ", "-")
    if language == "en":
        return regex.sub(r"(?<=[\p{L}\d]|\[mask\]) '(?=\p{L})", "'", line)
    elision = r"(?<=\p{L})' (?=\p{L}|\[mask\])"
    return regex.sub(elision, "'", line) if language in ("fr", "it") else line


def normalize(
    lines: Iterable[str], language: str, version: int = TOKENIZER, is_tokenized: bool = False
) -> list[str]:
    if version == RAW:
        return [clean_line(line.replace(WORD_START, " ")) for line in lines]
    normalizer, lowered = MosesPunctNormalizer(language), []
    for line in lines:
        if version > 1 and _primary(language) in ("tr", "az"):
            line = line.replace("\u0130", "i").replace("I", "\u0131")
        line = _without_escapes(line.lower().replace(WORD_START, " "), language, is_tokenized)
        lowered.append(clean_line(normalizer.normalize(line)))
    return lowered


def split_words(lines: Iterable[str], language: str, version: int = TOKENIZER) -> list[str]:
    if version == RAW:
        return list(lines)
    split = _tokenizer(language, version).tokenize
    return [" ".join(split(line.replace(GAP, GAP_WORD))).replace(GAP_WORD, GAP) for line in lines]


def tokenize(lines: Iterable[str], language: str, version: int = TOKENIZER) -> list[str]:
    return split_words(normalize(lines, language, version), language, version)


def detokenize(lines: Iterable[str], language: str) -> list[str]:
    def join(line: str) -> str:
        if language not in ("en", "fr", "it") and line.count("&apos;") == 1:
            line = LONE_APOSTROPHE.sub("&apos;", line)  # Without a partner it is no quote.
        # sacremoses glues Czech numbers to the word before, and Hangul words outside "ko".
        rules = "ko" if HANGUL.search(line) else "" if language == "cs" else language
        return STRAY_SPACE.sub("", _detokenizer(rules).detokenize(line.split()))

    return list(map(join, lines))


def bleu_tokenizer(references: Sequence[str], raw: bool = False) -> str:
    """None for tokenised text, and sacrebleu's default for raw text, if words have spaces."""
    text = " ".join(references)
    for script, longest_word, name in UNSPACED:
        runs = script.findall(text)
        size = sum(map(len, runs))
        if size > max(len(text) / 2, longest_word * len(runs)):
            # sacrebleu's `zh` leaves kana unsplit, and its `ja-mecab` needs more packages.
            return "char" if len(KANA.findall(text)) > size / 10 else name
    return "13a" if raw else "none"


def warn_of_subword_marks(lines: Sequence[str], name: str, first_line: int = 1) -> None:
    marked = [str(n) for n, line in enumerate(lines, first_line) if re.search(r"@@( |$)", line)]
    if marked:
        log.warning(
            f"{name} holds @@ on line {first_few(marked)}, which is read as ordinary text. If it "
            "marks subwords, join them first: subwords are made here."
        )
