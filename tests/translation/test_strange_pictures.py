"""`limit_change`: no picture may wreck a translation."""

from dataclasses import replace

import pytest
import torch

from mmt_models import ChangeLimit
from mmt_models.data.store import Features, FeatureSpec
from mmt_models.models.readers import RoutingReader
from mmt_models.models.registry import SYSTEMS
from tests.translation.conftest import END, RECURRENT, TRANSFORMERS, batch_of, build_model

SEEING = [
    name
    for name in (*TRANSFORMERS, *RECURRENT)
    if SYSTEMS[name].reads and SYSTEMS[name].translates_with_pictures
]
SIZES = {"embedding_size": 6, "hidden_size": 5, "layers": 1, "width": 8, "feedforward": 8}


def test_the_limit_worked_by_hand():
    limit, plain = ChangeLimit({"limit_change": True}), torch.ones(2)
    assert torch.equal(limit.eval()(plain + 5, lambda: plain), plain)  # It has seen no picture.
    for largest in (3.0, 13.0):
        result = plain + torch.tensor([[1.0, 0], [0, largest]])
        assert limit.train()(result, lambda: plain) is result
    assert limit.limit.item() == pytest.approx(4)
    changes = torch.tensor([[0.0, 0], [0, 4], [8, 0], [torch.inf, 0], [torch.nan, 1]])
    wanted = torch.tensor([[0.0, 0], [0, 4], [2, 0], [0, 0], [0, 0]])
    torch.testing.assert_close(limit.eval()(plain + changes, lambda: plain), plain + wanted)
    assert not ChangeLimit({}).state_dict()


@pytest.mark.parametrize("name", SEEING)
def test_under_quick_a_picture_far_from_training_counts_no_more_than_a_usual_one(name):
    specs = {k: FeatureSpec(k, 1 if k == "pooled" else 3, 7) for k in SYSTEMS[name].reads}
    model = build_model(name, "quick", (20, 20), specs, **SIZES, dropout=0)
    text = batch_of([[5, 6, END]] * 32, [[7, 8, END]] * 32, {})

    def nll(scale, count=32):
        features = {
            kind: Features(torch.arange(count), scale * torch.randn(count, x.items, 7), None, None)
            for kind, x in specs.items()
        }
        return model(replace(text, features=features)).terms["nll"]

    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
        nll(1)
        model.eval()
        without = nll(1, count=0)
        usual, strange = ((nll(scale) - without).abs().max() for scale in (1, 1e4))
    assert strange < 1.5 * usual


def test_the_gates_of_no_picture_are_those_that_routing_gives():
    settings = {"precision": "fp32", "gated_ones": 3, "num_outputs": 2, "iterations": 4}
    reader, states = RoutingReader(5, 8, settings).eval(), torch.randn(2, 3, 8)
    torch.nn.init.normal_(reader.routing.gate_bias)
    torch.testing.assert_close(reader.without_picture(states), reader.route(states, states[:, :0]))
