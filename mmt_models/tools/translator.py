"""A trained run at work on raw sentences, with pictures from stores or from files."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from mmt_models.engine.batches import FeatureSet, Inputs, report_coverage
from mmt_models.engine.corpus import Split
from mmt_models.engine.devices import Device, find_device
from mmt_models.engine.files import MAX_CHARACTERS, StrPath, clean_line, first_few
from mmt_models.engine.mixtures import Ensemble
from mmt_models.engine.prediction import Candidate, Likelihood, Predictor
from mmt_models.engine.record import WEIGHTS
from mmt_models.engine.run import Run
from mmt_models.engine.runtime import build_model, decoding_autocast, load_weights
from mmt_models.engine.store import FeatureStore
from mmt_models.engine.text import warn_of_subword_marks
from mmt_models.models.base import Model
from mmt_models.models.errors import UserError, explain_missing_extra, log
from mmt_models.models.tokenizer import Tokenizer
from mmt_models.tools.features.pictures import Loadable

Picture = str | Loadable  # a name in the stores, or the picture itself; "" is none
Pictures = Sequence[str | PathLike[str] | Image.Image | None]
BUFFER_SIZE = 1_000  # Enough lines to fill batches of one length, and all that is held in memory.


class Line(NamedTuple):
    source: str
    picture: Picture | None = None  # None if the input names no pictures at all
    target: str = ""


def as_lines(
    sentences: Sequence[str], pictures: Pictures | None, translations: Sequence[str] | None = None
) -> list[Line]:
    """Checks the lists of a Python caller."""
    lists = {"sentences": sentences, "pictures": pictures, "translations": translations}
    for name, given in lists.items():
        if isinstance(given, str | PathLike | Image.Image):
            raise TypeError(f"{name} must be a list, got a single one")
        if given is not None and len(given) != len(sentences):
            raise UserError(f"There are {len(sentences):,} sentences and {len(given):,} {name}.")
    lines = []
    for n, source in enumerate(sentences):
        target = "" if translations is None else translations[n]
        if max(len(source), len(target)) > MAX_CHARACTERS:
            raise UserError(
                f"Sentence {n + 1} is longer than the limit of {MAX_CHARACTERS:,} characters."
            )
        picture = None if pictures is None else _as_picture(pictures[n])
        lines.append(Line(clean_line(source), picture, clean_line(target)))
    return lines


def _as_picture(given: object) -> Picture:
    if not isinstance(given, str | PathLike | Image.Image | None):
        raise UserError(
            f"A picture must be a name, a Path, a PIL image or None, not {type(given).__name__}."
        )
    return Path(given) if isinstance(given, PathLike) else given or ""


class Translator(Predictor):
    """A trained run, ready to translate. `load` makes one.

    `translate`, `n_best` and `score` take lists of raw sentences. Each of their `pictures` is a
    string that names one in the features, a `pathlib.Path` of a picture file, a PIL image, or ""
    or None for none. The other methods are for this package's own commands.
    """

    def __init__(
        self, run: Run, model: Model, features: Sequence[Path] = (), allow_missing: bool = False
    ) -> None:
        super().__init__(run, model)
        self.allow_missing = allow_missing
        if features:
            self.features = self.open_features(features)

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
        """Each sentence's `n` best translations as `(text, score)`. A blank sentence has none."""
        return list(self.search_lines(as_lines(sentences, pictures), n, tokenized))

    def score(
        self,
        sentences: Sequence[str],
        translations: Sequence[str],
        pictures: Pictures | None = None,
        *,
        tokenized: bool = False,
    ) -> list[Likelihood]:
        """Each translation's `log_probability`, and its number of `tokens`."""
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
            finished = iter(texts if tokenized else self.run.form.detokenize(texts))
            for candidates in found:
                yield [Candidate(next(finished), score) for _, score in candidates]

    def score_lines(self, lines: Iterable[Line], tokenized: bool) -> Iterator[Likelihood]:
        for some, inputs in self.read_lines(lines):
            target, language = [line.target for line in some], self.run.form.target
            target = target if tokenized else self.run.form.tokenize(target, language)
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
            source = run.form.tokenize(source, run.form.source)
            pictures = [(run.translates_with_pictures and line.picture) or "" for line in some]
            # The stores of training need to exist only once a picture is named.
            is_named = any(picture and isinstance(picture, str) for picture in pictures)
            stored = self.features if is_named else FeatureSet(run.record.features)
            stored = replace(stored, allow_missing=allow_missing or self.allow_missing)
            with self._with_files(stored, pictures) as (features, names):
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
                f"{self.run.form.source}, and has no tokens for "
                f"{first_few(tokenizer.unknown_characters(source), 20)}."
            )
        _report_unknown(tokenizer, source, inputs, "read")

    @cached_property
    def features(self) -> FeatureSet:
        """Those of training, unless others were given."""
        return self.open_features([])

    def open_features(self, paths: Sequence[Path], as_in_training: bool = False) -> FeatureSet:
        """The run's leave to miss pictures holds for a corpus, and not for a list that is typed."""
        is_allowed = self.allow_missing or self.run.record.allow_missing_pictures
        return replace(self.run.open_features(paths, as_in_training), allow_missing=is_allowed)

    @contextmanager
    def _with_files(
        self, features: FeatureSet, pictures: Sequence[Picture]
    ) -> Iterator[tuple[FeatureSet, list[str]]]:
        """Features that hold the pictures, named or given as files, and each one's name in them."""
        # An image in memory cannot be hashed.
        keys = [id(p) if isinstance(p, Image.Image) else p for p in pictures]
        named = list(dict.fromkeys(p for p in pictures if p and isinstance(p, str)))
        features.check_listed("the input", named)
        if all(isinstance(p, str) for p in pictures):
            yield features, list(map(str, pictures))
            return
        # Files of one name may lie in different folders, so each picture gets a number.
        numbers = {key: str(number) for number, key in enumerate(keys) if key}
        pairs = zip(keys, pictures, strict=True)
        files = {numbers[key]: p for key, p in pairs if not isinstance(p, str)}
        with tempfile.TemporaryDirectory() as folder:
            stores = {k: FeatureStore(Path(folder, k), spec) for k, spec in features.specs.items()}
            for kind, store in stores.items():
                self._extractors[kind].fill(store, files)
                if known := [name for name in named if name in features.stores[kind]]:
                    found = features.stores[kind].lookup(known)._asdict()
                    parts = {part: found[part].numpy() for part in features.stores[kind].parts}
                    store.add([numbers[name] for name in known], **parts)
                unread = [str(file) for number, file in files.items() if number not in store]
                if unread and not features.allow_missing:
                    raise UserError(
                        f"Pictures that cannot be read ({len(unread):,}): {first_few(unread)}. "
                        "Replace them, or pass --allow-missing-pictures to go on without them."
                    )
            yield replace(features, stores=stores), [numbers.get(key, "") for key in keys]

    @cached_property
    def _extractors(self) -> dict[str, Any]:
        with explain_missing_extra():
            from mmt_models.tools.features.extract import Extractor

            return {k: Extractor.of(x, self.device) for k, x in self.run.record.features.items()}


