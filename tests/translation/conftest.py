import io
import sys
from typing import NamedTuple

import pytest

from mmt_models import train
from mmt_models.cli import main
from mmt_models.data.corpus import prepare_corpus
from mmt_models.demo.scenes import generate
from tests.programs import ROOT

SMALL = {"layers": 1, "width": 32, "feedforward": 32, "batch_size": 256, "warmup_steps": 10}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def is_refusal(self, *words):
        """One message, the last thing said, which holds the words."""
        assert self.status != 0 and not self.out and self.err.count("error:") == 1, self
        message = self.err.partition("error:")[2]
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
    """A small generated `corpus`, with its `text`, `grid` and `regions`."""
    folder = tmp_path_factory.mktemp("generated data")
    generate(folder, {"train": 400, "val": 20, "test": 12})
    prepare_corpus(folder / "text", "en", "de", folder / "corpus")
    return folder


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
