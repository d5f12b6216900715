"""The plans of the "torch" back end: the reference with products in the call's dtype.

Backward is written out, so that it can follow a kernel's forward, and the other way round.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.reference import Iteration, Reference
from capsroute.definition import masked_softmax
from capsroute.runtime.tensors import bmm_fp32, max_and_sum, softmax_backward


class Tape(NamedTuple):
    """Of all GPU plans: [B, iterations, J, ...] in float32. Only shared weights have p and q."""

    s: Tensor
    a: Tensor
    normalizers: Tensor  # the maximum and the sum of a softmax over inputs
    p: Tensor
    q: Tensor

    @staticmethod
    def of(parts: Sequence[Tensor]) -> "Tape":
        s, a, normalizers, *own = map(Tensor.contiguous, parts)
        return Tape(s, a, normalizers, *(own or (s, a)))


class GpuPlan(AgreementPlan):
    def layout(self, request: Request) -> str:
        return "sums"

    def new_tape(self, call: Call) -> list[Tensor]:
        (B, _, J, D, K), has_own = call.sizes, call.form == "shared" and call.weight is not None
        shapes = [(B, call.iterations, J, size) for size in (D, D, 2, *(K, K) * has_own)]
        return [call.inputs.new_empty(shape, dtype=torch.float32) for shape in shapes]


class InCallsDtype(Reference):
    def bmm(self, a: Tensor, b: Tensor, keeps_bits: bool = False) -> Tensor:
        """Rounding nearly equal couplings would turn their small differences into steps.

        So they go in as their rounding and the rest, in one pass over b.
        """
        if not keeps_bits or b.dtype == torch.float32 or not a.numel():
            return bmm_fp32(a, b)
        # Unscaled, the rest of a small coupling would underflow in float16.
        scale = a.abs().amax(-1, True).clamp(min=1e-30) if b.dtype == torch.float16 else None
        a = a if scale is None else a / scale
        rounded = a.to(b.dtype)
        both = bmm_fp32(torch.cat([rounded, (a - rounded).to(b.dtype)], dim=1), b)
        product = torch.add(*both.chunk(2, dim=1))
        return product if scale is None else product * scale


class TorchVotes(GpuPlan):
    max_width = max_outputs = max_iterations = math.inf
    is_oracle = is_tried_first = True

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        routing, record = InCallsDtype(call), list[Iteration]()
        out, _ = routing.forward(record if tape else None)
        for r, (a, q, b, p, s) in enumerate(record):
            for part, x in zip(tape, (s, a, max_and_sum(b, routing.present), p, q), strict=False):
                part[:, r] = 0 if x is None else x
        return call.inputs.new_empty(call.out_shape).copy_(out)

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        """d_u_i sums c_ij d_p_j + d_b_ij q_j, and d_W_j sums d_s_j p_j^T + a_j d_q_j^T."""
        routing, (s, a, _, p, q), k = InCallsDtype(call), Tape.of(tape), call.squash_constant
        first, last, d_s = call.first_with_gradient, call.iterations - 1, d_out.float()
        d_s = squash_backward(s[:, last], d_s, k) if call.squash_output else d_s
        terms, d_logits, d_weights, d_v = [], [], [], torch.zeros_like(d_s)
        d_sums, along_votes = [], []
        for r in range(last, first - 1, -1):
            b = routing.logits(q[:, r] if r else None)
            c = masked_softmax(b, routing.present, routing.dim).expand(routing.shape)
            terms.append((routing.weighed(c), d_p := routing.times(d_s), d_s, p[:, r]))
            d_sums.append(d_s)
            if r > first or with_logits or routing.weights is not None:
                d_c = routing.dot(d_p)
                d_b = softmax_backward(c, routing.weighed(d_c), routing.dim)
                d_logits.append(d_b if call.accumulate or r == 0 else torch.zeros_like(d_b))
                d_weights += [] if routing.weights is None else [(c * d_c).sum(1)]
            if r > first:
                if call.cosine:  # It does not change along the vote.
                    d_b = d_b * routing.inverse_lengths
                    along_votes.append(d_b * routing.dot(q[:, r]))
                terms.append((d_b, q[:, r], a[:, r], d_q := routing.weighted_sum(d_b)))
                d_a = routing.times(d_q, transposed=True)
                d_v = d_v + d_a if call.accumulate else d_a  # Every later a holds an iteration's v.
                d_s = squash_backward(s[:, r - 1], d_v, 0 if call.cosine else k)
        dtype = call.inputs.dtype
        factors, vectors, left, right = (torch.stack(x, dim=2) for x in zip(*terms, strict=True))
        if along_votes:
            scale = routing.inverse_lengths[..., None]
            along = torch.stack(along_votes).sum(0)[..., None] * scale
            units = routing.U.view(*routing.shape, call.sizes.D) * scale
            d_inputs = (factors.mT @ vectors - along * units).to(dtype).transpose(1, 2)
        elif routing.has_votes:
            d_inputs = (factors.to(dtype).mT @ vectors.to(dtype)).transpose(1, 2)
        else:
            d_inputs = factors.flatten(1, 2).to(dtype).mT @ vectors.flatten(1, 2).to(dtype)
        d_bias = None
        if call.bias is not None:
            d_bias = routing.of_present_outputs(torch.stack(d_sums).sum(0)).sum(0)
        return call.gradients(
            d_inputs,
            torch.stack(d_logits).sum(0).mT if with_logits else None,
            torch.stack(d_weights).sum(0) if d_weights else None,
            None if call.weight is None else weight_gradient(call.weight, left, right),
            d_bias,
        )


class TorchShared(TorchVotes):
    form, can_be_default = "shared", True


def squash_backward(s: Tensor, d_v: Tensor, k: float) -> Tensor:
    """With k = 0, squash gives the unit vector."""
    squares = s.square().sum(-1, keepdim=True)
    length, inverse = squares.sqrt(), 1 / (k + squares if k else squares.where(squares > 0, 1))
    along_s = (s * d_v).sum(-1, keepdim=True) / length.where(length > 0, 1) * inverse
    return length * inverse * d_v + along_s * (k - squares) * inverse * s


def weight_gradient(W: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The sum of left right^T, from [B, J, terms, D] and [B, J, terms, K]."""
    equation = "bjtd,bjtk->jdk" if len(W) > 1 else "bjtd,bjtk->dk"
    return torch.einsum(equation, left.to(W.dtype), right.to(W.dtype)).reshape(W.shape)
