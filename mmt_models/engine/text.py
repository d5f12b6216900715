"""From text to tokens: Moses' rules, with words kept whole in every script, and then subwords."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Self

import regex
import sentencepiece
from msgspec import Meta
from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

from mmt_models.engine.files import clean_line, first_few
from mmt_models.models.errors import UserError, log
from mmt_models.models.settings import Settings, section
from mmt_models.models.tokenizer import GAP, Tokenizer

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
_detokenizer = cache(MosesDetokenizer)
# SentencePiece's trainer passes over these in a text, and would never learn their characters.
SPECIAL = re.compile("</?s>|<pad>|<unk>")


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


@dataclass(frozen=True)
class TextForm:
    """The languages of a corpus or a run, and the rules that make its lines of raw text."""

    source: str
    target: str
    version: int = TOKENIZER

    @property
    def languages(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def is_raw(self) -> bool:
        return self.version == RAW

    def normalize(self, lines: Iterable[str], language: str, is_split: bool = False) -> list[str]:
        lines = (line.replace(WORD_START, " ") for line in lines)
        if self.is_raw:
            return list(map(clean_line, lines))
        if self.version > 1 and _primary(language) in ("tr", "az"):
            lines = (line.replace("\u0130", "i").replace("I", "\u0131") for line in lines)
        normalize = MosesPunctNormalizer(language).normalize
        lowered = (_without_escapes(line.lower(), language, is_split) for line in lines)
        return [clean_line(normalize(line)) for line in lowered]

    def split_words(self, lines: Iterable[str], language: str) -> list[str]:
        if self.is_raw:
            return list(lines)
        split = _tokenizer(language, self.version).tokenize
        return [" ".join(split(x.replace(GAP, GAP_WORD))).replace(GAP_WORD, GAP) for x in lines]

    def tokenize(self, lines: Iterable[str], language: str) -> list[str]:
        return self.split_words(self.normalize(lines, language), language)

    def detokenize(self, lines: Iterable[str]) -> list[str]:
        """Of the target's language."""
        return [line if self.is_raw else _joined(line, self.target) for line in lines]


def _joined(line: str, language: str) -> str:
    if language not in ("en", "fr", "it") and line.count("&apos;") == 1:
        line = LONE_APOSTROPHE.sub("&apos;", line)  # Without a partner it is no quote.
    # sacremoses glues Czech numbers to the word before, and Hangul words outside "ko".
    rules = "ko" if HANGUL.search(line) else "" if language == "cs" else language
    return STRAY_SPACE.sub("", _detokenizer(rules).detokenize(line.split()))


def warn_of_subword_marks(lines: Sequence[str], name: str, first_line: int = 1) -> None:
    marked = [str(n) for n, line in enumerate(lines, first_line) if re.search(r"@@( |$)", line)]
    if marked:
        log.warning(
            f"{name} holds @@ on line {first_few(marked)}, which is read as ordinary text. If it "
            "marks subwords, join them first: subwords are made here."
        )


@dataclass(frozen=True)
class SubwordSettings:
    merges: Annotated[int, Meta(ge=0, lt=1_000_000)] = 10_000
    joint_vocabulary: bool = True
    split_source: bool = True  # With separate vocabularies, False keeps the source's words whole.

    def __post_init__(self) -> None:
        if self.joint_vocabulary and not self.split_source:
            raise UserError("split_source=false needs joint_vocabulary=false.")


class SentencePiece(Tokenizer):
    settings_class = SubwordSettings
    pad_id, unknown_id, start_id, end_id = special_ids = range(4)
    suppressed_ids = pad_id, unknown_id, start_id

    def __init__(self, model: bytes) -> None:
        self._model, self._processor = model, sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)
        self.blank_ids = [self._processor.piece_to_id(WORD_START)]
        # Subwords that cannot spell a gap give it the unknown token, which no training text has.
        self._gap = GAP[0] if self.unknown_id in self._processor.encode(GAP) else GAP

    @classmethod
    def learn(cls, source: list[str], target: list[str], settings: Settings) -> tuple[Self, Self]:
        chosen = section(SubwordSettings, settings)
        train = partial(cls._train, raw=settings.get("raw", False))
        if chosen.joint_vocabulary:
            joint = train(source + target, chosen.merges)
            return joint, joint
        source_merges = chosen.merges if chosen.split_source else None
        return train(source, source_merges), train(target, chosen.merges)

    @classmethod
    def _train(cls, lines: list[str], merges: int | None, raw: bool) -> Self:
        """Without `merges`, words stay whole."""
        if merges is None:
            size = len({word for line in lines for word in line.split()})
        else:
            size = len(set().union(*lines, " ")) + merges
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(SPECIAL.sub(lambda x: " ".join(x[0]), line) for line in lines),
            model_writer=model,
            model_type="word" if merges is None else "bpe",
            vocab_size=len(cls.special_ids) + size + raw,
            user_defined_symbols=[GAP] if raw and merges is not None else [],
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            split_by_unicode_script=raw,  # Moses' escapes, such as &apos;s, may stay whole.
            max_sentence_length=1 << 20,
            pad_id=cls.pad_id,
            unk_id=cls.unknown_id,
            bos_id=cls.start_id,
            eos_id=cls.end_id,
            minloglevel=2,
        )
        return cls(model.getvalue())

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls(content)
        except RuntimeError:
            raise ValueError("it is not a SentencePiece model") from None

    def to_bytes(self) -> bytes:
        return self._model

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return self.encode_target(self._readable(lines))

    def encode_target(self, lines: Sequence[str]) -> list[list[int]]:
        return self._processor.encode([x.replace(GAP, self._gap) for x in lines], num_threads=1)

    def _readable(self, lines: Sequence[str]) -> list[str]:
        """An unknown character would be read as a gap. It loses its accents, or is left out."""
        nearest = {
            ord(unknown): "".join(
                c for c in unicodedata.normalize("NFKD", unknown) if c in self._characters
            )
            for unknown in self.unknown_characters(lines)
        }
        return [GAP.join(part.translate(nearest) for part in line.split(GAP)) for line in lines]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self._processor.decode(tokens).split())

    def words(self, line: str) -> list[tuple[str, int]]:
        words: list[list[str]] = []  # Unknown words in a row are one token, and so stay together.
        (line,) = self._readable([line])
        for piece in self._processor.encode(line.replace(GAP, self._gap), out_type=str):
            if piece.startswith(WORD_START) or not words:
                words.append([])
            words[-1].append(piece)
        spelt = ("".join(word).replace(WORD_START, " ").strip() for word in words)
        return [(x.replace(self._gap, GAP), len(w)) for x, w in zip(spelt, words, strict=True)]

    def unknown_characters(self, lines: Sequence[str]) -> list[str]:
        return sorted(set().union(*(line.replace(GAP, "") for line in lines)) - self._characters)

    @cached_property
    def _characters(self) -> set[str]:
        pieces = map(self._processor.id_to_piece, range(len(self.special_ids), len(self)))
        return set().union(" ", *(piece for piece in pieces if piece != GAP))
