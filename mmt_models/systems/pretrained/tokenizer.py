"""A pretrained translator's own tokenizer. Its file in a run also says which translator it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Self

import msgspec
import regex

from mmt_models import Settings, Tokenizer, UserError, explain_load, from_pretrained, section

GAP, T5_GAP = "[mask]", "<extra_id_0>"
FILES = "*.safetensors", "pytorch_model*.bin", "*.json", "*.model", "*.spm", "merges.txt"


@dataclass(frozen=True)
class TranslatorSettings:
    translator: str = "google-t5/t5-small"  # a name on the hub, or a folder
    revision: str = "main"
    prefix: str = ""  # before each source; by default that of T5's task for the two languages
    src_lang: str = ""  # These two are a multilingual model's codes, such as deu_Latn.
    tgt_lang: str = ""


class Origin(msgspec.Struct, frozen=True):
    """Where a translator is, and which version of it."""

    name: str
    folder: str | None  # the absolute path, if it is not on the hub
    revision: str  # a commit on the hub, or the digest of the folder's files

    @classmethod
    def find(cls, name: str, revision: str) -> Self:
        if Path(name).is_dir():
            return cls(name, str(Path(name).resolve()), _digest(Path(name)))
        with explain_load(name):
            import transformers

            config = transformers.utils.cached_file(name, "config.json", revision=revision)
        return cls(name, None, Path(str(config)).parent.name)  # The cache names it by its commit.

    def locate(self) -> tuple[str, dict[str, str]]:
        """The arguments of `from_pretrained`. A project may have moved with its translator."""
        if self.folder is None:
            return self.name, {"revision": self.revision}
        for folder in (self.folder, self.name):
            if Path(folder).is_dir() and _digest(Path(folder)) == self.revision:
                return folder, {}
        raise UserError(
            f"The translator that this run was trained on is no longer at {self.folder}, or its "
            "files have changed. Put it back."
        )


def _digest(folder: Path) -> str:
    paths = sorted(path for pattern in FILES for path in folder.resolve().glob(pattern))
    return sha256(b"".join(_file_digest(x, x.stat().st_ctime_ns) for x in paths)).hexdigest()


@cache
def _file_digest(path: Path, changed: int) -> bytes:
    """Gigabytes of weights are read only once, unless they have changed."""
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").digest()


class Side(msgspec.Struct, frozen=True):
    origin: Origin
    languages: dict[str, str]  # src_lang and tgt_lang, for a multilingual model
    is_target: bool
    prefix: str = ""


class PretrainedTokenizer(Tokenizer):
    settings_class = TranslatorSettings

    def __init__(self, side: Side) -> None:
        self.side, (name, pin) = side, side.origin.locate()
        self.name, self.pin = name, pin
        config = from_pretrained("AutoConfig", name, **pin)
        inner = self.inner = from_pretrained("AutoTokenizer", name, **pin)
        for key, code in side.languages.items():
            setattr(inner, key, code)
        start = getattr(config, "decoder_start_token_id", None)
        (special,) = self._with_special_ids([""])
        if start is None or special[-1:] != [inner.eos_token_id]:
            raise UserError(
                f"{name} has no start token for its decoder, or does not close its sentences with "
                "an end token, as T5, Marian and NLLB do."
            )
        self.pad_id, self.start_id = inner.pad_token_id, start
        *self.first_ids, self.end_id = special
        self.blank_ids = self.first_ids
        has_sentinel = T5_GAP in inner.all_special_tokens
        self.gap = T5_GAP if has_sentinel else inner.mask_token or inner.unk_token

    @classmethod
    def learn(cls, source: list[str], target: list[str], settings: Settings) -> tuple[Self, Self]:
        if not settings["raw"]:
            raise UserError("A pretrained translator reads text as written. Prepare it with --raw.")
        own = section(TranslatorSettings, settings)
        name, pin = (origin := Origin.find(own.translator, own.revision)).locate()
        if not (config := from_pretrained("AutoConfig", name, **pin)).is_encoder_decoder:
            raise UserError(
                f"{name} is not an encoder-decoder. Name one, such as a T5 or a Marian."
            )
        pair = settings["source_language"], settings["target_language"]
        languages = _language_codes(from_pretrained("AutoTokenizer", name, **pin), own, pair)
        prefix = f"{own.prefix} " if own.prefix else _task_prefix(config, name, pair)
        return cls(Side(origin, languages, False, prefix)), cls(Side(origin, languages, True))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        side = msgspec.json.decode(content, type=Side)
        if not side.languages.keys() <= {"src_lang", "tgt_lang"}:
            raise ValueError("its languages are not src_lang and tgt_lang")
        return cls(side)

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self.side))

    def __len__(self) -> int:
        return len(self.inner)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """With the prefix, and with any language token first. A blank line has no tokens."""
        texts = [self.side.prefix + line.replace(GAP, self.gap) for line in lines]
        encoded = self._with_special_ids(texts) if lines else []
        return [tokens[:-1] if line else [] for line, tokens in zip(lines, encoded, strict=True)]

    def _with_special_ids(self, texts: list[str]) -> list[list[int]]:
        return self.inner(**{"text_target" if self.side.is_target else "text": texts})["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        known = [token for token in tokens[len(self.first_ids) :] if token < len(self)]
        return " ".join(self.inner.decode(known, skip_special_tokens=True).split())

    def words(self, line: str) -> list[tuple[str, int]]:
        """A language token counts to the first word."""
        words = line.split()
        ends = [0, *map(len, self.encode([" ".join(words[: n + 1]) for n in range(len(words))]))]
        return [(word, ends[n + 1] - ends[n]) for n, word in enumerate(words)]


def _task_prefix(config: Any, name: str, pair: tuple[str, str]) -> str:
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = {k: x["prefix"] for k, x in tasks.items() if "translation" in k and "prefix" in x}
    if (task := "translation_{}_to_{}".format(*pair)) in prefixes or not prefixes:
        return prefixes.get(task, "")
    raise UserError(
        f"{name} has no task {task}, only {', '.join(prefixes)}. To try it anyway, give its "
        'instruction, as in --set prefix="translate English to Dutch:".'
    )


def _language_codes(inner: Any, own: TranslatorSettings, pair: tuple[str, str]) -> dict[str, str]:
    """An unknown code would silently become the unknown token."""
    given = {"src_lang": own.src_lang, "tgt_lang": own.tgt_lang}
    if not hasattr(inner, "src_lang"):
        if any(given.values()):
            raise UserError(
                f"{own.translator} has no language codes. Leave out src_lang and tgt_lang."
            )
        return {}
    tokens = (token.strip("_") for token in inner.get_vocab() if "_" in token)
    shaped = [token for token in tokens if regex.fullmatch(r"[a-z]{2,3}_[A-Z]\w+", token)]
    codes, found = sorted(getattr(inner, "lang_code_to_id", None) or shaped), {}
    for (key, code), language in zip(given.items(), pair, strict=True):
        fitting = [x for x in codes if (code or language) in (x, x.partition("_")[0])]
        if len(fitting) != 1:
            close = fitting or [x for x in codes if x.startswith((code or language)[:2])] or codes
            raise UserError(
                f"{own.translator} needs its own code for {code or language}. Give it with --set "
                f"{key}=CODE. Among its codes: {', '.join(close[:8])}."
            )
        found[key] = fitting[0]
    return found
