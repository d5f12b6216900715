"""A call that skips its checks, as one like it has made them, does what the first call would."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import capsroute
from capsroute import calls_by_plan, dynamic_routing
from capsroute.runtime import dispatch, shortcuts
from tests.routing.cases import assert_close, is_near, make_inputs, with_gradients

SHAPE = 3, 5, 4, 8


@pytest.fixture(autouse=True)
def needs_the_kernels(require):
    require("cpu")


def count_shortcuts():
    return sum(x is not None for x in dispatch.shortcuts.values())


def reference(*tensors, **options):
    return dynamic_routing(*tensors, **options, backend="reference")


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_second_call_routes_its_own_tensors_and_chooses_nothing(iterations, monkeypatch):
    for _ in range(2):
        inputs = [torch.randn(SHAPE), torch.randn(5, 4)]
        options = {"mask": torch.rand(3, 5) < 0.7, "iterations": iterations}
        with monkeypatch.context() as patch:
            if count_shortcuts():
                patch.delattr(dispatch, "choose")
            out = dynamic_routing(*inputs, **options)
            found = with_gradients(lambda *x, o=options: dynamic_routing(*x, **o), inputs)
        wanted = with_gradients(lambda *x, o=options: reference(*x, **o), inputs)
        assert_close(found, wanted)
        assert is_near(out, wanted[0]) and not out.requires_grad and count_shortcuts() == 2
    assert calls_by_plan().total() == 6 and calls_by_plan()["reference"] == 2


def test_context_routing_and_both_modules_take_shortcuts():
    inputs = make_inputs("cpu", B=1, T=1)
    routing, layer = capsroute.ContextRouting(16, 16), capsroute.DynamicRouting(8, 6, 3)
    for call in (
        lambda: capsroute.context_routing(*inputs),
        lambda: routing(torch.ones(1, 1, 16), torch.eye(16)[None]),
        lambda: layer(torch.ones(2, 5, 8)),
    ):
        before = count_shortcuts()
        assert torch.equal(call(), call()) and count_shortcuts() == before + 1


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"iterations": 1}, {"iterations": True}),
        ({"iterations": 2}, {"iterations": 2.0}),
        ({"detach": False}, {"detach": 0}),
        ({"detach": False}, {"detach": None}),
        ({"mask": torch.ones(3, 5, dtype=torch.bool)}, {"mask": torch.ones(3, 5)}),
        ({"bias": torch.ones(4, 8)}, {"bias": torch.ones(4, 8).to_sparse()}),
        ({"bias": torch.ones(4, 8)}, {"bias": torch.ones(4, 8, device="meta")}),
        ({"bias": torch.ones(4, 8)}, {"input_weights": torch.ones(4, 8)}),
    ],
)
def test_a_bad_argument_is_refused_after_a_good_one_like_it(good, bad):
    dynamic_routing(votes := torch.randn(SHAPE), **good)
    assert count_shortcuts() == 1
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        dynamic_routing(votes, **bad)


def test_what_is_converted_is_converted_for_each_call():
    for _ in range(2):
        votes, mask = torch.randn(SHAPE), torch.randint(2, (3, 5))
        assert is_near(dynamic_routing(votes, mask=mask), reference(votes, mask=mask))
        assert_close([dynamic_routing(votes.half())], [reference(votes.half().double())])
    assert count_shortcuts() == 0


def test_dropout_is_drawn_for_each_call():
    inputs = make_inputs("cpu", B=1, T=1)
    first, *later = [capsroute.context_routing(*inputs, dropout_p=0.5) for _ in range(3)]
    assert not any(torch.equal(first, x) for x in later) and not torch.equal(*later)


def test_one_tensor_in_two_places_does_not_tie_them():
    votes, first = torch.randn(3, 4, 4, 8), torch.rand(3, 4) < 0.6
    for second in (first, ~first):
        masks = {"mask": first, "output_mask": second}
        assert is_near(dynamic_routing(votes, **masks), reference(votes, **masks))


def test_no_tensor_is_kept():
    votes = torch.randn(SHAPE, requires_grad=True)
    kept = [weakref.ref(x) for x in (votes, dynamic_routing(votes))]
    del votes
    assert count_shortcuts() == 1 and [x() for x in kept] == [None, None]


def test_every_mode_still_sees_the_call():
    votes = torch.randn(SHAPE)
    out = dynamic_routing(votes)
    assert is_near(dynamic_routing(torch.complex(votes, -votes).conj().imag), out)
    assert is_near(dynamic_routing(torch._neg_view(-votes)), out)
    with torch.autocast("cpu"):
        assert dynamic_routing(votes).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        dynamic_routing(votes)
    with forward_ad.dual_level():
        dual = dynamic_routing(forward_ad.make_dual(votes, votes))
        assert forward_ad.unpack_dual(dual).tangent.any() and counter.get_total_flops() > 0
    votes.requires_grad_()
    with torch.no_grad():
        assert not dynamic_routing(votes).requires_grad
    assert dynamic_routing(votes).requires_grad


def test_a_module_follows_its_options():
    layer, capsules = capsroute.DynamicRouting(8, 6, 3), torch.randn(2, 5, 8)
    before = layer(capsules)
    layer.squash_output = False
    assert is_near(capsroute.squash(layer(capsules)), before) and count_shortcuts() == 2


def test_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(shortcuts, "MOST_SHORTCUTS", 4)
    for B in range(1, 12):
        dynamic_routing(torch.randn(B, 2, 2, 2))
        assert 0 < len(dispatch.shortcuts) <= 4
