"""Which of the real table's plans a GPU call gets. The card is a stand-in."""

import warnings

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS, CudaBackend, TorchBackend, TritonBackend
from capsroute.runtime.cache import Key
from capsroute.runtime.clock import Timing
from capsroute.runtime.trial import Trial
from capsroute.runtime.tuner import Tuner
from capsroute.runtime.workers import kind_of, try_plans
from tests.plans import CONTEXT, FORMS, PAIRS, SHARED, VOTES, plans_of, request_for
from tests.routing.cases import (
    assert_close,
    assert_matches_definition,
    assert_matches_procedure,
    by_definition,
    in_float64,
    is_near,
    make_inputs,
    make_mask,
    make_votes,
    on,
    with_gradients,
)
from tests.routing.test_layer import check, make_layer_inputs, random_masks
from tests.simulated_gpu import HostClock, simulate_gpu


class Card:
    def __init__(self):
        self.capability, self.unbuilt = (9, 0), set()

    def choose(self, name="auto", form=CONTEXT, **changes):
        """The back end, then what two calls warn of."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (chosen,) = {dispatch.choose(name, request_for(form, **changes)).backend for _ in "ab"}
        return chosen, *(str(warning.message) for warning in caught)

    def first_use(self, name="auto", form=CONTEXT, **changes):
        """The plans that a first call runs, with the default first."""
        request = request_for(form, **changes)
        key, plans = Key(name, request, False, False, False), dispatch.covering(name, request)
        tuner = Tuner(HostClock())
        tuner.choose(key, plans, "inference", None, call=())
        return list(tuner.records[key, False].passed)

    def ahead_of_time(self, name="auto", form=CONTEXT, **changes):
        default, *others = dispatch.covering(name, request_for(form, **changes))
        return {default.name, *(plan.name for plan in others if plan.can_beat(default))}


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
    assert card.choose(form=VOTES, J=64) == ("triton",)
    assert card.choose(dtype=torch.float64) == ("reference",)


def test_a_first_call_tries_only_what_a_card_has_run_and_can_win(card, monkeypatch, tmp_path):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path))
    monkeypatch.setattr(Trial, "passes", lambda *_: True)
    times = {"forward": Timing(1, 1)}
    monkeypatch.setattr(Trial, "time", lambda _, plans: {plan.name: times for plan in plans})
    assert card.first_use() == ["cuda.streamed"]
    assert card.first_use(Du=512) == card.first_use(N=8_192) == ["triton.two_pass", "cuda.streamed"]
    assert card.first_use(dtype=torch.float32) == card.first_use("triton") == ["triton.two_pass"]
    assert card.first_use(form=SHARED) == ["torch"]
    for form in (VOTES, PAIRS):
        assert card.first_use(form=form) == ["triton.per_sample", "torch"]


def test_tuning_ahead_of_time_leaves_out_what_cannot_win(card):
    triton = {"triton.two_pass", "triton.one_pass", "triton.bmm"}
    cuda = {"cuda.streamed", "cuda.resident", "cuda.paired"}
    assert card.ahead_of_time() == cuda | triton - {"triton.bmm"}
    assert card.ahead_of_time(Du=512) == triton | {"cuda.streamed"}
    assert card.ahead_of_time(dtype=torch.float32) == triton - {"triton.one_pass"}
    assert card.ahead_of_time("triton") == triton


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


@pytest.fixture
def simulated(require, monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the CPU plays the part of a GPU")
    for name in ("triton", "cuda"):
        require(name)
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("CAPSROUTE_CACHE", str(tmp_path))
    monkeypatch.setattr(simulate_gpu(monkeypatch), "time", lambda run: Timing(1, 1))


@pytest.mark.filterwarnings("error:.*capsroute")
@pytest.mark.parametrize("width", [16, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_every_plan_passes_the_tuners_check(simulated, form, width):
    def call():
        if form == CONTEXT:
            inputs = make_inputs("cpu", B=1, Du=width, dtype=torch.bfloat16)
            assert_matches_definition("auto", inputs, mask=make_mask(inputs), dropout_p=0.1)
        elif form != VOTES:
            inputs = make_layer_inputs("cpu", "pair" if form == PAIRS else "one", B=1, K=width)
            check("auto", [x.bfloat16() for x in inputs], **random_masks(inputs, 3))
        else:
            assert_matches_procedure("auto", make_votes("cpu", B=1, D=width, dtype=torch.bfloat16))

    names = [plan.name for plan in plans_of(form)]
    (record,) = try_plans([kind_of(call)._replace(plans=names)]).values()
    assert not record.failed and list(record.passed) == names
    if width == 16:
        call()
        assert set(capsroute.calls_by_plan()) <= {"cuda.streamed", "triton.per_sample", "torch"}


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
def test_a_softmax_over_thousands_of_inputs_is_right_and_passes(simulated, backend_name):
    votes = (torch.randn(1, 5_256, 2, 16) / 6).bfloat16()
    wanted = capsroute.dynamic_routing(votes.double(), softmax_over="inputs")
    found = capsroute.dynamic_routing(votes, softmax_over="inputs", backend=backend_name)
    assert is_near(found, wanted, roundings=0.5)


@pytest.mark.parametrize("stand_in", ["triton.two_pass", "torch"])
def test_a_graph_of_a_padded_width_is_not_bound_to_cuda(simulated, monkeypatch, stand_in):
    for plan in plans_of(CONTEXT):
        if plan.can_be_default and plan.name != stand_in:
            monkeypatch.setattr(plan, "forward", lambda call, _: torch.zeros(call.out_shape))
    torch.compiler.reset()
    inputs = make_inputs("cuda", Dm=24, Du=20)
    with pytest.warns(match="failed its check"):
        found = with_gradients(torch.compile(on("auto"), backend="aot_eager"), inputs)
    assert_close(found, with_gradients(by_definition, in_float64(inputs)))
    assert set(capsroute.calls_by_plan()) == {stand_in}
