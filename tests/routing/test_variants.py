"""`bias`, `accumulate` and `similarity`: on every plan, and as the public layers that need them."""

from functools import partial

import pytest
import torch

import capsroute
from capsroute.runtime import dispatch
from tests.routing import test_layer
from tests.routing.cases import (
    agree_on,
    assert_close,
    by_procedure,
    device_of,
    error,
    in_float64,
    is_near,
    make_votes,
    with_gradients,
)

VARIANTS = pytest.mark.parametrize(
    ("with_bias", "options"),
    [
        (True, {}),
        (True, {"softmax_over": "inputs", "squash_output": False}),
        (False, {"accumulate": False}),
        (False, {"similarity": "cosine", "softmax_over": "inputs"}),
        (True, {"similarity": "cosine", "squash_constant": 0.5}),
        (True, {"similarity": "cosine", "accumulate": False, "iterations": 4}),
        (True, {"accumulate": False, "detach": True}),
        (True, {"similarity": "cosine", "iterations": 1}),
    ],
    ids=str,
)


def skip_triton(backend):
    if backend == "triton":
        pytest.skip('it leaves these options to "torch"')


@VARIANTS
@pytest.mark.parametrize("has_extras", [False, True])
def test_given_votes(agreeing, with_bias, options, has_extras):
    skip_triton(agreeing)
    votes, _ = make_votes(agreeing, B=19, count=9, J=3, D=20)
    logits, weights = torch.randn_like(votes[..., 0]), torch.rand_like(votes[..., 0, 0])
    inputs, masks = [votes, torch.randn_like(votes[0, 0]) / 4 if with_bias else None], {}
    votes[0, 0], votes[1] = 0, 0
    if has_extras:
        masks = test_layer.random_masks([weights[..., None]], 3)
        votes[~masks["mask"]] = votes.transpose(1, 2)[~masks["output_mask"]] = torch.nan
        logits[2:, 1, 0] = -torch.inf
        inputs += [logits, weights]

    def route(function, votes, bias, logits=None, weights=None, **more):
        return function(votes, logits, bias=bias, input_weights=weights, **masks, **options, **more)

    found = with_gradients(partial(route, agree_on(agreeing)), inputs)
    assert_close(found, with_gradients(partial(route, by_procedure), in_float64(inputs)))
    ours, wanted = (
        route(f, *inputs, return_couplings=True) for f in (agree_on(agreeing), by_procedure)
    )
    assert is_near(ours[1], wanted[1])


def check_layer(backend, weights, with_bias, options):
    inputs = test_layer.make_layer_inputs(backend, weights, B=19, count=18, D=5)
    bias = torch.randn(3, 5, device=device_of(backend)) / 4 if with_bias else None
    test_layer.check(backend, [*inputs, bias], **test_layer.random_masks(inputs, 3), **options)
    plain = [*inputs[:2], inputs[2] if weights == "one" else None, None, bias]
    test_layer.check(backend, plain, **options)
    ours, wanted = (
        f(*plain, return_couplings=True, **options)
        for f in (partial(test_layer.layer_on, backend), test_layer.by_votes)
    )
    assert is_near(ours[1], wanted[1])


@VARIANTS
def test_the_layer(any_layer, with_bias, options):
    skip_triton(any_layer[0])
    if "similarity" in options and "votes" in dispatch.forced["forward"]:
        pytest.skip("for a cosine the votes are stored, and not made by a plan")
    check_layer(*any_layer, with_bias, options)


@VARIANTS
@pytest.mark.parametrize("name", ["reference", "torch", "cpu"])
def test_one_matrix(require, name, with_bias, options):
    require(name)
    check_layer(name, "one", with_bias, options)


def test_a_case_worked_by_hand(agreeing):
    """One input votes 3 and -4. With the bias s = (2, 1), so the cosines are 1 and -1."""
    skip_triton(agreeing)
    votes, bias = torch.tensor([[[[3.0], [-4.0]]]]), torch.tensor([[0.5], [3.0]])
    route = agree_on(agreeing, similarity="cosine", squash_output=False)
    for accumulate, gap in ((True, 4.0), (False, 2.0)):
        c = torch.tensor(gap).sigmoid().item()
        found = route(
            votes.to(device_of(agreeing)), bias=bias.to(device_of(agreeing)), accumulate=accumulate
        )
        assert found.flatten().tolist() == pytest.approx([0.5 + 3 * c, 3 - 4 * (1 - c)], abs=1e-6)


