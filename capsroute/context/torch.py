"""The plan of the "torch" back end: plain PyTorch with products in the call's dtype.

It fills the kernels' tape, so that it can stand in for them in either direction. Scores are
[B, T, J, N], in float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from capsroute.context.call import Call
from capsroute.context.loop import Loop, LoopPlan
from capsroute.context.reference import capsule_statistics, correlation, moments
from capsroute.context.tape import Factors, by_output
from capsroute.definition import masked_softmax, power_of_count
from capsroute.runtime.plan import Plan
from capsroute.runtime.tensors import bmm_fp32, max_and_sum, softmax_backward, zero_absent


class TorchPlan(LoopPlan):
    max_width = max_outputs = max_iterations = math.inf
    is_oracle = True

    def can_beat(self, default: Plan) -> bool:
        """Its 100 launches alone take longer than any kernel's call."""
        return False

    def loop(self, call: Call, tape: Sequence[Tensor]) -> Loop:
        return TorchLoop(call, tape)


class TorchLoop(Loop):
    b: Tensor

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        self.U, self.dim = (
            zero_absent(call.capsules, call.mask),
            2 if call.softmax_over_outputs else 3,
        )
        self.present = None if call.mask is None else call.mask[:, None, None]
        self.n: Any = self.sizes.N if self.present is None else self.present.sum(-1, keepdim=True)
        self.alpha, self.beta = (
            max(self.n, 1) ** -power
            if self.present is None
            else power_of_count(self.present, power, torch.float32)
            for power in (call.alpha_power, call.beta_power)
        )
        self.norms = zero_absent(self.statistics, call.mask)

    def by_token(self, x: Tensor) -> Tensor:
        return x.view(self.sizes.B, self.sizes.T, self.sizes.J, x.shape[-1])

    def scores(self, slot: Tensor) -> Tensor:
        return self.by_token(slot)[..., : self.sizes.N]

    def measure_capsules(self) -> None:
        self.norms = self.statistics.copy_(capsule_statistics(self.U, self.call.eps))

    def attend(self, r: int, raw_query: Tensor) -> None:
        (B, T, N, J, *_), tape, q = self.sizes, self.tape, self.by_sample(self.query[r])
        centered, _, query_norm = moments(raw_query.view_as(q), self.call.eps)
        q.copy_(centered * query_norm)
        probes = torch.cat([q, self.by_sample(self.z[r - 1])], dim=1) if r else q
        u_dot_q, *u_dot_z = bmm_fp32(probes, self.U.mT).view(B, 2 if r else 1, T, J, N).unbind(1)
        rho = (pearson := correlation(u_dot_q, self.by_token(q), self.norms)).tanh()
        self.b = torch.addcmul(self.b, rho, *u_dot_z) if r else torch.zeros_like(rho)
        if self.with_tape:
            kept = pearson, u_dot_z[0] if r else self.b, self.b
            for part, x in zip((tape.pearson, tape.agreement, tape.logits), kept, strict=True):
                self.scores(part[r]).copy_(x)
                part[r, ..., N:] = 0
            scalars = self.by_token(self.row_scalars[r])
            scalars[..., :1], scalars[..., 3:] = self.by_token(query_norm), self.n
            scalars[..., 1:3] = max_and_sum(self.b, self.present)
        w = self.alpha * masked_softmax(self.b, self.present, self.dim) + self.beta * rho
        torch.bmm(self.by_sample(w.to(q.dtype)), self.U, out=self.by_sample(self.pooled[r]))

    def update(self, r: int, m: Tensor) -> Tensor:
        call = self.call
        gate = bmm_fp32(by_output(self.pooled[r]), call.gate_weight.mT).transpose(0, 1)
        gate += call.gate_bias
        m = self.dropped(r, m.reshape(gate.shape) * gate)
        if self.with_tape:
            self.gate[r].copy_(gate)
        self.m[r + 1].view_as(m).copy_(m)
        self.gram_product(r)
        return m

    def dropped(self, r: int, x: Tensor) -> Tensor:
        keep = self.call.keep
        return x if keep is None else x * keep[r].reshape(x.shape) * self.call.keep_scale

    def update_backward(self, r: int, d: list[Factors], d_m: Tensor, dtype: torch.dtype) -> Tensor:
        d_m = d_m.float()
        if (d_query := d[r + 1].d_query) is not None:
            rows = d_query.view(1, -1, self.sizes.Du)
            d_m = d_m + bmm_fp32(rows, self.call.query_weight[None]).view_as(d_m)
        if r >= 0:
            d_m = self.dropped(r, d_m)
            self.by_token(d[r].d_gate).copy_(d_m * self.by_token(self.m[r]))
            d_m = d_m * self.by_token(self.gate[r])
        return d_m.to(dtype).contiguous()

    def attend_backward(self, r: int, d: list[Factors], d_next_b: Tensor | None) -> Tensor | None:
        tape, N, q, now = self.tape, self.sizes.N, self.query[r], d[r]
        # Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
        d_w = self.by_token(bmm_fp32(self.by_sample(now.d_pooled), self.U.mT))
        c = masked_softmax(self.scores(tape.logits[r]), self.present, self.dim)
        rho, d_rho, d_b = self.scores(tape.pearson[r]).tanh(), self.beta * d_w, None
        if r:
            d_b = self.alpha * softmax_backward(c, d_w, self.dim)
            d_b = d_b if d_next_b is None else d_b + d_next_b
            d_rho = torch.addcmul(d_rho, d_b, self.scores(tape.agreement[r]))
            self.scores(now.d_agreement).copy_(d_b * rho)
            d_z = self.by_sample(d[r - 1].d_z)
            torch.bmm(self.by_sample(now.d_agreement)[..., :N], self.U, out=d_z)
        self.scores(now.weights).copy_(self.alpha * c + self.beta * rho)
        self.scores(now.d_scores).copy_(d_rho * (1 - rho * rho) * self.norms[:, None, None, :, 1])
        # Through u . q, and q = (x - mean(x)) / |x - mean(x)|.
        d_q = bmm_fp32(self.by_sample(now.d_scores)[..., :N], self.U)
        d_q = (d_q - d_q.mean(-1, keepdim=True)).view_as(q)
        now.d_query.copy_((d_q - (d_q * q).sum(-1, True) * q) * self.row_scalars[r][..., :1])
        return d_b

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        (B, T, N, J, *_), tape = self.sizes, self.tape

        def terms(*parts: Tensor) -> Tensor:
            return torch.cat([self.by_sample(slot) for part in parts for slot in part], dim=1)

        coefficients = terms(factors.weights, factors.d_scores, factors.d_agreement)[..., :N]
        d_u = bmm_fp32(coefficients.mT, terms(factors.d_pooled, tape.query, tape.z))
        pull = (factors.d_scores[..., :N] * tape.pearson[..., :N]).view(-1, B, T * J, N).sum((0, 2))
        mean, norm = self.norms.split(1, dim=-1)
        d_u.addcmul_(pull[..., None] * norm, self.U - mean, value=-1)
        d_U.copy_(zero_absent(d_u, self.call.mask))
