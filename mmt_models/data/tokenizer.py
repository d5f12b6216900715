"""The subwords of tokenised text."""

import io
import logging
import re
from collections.abc import Iterable, Sequence

import sentencepiece

from mmt_models.common.files import first_few

log = logging.getLogger(__name__)

PAD, UNKNOWN, START, END = SPECIAL_TOKENS = range(4)
WORD_START = "\u2581"  # SentencePiece's mark for a space


def warn_of_subword_marks(lines: Sequence[str], name: str, first_line: int = 1) -> None:
    marked = [str(n) for n, line in enumerate(lines, first_line) if re.search(r"@@( |$)", line)]
    if marked:
        log.warning(
            f"{name} holds @@ on line {first_few(marked)}, which is read as ordinary text. If it "
            "marks subwords, join them first: subwords are made here."
        )


class Subwords:
    """A byte-pair encoding of tokenised text, and its vocabulary."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)

    @classmethod
    def learn(cls, lines: Sequence[str], merges: int | None) -> "Subwords":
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
            vocab_size=len(SPECIAL_TOKENS) + size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            split_by_unicode_script=False,  # Moses' escapes, such as &apos;s, may stay whole.
            max_sentence_length=1 << 20,
            pad_id=PAD,
            unk_id=UNKNOWN,
            bos_id=START,
            eos_id=END,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    @property
    def bare_space(self) -> int:
        """The token that starts a word and holds none of it."""
        return self._processor.piece_to_id(WORD_START)

    def pieces(self, line: str) -> list[str]:
        """The text of each of the line's subwords, also where it is unknown."""
        return self._processor.encode(line, out_type=str)

    def unknown(self, lines: Iterable[str]) -> list[str]:
        """The characters of the lines that no subword holds."""
        known = set().union(
            *map(self._processor.id_to_piece, range(len(SPECIAL_TOKENS), len(self)))
        )
        return sorted(set().union(*lines) - known - {" "})

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(lines), num_threads=1)

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self._processor.decode(tokens).split())
