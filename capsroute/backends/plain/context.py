"""Context-guided routing in plain PyTorch. Scores are [B, T, J, N], in float32."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.gpu_tape import Factors, by_output
from capsroute.backends.plain.pieces import exact_bmm, softmax, softmax_backward, top_and_sum
from capsroute.backends.steps import Steps
from capsroute.definition import centre, inverse_norm


class LibraryProducts(Steps):
    """`attend` as batched products, with a step over each row of scores between them."""

    @cached_property
    def U(self) -> Tensor:
        U, mask = self.call.capsules, self.call.mask
        return U if mask is None else U.masked_fill(~mask[..., None], 0)

    def by_picture(self, x: Tensor) -> Tensor:
        """As [B, T J, width]."""
        B, T, _, J, _, _ = self.sizes
        return x.view(B, T * J, x.shape[-1])

    def attend(self, r: int, raw_query: Tensor) -> None:
        dots = exact_bmm(self.standardize(r, raw_query), self.U.mT)
        torch.bmm(self.couple(r, dots), self.U, out=self.by_picture(self.pooled[r]))

    def attend_backward(self, r: int, d_next_logits: Tensor | None) -> Tensor | None:
        N = self.sizes[2]
        d_w = exact_bmm(self.by_picture(self.d_pooled[r]), self.U.mT)
        d_logits = self.couple_backward(r, d_w, d_next_logits)
        if r:
            d_agreement = self.by_picture(self.d_agreement[r])[..., :N]
            torch.bmm(d_agreement, self.U, out=self.by_picture(self.d_z[r - 1]))
        self.standardize_backward(r, exact_bmm(self.by_picture(self.d_scores[r])[..., :N], self.U))
        return d_logits

    @abstractmethod
    def standardize(self, r: int, raw_query: Tensor) -> Tensor:
        """Fills query[r]. Returns each picture's q, followed by its z if there is one."""

    @abstractmethod
    def couple(self, r: int, dots: Tensor) -> Tensor:
        """w = alpha c + beta rho as [B, T J, N], from the dot products of U with q and z."""

    @abstractmethod
    def couple_backward(self, r: int, d_w: Tensor, d_next_logits: Tensor | None) -> Tensor | None:
        """Fills weights[r], d_scores[r] and d_agreement[r]. Returns d_b."""

    @abstractmethod
    def standardize_backward(self, r: int, d_q: Tensor) -> None:
        """Fills d_query[r]."""


