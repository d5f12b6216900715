"""The interface between text and token ids."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from mmt_models.models.settings import Settings

GAP = "[mask]"  # in raw and in tokenised text


@dataclass(frozen=True)
class NoSettings:
    pass


@dataclass(frozen=True)
class Vocabulary:
    """In place of a `Tokenizer`, for a model whose token ids you make yourself."""

    size: int
    pad_id: int = 0
    start_id: int = 1
    end_id: int = 2
    suppressed_ids: Sequence[int] = ()
    blank_ids: Sequence[int] = ()

    def __len__(self) -> int:
        return self.size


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