def _report_unknown(tokenizer: Tokenizer, lines: Sequence[str], inputs: Inputs, verb: str) -> None:
    if characters := tokenizer.unknown_characters(lines):
        found = (n for n, line in enumerate(lines) if tokenizer.unknown_characters([line]))
        log.warning(
            f"The model has no tokens to {verb} these characters of {inputs.where(*found)}: "
            f"{first_few(characters, 20)}"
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


def joint_run(runs: Sequence[Run]) -> Run:
    """The first that reads pictures, or else the first, with the features of them all."""
    readers = [run for run in runs if run.translates_with_pictures]
    lead = (readers or runs)[0]
    for run in runs:
        if cause := _mismatch(lead, run):
            raise UserError(f"{lead.folder} and {run.folder} make no ensemble, since they {cause}")
    specs = {kind: spec for run in readers for kind, spec in run.record.features.items()}
    for run in readers:
        if differing := [k for k, spec in run.record.features.items() if spec != specs[k]]:
            raise UserError(
                f"The runs were trained on different {differing[0]} features. An ensemble reads "
                "one store of each kind."
            )
    paths = {str(run.locate(path)): None for run in readers for path in run.record.feature_paths}
    sizes = {kind: x for run in reversed(readers) for kind, x in run.record.picture_sizes.items()}
    record = replace(lead.record, features=specs, feature_paths=list(paths), picture_sizes=sizes)
    if len({run.settings["precision"] for run in runs}) > 1:  # A model may overflow in another's.
        record = replace(record, settings=record.settings | {"precision": "fp32"})
    return replace(lead, record=record)


def _mismatch(one: Run, other: Run) -> str | None:
    if one.form.languages != other.form.languages:
        return f"translate {one.form.languages} and {other.form.languages}."
    if one.form.is_raw != other.form.is_raw:
        return "were not both trained on raw text."
    if one.system.tokenizer is not other.system.tokenizer:
        return f"are runs of {one.record.model} and {other.record.model}, whose tokens differ."
    source = one.source_tokenizer.mismatch(other.source_tokenizer)
    return source or one.target_tokenizer.mismatch(other.target_tokenizer)
