"""Routing in place of the cross-attention of a stock Transformer decoder layer."""

import torch
from torch import nn

import capsroute

torch.manual_seed(0)
layer: nn.Module = nn.TransformerDecoderLayer(
    d_model=64, nhead=4, dim_feedforward=128, batch_first=True
)
# The one changed line:
layer.multihead_attn = capsroute.RoutingAttention(64, batch_first=True, readout_dim=64)

words, regions = torch.randn(8, 12, 64), torch.randn(8, 10, 64)
is_padding = torch.arange(10) >= torch.randint(1, 11, (8, 1))
wanted = words * regions[:, :1].sign()  # This cannot be had from the words alone.

optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
for step in range(61):
    out = layer(words, regions, memory_key_padding_mask=is_padding)
    loss = nn.functional.mse_loss(out, wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
