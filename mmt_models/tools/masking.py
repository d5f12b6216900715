"""Gaps in the source for the picture to fill: words hidden in a corpus, or masked in training."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import regex
import torch

from mmt_models.engine.batches import Example, FeatureSet
from mmt_models.engine.corpus import CAPTIONS, HIDDEN, TRAIN, Columns, Corpus, Split
from mmt_models.engine.files import first_few, read_lines
from mmt_models.engine.run import Run
from mmt_models.engine.settings import MaskingSettings
from mmt_models.engine.text import TextForm
from mmt_models.engine.trainer import Transform
from mmt_models.models.base import Model
from mmt_models.models.errors import UserError, log
from mmt_models.models.settings import Settings, section
from mmt_models.models.tokenizer import GAP

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_SPACED = rf"[\w--{_UNSPACED}]"
# In raw or tokenised text. A gap is no word, and nor is a Moses escape such as &apos;s.
WORD = regex.compile(
    rf"(?V1)(?:\[mask\]|&#?\w+;\w*)(*SKIP)(*FAIL)|(?={_UNSPACED})\X|{_SPACED}+(?:-{_SPACED}+)*"
)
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
VISIBLE = "visible"  # in mask_list: our colours and nouns, in a language for which we have them


def mask_words(lines: Sequence[str], rate: float, own_rates: Mapping[str, float] = {}) -> list[str]:
    """Each word becomes a gap with that probability, or with the one given for its lower case."""
    draws = iter(torch.rand(sum(map(len, lines))).tolist())

    def mask(word: regex.Match[str]) -> str:
        return GAP if next(draws) < own_rates.get(word[0].lower(), rate) else word[0]

    return [WORD.sub(mask, line) for line in lines]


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
    lines = TextForm(language, language).tokenize(read_lines(Path(choice)), language)
    for number, line in enumerate(lines, 1):
        if " " in line:
            raise UserError(f"{choice}, line {number}, has several tokens. Put one word on a line.")
    return set(filter(None, lines))


def hide_words(splits: dict[str, Columns], form: TextForm, words: set[str]) -> dict[str, list[str]]:
    """Replaces the words in every split, and notes them beside it. Returns their translations."""
    sides = splits[TRAIN][form.source], splits[TRAIN][form.target]
    source, target = map(bare_words, sides) if form.is_raw else sides
    forms = learn_forms(source, target, words)
    if not any(forms.values()):
        raise UserError(
            "The training text shows no translation of the words to hide "
            f"({first_few(sorted(words))}). Choose words that it holds."
        )
    word = WORD if form.is_raw else TOKEN
    for name, columns in splits.items():
        lines = columns[form.source]
        lowered = (map(str.lower, word.findall(line)) for line in lines)
        columns[HIDDEN] = [" ".join(w for w in line if w in words) for line in lowered]
        columns[form.source] = [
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


def listed_words(mask_list: str, language: str, text: Split, captions: Split | None) -> set[str]:
    """In lower case, and with their translations if there are captions in the target's language."""
    words, source = set[str](), bare_words(text.source)
    known = {word for line in source for word in line.split()}
    for entry in mask_list.lower().replace(",", " ").split():
        if entry == VISIBLE:
            meant = our_list("colours", language) | our_list("nouns", language)
        elif known.isdisjoint(meant := our_list(entry, language) or {entry}):
            raise UserError(
                f"mask_list has {entry}, which no training source holds. List single words, or for "
                "English colours, people or nouns."
            )
        words |= meant
    if captions and any(captions.target):
        return words.union(*learn_forms(source, bare_words(text.target), words).values())
    return words


class DropPictures(Transform):
    """Trains a share of the sentences without their pictures."""

    def __call__(self, examples: Sequence[Example], run: Run, model: Model) -> Sequence[Example]:
        step, delay = model.num_updates, run.record.steps_without_pictures
        if step == delay > 0:
            log.info(f"As this run was begun, it has no pictures until step {delay + 1:,}.")
        if not (rate := 1 if step <= delay else run.settings.get("picture_dropout")):
            return examples  # Nothing is drawn, so the other random numbers stay as they are.
        draws = zip(examples, torch.rand(len(examples)).tolist(), strict=True)
        return [example._replace(picture="") if draw < rate else example for example, draw in draws]


class MaskWords(Transform):
    """Masks words of the source. With `restore_captions`, each caption is its own translation."""

    def __init__(self, settings: Settings, corpus: Corpus, features: FeatureSet) -> None:
        own = self.settings = section(MaskingSettings, settings)
        self.captions, self.rates = None, {}
        if own.restore_captions:
            if CAPTIONS not in corpus.sizes:
                raise UserError(
                    f"{corpus.folder} has no captions to restore. Prepare it with "
                    "--source-captions or --target-captions, or leave restore_captions out."
                )
            self.captions = corpus.read(CAPTIONS)
            self.digest = self.captions.digest()
            features.check_coverage(CAPTIONS, self.captions.pictures)
        if own.mask_list:
            text, language = corpus.read(TRAIN), corpus.form.source
            words = listed_words(own.mask_list, language, text, self.captions)
            self.rates = dict.fromkeys(words, own.mask_list_rate)

    def more_examples(self, run: Run) -> list[Example]:
        if not (captions := self.captions):
            return []
        lines = [a or b for a, b in zip(captions.source, captions.target, strict=True)]
        examples = run.encode(Split(lines, lines, captions.pictures))
        lacking = set(run.target_tokenizer.unknown_characters(lines))
        usable = [
            example._replace(is_target_language=not source)
            for example, source in zip(examples, captions.source, strict=True)
            if lacking.isdisjoint(example.text)
        ]
        if len(usable) < len(examples):
            log.warning(
                f"Left out {len(examples) - len(usable):,} captions with characters that the "
                f"target's subwords lack: {first_few(sorted(lacking), 40)}"
            )
        return usable

    def __call__(self, examples: Sequence[Example], run: Run, model: Model) -> Sequence[Example]:
        if not self.settings.masks_words:
            return examples
        masked = mask_words([x.text for x in examples], self.settings.mask_rate, self.rates)
        pairs = zip(examples, run.source_tokenizer.encode(masked), strict=True)
        # An end token first asks for the source's language. A gap may be longer than its word.
        end, limit = [run.source_tokenizer.end_id], model.max_subwords
        return [
            x._replace(source=(y if x.is_target_language else end + y)[:limit]) for x, y in pairs
        ]


TRANSFORMS = DropPictures, MaskWords  # A run resumes bit for bit only if they draw in this order.
