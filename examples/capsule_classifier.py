"""A small CapsNet that tells four generated shapes apart, wherever they lie."""

import torch
from torch import Tensor, nn

import capsroute

SIDE, CLASSES = 12, 4
cross, diagonal = torch.zeros(5, 5), torch.eye(5)
cross[2] = cross[:, 2] = 1
SHAPES = torch.stack(
    [cross, diagonal, diagonal.flip(0), 1 - nn.functional.pad(torch.ones(3, 3), (1,) * 4)]
)


def draw(count: int) -> tuple[Tensor, Tensor]:
    labels, pictures = torch.randint(CLASSES, (count,)), 0.1 * torch.randn(count, 1, SIDE, SIDE)
    for picture, label in zip(pictures, labels, strict=True):
        y, x = torch.randint(SIDE - 4, (2,))
        picture[0, y : y + 5, x : x + 5] += SHAPES[label]
    return pictures, labels


class CapsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.primary = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2))
        self.classes = capsroute.DynamicRouting(8, 16, CLASSES, num_inputs=4 * 4 * 4)

    def forward(self, pictures: Tensor) -> Tensor:
        """The length of each class's capsule, from 0 to 1."""
        capsules = self.primary(pictures).permute(0, 2, 3, 1).reshape(len(pictures), -1, 8)
        return self.classes(capsules).norm(dim=-1)


def margin_loss(lengths: Tensor, labels: Tensor) -> Tensor:
    is_right = nn.functional.one_hot(labels, CLASSES).bool()
    too_short, too_long = (0.9 - lengths).relu(), (lengths - 0.1).relu()
    return torch.where(is_right, too_short**2, too_long**2 / 2).sum(1).mean()


torch.manual_seed(0)
model = CapsNet()
print(f"back end: {model.classes.chosen_backend()}")
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
for step in range(151):
    pictures, labels = draw(32)
    loss = margin_loss(model(pictures), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
pictures, labels = draw(500)
print(f"accuracy on new pictures: {(model(pictures).argmax(1) == labels).float().mean():.1%}")
