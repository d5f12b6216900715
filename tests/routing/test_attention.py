"""`RoutingAttention` in the place of `nn.MultiheadAttention`."""

import pytest
import torch
from torch import nn

from capsroute import RoutingAttention
from tests.routing.cases import (
    device_of,
    dtype_of,
    is_near,
    make_module,
    placed_for,
)
from tests.routing.test_module import make_data


def make_attention(backend="reference", **options):
    return make_module(backend, kind=RoutingAttention, **{"batch_first": True} | options)


def test_it_returns_the_routed_vector_minus_the_query(backend):
    attention = make_attention(backend, num_outputs=2)
    query, key, present = make_data(backend)
    out, weights = attention(query, key, key, key_padding_mask=~present)
    assert torch.equal(out, attention.routing(query, key, present) - query)
    c, rho = attention.routing.trace(query, key, present)
    wanted = c[-1] + rho[-1] / present.sum(1).view(3, 1, 1, 1)
    assert is_near(weights, wanted.mean(2))
    _, each = attention(query, key, key, ~present, average_attn_weights=False)
    assert is_near(each, wanted.transpose(1, 2))
    assert attention(query, key, key, need_weights=False)[1] is None


@pytest.mark.parametrize("autocast", [False, True])
def test_a_fresh_one_adds_nothing(backend, autocast):
    device = device_of(backend)
    attention = RoutingAttention(16, 12, batch_first=True, **placed_for(backend))
    query, key, _ = make_data(backend)
    with torch.autocast(device, torch.float16, enabled=autocast):
        assert not attention(query, key, key)[0].any()


def test_layouts_and_float_masks():
    attention = make_attention()
    query, key, present = make_data("reference")
    out, weights = attention(query, key, key, ~present)
    additive = torch.zeros_like(present, dtype=torch.float).masked_fill(~present, float("-inf"))
    assert torch.equal(attention(query, key, key, additive)[0], out)

    one_out, one_weights = attention(query[1], key[1], key[1], ~present[1])
    assert is_near(one_out, out[1]) and is_near(one_weights, weights[1])

    attention.batch_first = False
    turned = attention(query.transpose(0, 1), key.transpose(0, 1), key.transpose(0, 1), ~present)
    assert is_near(turned[0].transpose(0, 1), out) and is_near(turned[1], weights)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
def test_in_a_stock_decoder(backend, batch_first, norm_first):
    layer = nn.TransformerDecoderLayer(
        16, 2, 32, 0.0, batch_first=batch_first, norm_first=norm_first
    )
    layer.multihead_attn = make_attention(backend, batch_first=batch_first)
    decoder = nn.TransformerDecoder(layer, 2).to(device_of(backend), dtype_of(backend))
    target, memory, present = make_data(backend, T=4)
    memory[~present] = float("nan")
    if not batch_first:
        target, memory = target.transpose(0, 1), memory.transpose(0, 1)
    out = decoder(target, memory.requires_grad_(), memory_key_padding_mask=~present)
    (out * torch.randn_like(out)).sum().backward()
    gradient = memory.grad if batch_first else memory.grad.transpose(0, 1)
    assert out.shape == target.shape and out.isfinite().all()
    assert torch.equal(gradient.any(-1), present)


def test_what_it_cannot_honour():
    attention = make_attention().cpu()
    query, key, present = make_data("cpu")
    for arguments, message in [
        ({"attn_mask": torch.eye(3, 7).bool()}, "attn_mask must hide nothing"),
        ({"attn_mask": torch.eye(3, 7) / 2}, "attn_mask must hide nothing"),
        ({"attn_mask": torch.zeros(7, 3)}, r"attn_mask must have shape \[T=3, N=7\]"),
        ({"is_causal": True}, "is_causal"),
        ({"value": key + 1}, "value"),
        ({"key_padding_mask": present * -5.0}, "only 0 and -inf"),
        ({"key_padding_mask": present.long()}, "pass `mask == 0`"),
        ({"key_padding_mask": present.T}, r"key_padding_mask must have shape \[B=3, N=7\]"),
        ({"key": key[0]}, "key must have shape"),
        ({"query": query[..., :3]}, "query must have shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            attention(**{"query": query, "key": key, "value": key} | arguments)


@pytest.mark.parametrize("padding", [torch.finfo(torch.float32).min, -1e4, -1e9])
def test_a_large_negative_number_is_padding(padding):
    attention, (query, key, present) = make_attention(), make_data("reference")
    found, _ = attention(query, key, key, ~present * padding)
    assert torch.equal(found, attention(query, key, key, ~present)[0])


def test_a_number_of_heads_in_the_place_of_capsule_dim_is_named():
    x = torch.randn(5, 2, 512)
    with pytest.raises(ValueError, match="the 8 was taken as capsule_dim"):
        RoutingAttention(512, 8)(x, x, x)


@pytest.mark.parametrize("attn_mask", [torch.zeros(3, 7), torch.zeros(6, 3, 7).bool()])
def test_a_mask_that_hides_nothing_is_taken(attn_mask):
    attention, (query, key, _) = make_attention().cpu(), make_data("cpu")
    assert torch.equal(
        attention(query, key, key, attn_mask=attn_mask)[0], attention(query, key, key)[0]
    )


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("replaced", ["before stacking", [0, 1], [1]])
def test_as_the_self_attention_of_an_encoder(replaced):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    if replaced == "before stacking":
        layer.self_attn, replaced = make_attention(capsule_dim=16).cpu(), []
    encoder = nn.TransformerEncoder(layer, 2)
    for i in replaced:
        encoder.layers[i].self_attn = make_attention(capsule_dim=16).cpu()
    words, present = torch.randn(3, 5, 16), torch.arange(5) < torch.tensor([[5], [2], [4]])
    wanted = encoder(words), encoder(words, src_key_padding_mask=~present)[present]
    with torch.no_grad():
        found = encoder.eval()(words), encoder(words, src_key_padding_mask=~present)[present]
    assert all(map(is_near, found, wanted))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.folded
def test_a_prepared_key_serves_the_beams_of_a_stock_layer(backend, batch_first):
    layer = nn.TransformerDecoderLayer(16, 2, 32, 0.0, batch_first=batch_first)
    layer.multihead_attn = attention = make_attention(
        backend, batch_first=batch_first, readout_dim=4
    )
    layer.to(device_of(backend), dtype_of(backend))
    (_, key, present), query = make_data(backend), make_data(backend, B=6)[0]
    keys, padding = key.repeat_interleave(2, 0), ~present.repeat_interleave(2, 0)
    if not batch_first:
        query, key, keys = (x.transpose(0, 1) for x in (query, key, keys))
    prepared = attention.prepare(key, ~present)
    assert is_near(layer(query, prepared), layer(query, keys, memory_key_padding_mask=padding))
    assert is_near(
        attention(query, prepared, prepared)[1], attention(query, keys, keys, padding)[1]
    )
    with pytest.raises(ValueError, match="give it to prepare"):
        attention(query, prepared, prepared, padding)
    for value in (key, attention.prepare(key + 1)):
        with pytest.raises(ValueError, match="value must be the prepared key"):
            attention(query, prepared, value)
