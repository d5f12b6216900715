"""A pretrained translator's own tokenizer. Its file in a run also says which translator it is."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from mmt_models.models.errors import UserError, log
from mmt_models.models.pretrained.hub import Origin, explain_load, from_pretrained
from mmt_models.models.settings import Settings, section
from mmt_models.models.tokenizer import GAP, Tokenizer

T5_GAP = "<extra_id_0>"
UNKNOWN = "\u25a1"  # The unknown token is written as a box, like a letter that a font lacks.
Pair = tuple[str, str]  # the source's and the target's


@dataclass(frozen=True)
class TranslatorSettings:
    translator: str = "google-t5/t5-small"  # a name on the hub, or a folder
    revision: str = "main"
    prefix: str = ""  # before each source; by default that of T5's task for the two languages
    src_lang: str = ""  # These two are a multilingual model's codes, such as deu_Latn.
    tgt_lang: str = ""


class Side(msgspec.Struct, frozen=True, omit_defaults=True):
    origin: Origin
    languages: dict[str, str]  # src_lang and tgt_lang, for a multilingual model
    is_target: bool
    prefix: str
    letters: str = ""  # which the translator lacks; their ids follow its own


class PretrainedTokenizer(Tokenizer):
    settings_class = TranslatorSettings
    unknown_id: int

    def __init__(self, side: Side) -> None:
        self.side, (name, pin) = side, side.origin.locate()
        self.name, self.pin = name, pin
        config = from_pretrained("AutoConfig", name, **pin)
        inner = self.inner = from_pretrained("AutoTokenizer", name, **pin)
        for key, code in side.languages.items():
            setattr(inner, key, code)
        start = getattr(config, "decoder_start_token_id", None)
        special, opening = self._with_special_ids(["", side.prefix.rstrip()])
        if start is None or special[-1:] != [inner.eos_token_id]:
            raise UserError(
                f"{name} has no start token for its decoder, or does not close its sentences with "
                "an end token, as T5, Marian and NLLB do."
            )
        *self.first_ids, self.end_id = special
        self.start_id, self.blank_ids, self._opening = start, self.first_ids, opening[:-1]
        is_separate = side.is_target and getattr(inner, "separate_vocabs", False)
        ids = self._ids = inner.target_encoder if is_separate else inner.get_vocab()
        self._pieces = {token: piece for piece, token in ids.items()}
        self._size = max(self._pieces) + 1
        self.pad_id, self.unknown_id = ids[inner.pad_token], ids[inner.unk_token]
        has_sentinel = T5_GAP in inner.all_special_tokens
        self.gap = T5_GAP if has_sentinel else inner.mask_token or inner.unk_token
        reserved = *inner.all_special_tokens, *getattr(inner, "supported_language_codes", ())
        self._reserved = {ids[piece] for piece in reserved if piece in ids}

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
        inner = from_pretrained("AutoTokenizer", name, **pin)
        codes = choose_codes(own.translator, inner, (own.src_lang, own.tgt_lang), pair)
        prefix = choose_prefix(own.translator, config, inner, own.prefix, pair)
        return (
            cls(Side(origin, codes, False, prefix))._with_letters_of(source, pair[0]),
            cls(Side(origin, codes, True, ""))._with_letters_of(target, pair[1]),
        )

    def _with_letters_of(self, lines: list[str], language: str) -> Self:
        name, letters = self.side.origin.name, self.unknown_characters(lines)
        listed = " ".join(letters[:40]) + " ..." * (len(letters) > 40)
        if letters and self.lacks_most_of(lines):
            raise UserError(
                f"{name} has no tokens for most of the {language} training text: {listed}. Choose "
                "a translator that knows its script."
            )
        if letters:
            log.warning(f"{name} has to learn these characters from the {language} text: {listed}")
        extended = copy(self)
        extended.side = msgspec.structs.replace(self.side, letters="".join(letters))
        return extended

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        side = msgspec.json.decode(content, type=Side)
        if not side.languages.keys() <= {"src_lang", "tgt_lang"}:
            raise ValueError("its languages are not src_lang and tgt_lang")
        return cls(side)

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self.side))

    def __len__(self) -> int:
        return self._size + len(self.side.letters)

    def mismatch(self, other: Self) -> str | None:
        ours, theirs = self.side, other.side
        if ours.origin.revision != theirs.origin.revision:
            names = (f"{x.origin.name} at {x.origin.revision[:8]}" for x in (ours, theirs))
            return f"adapt different translators: {' and '.join(names)}."
        if (ours.prefix, ours.languages) != (theirs.prefix, theirs.languages):
            return "differ in prefix, src_lang or tgt_lang."
        if ours.letters != theirs.letters:
            return "have added different letters to their translator. Train them on one corpus."
        return None

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """With the prefix, and with any language token first. A blank line has no tokens."""
        texts = [self.side.prefix + line.replace(GAP, self.gap) for line in lines]
        encoded = self._with_special_ids(texts) if lines else []
        opening, output = sum(token in self._reserved for token in self._opening), []
        for line, (*tokens, _) in zip(lines, encoded, strict=True):
            if sum(token in self._reserved for token in tokens) != opening + line.count(GAP):
                first, *others = map(self._spell, line.split(GAP))
                gap = self._ids[self.gap]
                tokens = [*self._opening, *first, *(x for part in others for x in (gap, *part))]
            output.append(tokens if line else [])
        return output

    def _with_special_ids(self, texts: list[str]) -> list[list[int]]:
        return self.inner(**{"text_target" if self.side.is_target else "text": texts})["input_ids"]

    def _spell(self, text: str) -> list[int]:
        """Unknown characters in a row are one token. A source drops it, if that is also the gap."""
        is_dropped = not self.side.is_target and self._ids[self.gap] == self.unknown_id
        tokens: list[int] = []
        for token in map(self._id, self._split(text)):
            if token is not None:
                tokens.append(token)
            elif not is_dropped and tokens[-1:] != [self.unknown_id]:
                tokens.append(self.unknown_id)
        return tokens

    def _id(self, piece: str) -> int | None:
        if piece in self._ids:
            return self._ids[piece]
        return self._size + self.side.letters.index(piece) if piece in self.side.letters else None

    def _split(self, text: str) -> list[str]:
        """Into pieces. An unknown one, or a special one such as </s>, falls into its characters."""
        if not text.strip():
            return []
        text, inner = f" {text.strip()}", self.inner  # After a space, >>fra<< is no Marian code.
        if inner.is_fast:
            found = inner(text, add_special_tokens=False, split_special_tokens=True).encodings[0]
            spans = zip(found.tokens, found.offsets, strict=True)
            pieces = [text[a:b] if x == inner.unk_token else x for x, (a, b) in spans]
        else:
            if self.side.is_target and hasattr(inner, "spm_target"):
                inner._switch_to_target_mode()  # `tokenize` has no argument for it.
            pieces = inner.tokenize(text, split_special_tokens=True)
        whole = {x for x in pieces if x in self._ids and self._ids[x] not in self._reserved}
        return [part for piece in pieces for part in ([piece] if piece in whole else piece)]

    def unknown_characters(self, lines: Sequence[str]) -> list[str]:
        words = list({word for line in lines for word in line.replace(GAP, " ").split()})
        encoded = zip(words, self._with_special_ids(words) if words else [], strict=True)
        odd = (
            x for x, ids in encoded if self._reserved.intersection(ids[len(self.first_ids) : -1])
        )
        return sorted({piece for x in odd for piece in self._split(x) if self._id(piece) is None})

    def decode(self, tokens: list[int]) -> str:
        """As the translator's own `decode`, which knows no added letter and drops the unknown."""
        letters = dict(enumerate(self.side.letters, self._size))
        pieces = [
            UNKNOWN if x == self.unknown_id else letters.get(x) or self._pieces.get(x, UNKNOWN)
            for x in tokens[len(self.first_ids) :]
            if x == self.unknown_id or x not in self._reserved
        ]
        text, inner = self.inner.convert_tokens_to_string(pieces), self.inner
        is_bpe = inner.is_fast and type(inner.backend_tokenizer.model).__name__ == "BPE"
        if inner.clean_up_tokenization_spaces and not is_bpe:
            text = inner.clean_up_tokenization(text)
        return " ".join(text.split())

    def words(self, line: str) -> list[tuple[str, int]]:
        """A language token counts to the first word."""
        words = line.split()
        ends = [0, *map(len, self.encode([" ".join(words[: n + 1]) for n in range(len(words))]))]
        return [(word, ends[n + 1] - ends[n]) for n, word in enumerate(words)]


