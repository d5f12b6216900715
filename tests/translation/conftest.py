import io
import json
import shutil
import sys
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from mmt_models import Batch, DataSpec, prepare, train, write_features
from mmt_models.engine.files import write_lines
from mmt_models.engine.folders import load_tensors, save_tensors
from mmt_models.engine.systems import SYSTEMS
from mmt_models.tools import cli
from mmt_models.tools.analysis import significance
from mmt_models.tools.analysis.report import TrainingCurve
from mmt_models.tools.cli import main
from mmt_models.tools.demo import generate
from tests.programs import ROOT

SMALL = {"layers": 1, "width": 32, "feedforward": 32, "batch_size": 256, "warmup_steps": 10}
SMALL_RECURRENT = {"embedding_size": 16, "hidden_size": 16, "batch_size": 256}
# Adam would magnify the rounding of a gradient that is near 0.
PLAIN_STEPS = {"optimizer": "adadelta", "learning_rate": 1, "warmup_steps": 0}
TRANSFORMERS = [name for name, system in SYSTEMS.items() if system.family == "transformer"]
RECURRENT = [name for name, system in SYSTEMS.items() if system.family == "nmt"]
PAD, START, END = 0, 2, 3
one_parser = cache(cli.make_parser)  # Making it takes longer than many a command.


def one_of_each_family(names, quick=("dccn", "g+o-rnn")):
    """As parameters, of which all others are left to `make test-slow`."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]


@pytest.fixture
def all_trials():
    """For a test of the significance tests themselves."""


@pytest.fixture(autouse=True)
def few_trials_unless_asked(request, monkeypatch):
    """Most of the time of a command that scores would go into them."""
    if "all_trials" not in request.fixturenames:
        monkeypatch.setattr(significance, "SHUFFLES", 500)
        monkeypatch.setattr(significance, "RESAMPLES", 200)


class Vocabulary:
    """All that a model or a search asks of a tokenizer."""

    pad_id, start_id, end_id, suppressed_ids = PAD, START, END, range(END)

    def __init__(self, size, blank_ids=()):
        self.size, self.blank_ids = size, blank_ids

    def __len__(self):
        return self.size


def build_model(name, recipe, sizes, specs, **settings):
    """Settings that have no effect on the system are passed over."""
    system = SYSTEMS[name]
    values = system.resolve(system.recipe(recipe).values(name, False) | system.preset | settings)
    return system.build(values, DataSpec(*map(Vocabulary, sizes), specs, [[5], [6, 7]]))


def batch_of(source, target, features):
    source, target = torch.as_tensor(source), torch.as_tensor(target)
    return Batch(source, source != PAD, target, target != PAD, features)


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    for name in [name for name, system in SYSTEMS.items() if system.plugin]:
        del SYSTEMS[name]


@pytest.fixture
def with_curve():
    """For a test that looks at a run's curve."""


@pytest.fixture(autouse=True)
def no_curve_unless_asked(request, monkeypatch):
    """Drawing it takes about half the time of a tiny training."""
    if "with_curve" not in request.fixturenames:
        monkeypatch.setattr(TrainingCurve, "__call__", lambda *_: None)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def is_refusal(self, *words):
        """One message, the last thing said, which holds the words."""
        assert self.status != 0 and not self.out and self.err.count(": error:") == 1, self
        message = self.err.partition(": error:")[2]
        assert all(word in message for word in words), message
        return True


@pytest.fixture
def mmt(capsys, monkeypatch):
    monkeypatch.setattr(cli, "make_parser", one_parser)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


def unless_given(options, **defaults):
    """The options, and each of these flags that is not among them."""
    given = {str(option).partition("=")[0] for option in options}
    flags = {f"--{name.replace('_', '-')}": value for name, value in defaults.items()}
    return [*(f"{flag}={value}" for flag, value in flags.items() if flag not in given), *options]


