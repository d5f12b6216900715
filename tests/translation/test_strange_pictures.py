"""No picture may wreck a translation, and none like those of training is changed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import load, write_features
from mmt_models.engine.batches import PictureSizes
from mmt_models.engine.systems import SYSTEMS
from mmt_models.models.base import Features
from mmt_models.models.dccn import RoutingReader
from tests.translation.conftest import NAMES, PAIRS, RECURRENT, TRANSFORMERS

pytestmark = pytest.mark.trains

SEEING = [
    name
    for name in (*TRANSFORMERS, *RECURRENT)
    if SYSTEMS[name].reads and SYSTEMS[name].translates_with_pictures
]


def test_the_bound_worked_by_hand():
    sizes = PictureSizes.of([None, 4.0, 3.0, 6.0])
    assert sizes == PictureSizes(3, 4, 6) and PictureSizes.of([None, 0.0]) is None
    values = torch.tensor([2.5, 7.5, 8, 2, 0, 1e30, 7])[:, None, None].repeat(1, 2, 3)
    values[:, 1] = torch.nan  # Absent items do not count.
    mask = torch.tensor([[True, False]] * 6 + [[False, False]])
    given = Features(torch.arange(7), values, mask, None)
    rows, bounded, kept, _ = sizes.bound(given)
    assert rows.tolist() == [0, 1, 2, 3, 5, 6] and torch.equal(kept, mask[rows])
    assert bounded[:, 0, 0].tolist() == [2.5, 7.5, 4, 4, 4, 7]
    assert given.values[2, 0, 0] == 8


def test_a_blank_picture_stays_if_training_had_some():
    blank = Features(torch.arange(1), torch.zeros(1, 2, 3), None, None)
    assert PictureSizes.of([0.0, 1.0]).bound(blank) is blank


def test_every_training_picture_is_within_the_bounds(project):
    values = np.array([1, 2, 2, 500])[:, None, None] * np.ones((4, 4, 3))
    write_features("wide", "grid", NAMES, values)
    project.train("run", "--model", "dccn-global", "--features=wide")
    sizes = json.loads(Path("run/run.json").read_text())["picture_sizes"]
    assert sizes == {"grid": {"smallest": 1, "usual": 2, "largest": 500}}


@pytest.mark.parametrize("name", SEEING)
def test_in_every_system_a_huge_picture_is_a_usual_one_and_a_blank_one_is_none(
    project, command, name
):
    scales = {**dict.fromkeys(NAMES, 1), "huge": 1e3, "tiny": 1e-2, "blank": 0}
    for kind in SYSTEMS[name].reads:
        one = np.random.default_rng(0).normal(size=(1 if kind == "pooled" else 4, 5))
        write_features(f"{kind}s", kind, list(scales), np.array([x * one for x in scales.values()]))
    options = ["--corpus=corpus", "--out=run", *(f"--features={k}s" for k in SYSTEMS[name].reads)]
    assert command(name, options=options, warmup_steps=0, learning_rate=0.05).status == 0
    ((source, target), *_), pictures = PAIRS.items(), [NAMES[0], "huge", "tiny", "blank", None]
    found = load("run").score([source] * 5, [target] * 5, pictures)
    usual, huge, tiny, blank, none = (one.log_probability for one in found)
    assert abs(usual - none) > 1e-3
    assert [huge, tiny, blank] == pytest.approx([usual, usual, none], abs=5e-4)


def test_the_gates_of_no_picture_are_those_that_routing_gives():
    settings = {"precision": "fp32", "gated_ones": 3, "num_outputs": 2, "iterations": 4}
    reader, states = RoutingReader(5, 8, settings).eval(), torch.randn(2, 3, 8)
    torch.nn.init.normal_(reader.routing.gate_bias)
    torch.testing.assert_close(
        reader.without_picture(states), reader.routing(states, states[:, :0])
    )
