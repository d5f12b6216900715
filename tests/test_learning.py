"""The trials of `python -m benchmarks.learning`, and the captioning example."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks.learning import __main__ as learning
from benchmarks.learning.lookup import Lookup
from benchmarks.learning.readers import ATTENTION, READOUT, Outcome, Setting, settings
from tests.programs import python

DATA = Path("../shared/data")
pytestmark = pytest.mark.trains


def test_the_read_out_looks_up_in_at_most_twice_the_steps_of_attention():
    routing, attention = Setting(READOUT, 0.009, "mean"), Setting(ATTENTION, 0.009)
    assert Lookup(None).run(routing).test <= 2 * Lookup(None).run(attention).test < Lookup.steps


def test_validation_alone_chooses_among_equally_many_settings():
    class Trial:
        rate, digits = 1, 0

        def run(self, setting):
            return Outcome(abs(setting.rate - 3), setting.rate * torch.initial_seed(), 0.002)

    assert len(settings(ATTENTION, 1)) == len(settings(READOUT, 1))
    assert learning.row(Trial(), ATTENTION) == f"| {ATTENTION} | rate 3 | 3, 6, 9 | 2.0 |"


def test_a_missing_input_is_named(capsys):
    with pytest.raises(SystemExit):
        learning.main(["--trials", "imitation"])
    assert "imitation needs an existing --multi30k" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the photographs in ../shared")
def test_the_captioner_reads_its_picture():
    files = DATA.resolve() / "photos.zip", DATA.resolve() / "captions/train.en.tsv.gz"
    out = python("-m", "examples.captioning", *files, "--pictures=500", "--steps=80").stdout
    right, wrong = map(float, re.findall(r"picture: ([\d.]+)", out))
    assert right < wrong and out.count("by a person") == 3
