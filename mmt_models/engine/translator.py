"""A trained run at work: translating sentences, and scoring translations."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch

from mmt_models.common.devices import Device, find_device
from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath, first_few
from mmt_models.common.progress import progress_bar
from mmt_models.common.settings import SearchSettings, section
from mmt_models.data.batches import Batch, Example, group_by_length
from mmt_models.data.corpus import Split
from mmt_models.data.feature_set import FeatureSet, report_coverage
from mmt_models.data.moses import warn_of_subword_marks
from mmt_models.data.tokenizer import Tokenizer
from mmt_models.engine.inputs import Inputs, Line, Pictures, as_lines
from mmt_models.engine.mixtures import Ensemble, Guided, joint_run
from mmt_models.engine.run import WEIGHTS, Run
from mmt_models.engine.runtime import build_model, decoding_autocast, load_weights
from mmt_models.features.temporary import Fill, load_extractor, with_files
from mmt_models.models.base import Model
from mmt_models.models.search import MAX_SUBWORDS, BeamSearch, CutHypothesis

log = logging.getLogger(__name__)

BUFFER_SIZE = 1_000  # Enough lines to fill batches of one length, and all that is held in memory.
BATCH_TOKENS = 2_048


class Candidate(NamedTuple):
    text: str
    score: float  # what the search ranks by


class Likelihood(NamedTuple):
    log_probability: float
    tokens: int  # subwords, and the end of the sentence


class Translator:
    """A trained run, ready to translate. `load` makes one.

    `translate`, `n_best` and `score` take lists of raw sentences. Each of their `pictures` is a
    string that names one in the features, a `pathlib.Path` of a picture file, a PIL image, or ""
    or None for none. The other methods are for this package's own commands.
    """

    def __init__(
        self, run: Run, model: Model, features: Sequence[Path] = (), allow_missing: bool = False
    ) -> None:
        self.run, self.model, self.device = run, model, next(model.parameters()).device
        self.decoder = model if run.settings.get("guidance", 1) == 1 else Guided([run], [model])
        self.allow_missing = allow_missing
        self._features = run.open_features(features) if features else None

    def translate(
        self,
        sentences: Sequence[str],
        pictures: Pictures | None = None,
        *,
        tokenized: bool = False,
        allow_missing_pictures: bool = False,
    ) -> list[str]:
        """One translation for each sentence. A blank one stays blank."""
        lines = as_lines(sentences, pictures)
        found = self.search_lines(lines, 1, tokenized, allow_missing_pictures)
        return [candidates[0].text if candidates else "" for candidates in found]

    def n_best(
        self,
        sentences: Sequence[str],
        pictures: Pictures | None = None,
        *,
        n: int,
        tokenized: bool = False,
    ) -> list[list[Candidate]]:
        """Each sentence's `n` best translations, the best first. A blank sentence has none."""
        return list(self.search_lines(as_lines(sentences, pictures), n, tokenized))

    def score(
        self,
        sentences: Sequence[str],
        translations: Sequence[str],
        pictures: Pictures | None = None,
        *,
        tokenized: bool = False,
    ) -> list[Likelihood]:
        """How likely the model finds each translation."""
        return list(self.score_lines(as_lines(sentences, pictures, translations), tokenized))

    def search_lines(
        self,
        lines: Iterable[Line],
        n: int,
        tokenized: bool,
        allow_missing: bool = False,
        buffer_size: int = BUFFER_SIZE,
    ) -> Iterator[list[Candidate]]:
        for _, inputs in self.read_lines(lines, allow_missing, buffer_size):
            found = self.search(inputs, n)
            texts = [candidate.text for candidates in found for candidate in candidates]
            finished = iter(texts if tokenized else self.run.detokenize(texts))
            for candidates in found:
                yield [Candidate(next(finished), score) for _, score in candidates]

    def score_lines(self, lines: Iterable[Line], tokenized: bool) -> Iterator[Likelihood]:
        for some, inputs in self.read_lines(lines):
            target, language = [line.target for line in some], self.run.record.target_language
            target = target if tokenized else self.run.tokenize(target, language)
            _report_unknown(self.run.target_tokenizer, target, inputs, "write")
            yield from self.likelihoods(replace(inputs, text=replace(inputs.text, target=target)))

    def read_lines(
        self, lines: Iterable[Line], allow_missing: bool = False, buffer_size: int = BUFFER_SIZE
    ) -> Iterator[tuple[list[Line], Inputs]]:
        """Some lines at a time. The features of their files last until the next are taken."""
        run, waiting, done, covered, listed = self.run, iter(lines), 0, 0, 0
        while some := list(islice(waiting, buffer_size)):
            if not done and some[0].picture is None and run.translates_with_pictures:
                log.warning(f"No pictures are named, so {run.record.model} has the text alone.")
            if not done and some[0].picture is not None and not run.translates_with_pictures:
                log.warning(f"{run.why_no_pictures}, so the pictures are not used.")
            source = [line.source for line in some]
            warn_of_subword_marks(source, "The input", done + 1)
            source = run.tokenize(source, run.record.source_language)
            pictures = [(run.translates_with_pictures and line.picture) or "" for line in some]
            # The stores of training need to exist only once a picture is named.
            is_named = any(picture and isinstance(picture, str) for picture in pictures)
            stored = self.features if is_named else FeatureSet(run.record.features)
            stored = replace(stored, allow_missing=allow_missing or self.allow_missing)
            with with_files(stored, pictures, lambda: self._extractors) as (features, names):
                text = Split(source, [""] * len(some), names)
                inputs = Inputs(text, features, numbers=range(done + 1, done + 1 + len(some)))
                self.check_characters(inputs)
                yield some, inputs
                covered += sum(name in features for name in names)
            done, listed = done + len(some), listed + sum(map(bool, pictures))
        if run.translates_with_pictures:
            report_coverage("the input", covered, listed, done)

    def check_characters(self, inputs: Inputs) -> None:
        """Reports those that the model cannot read, and refuses a text in another script."""
        tokenizer, source = self.run.source_tokenizer, inputs.text.source
        if inputs.numbers[0] == 1 and tokenizer.lacks_most_of(source):
            raise UserError(
                f"The model cannot read most of {inputs.name}. It translates from "
                f"{self.run.record.source_language}, and has no tokens for "
                f"{first_few(tokenizer.unknown_characters(source), 20)}."
            )
        _report_unknown(tokenizer, source, inputs, "read")

    @cached_property
    def features(self) -> FeatureSet:
        return self._for_splits(self._features or self.run.open_features([]))

    def use_features(self, paths: Sequence[Path], as_in_training: bool) -> None:
        self.features = self._for_splits(self.run.open_features(paths, as_in_training))

    def _for_splits(self, features: FeatureSet) -> FeatureSet:
        """The run's leave to miss pictures holds for a corpus, and not for a list that is typed."""
        is_allowed = self.allow_missing or self.run.record.allow_missing_pictures
        return replace(features, allow_missing=is_allowed)

    @cached_property
    def _extractors(self) -> dict[str, Fill]:
        return {k: load_extractor(x, self.device) for k, x in self.run.record.features.items()}

    def best(self, inputs: Inputs) -> list[str]:
        return [found[0].text if found else "" for found in self.search(inputs, 1)]

    @torch.no_grad()
    def search(self, inputs: Inputs, n: int) -> list[list[Candidate]]:
        """Each line's best translations, tokenised. A blank line has none."""
        settings, tokenizer = section(SearchSettings, self.run.settings), self.run.target_tokenizer
        if not 1 <= n <= settings.beam:
            raise UserError(f"n-best must be from 1 to the beam, {settings.beam}, not {n}.")
        output: list[list[Candidate]] = [[] for _ in inputs.text.source]
        unanswered = replace(inputs, text=replace(inputs.text, target=[""] * len(output)))
        search, cut, unknown = BeamSearch(tokenizer, settings, n, self.model.max_subwords), [], []
        for lines, batch in self.batches(unanswered, "translate", with_blank=False):
            with decoding_autocast(self.run, self.device):
                found = self.decoder.generate(batch, search)
            for line, hypotheses in zip(lines, found, strict=True):
                if not hypotheses:
                    raise _not_finite(inputs, line)
                output[line] = [Candidate(tokenizer.decode(h.tokens), h.score) for h in hypotheses]
                if any(isinstance(one, CutHypothesis) for one in hypotheses):
                    cut.append(line)
                if any(tokenizer.unknown_id in one.tokens for one in hypotheses):
                    unknown.append(line)
        if cut:
            log.warning(f"The translation of {inputs.where(*cut)} is cut short: {search.why_cut}.")
        if unknown:
            log.warning(
                f"The translation of {inputs.where(*unknown)} holds the unknown token, where the "
                "model has no token for a character."
            )
        return output

    @torch.no_grad()
    def likelihoods(self, inputs: Inputs) -> list[Likelihood]:
        found = {}
        for lines, batch in self.batches(inputs, "score", with_blank=True):
            with decoding_autocast(self.run, self.device):
                losses = self.decoder(batch)
            for line, nll, tokens in zip(lines, losses.terms["nll"], losses.tokens, strict=True):
                if not nll.isfinite():
                    raise _not_finite(inputs, line)
                found[line] = Likelihood(-nll.item(), int(tokens))
        return [found[line] for line in range(len(found))]

    def batches(
        self, inputs: Inputs, task: str, with_blank: bool
    ) -> Iterator[tuple[list[int], Batch]]:
        examples = self.run.encode(inputs.text)
        check_lengths(inputs, examples, min(MAX_SUBWORDS, self.model.max_subwords or MAX_SUBWORDS))
        with progress_bar(total=len(examples), desc=task, unit="line", leave=False, delay=1) as bar:
            for group in group_by_length(examples, BATCH_TOKENS, "tokens"):
                if lines := [line for line in group if with_blank or inputs.text.source[line]]:
                    some = [examples[line] for line in lines]
                    yield lines, self.run.collate(some, inputs.features, self.device)
                bar.update(len(group))


