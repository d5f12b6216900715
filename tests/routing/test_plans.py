"""What the plans of the table owe to one another, and what is particular to Triton's."""

from itertools import permutations

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from tests.plans import CONTEXT, VOTES, plans_of, request_for
from tests.routing.cases import (
    assert_matches_definition,
    assert_matches_procedure,
    device_of,
    in_float64,
    make_inputs,
    make_mask,
    make_votes,
    on,
)

pytestmark = pytest.mark.kernel


def pairs_on_one_tape(form):
    request = request_for(form)
    for first, second in permutations(plans_of(form), 2):
        if first.layout(request) == second.layout(request):
            marks = () if first.can_be_default or second.can_be_default else pytest.mark.slow
            yield pytest.param(first, second, id=f"{first.name}-{second.name}", marks=marks)


@pytest.fixture
def in_turn(require, monkeypatch, forward, backward):
    """The back end of a call that `forward` begins and `backward` ends."""
    ran = []
    for name in (forward.backend.name, backward.backend.name):
        require(name)
    monkeypatch.setattr(dispatch, "covering", lambda *_: [forward, backward])
    run = backward.backward
    monkeypatch.setattr(backward, "backward", lambda *x: ran.append(True) or run(*x))
    with dispatch.force_plan(forward.name, backward.name):
        yield forward.backend.name
    assert ran and set(capsroute.calls_by_plan()) == {forward.name}


@pytest.mark.parametrize(("forward", "backward"), list(pairs_on_one_tape(CONTEXT)))
def test_any_forward_goes_with_any_backward(in_turn):
    inputs = make_inputs(in_turn, N=37, J=2, Dm=64, Du=64, dtype=torch.float16)
    mask = make_mask(inputs)
    mask[1] = False
    assert_matches_definition(in_turn, inputs, mask=mask, dropout_p=0.1)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        pair
        for pair in pairs_on_one_tape(CONTEXT)
        if "cuda.streamed" in pair.id and "torch" in pair.id
    ],
)
def test_a_padded_tape_goes_with_plans_that_do_not_pad(in_turn, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_layout", lambda *_: "padded scores")
    monkeypatch.setattr("capsroute.context.functional.mode_of", lambda _: "observed")
    inputs = make_inputs(in_turn, N=37, J=2, Dm=24, Du=20, dtype=torch.float16)
    assert_matches_definition(in_turn, inputs, mask=make_mask(inputs))


@pytest.mark.parametrize(("forward", "backward"), list(pairs_on_one_tape(VOTES)))
@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_any_forward_goes_with_any_backward_in_agreement(in_turn, over):
    votes, logits = make_votes(in_turn, J=2)
    mask = torch.tensor([[1, 0, 1, 1, 1, 0, 1], [0] * 7], device=votes.device).bool()
    assert_matches_procedure(in_turn, [votes, logits], mask=mask, softmax_over=over)


def test_a_forced_plan_is_the_one_that_runs(request, backend):
    on(backend)(*make_inputs(backend))
    assert capsroute.calls_by_plan() == {request.node.callspec.params["backend"]: 1}


def test_a_forced_plan_that_does_not_take_the_call_raises(require):
    require("triton")
    wide = make_inputs("triton", Dm=600, dtype=torch.float16)
    with dispatch.force_plan("triton.one_pass"):
        with pytest.raises(RuntimeError, match=r'"triton\.one_pass" takes .* up to 512 wide'):
            on("triton")(*wide)
        with pytest.raises(RuntimeError, match=r"got torch\.float64"):
            on("auto")(*in_float64(wide))
        with pytest.raises(RuntimeError, match="cannot run this call of context_routing"):
            on("torch")(*make_inputs("triton"))
    assert not capsroute.calls_by_plan()


@pytest.mark.parametrize("splits", [1, 2, 7])  # The last is more than there are tiles.
@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_one_pass_over_any_number_of_splits(require, monkeypatch, splits, over):
    require("triton")
    steps = "capsroute.context.triton.one_pass.Launcher"
    monkeypatch.setattr(f"{steps}.count_splits", lambda *_: splits)
    inputs = make_inputs("triton", B=1, T=2, N=150, J=2, dtype=torch.float16)
    mask = make_mask(inputs)
    mask[:, :64] = False
    with dispatch.force_plan("triton.one_pass"):
        assert_matches_definition("triton", inputs, mask=mask, softmax_over=over, iterations=3)


@pytest.mark.parametrize("splits", [1, 2, 7])
@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_split_agreement_over_any_number_of_splits(require, monkeypatch, splits, over):
    require("triton")
    steps = "capsroute.agreement.triton.split.Launcher"
    monkeypatch.setattr(f"{steps}.count_splits", lambda *_: splits)
    votes, logits = make_votes("triton", B=1, count=18)
    mask = torch.arange(18, device=votes.device)[None] > 4
    with dispatch.force_plan("triton.split"):
        assert_matches_procedure("triton", [votes, logits], mask=mask, softmax_over=over)


@pytest.mark.parametrize("T", [35, 70])  # The second takes the tall tiles.
@pytest.mark.long
def test_one_pass_over_many_rows_and_capsules(require, T):
    require("triton")
    inputs = make_inputs("triton", B=1, T=T, N=300, Du=24, dtype=torch.bfloat16)
    with dispatch.force_plan("triton.one_pass"):
        assert_matches_definition("triton", inputs, mask=make_mask(inputs), iterations=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("iterations", "J", "Dm", "Du"), [(3, 2, 150, 20), (1, 1, 7, 33), (2, 1, 24, 40)]
)
@pytest.mark.first_case
def test_the_fused_tail_equals_the_librarys_products(require, dtype, iterations, J, Dm, Du):
    require("triton")
    from capsroute.context.tape import Factors, Tape, weight_gradients
    from capsroute.context.triton.weight_gradients import weight_gradients as in_triton

    def integers(width, slots=iterations):  # Their sums are exact, in whatever order.
        return torch.randint(-1, 2, (slots, 1_100, J, width)).to(device_of("triton"), dtype)

    tape = Tape(*[None] * len(Tape._fields))._replace(m=integers(Dm), pooled=integers(Du))
    factors = Factors(integers(Dm), None, integers(Du), integers(Du, iterations - 1), *[None] * 3)
    fused, library = in_triton(tape, factors), weight_gradients(tape, factors)
    assert all(map(torch.equal, fused, library))