class Composition(LibraryProducts):
    b: Tensor

    def by_token(self, x: Tensor) -> Tensor:
        """As [B, T, J, width]."""
        B, T, _, J, _, _ = self.sizes
        return x.view(B, T, J, x.shape[-1])

    def scores(self, slot: Tensor) -> Tensor:
        return self.by_token(slot)[..., : self.sizes[2]]

    @cached_property
    def present(self) -> Tensor | None:
        return None if self.call.mask is None else self.call.mask[:, None, None]

    @cached_property
    def norms(self) -> tuple[Tensor, ...]:
        """The capsules' means and inverse norms, [B, 1, 1, N]; 0 for the absent."""
        mask, statistics = self.call.mask, self.statistics
        statistics = statistics if mask is None else statistics.where(mask[..., None], 0)
        return statistics[:, None, None].unbind(-1)

    @cached_property
    def scales(self) -> tuple[Any, Any, Any]:
        """n, alpha and beta."""
        call, N = self.call, self.sizes[2]
        n: Any = N if self.present is None else self.present.sum(-1, True, dtype=torch.float32)
        at_least_one = max(N, 1) if self.present is None else n.clamp(min=1)
        return n, at_least_one**-call.alpha_power, at_least_one**-call.beta_power

    def measure_capsules(self) -> None:
        variance, mean = torch.var_mean(self.U.float(), -1, correction=0)
        squares, eps = variance * self.sizes[5], self.call.eps
        norms = (squares + eps).rsqrt().masked_fill(squares <= eps, 0)
        torch.stack([mean, norms], dim=-1, out=self.statistics)

    def standardize(self, r: int, raw_query: Tensor) -> Tensor:
        centred = centre(raw_query.view_as(self.query[r]).float())
        norm = inverse_norm(centred, self.call.eps)
        self.query[r].copy_(centred * norm)
        if self.with_tape:
            self.row_scalars[r][..., :1] = norm
        q = self.by_picture(self.query[r])
        return torch.cat([q, self.by_picture(self.z[r - 1])], dim=1) if r else q

    def couple(self, r: int, dots: Tensor) -> Tensor:
        (B, T, N, J, _, _), (n, alpha, beta) = self.sizes, self.scales
        u_dot_q, *u_dot_z = dots.view(B, 2 if r else 1, T, J, N).unbind(1)
        mean, norm = self.norms
        # q sums to 0 but for rounding, which capsules of a large mean would magnify.
        query_sum = self.by_token(self.query[r]).sum(-1, True, dtype=torch.float32)
        pearson = torch.addcmul(u_dot_q, mean, query_sum, value=-1) * norm
        rho = pearson.tanh()
        self.b = torch.addcmul(self.b, rho, *u_dot_z) if r else torch.zeros_like(rho)
        if self.with_tape:
            tape, scalars = self.tape, self.by_token(self.row_scalars[r])
            kept = pearson, u_dot_z[0] if r else self.b, self.b
            for part, x in zip((tape.pearson, tape.agreement, tape.logits), kept, strict=True):
                self.scores(part[r]).copy_(x)
                part[r, ..., N:] = 0
            scalars[..., 1:3], scalars[..., 3:] = top_and_sum(self.b, self.present), n
        c = softmax(self.b, self.present, self.call.softmax_over_outputs)
        return self.by_picture((alpha * c + beta * rho).to(self.U.dtype))

    def update(self, r: int, m: Tensor) -> Tensor:
        call = self.call
        gate = exact_bmm(by_output(self.pooled[r]), call.gate_weight.mT).transpose(0, 1)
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

    def update_backward(self, r: int, d_m: Tensor, dtype: torch.dtype) -> Tensor:
        d_m = d_m.float()
        if (d_query := self.d_query[r + 1]) is not None:
            rows = d_query.view(1, -1, self.sizes[5])
            d_m = d_m + exact_bmm(rows, self.call.query_weight[None]).view_as(d_m)
        if r >= 0:
            d_m = self.dropped(r, d_m)
            self.by_token(self.d_gate[r]).copy_(d_m * self.by_token(self.m[r]))
            d_m = d_m * self.by_token(self.gate[r])
        return d_m.to(dtype).contiguous()

    def couple_backward(self, r: int, d_w: Tensor, d_next_logits: Tensor | None) -> Tensor | None:
        tape, over_outputs, (_, alpha, beta) = (
            self.tape,
            self.call.softmax_over_outputs,
            self.scales,
        )
        c = softmax(self.scores(tape.logits[r]), self.present, over_outputs)
        rho, d_w = self.scores(tape.pearson[r]).tanh(), self.by_token(d_w)
        d_rho, d_b = beta * d_w, None
        if r:
            d_b = alpha * softmax_backward(c, d_w, over_outputs)
            d_b = d_b if d_next_logits is None else d_b + d_next_logits
            d_rho = torch.addcmul(d_rho, d_b, self.scores(tape.agreement[r]))
            self.scores(self.d_agreement[r]).copy_(d_b * rho)
        self.scores(self.weights[r]).copy_(alpha * c + beta * rho)
        self.scores(self.d_scores[r]).copy_(d_rho * (1 - rho * rho) * self.norms[1])
        return d_b

    def standardize_backward(self, r: int, d_q: Tensor) -> None:
        q = self.query[r]
        d_q = (d_q - d_q.mean(-1, keepdim=True)).view_as(q)
        along_q = (d_q * q).sum(-1, keepdim=True)
        self.d_query[r].copy_((d_q - along_q * q) * self.row_scalars[r][..., :1])

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        (B, T, N, J, _, _), tape = self.sizes, self.tape

        def terms(*parts: Tensor) -> Tensor:
            slots = [self.by_picture(slot) for part in parts for slot in part]
            return torch.cat(slots, dim=1)

        coefficients = terms(factors.weights, factors.d_scores, factors.d_agreement)[..., :N]
        d_u = exact_bmm(coefficients.mT, terms(factors.d_pooled, tape.query, tape.z))
        pull = (factors.d_scores[..., :N] * tape.pearson[..., :N]).view(-1, B, T * J, N).sum((0, 2))
        mean, norm = (x.view(B, N, 1) for x in self.norms)
        d_u.addcmul_(pull[..., None] * norm, self.U - mean, value=-1)
        d_U.copy_(d_u if self.call.mask is None else d_u.where(self.call.mask[..., None], 0))
