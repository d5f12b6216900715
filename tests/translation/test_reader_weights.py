"""Every reader that weighs a picture's items shows the weights that it really uses."""

from pathlib import Path

import numpy as np
import pytest
import torch

from mmt_models import load, routing_weights
from mmt_models.models.readers import AdditiveAttentionReader, AgreementReader, CrossAttentionReader
from tests.translation.test_show import data_of

pytestmark = pytest.mark.trains

SETTINGS = {"feature_dropout": 0.0, "standardize": False, "init_gain": 3.0, "reader_heads": 2}
SETTINGS |= {"num_outputs": 2, "iterations": 3, "backend": "auto"}


def traced(kind):
    torch.manual_seed(0)
    reader, states = kind(5, 8, SETTINGS).eval(), torch.randn(2, 3, 8)
    mask = torch.tensor([[True] * 4, [True, True, False, True]])
    seen = reader.look(torch.randn(2, 4, 5), mask)
    (weights,) = reader.trace_routing(states, seen, mask)["weights"]
    assert not weights[1, ..., 2].any()
    return reader, (states, seen, mask), weights


def test_attentions_weights_give_its_result():
    reader, arguments, weights = traced(CrossAttentionReader)
    values = arguments[1][..., 8:].unflatten(-1, (2, 4))
    context = torch.einsum("pthi,pihd->pthd", weights, values).flatten(2)
    torch.testing.assert_close(reader.attention.output(context), reader(*arguments))


def test_additive_attentions_weights_give_its_result():
    reader, arguments, weights = traced(AdditiveAttentionReader)
    torch.testing.assert_close(weights[:, :, 0] @ arguments[1][:, 0], reader(*arguments))


def test_routing_by_agreement_has_its_couplings_at_every_word():
    reader, (states, seen, mask), weights = traced(AgreementReader)
    v, c = reader.routing(seen, mask, return_couplings=True)
    torch.testing.assert_close(weights, torch.stack([c.mT] * 3, dim=1))
    for given in (seen, reader.for_decoding(seen, mask)):
        read = reader(states, given, mask)
        torch.testing.assert_close(read, states + reader.output(v.flatten(1))[:, None])


@pytest.mark.parametrize(
    ("model", "iterations"),
    [
        ("doubly-attention", {"grid": 1, "regions": 1}),
        ("encoder-attention", {"grid": 1}),
        ("deliberation", {"grid": 1}),
        ("dccn-attend-grid", {"grid": 1, "regions": 3}),
        ("dccn-unguided", {"grid": 1, "regions": 1}),
        ("fusion-conv", {"grid": 1}),
        ("stochastic-attention", {"grid": 1}),
    ],
)
def test_show_takes_each_system_with_weights(mmt, command, run, model, iterations):
    assert command(model, *iterations, max_steps=1, beam=1, max_output_length=5).status == 0
    page = Path(run, "page.html")
    assert mmt("show", run, "--split=test", "--count=1", "--out", page).status == 0
    (sentence,) = data_of(page)
    assert {x["kind"]: len(x["maps"]["weight"]) for x in sentence["readings"]} == iterations
    weights = np.array(sentence["readings"][0]["maps"]["weight"])
    assert weights.shape == (1, len(sentence["words"]), 16)
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-4)
    (found,) = routing_weights(load(run), [sentence["source"]], ["test-0"])
    assert list(found.c) == [kind for kind, count in iterations.items() if count > 1]


def test_a_mean_has_no_weights(mmt, command, run):
    assert command("dccn-global", "grid", max_steps=1, grid_reader="mean", beam=1).status == 0
    outcome = mmt("show", run, "--split=test", "--out", run / "page.html")
    assert outcome.is_refusal("does not weigh")
