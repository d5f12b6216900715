"""The routing of published multi-interest recommenders, each as one call and as a plain loop."""

import pytest
import torch

from capsroute import DynamicRouting
from tests.routing.cases import device_of, error, with_gradients

B, ITEMS, INTERESTS, WIDTH = 4, 9, 4, 24
LENGTHS = torch.tensor([9, 4, 1, 0])
HISTORY = torch.arange(ITEMS) < LENGTHS[:, None]
# DeepMatch gives a user log2(1 + n) interests, and at least one.
ACTIVE = torch.arange(INTERESTS) < (1 + LENGTHS).log2().clamp(min=1).long()[:, None]


def loop(items, W, b, axis, active=None):
    """The softmax sees the padding, whose couplings are then set to 0. Only the last s learns."""
    votes = (W @ items[:, :, None, :, None])[..., 0].expand(-1, -1, INTERESTS, -1)
    for iteration in range(3):
        b = b if active is None else b.where(active[:, None], -(2.0**31))
        c = b.softmax(axis) * HISTORY[..., None]
        s = (c[..., None] * (votes if iteration == 2 else votes.detach())).sum(1)
        squares = s.square().sum(-1, keepdim=True)
        v = squares / (1 + squares) * s / (squares + 1e-30).sqrt()
        b = b + (votes * v[:, None]).sum(-1).detach()
    return v


MIND, DR = {"one_matrix": True}, {"num_inputs": ITEMS}
OVER_INPUTS, PADDING_WEIGHS_0 = {"softmax_over": "inputs"}, {"input_weights": HISTORY.float()}
MODELS = {  # the layer's arguments, the call's, and the loop's
    "ComiRec's MIND": (MIND, {"mask": HISTORY}, (2,)),
    "ComiRec-DR": (DR, {"mask": HISTORY}, (2,)),
    "DeepMatch's MIND": (MIND, {"mask": HISTORY, "output_mask": ACTIVE}, (2, ACTIVE)),
    "torch-rechub's MIND": (MIND | OVER_INPUTS, PADDING_WEIGHS_0, (1,)),
    "torch-rechub's ComiRec-DR": (DR | OVER_INPUTS, PADDING_WEIGHS_0, (1,)),
}


@pytest.mark.parametrize("backend_name", ["reference", "cpu", "torch", "triton"])
@pytest.mark.parametrize("model", MODELS)
def test_one_call_is_the_published_loop(require, backend_name, model):
    require(backend_name)
    (settings, extras, how), device = MODELS[model], device_of(backend_name)
    layer = DynamicRouting(WIDTH, WIDTH, INTERESTS, detach=True, backend=backend_name, **settings)
    items, W = torch.randn(B, ITEMS, WIDTH), torch.randn_like(layer.vote_weight) / WIDTH
    logits = torch.randn(B, ITEMS, INTERESTS) * layer.one_matrix
    extras = extras | ({"initial_logits": logits} if layer.one_matrix else {})

    def one_call(items, W):
        given = {name: x.to(device) for name, x in extras.items()}
        return torch.func.functional_call(layer, {"vote_weight": W}, (items,), given)

    found = with_gradients(one_call, [items.to(device), W.to(device)])
    wanted = with_gradients(
        lambda *x: loop(*x, logits.double(), *how), [items.double(), W.double()]
    )
    assert max(error(a.cpu(), b) for a, b in zip(found, wanted, strict=True)) < 1e-5


def test_the_leaky_softmax_is_one_more_output_of_zero_votes():
    from capsroute import dynamic_routing, squash

    votes, b = torch.randn(2, 7, 3, 5), torch.zeros(2, 7, 3)
    for _ in range(3):
        c = b.exp() / (1 + b.exp().sum(2, keepdim=True))
        v = squash((c[..., None] * votes).sum(1))
        b = b + (votes * v[:, None]).sum(-1)
    assert error(dynamic_routing(torch.nn.functional.pad(votes, (0, 0, 0, 1)))[:, :-1], v) < 1e-5