def choose_prefix(name: str, config: Any, inner: Any, given: str, pair: Pair) -> str:
    """What stands before each source: T5's instruction, or the target's code for a Marian."""
    own = getattr(inner, "source_lang", None) or "", getattr(inner, "target_lang", None) or ""
    codes = getattr(inner, "supported_language_codes", [])
    if _differ(name, own[0], pair[0]) or (not codes and _differ(name, own[1], pair[1])):
        raise _other_pair(f"{name} translates {'-'.join(own)}", pair)
    if codes or given.startswith(">>"):
        _check_code(name, codes, given.partition(" ")[0], pair[1])
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = {k: x["prefix"] for k, x in tasks.items() if "translation" in k and "prefix" in x}
    for task, prefix in prefixes.items():
        asked = task.removeprefix("translation_").split("_to_")
        if prefix.strip() == given and any(map(_differ, [name] * 2, asked, pair)):
            raise _other_pair(f'The prefix "{given}" asks for {"-".join(asked)}', pair)
    if given:
        return f"{given} "
    if (task := "translation_{}_to_{}".format(*pair)) in prefixes or not prefixes:
        return prefixes.get(task, "")
    raise UserError(
        f"{name} has no task {task}, only {', '.join(prefixes)}. To try it anyway, give its "
        'instruction, as in --set prefix="translate English to Dutch:".'
    )


