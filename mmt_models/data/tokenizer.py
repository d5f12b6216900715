"""The interface between text and token ids, and its default: SentencePiece's BPE."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Self

import sentencepiece
from msgspec import Meta

from mmt_models.common.errors import UserError
from mmt_models.common.settings import Settings, section
from mmt_models.data.masking import GAP
from mmt_models.data.moses import WORD_START


@dataclass(frozen=True)
class NoSettings:
    pass


class Tokenizer(ABC):
    """Turns the lines of one side of a corpus into token ids, and back."""

    settings_class: ClassVar[type] = NoSettings
    pad_id: int
    start_id: int  # the decoder's first input
    end_id: int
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
        """Without the start and end tokens."""

    @abstractmethod
    def decode(self, tokens: list[int]) -> str: ...

    def words(self, line: str) -> list[tuple[str, int]]:
        """Each word of the line, and its number of tokens. By default a token is a word."""
        return [(self.decode([token]), 1) for token in self.encode([line])[0]]

    def unknown_characters(self, lines: Sequence[str]) -> list[str]:
        """Those that no token holds."""
        return []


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
            sentence_iterator=iter(lines),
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
        return self._processor.encode([x.replace(GAP, self._gap) for x in lines], num_threads=1)

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self._processor.decode(tokens).split())

    def words(self, line: str) -> list[tuple[str, int]]:
        words: list[list[str]] = []  # Unknown words in a row are one token, and so stay together.
        for piece in self._processor.encode(line.replace(GAP, self._gap), out_type=str):
            if piece.startswith(WORD_START) or not words:
                words.append([])
            words[-1].append(piece)
        spelt = ("".join(word).replace(WORD_START, " ").strip() for word in words)
        return [(x.replace(self._gap, GAP), len(w)) for x, w in zip(spelt, words, strict=True)]

    def unknown_characters(self, lines: Sequence[str]) -> list[str]:
        pieces = map(self._processor.id_to_piece, range(len(self.special_ids), len(self)))
        written = set().union(*(line.replace(GAP, "") for line in lines))
        return sorted(written - set().union(*(x for x in pieces if x != GAP)) - {" "})
