"""A question vector of 768 routed over regions of 2,048. `route_dim` keeps it on a fused kernel."""

import torch
from torch import nn

import capsroute

torch.manual_seed(0)
routing = capsroute.ContextRouting(768, 2048, readout_dim=64, route_dim=256, scale="sqrt")
classifier = nn.Linear(768, 10)

question = torch.randn(1, 1, 768).expand(32, 1, 768)  # The same question about 32 pictures.
regions, present = torch.randn(32, 36, 2048), torch.rand(32, 36) < 0.8
answers = torch.randint(10, (32,))
print(f"back end: {routing.prepare(regions, present).backend}")

optimizer = torch.optim.Adam([*routing.parameters(), *classifier.parameters()], lr=0.001)
for step in range(21):
    loss = nn.functional.cross_entropy(
        classifier(routing(question, regions, present)[:, 0]), answers
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
