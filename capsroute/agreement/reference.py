"""Routing by agreement in plain PyTorch, for any device. Logits and couplings are [B, J, I].

    q_j = W_j^T a_j      b_ij = initial_ij + u_i . q_j      p_j = sum_i c_ij u_i      s_j = W_j p_j

a_j is the sum of the earlier v_j, or without `accumulate` the last. For a cosine those are unit
vectors, and each product is divided by its vote's length. Given votes stand for the u_i of each j,
and have no W.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from capsroute.agreement.call import Call
from capsroute.definition import inverse_length, masked_softmax, squash
from capsroute.runtime.tensors import at_least_float32, zero_absent


class Iteration(NamedTuple):
    a: Tensor | None  # None stands for the 0 of the first iteration.
    q: Tensor | None
    b: Tensor
    p: Tensor
    s: Tensor


def with_votes(call: Call) -> Call:
    """The same call, with its votes made. From one matrix, all outputs share them."""
    U, W = zero_absent(call.inputs, call.mask), call.weight
    if W is None:
        votes = U
    elif W.dim() == 4:
        votes = torch.einsum("ijdk,bik->bijd", W, U)
    elif W.shape[0] == 1:
        votes = linear(U, W.squeeze(0))
    else:
        votes = linear(U, W.flatten(0, 1)).reshape(*U.shape[:2], *W.shape[:2])
    if call.cosine and votes.dim() == 3:
        votes = votes[:, :, None].expand(-1, -1, call.sizes.J, -1)
    return call._replace(inputs=votes, weight=None)


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else mask & other


class Reference:
    def __init__(self, call: Call) -> None:
        (B, N, J, _, _), mask, weights = call.sizes, call.mask, call.input_weights
        self.call, self.shape, self.has_votes = call, (B, J, N), call.form == "votes"
        self.dim = 1 if call.softmax_over_outputs else 2
        self.dtype = at_least_float32(call.inputs.dtype)
        present = None if mask is None else mask[:, None]
        if call.output_mask is not None:
            present = _both(present, call.output_mask[..., None])
        if self.has_votes:  # Each (sample, j) is a problem of its own.
            self.U = zero_absent(call.inputs.transpose(1, 2), present).flatten(0, 1)
        else:
            self.U = zero_absent(call.inputs, mask)
        if (logits := call.initial_logits) is not None:
            present = _both(present, (logits != -torch.inf).transpose(-1, -2).expand(self.shape))
        self.present = present
        if weights is not None:
            weights = (weights if mask is None else weights.where(mask, 0))[:, None]
        self.weights = weights
        if call.cosine:
            self.inverse_lengths = inverse_length(self.U.to(self.dtype)).view(self.shape)

    def bmm(self, a: Tensor, b: Tensor, keeps_bits: bool = False) -> Tensor:
        return torch.bmm(a, b)

    def over_inputs(self, x: Tensor, U: Tensor, keeps_bits: bool = False) -> Tensor:
        if not self.has_votes:
            return self.bmm(x, U, keeps_bits)
        product = self.bmm(x.flatten(0, 1)[:, None], U, keeps_bits)
        return product.view(x.shape[0], x.shape[1], U.shape[2])

    def dot(self, q: Tensor) -> Tensor:
        """u_i . q_j. With a matrix for each pair it takes a_j, and one output at a time."""
        if (W := self.call.weight) is not None and W.dim() == 4:
            each = (torch.einsum("idk,bd->bik", W[:, j], q[:, j]) for j in range(W.shape[1]))
            return torch.stack([(x * self.U).sum(2) for x in each], dim=1)
        return self.over_inputs(q, self.U.transpose(1, 2))  # The older ONNX exporter lacks `mT`.

    def weighted_sum(self, w: Tensor) -> Tensor:
        """sum_i w_ij u_i"""
        return self.over_inputs(w.expand(self.shape), self.U, keeps_bits=True)

    def times(self, x: Tensor, transposed: bool = False) -> Tensor:
        """x_j W_j, or x_j W_j^T."""
        if (W := self.call.weight) is None or W.dim() == 4:
            return x
        W = (W.transpose(1, 2) if transposed else W).expand(x.shape[1], -1, -1)
        return self.bmm(x.transpose(0, 1), W).transpose(0, 1)

    def logits(self, q: Tensor | None) -> Tensor:
        """Without a q they are the same for all samples, unless each has initial ones."""
        call, initial = self.call, self.call.initial_logits
        if q is None:
            b = self.U.new_zeros(1, *self.shape[1:], dtype=self.dtype)
        else:
            b = self.dot(q) * self.inverse_lengths if call.cosine else self.dot(q)
            b, initial = b.detach() if call.detach else b, initial if call.accumulate else None
        return b if initial is None else b + initial.transpose(-1, -2)

    def of_present_outputs(self, x: Tensor) -> Tensor:
        return zero_absent(x, self.call.output_mask)

    def next_a(self, a: Tensor | None, s: Tensor) -> Tensor:
        call = self.call
        v = s * inverse_length(s) if call.cosine else squash(s, constant=call.squash_constant)
        return a + v if a is not None and call.accumulate else v

    def weighed(self, x: Tensor) -> Tensor:
        return x if self.weights is None else x * self.weights

    def couplings(self, b: Tensor) -> Tensor:
        return self.weighed(masked_softmax(b, self.present, self.dim))

    def forward(self, record: list[Iteration] | None = None) -> tuple[Tensor, Tensor]:
        """The result, and the last couplings. A matrix for each pair needs `with_votes` first."""
        call, a = self.call, None
        is_even = self.present is None and self.weights is None
        for iteration in range(call.iterations):
            q = None if a is None else self.times(a)
            c = self.couplings(b := self.logits(q))
            if a is None and is_even and self.has_votes:
                p = call.inputs.sum(1, dtype=self.dtype) * c[:, :, :1].sum(2, keepdim=True)
            else:
                p = self.weighted_sum(c)
            s = self.times(p, transposed=True)
            if call.bias is not None:
                s = s + self.of_present_outputs(call.bias)
            if record is not None:
                record.append(Iteration(a, q, b, p, s))
            if iteration + 1 < call.iterations:
                a = self.next_a(a, s)
        v = squash(s, constant=call.squash_constant) if call.squash_output else s
        return v.contiguous(), c
