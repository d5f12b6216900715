"""How "auto" chooses on a GPU, and the self-check. The card and its answers are stand-ins."""

import copy
import warnings

import pytest
import torch

from capsroute import backends
from capsroute.backends import FUSED, gpu
from capsroute.backends.cuda import CudaBackend
from capsroute.backends.triton import TritonBackend
from tests.routing.cases import device_of, dtype_of


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_the_self_check_passes_right_kernels_and_no_others(require, name):
    require(name)
    backend, device = copy.copy(FUSED[name]), torch.device(device_of(name))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        for dtype in {torch.bfloat16, dtype_of(name)}:
            assert gpu.self_check(backend, device, dtype) is None
    assert torch.equal(torch.get_rng_state(), state)

    def one_gradient_times(factor):
        def backward(*arguments):
            *right, last = FUSED[name].backward(*arguments)
            return [*right, last * factor]

        return backward

    for factor in (1.2, float("nan")):
        backend.backward = one_gradient_times(factor)
        assert "relative error" in gpu.self_check(backend, device, torch.float16)
    backend.forward = lambda *_: 1 / 0
    assert "ZeroDivisionError" in gpu.self_check(backend, device, torch.float16)


def test_the_self_check_of_routing_by_agreement(require):
    require("triton")
    backend, device = copy.copy(FUSED["triton"]), torch.device(device_of("triton"))
    assert gpu.self_check(backend, device, torch.bfloat16, by_agreement=True) is None
    right, backend.agreement = backend.agreement, copy.copy(backend.agreement)
    backend.agreement.forward = lambda *arguments: right.forward(*arguments) * 1.2
    assert "relative error" in gpu.self_check(backend, device, torch.float32, by_agreement=True)


class Card:
    def __init__(self):
        self.capability, self.is_capturing = (9, 0), False
        self.unbuilt, self.wrong, self.checked = set(), set(), []

    def self_check(self, backend, device, dtype, by_agreement):
        self.checked.append(backend.name)
        return "It is wrong." if backend.name in self.wrong else None

    def choose(
        self,
        name="auto",
        dtype=torch.bfloat16,
        width=256,
        outputs=1,
        over="inputs",
        votes=False,
        N=196,
    ):
        """The choice, then what two calls warn of."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            request = torch.device("cuda:0"), dtype, width, outputs, 3, over, False, votes
            (chosen,) = {backends.choose(name, *request, backends.are_many(N)) for _ in range(2)}
        return chosen, *(str(warning.message) for warning in caught)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(gpu, "self_check", card.self_check)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.is_capturing)
    for backend in (TritonBackend(), CudaBackend()):
        backend.missing_kernels = lambda _, name=backend.name: (
            "No." if name in card.unbuilt else None
        )
        monkeypatch.setitem(FUSED, backend.name, backend)
    return card


def test_each_takes_its_share_and_checks_itself_once(card):
    assert card.choose() == card.choose(over="outputs") == ("cuda",)
    assert card.choose(width=512) == card.choose(outputs=2, over="outputs") == ("triton",)
    assert card.choose(N=6_272) == ("triton",)
    assert card.checked == ["cuda", "triton"]
    assert card.choose(dtype=torch.float32) == ("triton",)
    assert card.choose(dtype=torch.float64) == ("reference",)


def test_routing_by_agreement_takes_triton_and_has_a_check_of_its_own(card):
    assert card.choose("triton") == card.choose(outputs=64, votes=True) == ("triton",)
    assert card.checked == ["triton", "triton"]


def test_one_missing_back_end_costs_no_warning(card):
    card.unbuilt = {"cuda"}
    assert card.choose() == ("triton",)


def test_a_failed_self_check(card):
    card.wrong = {"cuda"}
    chosen, warning = card.choose()
    assert chosen == "triton" and '"cuda" back end is not used. It is wrong.' in warning
    with pytest.raises(RuntimeError, match="It is wrong"):
        card.choose("cuda")
    card.wrong.add("triton")
    assert card.choose(dtype=torch.float16)[0] == "reference"


def test_a_proven_architecture_is_not_checked(card):
    FUSED["cuda"].proven_on = ((9, 0),)
    assert card.choose() == ("cuda",) and not card.checked


def test_no_check_during_graph_capture(card):
    card.is_capturing = True
    chosen, warning = card.choose()
    assert chosen == "reference" and "before capturing" in warning and not card.checked
    card.is_capturing = False
    assert card.choose() == ("cuda",)
    card.is_capturing = True
    assert card.choose() == ("cuda",)


def test_a_card_older_than_sm_80(card):
    card.capability = (7, 5)
    chosen, warning = card.choose()
    assert chosen == "reference" and "sm_80 or newer, and this one is sm_75" in warning
