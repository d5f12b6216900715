"""The launches of layers.py."""

import torch
from torch import Tensor

from capsroute.backends.base import ceil_div
from capsroute.backends.calls import AgreementCall, power_of_two
from capsroute.backends.plain.agreement import weight_gradient
from capsroute.backends.triton import layers
from capsroute.backends.triton.agreement_steps import Split
from capsroute.backends.triton.launch import UNFUSED, precision_of

SAMPLES = 16


class Shared(Split):
    may_skip_first_pass = False

    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        self.W = None if call.weight is None else call.weight.contiguous()
        if self.W is None:
            return
        B, _, J, D, K = call.sizes
        self.passed = [*self.tape[3:], self.tape[2]]
        self.d_probes: list[Tensor] = []
        self.grid, width = (ceil_div(B, SAMPLES), J), max(16, power_of_two(D))
        self.arguments = D * K * (len(self.W) > 1), B, J, D, K, call.iterations
        self.multiplying = dict(
            SAMPLES=SAMPLES, WIDTH=width, CHUNK=16 if width > 128 else 32,
            PRECISION=precision_of(self.W), num_warps=8 if width > 128 else 4, num_stages=2,
            **UNFUSED,
        )  # fmt: skip

    def combine(self, r: int, scalars: Tensor | None, out: Tensor | None) -> None:
        super().combine(r, scalars, out if self.W is None else None)
        if self.W is not None:
            layers.through_weights[self.grid](
                self.W, *self.tape[3:], *self.tape[:2], out, *self.arguments, r, self.k,
                self.call.squash_output, **self.multiplying,
            )  # fmt: skip

    def combine_backward(
        self, r: int, d_out: Tensor | None, later_d_v: Tensor | None, d_pooled: Tensor
    ) -> Tensor | None:
        if self.W is None:
            return super().combine_backward(r, d_out, later_d_v, d_pooled)
        d_q = d_v = None
        if d_out is None:
            d_q, d_v = self.shares.sum(2), d_pooled.new_empty(self.call.out_shape)
            self.d_probes.insert(0, d_q[:, None])
        else:
            self.d_sums = torch.empty_like(self.tape[0])
        layers.through_weights_backward[self.grid](
            self.W, self.tape[0], d_out, d_q, later_d_v, d_v, self.d_sums, d_pooled,
            *self.arguments, r, self.k, d_out is None or self.call.squash_output,
            **self.multiplying,
        )  # fmt: skip
        return d_v

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """d_U = the sum of c^T d_p + d_b^T q, and d_W = the sum of d_s p^T + a d_q^T."""
        first, (p, q, _) = self.first, self.passed
        factors = torch.cat([couplings.transpose(0, 1), d_logits[1:].transpose(0, 1)], dim=1)
        vectors = torch.cat([d_pooled[:, first:], q[:, first + 1 :]], dim=1).to(factors.dtype)
        d_U = factors.flatten(1, 2).mT @ vectors.flatten(1, 2)
        if self.W is None:
            return d_U, None
        left = torch.cat([self.d_sums[:, first:], self.tape[1][:, first + 1 :]], dim=1)
        right = torch.cat([p[:, first:], *self.d_probes], dim=1)
        return d_U, weight_gradient(self.call, left.transpose(1, 2), right.transpose(1, 2))


class Paired(Split):
    WARPS_EACH = 16  # at up to 128 registers
    may_skip_first_pass = False

    def set_tiles(self) -> tuple[int, int]:
        call, (B, count, J, D, K) = self.call, self.call.sizes
        assert call.weight is not None
        self.W, outputs = call.weight.contiguous(), power_of_two(J)
        width = max(power_of_two(D), 16 // outputs)
        warps = max(4, outputs * width // 32)
        self.arguments = *self.strides[:2], B, count, J, D, K, call.iterations
        self.options = dict(
            SAMPLES=SAMPLES, OUTPUTS=outputs, WIDTH=width, TERMS=max(16, power_of_two(K)),
            PRECISION=precision_of(self.W), num_warps=warps, num_stages=1, **UNFUSED,
        )  # fmt: skip
        return self.count_spans(max(1, count), ceil_div(B, SAMPLES) * warps), D

    def launch_pass(self, r: int, scalars: Tensor | None, *gradients: Tensor | None) -> None:
        layers.pass_over_pairs[ceil_div(len(self.shares), SAMPLES), self.spans](
            *self.inputs, self.W, *self.tape, *(gradients or [None] * 4), self.shares, scalars,
            self.sizes[0], *self.arguments, r, OVER_OUTPUTS=self.call.softmax_over_outputs,
            **self.options,
        )  # fmt: skip

    def by_pair(self, x: Tensor) -> Tensor:
        B, J, count = x.shape
        return x.view(count, B, J).transpose(0, 1)

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        U, _, _, mask = self.inputs
        d_U, d_W = self.W.new_empty(self.call.inputs.shape), torch.empty_like(self.W)
        if len(self.W):
            layers.pair_gradients[(len(self.W),)](
                U, mask, self.W, self.tape[1], d_pooled, couplings, d_logits, d_U, d_W,
                *self.arguments, self.first, **self.options,
            )  # fmt: skip
        return d_U, d_W