def check_lengths(inputs: Inputs, examples: Sequence[Example], limit: int) -> None:
    inputs.check_lengths([one.source for one in examples], limit)
    inputs.check_lengths([one.target for one in examples], limit, "The translation of line")


def _report_unknown(tokenizer: Tokenizer, lines: Sequence[str], inputs: Inputs, verb: str) -> None:
    if characters := tokenizer.unknown_characters(lines):
        found = (n for n, line in enumerate(lines) if tokenizer.unknown_characters([line]))
        log.warning(
            f"The model has no tokens to {verb} these characters of {inputs.where(*found)}: "
            f"{first_few(characters, 20)}"
        )


def _not_finite(inputs: Inputs, line: int) -> UserError:
    return UserError(
        f"The model's scores for {inputs.where(line)} are not finite. Look for an "
        "infinite value or a NaN in its picture's features or in the weights."
    )


def load(
    run: StrPath | Sequence[StrPath],
    features: Sequence[StrPath] = (),
    *,
    device: Device = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    guidance: float | None = None,
    backend: str | None = None,
    allow_missing_pictures: bool = False,
) -> Translator:
    """Opens a run folder, or several as an ensemble. `features` are stores; by default the run's.

    `beam`, `length_penalty`, `guidance` and `backend` hold for this translator, and leave the run
    as it is.
    """
    folders = [run] if isinstance(run, str | PathLike) else run
    if not (runs := [Run.open(Path(folder)) for folder in folders]):
        raise UserError("The list of runs is empty.")
    if backend is not None:  # If no run takes it, the first says so.
        takers = [one for one in runs if "backend" in one.settings] or runs
        runs = [one.with_choices({"backend": backend}) if one in takers else one for one in runs]
    choices = {"beam": beam, "length_penalty": length_penalty, "guidance": guidance}
    lead = runs[0] if len(runs) == 1 else joint_run(runs)
    lead = lead.with_choices({key: value for key, value in choices.items() if value is not None})
    models = [_load_model(one, find_device(device)) for one in runs]
    model = models[0] if len(runs) == 1 else Ensemble(runs, models)
    return Translator(lead, model.eval(), list(map(Path, features)), allow_missing_pictures)


def _load_model(run: Run, device: torch.device) -> Model:
    weights = run.load_weights()
    with torch.random.fork_rng(devices=[]), decoding_autocast(run, device):
        model = build_model(run, device)
    load_weights(model, weights, run.folder / WEIGHTS)
    return model
