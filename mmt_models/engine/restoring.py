"""What masked training needs beside the pairs: captions to restore, and the words to mask most."""

import logging

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few
from mmt_models.data.batches import Example
from mmt_models.data.corpus import CAPTIONS, Corpus, Split
from mmt_models.data.feature_set import FeatureSet
from mmt_models.engine.run import Run
from mmt_models.preprocess.hiding import bare_words, learn_forms, our_list

log = logging.getLogger(__name__)

VISIBLE = "visible"  # in mask_list: our colours and nouns, in a language for which we have them


def read_captions(corpus: Corpus, features: FeatureSet) -> Split:
    if CAPTIONS not in corpus.sizes:
        raise UserError(
            f"{corpus.folder} has no captions to restore. Prepare it with --source-captions or "
            "--target-captions, or leave restore_captions out."
        )
    captions = corpus.read(CAPTIONS)
    features.check_coverage(CAPTIONS, captions.pictures)
    return captions


def restoring(run: Run, captions: Split) -> list[Example]:
    """Each caption is its own translation. An end token first asks for the source's language."""
    lines = [a or b for a, b in zip(captions.source, captions.target, strict=True)]
    examples, tag = run.encode(Split(lines, lines, captions.pictures)), run.source_tokenizer.end_id
    lacking = set(run.target_tokenizer.unknown_characters(lines))
    usable = [
        example._replace(tag=(tag,) if is_source else ())
        for example, is_source in zip(examples, captions.source, strict=True)
        if lacking.isdisjoint(example.text)
    ]
    if len(usable) < len(examples):
        log.warning(
            f"Left out {len(examples) - len(usable):,} captions with characters that the target's "
            f"subwords lack: {first_few(sorted(lacking), 40)}"
        )
    return usable


def listed_words(mask_list: str, language: str, text: Split, captions: Split | None) -> set[str]:
    """In lower case, and with their translations if there are captions in the target's language."""
    if not (entries := mask_list.lower().replace(",", " ").split()):
        return set()
    words, source = set[str](), bare_words(text.source)
    known = {word for line in source for word in line.split()}
    for entry in entries:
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