def test_without_inputs_the_result_is_the_squashed_bias(agreeing):
    skip_triton(agreeing)
    votes, bias = make_votes(agreeing, count=0)[0], make_votes(agreeing)[0][0, 0]
    found = with_gradients(lambda x: agree_on(agreeing)(votes, bias=x), [bias])
    assert_close(found, with_gradients(lambda x: capsroute.squash(x).expand(2, -1, -1), [bias]))


def test_triton_names_the_back_end_that_takes_them(require):
    require("triton")
    with pytest.raises(ValueError, match='"torch" does'):
        agree_on("triton", accumulate=False)(make_votes("triton")[0])


def test_the_bias_is_a_parameter_only_if_asked_for():
    assert list(capsroute.DynamicRouting(4, 5, 3).state_dict()) == ["vote_weight"]
    assert torch.equal(capsroute.DynamicRouting(4, 5, 3, bias=True).bias, torch.zeros(3, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(16)}, r"bias must have shape \[J=3, D=16\]"),
        ({"bias": True}, "bias must be a tensor"),
        ({"accumulate": 0}, "accumulate must be True or False"),
        ({"similarity": "cos"}, "similarity must be one of 'dot', 'cosine'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capsroute.dynamic_routing(make_votes("cpu")[0], **options)


def squashed(s):
    squares = s.square().sum(-1, keepdim=True)
    return squares / (1 + squares) * s / squares.sqrt()


def segcaps(votes, bias, agreement=lambda votes, v: (votes * v).sum(-1, keepdim=True)):
    """LaLonde and Bagci 2018, for each place; and the classes of DeepCaps: [places, I, J, D]."""
    b = torch.zeros_like(votes[..., :1])
    for _ in range(3):
        v = squashed((b.softmax(2) * votes).sum(1, keepdim=True) + bias)
        b = b + agreement(votes, v)
    return v[:, 0]


def ucaps(votes, bias):
    """3D-UCaps, Nguyen et al. 2021."""
    return segcaps(votes, bias, lambda x, v: torch.cosine_similarity(x, v, -1)[..., None])


def deepcaps(votes):
    """Rajasegaran et al. 2019: one softmax over types and places, from [B, I, J, D, H, W]."""
    b = torch.zeros_like(votes[:, :, :, :1])
    for _ in range(3):
        c = b.flatten(2).softmax(2).view_as(b)
        v = squashed((c * votes).sum(1).movedim(2, -1)).movedim(-1, 2)
        b = b + (votes * v[:, None]).sum(3, keepdim=True)
    return v


def deepcaps_here(votes):
    B, _, J, D, H, W = votes.shape
    v = capsroute.dynamic_routing(votes.movedim(3, -1).flatten(2, 4))
    return v.view(B, J, H, W, D).movedim(-1, 2)


def text_layer(votes):
    """The Keras layer for text, which replaces its logits and only normalises s."""
    b = torch.zeros_like(votes[..., :1])
    for _ in range(3):
        s = (b.softmax(2) * votes).sum(1, keepdim=True)
        v = s / s.norm(dim=-1, keepdim=True)
        b = (votes * v).sum(-1, keepdim=True)
    return v[:, 0]


def with_bias(**options):
    return lambda votes, bias: capsroute.dynamic_routing(votes, bias=bias, **options)


@pytest.mark.parametrize(
    ("loop", "call", "shapes"),
    [
        (segcaps, with_bias(), [(70, 2, 4, 16), (4, 16)]),
        (ucaps, with_bias(similarity="cosine"), [(70, 4, 8, 8), (8, 8)]),
        (deepcaps, deepcaps_here, [(3, 32, 4, 8, 2, 2)]),
        (
            lambda U, W, bias: segcaps((W @ U[:, :, None, :, None])[..., 0], bias),
            lambda U, W, bias: test_layer.layer_on("auto", U, W, bias=bias),
            [(9, 640, 8), (640, 10, 16, 8), (10, 16)],
        ),
        (
            text_layer,
            partial(capsroute.dynamic_routing, accumulate=False, squash_constant=1e-12),
            [(5, 40, 10, 16)],
        ),
    ],
    ids=["SegCaps", "3D-UCaps", "DeepCaps, 3D", "DeepCaps, classes", "Keras text"],
)
def test_public_layers_are_one_call(loop, call, shapes):
    inputs = [torch.randn(shape) / 4 for shape in shapes]
    pairs = zip(with_gradients(call, inputs), with_gradients(loop, in_float64(inputs)), strict=True)
    assert all(error(found, wanted) < 1e-5 for found, wanted in pairs)