def _check_code(name: str, codes: Sequence[str], given: str, target: str) -> None:
    if not codes:
        raise UserError(f"{name} has no codes such as {given}. Leave out the prefix.")
    if given not in codes or _differ(name, given.strip("<>"), target):
        wanted = _language(name, target)
        fitting = [code for code in codes if wanted and _language(name, code.strip("<>")) == wanted]
        raise UserError(
            f"{name} writes several languages, and needs its code for {target}"
            + (f", not {given}" if given else "")
            + f". Give it with --set 'prefix=CODE'. It has {', '.join(fitting or codes)}."
        )


def choose_codes(name: str, inner: Any, given: Pair, pair: Pair) -> dict[str, str]:
    """Those of a multilingual model. An unknown code would silently become the unknown token."""
    if not hasattr(inner, "src_lang"):
        if any(given):
            raise UserError(f"{name} has no language codes. Leave out src_lang and tgt_lang.")
        return {}
    tokens = (token.strip("_") for token in inner.get_vocab() if "_" in token)
    shaped = [token for token in tokens if re.fullmatch(r"[a-z]{2,3}_[A-Z]\w+", token)]
    codes, found = sorted(getattr(inner, "lang_code_to_id", None) or shaped), {}
    for key, code, language in zip(("src_lang", "tgt_lang"), given, pair, strict=True):
        fitting = [x for x in codes if (code or language) in (x, x.partition("_")[0])]
        if len(fitting) != 1 or _differ(name, fitting[0], language):
            wanted = _language(name, language)
            close = [x for x in codes if wanted and _language(name, x) == wanted]
            close = close or [x for x in codes if x.startswith((code or language)[:2])] or codes
            raise UserError(
                f"{name} needs its own code for {language}{code and f', not {code}'}. Give it "
                f"with --set {key}=CODE. Among its codes: {', '.join(close[:8])}."
            )
        found[key] = fitting[0]
    return found


def _other_pair(cause: str, pair: Pair) -> UserError:
    return UserError(f"{cause}, but the corpus is {'-'.join(pair)}. Choose one for that pair.")


def _differ(name: str, code: str, language: str) -> bool:
    """Only if that is certain. A code may stand for a family, and a corpus's suffix for nothing."""
    theirs, ours = _language(name, code), _language(name, language)
    return bool(theirs and ours) and theirs != ours


def _language(name: str, code: str) -> str | None:
    """Its two letters in ISO 639-1, if it has such: de for deu_Latn, and zh for cmn."""
    with explain_load(name):
        import langcodes

    if code == "src" or not langcodes.tag_is_valid(code):  # src is also a code for Sardinian.
        return None
    found = langcodes.Language.get(code).prefer_macrolanguage().language or ""
    return {"nb": "no", "nn": "no"}.get(found, found) if len(found) == 2 else None
