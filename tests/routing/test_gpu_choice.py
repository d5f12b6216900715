"""Which of the real table's plans a GPU call gets. The card is a stand-in."""

import warnings

import pytest
import torch

import capsroute
from capsroute import dispatch
from capsroute.backends import BACKENDS, plans_of
from capsroute.backends.calls import AGREEMENT, CONTEXT, PAIRED, SHARED, Request
from capsroute.backends.cuda import CudaBackend
from capsroute.backends.plain import TorchBackend
from capsroute.backends.triton import TritonBackend
from capsroute.clock import Timing
from tests.routing.cases import (
    assert_matches_definition,
    assert_matches_procedure,
    make_inputs,
    make_mask,
    make_votes,
)
from tests.routing.test_layer import check, make_layer_inputs, random_masks
from tests.simulated_gpu import simulate_gpu

GRID = Request(CONTEXT, torch.device("cuda:0"), torch.bfloat16, 1, 256, 256, 3, False, 256, 16, 256)


class Card:
    def __init__(self):
        self.capability, self.unbuilt = (9, 0), set()

    def choose(self, name="auto", **changes):
        """The back end, then what two calls warn of."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            request = GRID._asdict() | changes
            (chosen,) = {dispatch.choose_backend(name, False, **request) for _ in range(2)}
        return chosen, *(str(warning.message) for warning in caught)

    def first_use(self, name="auto", **changes):
        """The plans that are timed, with the default first."""
        request = GRID._replace(**changes)
        plans = dispatch.tuner.candidates(request, dispatch.covering(name, request), {}, False)
        return [plan.name for plan in plans]


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    for backend in (TritonBackend(), CudaBackend(), TorchBackend()):
        backend.missing_kernels = lambda _, name=backend.name: (
            "No." if name in card.unbuilt else None
        )
        monkeypatch.setitem(BACKENDS, backend.name, backend)
    return card


def test_each_back_end_is_the_default_for_its_share(card):
    assert card.choose() == card.choose(softmax_over_outputs=True) == ("cuda",)
    assert card.choose(Du=512) == card.choose(J=2, softmax_over_outputs=True) == ("triton",)
    assert card.choose(N=8_192) == card.choose(dtype=torch.float32) == ("triton",)
    assert card.choose(operator=AGREEMENT, J=64) == ("triton",)
    assert card.choose(dtype=torch.float64) == ("reference",)


def test_the_default_has_been_measured_and_plain_pytorch_is_always_tried(card):
    wide = ["triton.two_pass", "torch", "triton.bmm", "triton.one_pass"]
    assert card.first_use()[:2] == ["cuda.streamed", "torch"] and len(card.first_use()) == 4
    assert card.first_use(Du=512) == card.first_use(N=8_192) == wide
    assert card.first_use(dtype=torch.float32) == wide[:3]
    assert card.first_use(operator=AGREEMENT) == ["triton.per_sample", "torch", "triton.split"]
    assert card.first_use(operator=SHARED) == ["torch", "triton.shared"]
    paired = card.first_use(operator=PAIRED, J=10, Dm=16, Du=8)
    assert paired == ["triton.per_sample", "torch", "triton.paired", "triton.split"]
    assert all(name.startswith("triton.") for name in card.first_use("triton"))


def test_past_the_limits_sixteen_bits_keep_their_tensor_cores(card):
    assert card.choose(Du=1_024) == ("triton",)
    (chosen, warning), (exact, _) = card.choose(Du=1_025), card.choose(J=9, dtype=torch.float32)
    assert (chosen, exact) == ("torch", "reference") and "route_dim" in warning


def test_one_missing_back_end_costs_no_warning(card):
    card.unbuilt = {"cuda"}
    assert card.choose() == ("triton",)


def test_a_card_older_than_sm_80(card):
    card.capability = (7, 5)
    chosen, warning = card.choose()
    assert chosen == "reference" and "sm_80 or newer, and this one is sm_75" in warning


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_tuner.py does this on the card")
@pytest.mark.filterwarnings("error:.*capsroute")
@pytest.mark.parametrize("operator", [CONTEXT, AGREEMENT, SHARED, PAIRED])
def test_every_plan_passes_the_tuners_check(require, operator, monkeypatch, tmp_path):
    for name in ("triton", "cuda"):
        require(name)
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path))
    simulate_gpu(monkeypatch)
    monkeypatch.setattr(dispatch.tuner.clock, "time", lambda run: Timing(1, 1))
    dispatch.tuner.tries_everything = True
    if operator == CONTEXT:
        inputs = make_inputs("cpu", B=1, dtype=torch.bfloat16)
        assert_matches_definition("auto", inputs, mask=make_mask(inputs), dropout_p=0.1)
    elif operator != AGREEMENT:
        inputs = make_layer_inputs("cpu", "pair" if operator == PAIRED else "one", B=1)
        check("auto", [x.bfloat16() for x in inputs], **random_masks(inputs, 3))
    else:
        assert_matches_procedure("auto", make_votes("cpu", B=1, dtype=torch.bfloat16))
    (record,) = dispatch.tuner.records.values()
    assert set(record.passed) == {plan.name for plan in plans_of(operator)}
    assert set(capsroute.calls_by_plan()) <= {"cuda.streamed", "triton.per_sample", "torch"}
