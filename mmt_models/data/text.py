"""Moses' lower-cased, normalised tokens, and the subwords below them."""

import io
import logging
import re
from collections.abc import Iterable, Sequence

import sentencepiece
from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

from mmt_models.files import clean_line, first_few

log = logging.getLogger(__name__)

PAD, UNKNOWN, START, END = SPECIAL_TOKENS = range(4)
WORD_START = "\u2581"  # SentencePiece's mark for a space


def normalize(lines: Iterable[str], language: str) -> list[str]:
    normalizer = MosesPunctNormalizer(language)
    return [clean_line(normalizer.normalize(line.lower())) for line in lines]


def split_words(lines: Iterable[str], language: str) -> list[str]:
    tokenizer = MosesTokenizer(language)
    return [" ".join(tokenizer.tokenize(line)) for line in lines]


def tokenize(lines: Iterable[str], language: str) -> list[str]:
    return split_words(normalize(lines, language), language)


def detokenize(lines: Iterable[str], language: str) -> list[str]:
    detokenizer = MosesDetokenizer(language)
    return [detokenizer.detokenize(line.split()) for line in lines]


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

    def piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(lines), num_threads=1)

    def decode(self, tokens: list[int]) -> str:
        return " ".join(self._processor.decode(tokens).split())
