"""Trainable tokens for the letters of a corpus that the frozen translator lacks.

The translator met such letters as its unknown token, and so knows where they stand. With e that
token's embedding, and h the decoder's last state:

    embedding of a letter = e + rms(e) offset
    p(letter) = p(unknown) softmax(W LayerNorm(h) + b)[letter]

The offsets and W start at 0, and b leaves the letters almost nothing, so that an untrained model
is the original. No other token's probability depends on W or b. Training begins by fitting those
two, since its updates would meet a rare letter too seldom.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, layer_norm, linear, pad

FIRST_SHARE = 1e-4  # of p(unknown), for all the letters together
PENALTY = 5.0  # on W's squared norm in the fit, against the summed loss


class Letters(nn.Module):
    """Those of one side. Without any, it has no parameters and changes nothing."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        super().__init__()
        self.count = count = len(tokenizer.side.letters)
        self.first_id, self.unknown_id = len(tokenizer) - count, tokenizer.unknown_id
        if count:
            self.offsets = nn.Parameter(torch.zeros(count, width))
        if count and tokenizer.side.is_target:  # The first row is for what stays unknown.
            self.weight = nn.Parameter(torch.zeros(1 + count, width))
            self.bias = nn.Parameter(
                pad(torch.full((count,), math.log(FIRST_SHARE / count)), (1, 0))
            )

    def numbers(self, tokens: Tensor) -> Tensor:
        """From 1 for a letter, and 0 for any other token."""
        return (tokens + 1 - self.first_id).clamp(min=0)

    def as_unknown(self, tokens: Tensor) -> Tensor:
        return (
            tokens.masked_fill(tokens >= self.first_id, self.unknown_id) if self.count else tokens
        )

    @contextmanager
    def reading(self, tokens: Tensor, network: Any) -> Iterator[Tensor]:
        """Gives the tokens for the frozen encoder or decoder, whose embeddings it then shifts."""
        if not (self.count and (numbers := self.numbers(tokens)).any()):
            yield tokens  # No gradient has to pass through the frozen layers.
            return

        def shift(_: nn.Module, __: Any, e: Tensor) -> Tensor:
            offsets = embedding(numbers, pad(self.offsets, (0, 0, 1, 0)))
            return e + (e.float().square().mean(-1, keepdim=True).sqrt() * offsets).to(e.dtype)

        with network.get_input_embeddings().register_forward_hook(shift):
            yield self.as_unknown(tokens)

    def log_shares(self, h: Tensor) -> Tensor:
        logits = linear(layer_norm(h.float(), h.shape[-1:]), self.weight, self.bias)
        return logits.float().log_softmax(-1)

    def nll(self, tokens: Tensor, h: Tensor) -> Tensor | int:
        """What the choice of a letter adds to the loss of the unknown token."""
        if not self.count:
            return 0
        chosen = self.log_shares(h).gather(-1, self.numbers(tokens)[..., None])[..., 0]
        return -chosen * (self.as_unknown(tokens) == self.unknown_id)

    def fit(self, tokens: Tensor, h: Tensor) -> None:
        """Logistic regression, from the states h [N, width] at which the letters [N] follow."""
        optimizer = torch.optim.LBFGS(
            [self.weight, self.bias], 1, 100, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = (
                PENALTY * self.weight.square().sum() + torch.as_tensor(self.nll(tokens, h)).sum()
            )
            total.backward()
            return total

        with torch.autocast(h.device.type, enabled=False):
            optimizer.step(loss)
        optimizer.zero_grad()

    def extend(self, log_p: Tensor, h: Tensor) -> Tensor:
        """From the translator's distribution to one with the letters."""
        if not self.count:
            return log_p
        shares = log_p[..., self.unknown_id, None] + self.log_shares(h)
        log_p = pad(log_p, (0, self.first_id - log_p.shape[-1]), value=-torch.inf)
        log_p[..., self.unknown_id] = shares[..., 0]
        return torch.cat([log_p, shares[..., 1:]], dim=-1)
