"""The interface between text and token ids, and its default: SentencePiece's BPE."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, ClassVar, Self
from unicodedata import normalize

import sentencepiece
from msgspec import Meta

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings, section
from mmt_models.data.masking import GAP
from mmt_models.data.moses import WORD_START

# SentencePiece's trainer passes over these in a text, and would never learn their characters.
SPECIAL = re.compile("</?s>|<pad>|<unk>")


@dataclass(frozen=True)
class NoSettings:
    pass


class Tokenizer(ABC):
    """Turns the lines of one side of a corpus into token ids, and back."""

    settings_class: ClassVar[type] = NoSettings
    pad_id: int
    start_id: int  # the decoder's first input
    end_id: int
    unknown_id: int | None = None  # stands for text that no other token holds
    suppressed_ids: Sequence[int] = ()  # which the search never chooses
    blank_ids: Sequence[int] = ()  # which hold no text, so that no translation ends with one

    @classmethod
    @abstractmethod
    def learn(cls, source: list[str], target: list[str], settings: Settings) -> tuple[Self, Self]:
        """The source's tokenizer and the target's, from the training text.

        `settings` also has the corpus's "source_language" and "target_language", and "raw".
        """

    @classmethod
    @abstractmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of `to_bytes`. It raises ValueError for anything else."""

    @abstractmethod
    def to_bytes(self) -> bytes: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Without the start and end tokens. No text becomes one of those, or the padding."""

    def encode_target(self, lines: Sequence[str]) -> list[list[int]]:
        """For a translation, whose score must count what a source may leave out."""
        return self.encode(lines)

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def words(self, line: str) -> list[tuple[str, int]]:
        """Each word of the line, and its number of tokens. By default a token is a word."""
        return [(self.decode([token]), 1) for token in self.encode([line])[0]]

    def unknown_characters(self, lines: Sequence[str]) -> list[str]:
        """Those that no token holds."""
        return []

    def lacks_most_of(self, lines: Sequence[str]) -> bool:
        text = "".join(lines).replace(GAP, "").replace(" ", "")
        return 2 * sum(map(text.count, self.unknown_characters(lines))) > len(text)

    def mismatch(self, other: Self) -> str | None:
        """Why runs with these two make no ensemble, as a clause that follows "they"."""
        if self.to_bytes() == other.to_bytes():
            return None
        return "have different subwords. Train them on one corpus with the same settings for those."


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
            ord(unknown): "".join(c for c in normalize("NFKD", unknown) if c in self._characters)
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
