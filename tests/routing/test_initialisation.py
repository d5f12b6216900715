"""However PyTorch initialises a model, the modules start as their constructors leave them."""

from itertools import permutations

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from capsroute import ContextRouting, DynamicRouting, RoutingAttention
from tests.routing.cases import error, is_near, make_module
from tests.routing.test_module import make_data


def test_resets_in_any_order():
    context, capsules, _ = make_data("cpu")
    module = ContextRouting(16, 12, 3, route_dim=8, device="meta")
    for order in permutations([module, module.fuse, module.context_in]):
        module.to_empty(device="cpu")
        for part in order:
            part.reset_parameters()
        assert is_near(module(context, capsules), context)


def test_a_reset_after_sharding(mesh):
    context, capsules, _ = make_data("cpu")
    with torch.device("meta"):
        routing, layer = ContextRouting(16, 12, 3), DynamicRouting(12, 8, 3, 7, learn_logits=True)
        reading = ContextRouting(16, 12, readout_dim=4)
    for module in (routing, layer, reading):
        fully_shard(module, mesh=mesh).to_empty(device="cpu").reset_parameters()
    assert is_near(routing(context, capsules), context)
    assert torch.equal(reading(context, capsules), context)
    assert layer(capsules).isfinite().all() and not layer.initial_logits.detach().any()


def test_attention_under_the_casts_of_fsdp(mesh):
    attention = make_module("auto", kind=RoutingAttention, batch_first=True).cpu()
    query, key, _ = make_data("cpu")
    wanted, _ = attention(query, key, key)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    found, _ = fully_shard(attention, mesh=mesh, mp_policy=policy)(query, key, key)
    assert found.dtype == torch.bfloat16 and error(found, wanted) < 8 * torch.finfo(found.dtype).eps


def test_one_call_undoes_what_nn_transformer_redraws():
    layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True)
    layer.multihead_attn = RoutingAttention(16, batch_first=True)
    decoder = nn.TransformerDecoder(layer, 1)
    nn.Transformer(16, 2, 1, custom_decoder=decoder, batch_first=True)
    attention, (query, key, _) = decoder.layers[0].multihead_attn, make_data("cpu", Du=16)
    assert attention(query, key, key)[0].any()
    attention.reset_parameters()
    assert not attention(query, key, key)[0].any()
