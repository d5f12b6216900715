"""How a translator is told its two languages, and whether it can make that pair."""

from collections.abc import Sequence
from typing import Any

import regex

from mmt_models import UserError, explain_load

Pair = tuple[str, str]  # the source's and the target's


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
    shaped = [token for token in tokens if regex.fullmatch(r"[a-z]{2,3}_[A-Z]\w+", token)]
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
