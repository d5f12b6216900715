"""Routing by agreement in plain PyTorch, as a product for each (sample, j).

With a_j the sum of the earlier v_j, b_ij = initial_ij + vote_ij . a_j. Logits are [B, J, I].
"""

import torch
from torch import Tensor

from capsroute.backends.calls import AgreementCall, no_logits_gradient
from capsroute.backends.plain.pieces import exact_bmm, softmax, softmax_backward, top_and_sum
from capsroute.definition import squash


class Votes:
    def __init__(self, call: AgreementCall) -> None:
        (B, count, J, D), votes, mask = call.votes.shape, call.votes, call.mask
        votes = votes if mask is None else votes.masked_fill(~mask[..., None, None], 0)
        self.votes, self.pairs = votes.transpose(1, 2).reshape(B * J, count, D), (B, J)
        self.present = None if mask is None else mask[:, None]
        given = call.initial_logits
        initial = votes.new_zeros((), dtype=torch.float32) if given is None else given.T
        self.initial = initial.expand(B, J, count)

    def dot(self, x: Tensor) -> Tensor:
        """vote_ij . x_j"""
        return exact_bmm(x.flatten(0, 1)[:, None], self.votes.mT).view(self.initial.shape)

    def weighted_sum(self, w: Tensor) -> Tensor:
        """The sum over i of w_ij vote_ij."""
        return exact_bmm(w.flatten(0, 1)[:, None], self.votes).view(*self.pairs, -1)

    def logits(self, r: int, a: Tensor) -> Tensor:
        return self.initial + self.dot(a) if r else self.initial


def forward(call: AgreementCall, tape: list[Tensor]) -> Tensor:
    votes, a = Votes(call), call.votes.new_zeros(call.out_shape, dtype=torch.float32)
    for r in range(call.iterations):
        b = votes.logits(r, a)
        s = votes.weighted_sum(softmax(b, votes.present, call.softmax_over_outputs))
        if tape:
            for part, x in zip(tape, (s, a, top_and_sum(b, votes.present)), strict=True):
                part[:, r] = x
        v = squash(s)
        a = a + v
    return (v if call.squash_output else s).to(call.votes.dtype)


def squash_backward(s: Tensor, d_v: Tensor) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    length, inverse = squares.sqrt(), 1 / (1 + squares)
    along_s = (s * d_v).sum(-1, keepdim=True) / length.where(length > 0, 1) * inverse
    return length * inverse * d_v + along_s * (1 - squares) * inverse * s


def backward(
    call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
) -> list[Tensor]:
    """d_vote_ij = the sum over iterations of c_ij d_s_j + d_b_ij a_j."""
    (pooled, probes, _), votes, last = tape, Votes(call), call.iterations - 1
    over_outputs, first = call.softmax_over_outputs, last if call.detach else 0
    d_s = squash_backward(pooled[:, last], d_out.float()) if call.squash_output else d_out.float()
    weights, vectors, d_logits, d_v = [], [], [], torch.zeros_like(d_s)
    for r in range(last, first - 1, -1):
        c = softmax(votes.logits(r, probes[:, r]), votes.present, over_outputs)
        weights.append(c)
        vectors.append(d_s)
        if r > first or with_logits:
            d_logits.append(softmax_backward(c, votes.dot(d_s), over_outputs))
        if r > first:
            weights.append(d_logits[-1])
            vectors.append(probes[:, r])
            d_v += votes.weighted_sum(d_logits[-1])  # Every later a holds an iteration's v.
            d_s = squash_backward(pooled[:, r - 1], d_v)
    dtype = call.votes.dtype
    d_votes = torch.stack(weights, dim=-1).to(dtype) @ torch.stack(vectors, dim=-2).to(dtype)
    d_votes = d_votes.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    if not with_logits:
        return [d_votes, no_logits_gradient(call)]
    return [
        d_votes,
        torch.stack(d_logits).sum((0, 1)).T.clone(memory_format=torch.contiguous_format),
    ]
