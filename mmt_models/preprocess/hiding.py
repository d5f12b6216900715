"""Hiding words of the source, so that only the picture can supply them."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import regex

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few, read_lines
from mmt_models.data.corpus import HIDDEN, TRAIN, Columns
from mmt_models.data.masking import GAP, WORD
from mmt_models.data.moses import tokenize

log = logging.getLogger(__name__)

TOKEN = regex.compile(r"\S+")
ENGLISH = {  # The colours and people are those that Li et al. (2022) hide.
    "colours": "black blue brown dark gold golden gray green grey orange pink purple red silver "
    "tan white yellow",
    "people": "boy girl man men people woman",
    "nouns": "baby bag ball beach bench bicycle bike boat book boy bridge building bus camera car "
    "chair child children crowd dog dogs dress fence field food girl glasses grass guitar hair hat "
    "helmet horse jacket man men microphone motorcycle mountain ocean pants park people phone pool "
    "road rock shirt shorts sidewalk sign skateboard snow stage street table train tree wall water "
    "window woman women",
}


def our_list(name: str, language: str) -> set[str]:
    """Empty if we have none of that name."""
    lists = ENGLISH if language == "en" else {}
    return set(lists.get({"colors": "colours"}.get(name, name), "").split())


def find_words(choice: str, language: str) -> set[str]:
    """One of our lists, or those of a file."""
    if words := our_list(choice, language):
        return words
    if not Path(choice).is_file():
        raise UserError(
            f"--hide takes a file with a word on each line, or for English one of "
            f"{', '.join(ENGLISH)}. There is no file {choice}."
        )
    lines = tokenize(read_lines(Path(choice)), language)
    for number, line in enumerate(lines, 1):
        if " " in line:
            raise UserError(f"{choice}, line {number}, has several tokens. Put one word on a line.")
    return set(filter(None, lines))


def hide_words(
    splits: dict[str, Columns], source: str, target: str, words: set[str], raw: bool
) -> dict[str, list[str]]:
    """Replaces the words in every split, and notes them beside it. Returns their translations."""
    sides = splits[TRAIN][source], splits[TRAIN][target]
    forms = learn_forms(*((bare_words(sides[0]), bare_words(sides[1])) if raw else sides), words)
    if not any(forms.values()):
        raise UserError(
            "The training text shows no translation of the words to hide "
            f"({first_few(sorted(words))}). Choose words that it holds."
        )
    word = WORD if raw else TOKEN
    for name, columns in splits.items():
        lines = columns[source]
        lowered = (map(str.lower, word.findall(line)) for line in lines)
        columns[HIDDEN] = [" ".join(w for w in line if w in words) for line in lowered]
        columns[source] = [
            word.sub(lambda w: GAP if w[0].lower() in words else w[0], line) for line in lines
        ]
        log.info(f"{name}: {sum(len(line.split()) for line in columns[HIDDEN]):,} words are hidden")
    return forms


def bare_words(lines: Sequence[str]) -> list[str]:
    """Raw text in lower case, and without its punctuation."""
    return [" ".join(WORD.findall(line)).lower() for line in lines]


def parts(sentence: str) -> list[str]:
    """Its words, with compounds such as "rot-weißen" taken apart."""
    return sentence.replace("-", " ").split()


def learn_forms(
    source: Sequence[str], target: Sequence[str], words: Collection[str]
) -> dict[str, list[str]]:
    """The target words that translate each of the words.

    Such a form occurs twice with its word, and in at least half of its own sentences. No source
    word is tied to it more strongly. And it mostly stands where no commoner form accounts for the
    word, which keeps out "kleiner", a mere companion of "junge".
    """
    sources, targets = ([Counter(parts(line)) for line in side] for side in (source, target))
    frequency = Counter(word for line in sources for word in line)
    lines_with: dict[str, list[int]] = defaultdict(list)
    for number, line in enumerate(targets):
        for form in line:
            lines_with[form].append(number)

    forms: dict[str, list[str]] = {word: [] for word in sorted(words)}
    for form, lines in sorted(lines_with.items(), key=lambda item: (-len(item[1]), item[0])):
        together = Counter(word for number in lines for word in sources[number])
        strengths = {
            word: _association(count, frequency[word], len(lines), len(sources))
            for word, count in together.items()
            if count >= max(2, len(lines) / 2)
        }
        best = max(strengths, key=lambda word: (strengths[word], word), default="")
        if best in forms and strengths[best] > 0:
            is_open = [sources[n][best] > sum(targets[n][f] for f in forms[best]) for n in lines]
            if sum(is_open) > together[best] / 2:
                forms[best].append(form)
    return forms


def _association(both: int, first: int, second: int, total: int) -> float:
    """Dunning's (1993) G squared, or 0 unless the two words attract each other."""
    if both * total <= first * second:
        return 0
    cells = (
        (both, first, second),
        (first - both, first, total - second),
        (second - both, total - first, second),
        (total - first - second + both, total - first, total - second),
    )
    return 2 * sum(n * math.log(n * total / (row * column)) for n, row, column in cells if n)
