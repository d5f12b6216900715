"""The parts of the recurrent translator: a bidirectional GRU, and a conditional GRU decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


def gru(inputs: Tensor, recurrent: Tensor, h: Tensor) -> Tensor:
    """One step, from the input's and the state's terms of r, u and n side by side."""
    (a_ru, a_n), (h_ru, h_n) = (x.split(2 * h.shape[-1], dim=-1) for x in (inputs, recurrent))
    r, u = (a_ru + h_ru).sigmoid().chunk(2, dim=-1)
    n = torch.addcmul(a_n, r, h_n).tanh()
    return torch.addcmul(n, u, h - n)  # u * h + (1 - u) * n


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Cell(nn.Module):
    """A GRU's weights: W with the biases, and U. Each has the blocks r, u and n."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.W, self.U = nn.Linear(input_size, 3 * size), nn.Linear(size, 3 * size, bias=False)


class BidirectionalGRU(nn.Module):
    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.fw, self.bw = Cell(input_size, size), Cell(input_size, size)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Annotations [B, S, 2 size]. The state passes unchanged over a masked place."""
        # The two directions advance together, as a batch of two matrix products.
        inputs = torch.stack([self.fw.W(x), self.bw.W(x.flip(1))]).unbind(2)
        present = torch.stack([mask, mask.flip(1)])[..., None].unbind(2)
        U = torch.stack([self.fw.U.weight.T, self.bw.U.weight.T])
        h, states = x.new_zeros(2, len(x), U.shape[1]), []
        for a, is_present in zip(inputs, present, strict=True):
            h = torch.where(is_present, gru(a, h @ U, h), h)
            states.append(h)
        fw, bw = torch.stack(states, dim=2)
        return torch.cat([fw, bw.flip(1)], dim=-1)


class Annotations(NamedTuple):
    """What the decoder needs of each source sentence."""

    h: Tensor  # [B, S, C]
    keys: Tensor  # [B, S, C]  U_a h + b_a
    mask: Tensor  # [B, S]
    latent: Tensor  # [B, 1, 3 H]  V g, or 0

    def keep(self, sentences: Tensor) -> "Annotations":
        return Annotations._make(part[sentences] for part in self)


class Decoder(nn.Module):
    """Its tensors are [B, K, ...], where K counts a sentence's beams, or in `readout` its words."""

    def __init__(self, E: int, H: int) -> None:
        super().__init__()
        C = 2 * H
        self.W_0 = nn.Linear(C, H)
        self.first = Cell(E, H)
        self.W_a, self.U_a = nn.Linear(H, C, bias=False), nn.Linear(C, C)
        self.v = nn.Linear(C, 1, bias=False)
        self.Q, self.R = nn.Linear(C, 3 * H, bias=False), nn.Linear(H, 3 * H)
        self.O_s, self.O_e, self.O_c = nn.Linear(H, E), nn.Linear(E, E), nn.Linear(C, E)

    def attend(self, t: Tensor, source: Annotations) -> Tensor:
        """[B, K, S]: the softmax of v . tanh(W_a t + U_a h_i + b_a)."""
        scores = self.v((self.W_a(t)[:, :, None] + source.keys[:, None]).tanh_())[..., 0]
        return scores.masked_fill(~source.mask[:, None], -torch.inf).softmax(-1)

    def forward(self, word: Tensor, s: Tensor, source: Annotations) -> tuple[Tensor, Tensor]:
        """The next state s and its context c. `word` is `first.W` of the last word's embedding."""
        t = gru(word, self.first.U(s), s)
        c = self.attend(t, source) @ source.h
        return gru(self.Q(c) + source.latent, self.R(t), t), c

    def readout(self, s: Tensor, e: Tensor, c: Tensor) -> Tensor:
        return (self.O_s(s) + self.O_e(e) + self.O_c(c)).tanh()