def changed_corpus(data, out, **files):
    """The generated corpus, with other lines in some files. `train_images` is train.images."""
    text = shutil.copytree(data / "text", out.with_name(f"{out.name} text"))
    for name, lines in files.items():
        write_lines(text / ".".join(name.rsplit("_", 1)), lines)
    assert main(["prepare", f"--data={text}", "--source=en", "--target=de", f"--out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small generated `corpus`, with its `text` and a store of each kind."""
    folder = tmp_path_factory.mktemp("generated data")
    generate(folder, {"train": 400, "val": 20, "test": 12})
    prepare(folder / "text", "en", "de", folder / "corpus")
    return folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(mmt, data, run):
    """`mmt train` of a small model."""

    def train_with(model, *features, options=(), **settings):
        size = SMALL_RECURRENT if model in RECURRENT else SMALL
        sets = [f"--set={k}={v}" for k, v in (size | {"max_steps": 4} | settings).items()]
        stores = [f"--features={data / store}" for store in features]
        flags = unless_given(options, corpus=data / "corpus", recipe="demo", out=run, device="cpu")
        return mmt("train", "--model", model, *stores, *sets, *flags)

    return train_with


def copy_of(run, copy):
    """A copy elsewhere, which names the same corpus and features by absolute paths."""
    path = shutil.copytree(run, copy) / "run.json"
    record = json.loads(path.read_text())
    record["corpus_path"] = str((run / record["corpus_path"]).resolve())
    record["feature_paths"] = [str((run / one).resolve()) for one in record["feature_paths"]]
    path.write_text(json.dumps(record))
    return copy


def switch_off(run, copy):
    """A copy of a DCCN run with W_v = 0, so that nothing of the picture reaches the text."""
    weights, metadata = load_tensors(copy_of(run, copy) / "model.safetensors")
    weights = {k: v * (not k.endswith("routing.gate_weight")) for k, v in weights.items()}
    save_tensors(copy, "model.safetensors", weights, metadata)
    return copy


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def dccn_run(data):
    settings = SMALL | {"max_steps": 150}
    train(
        data / "corpus", "dccn", "demo", data / "dccn", [data / "grid", data / "regions"], settings
    )
    return data / "dccn"


@pytest.fixture(scope="session")
def text_run(data):
    train(
        data / "corpus", "transformer", "demo", data / "text run", settings=SMALL | {"max_steps": 9}
    )
    return data / "text run"


PAIRS = {
    "A dog runs.": "Ein Hund rennt.",
    "A cat sits on the mat.": "Eine Katze sitzt auf der Matte.",
    "A girl sees the dog.": "Ein Mädchen sieht den Hund.",
    "The dog sees a cat.": "Der Hund sieht eine Katze.",
}
NAMES = [f"{number}.jpg" for number in range(len(PAIRS))]
TINY = {"layers": 1, "width": 8, "feedforward": 8, "heads": 1, "merges": 20, "max_steps": 2}
TINY |= {"beam": 1, "max_output_length": 6, "warmup_steps": 0}


def put(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def edit_json(name, **entries):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | entries))


class Project:
    """A user's folder, which is the current one, worked in through commands alone."""

    def __init__(self, mmt):
        self.mmt = mmt

    def __call__(self, line, *more, **options):
        return self.mmt(*line.split(), *more, **options)

    def prepare(self, out="corpus", target="de", **files):
        """`val_en` replaces the lines of val.en."""
        usual = {"en": list(PAIRS), target: list(PAIRS.values()), "images": NAMES}
        for split, (suffix, lines) in product(("train", "val", "test"), usual.items()):
            put(f"text/{split}.{suffix}", files.get(f"{split}_{suffix}", files.get(suffix, lines)))
        return self(f"prepare --data text --source en --target {target} --out", out)

    def train(self, out="run", *options, **settings):
        """Of dccn-global on `grid`, unless the options name a model."""
        stores = [] if "--model" in options else ["--features=grid"]
        flags = unless_given(options, model="dccn-global", recipe="demo", corpus="corpus")
        sets = [f"--set={key}={value}" for key, value in (TINY | settings).items()]
        return self("train --device cpu --out", out, *stores, *flags, *sets)


@pytest.fixture
def project(mmt, tmp_path, monkeypatch):
    """It has a `corpus` of four pairs, and their `grid` in two shards."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    assert Project(mmt).prepare().status == 0
    values = np.random.default_rng(0).random((4, 4, 3))
    for half in (slice(2), slice(2, 4)):
        write_features("grid", "grid", NAMES[half], values[half])
    return Project(mmt)


@pytest.fixture
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs Multi30K and published outputs in ../shared/data")
    return folder
