import io
import json
import shutil
import sys
from typing import NamedTuple

import pytest
from safetensors.torch import load_file, save_file

from mmt_models import train
from mmt_models.cli import main
from mmt_models.data.corpus import prepare_corpus
from mmt_models.demo.scenes import generate
from mmt_models.models.base import SYSTEMS
from tests.programs import ROOT

SMALL = {"layers": 1, "width": 32, "feedforward": 32, "batch_size": 256, "warmup_steps": 10}
SMALL_RECURRENT = {"embedding_size": 16, "hidden_size": 16, "latent_size": 8, "batch_size": 256}
# Adam would magnify the rounding of a gradient that is near 0.
PLAIN_STEPS = {"optimizer": "adadelta", "learning_rate": 1, "warmup_steps": 0}
TRANSFORMERS = [name for name, system in SYSTEMS.items() if system.family == "transformer"]
RECURRENT = [name for name, system in SYSTEMS.items() if system.family == "recurrent"]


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
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small generated `corpus`, with its `text` and a store of each kind."""
    folder = tmp_path_factory.mktemp("generated data")
    generate(folder, {"train": 400, "val": 20, "test": 12})
    prepare_corpus(folder / "text", "en", "de", folder / "corpus")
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
        fixed = "--corpus", data / "corpus", "--recipe", "demo", "--out", run, "--device", "cpu"
        return mmt("train", *fixed, "--model", model, *stores, *sets, *options)

    return train_with


def switch_off(run, copy):
    """A copy of a DCCN run with W_v = 0, so that nothing of the picture reaches the text."""
    path = shutil.copytree(run, copy) / "model.safetensors"
    weights = load_file(path)
    save_file({k: v * (not k.endswith("routing.gate_weight")) for k, v in weights.items()}, path)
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


@pytest.fixture
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs Multi30K and published outputs in ../shared/data")
    return folder
