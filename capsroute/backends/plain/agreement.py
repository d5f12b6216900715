"""Routing by agreement in plain PyTorch, from votes or with shared weights. Logits are [B, J, I].

    q_j = W_j^T a_j      b_ij = initial_ij + u_i . q_j      p_j = sum_i c_ij u_i      s_j = W_j p_j

a_j is the sum of the earlier v_j. Given votes stand for the u_i of each j, and have no W.
"""

import torch
from torch import Tensor

from capsroute.backends.calls import AgreementCall
from capsroute.backends.plain.pieces import (
    exact_bmm,
    softmax,
    softmax_backward,
    top_and_sum,
    unrounded_bmm,
)
from capsroute.definition import squash


class Inputs:
    def __init__(self, call: AgreementCall) -> None:
        (B, count, J, _, K), U, mask, weights = (
            call.sizes,
            call.inputs,
            call.mask,
            call.input_weights,
        )
        self.call, self.shape, self.has_votes = call, (B, J, count), U.dim() == 4
        self.present = None if mask is None else mask[:, None]
        if call.output_mask is not None:
            outputs = call.output_mask[..., None]
            self.present = outputs if self.present is None else self.present & outputs
        if self.has_votes:
            U = U.transpose(1, 2)
            U = U if self.present is None else U.where(self.present[..., None], 0)
            self.U = U.reshape(B * J, count, K)
        else:
            self.U = U if mask is None else U.where(mask[..., None], 0)
        if weights is not None:
            weights = (weights if mask is None else weights.where(mask, 0))[:, None]
        given, self.weights = call.initial_logits, weights
        initial = U.new_zeros((), dtype=torch.float32) if given is None else given.mT
        self.initial = initial.expand(self.shape)

    def rows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[:, None] if self.has_votes else x

    def dot(self, q: Tensor) -> Tensor:
        return exact_bmm(self.rows(q), self.U.mT).view(self.shape)

    def weighted_sum(self, w: Tensor) -> Tensor:
        return unrounded_bmm(self.rows(w), self.U).view(*self.shape[:2], -1)

    def times(self, x: Tensor, transposed: bool) -> Tensor:
        """x_j W_j, or x_j W_j^T."""
        if (W := self.call.weight) is None:
            return x
        W = (W.mT if transposed else W).expand(x.shape[1], -1, -1)
        return exact_bmm(x.transpose(0, 1), W).transpose(0, 1)

    def logits(self, r: int, q: Tensor) -> Tensor:
        return self.initial + self.dot(q) if r else self.initial

    def weighed(self, x: Tensor) -> Tensor:
        return x if self.weights is None else x * self.weights


def forward(call: AgreementCall, tape: list[Tensor]) -> Tensor:
    inputs, (B, _, J, D, K) = Inputs(call), call.sizes
    a, q = (call.inputs.new_zeros(B, J, width, dtype=torch.float32) for width in (D, K))
    for r in range(call.iterations):
        q = inputs.times(a, transposed=False) if r else q
        b = inputs.logits(r, q)
        c = softmax(b, inputs.present, call.softmax_over_outputs)
        p = inputs.weighted_sum(inputs.weighed(c))
        s = inputs.times(p, transposed=True)
        if tape:
            for part, x in zip(tape, (s, a, top_and_sum(b, inputs.present), p, q), strict=False):
                part[:, r] = x
        v = squash(s, constant=call.squash_constant)
        a = a + v
    return call.inputs.new_empty(B, J, D).copy_(v if call.squash_output else s)


def squash_backward(s: Tensor, d_v: Tensor, k: float) -> Tensor:
    squares = s.square().sum(-1, keepdim=True)
    length, inverse = squares.sqrt(), 1 / (k + squares)
    along_s = (s * d_v).sum(-1, keepdim=True) / length.where(length > 0, 1) * inverse
    return length * inverse * d_v + along_s * (k - squares) * inverse * s


def backward(
    call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
) -> list[Tensor]:
    """d_u_i sums c_ij d_p_j + d_b_ij q_j, and d_W_j sums d_s_j p_j^T + a_j d_q_j^T."""
    inputs, over_outputs, k = Inputs(call), call.softmax_over_outputs, call.squash_constant
    (s, a, _), (p, q) = tape[:3], tape[3:] or tape[:2]
    first, last = call.first_with_gradient, call.iterations - 1
    d_s = squash_backward(s[:, last], d_out.float(), k) if call.squash_output else d_out.float()
    terms, d_logits, d_weights, d_v = [], [], [], torch.zeros_like(d_s)
    for r in range(last, first - 1, -1):
        c = softmax(inputs.logits(r, q[:, r]), inputs.present, over_outputs)
        d_p = inputs.times(d_s, transposed=False)
        terms.append((inputs.weighed(c), d_p, d_s, p[:, r]))
        if r > first or with_logits or inputs.weights is not None:
            d_c = inputs.dot(d_p)
            d_logits.append(softmax_backward(c, inputs.weighed(d_c), over_outputs))
            d_weights += [] if inputs.weights is None else [(c * d_c).sum(1)]
        if r > first:
            d_q = inputs.weighted_sum(d_logits[-1])
            terms.append((d_logits[-1], q[:, r], a[:, r], d_q))
            d_v += inputs.times(d_q, transposed=True)  # Every later a holds an iteration's v.
            d_s = squash_backward(s[:, r - 1], d_v, k)
    dtype = call.inputs.dtype
    factors, vectors, left, right = (torch.stack(x, dim=2) for x in zip(*terms, strict=True))
    if inputs.has_votes:
        d_inputs = (factors.to(dtype).mT @ vectors.to(dtype)).transpose(1, 2)
    else:
        d_inputs = factors.flatten(1, 2).to(dtype).mT @ vectors.flatten(1, 2).to(dtype)
    return call.gradients(
        d_inputs,
        torch.stack(d_logits).sum(0).mT if with_logits else None,
        torch.stack(d_weights).sum(0) if d_weights else None,
        weight_gradient(call, left, right),
    )


def weight_gradient(call: AgreementCall, left: Tensor, right: Tensor) -> Tensor | None:
    """The sum of left right^T, from [B, J, terms, D] and [B, J, terms, K]."""
    if (W := call.weight) is None:
        return None
    equation = "bjtd,bjtk->jdk" if len(W) > 1 else "bjtd,bjtk->dk"
    return torch.einsum(equation, left.to(W.dtype), right.to(W.dtype)).reshape(W.shape)
