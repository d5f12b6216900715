"""Random calls, on which the tuner checks and times the plans.

They are scaled so that every step shows in the result while 16 bits still hold it well. Their
widths are the call's own, since the kernels are compiled for those. Only a few capsules become
more: among few, a true gradient can be 0, and rounding all that is left.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsroute.backends.base import Plan
from capsroute.backends.calls import AgreementCall, Call, Key
from capsroute.reference import capsule_statistics

FEWEST = 16  # Of fewer numbers than these, a sum may well cancel.


class Sample:
    """A call with the shapes of another, and a gradient for its result."""

    def __init__(self, key: Key, like: Call | AgreementCall) -> None:
        self.key, self.device, self.dtype = key, key.request.device, key.request.dtype
        self.generator = torch.Generator(self.device).manual_seed(0)  # not the user's
        self.call: Any = self.context_call(like) if isinstance(like, Call) else self.votes(like)
        # Each vote gets about 1 / I of this gradient, which must not underflow in float16.
        std = 1 if isinstance(like, Call) else min(max(like.inputs.shape[1] / FEWEST, 1), 1_000)
        self.d_out = self.normal(*self.call.out_shape, std=std)

    def normal(self, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device=self.device)
        return x.normal_(mean, std, generator=self.generator)

    def directions(self, *shape: int) -> Tensor:
        return normalize(self.normal(*shape).float(), dim=-1).to(self.dtype)

    def mostly_true(self, like: Tensor | None, *shape: int) -> Tensor | None:
        """The last of each row is true."""
        if like is None:
            return None
        mask = self.normal(*shape) < 1.5
        mask[..., -1] = True
        return mask

    def far_from_constant(self, *shape: int) -> Tensor:
        """Narrow vectors are often nearly constant by chance, which magnifies their roundings."""
        x = self.normal(*shape)
        if 1 < shape[-1] < FEWEST:
            mean = x.float().mean(-1, keepdim=True)
            x.copy_(mean + 2 * normalize(x - mean, dim=-1))
        return x

    def context_call(self, like: Call) -> Call:
        B, T, N, J, Dm, Du = like.sizes
        N = max(N, FEWEST)
        U, mask = self.far_from_constant(B, N, Du), self.mostly_true(like.mask, B, N)
        if mask is not None:
            U.masked_fill_(~mask[..., None], torch.nan)
        # With this beta, c and rho weigh the same in s, whose features are then near 1 / sqrt(N).
        beta_power = math.log(N * N / Du * (1 + N / Du), N) / 2
        gain, query_std = (N / max(Du, FEWEST)) ** 0.5 / 4, 1 if Du >= FEWEST else 0.1
        return Call(
            context=self.normal(B, T, Dm),
            capsules=U,
            query_weight=self.directions(Du, Dm) * query_std,
            query_bias=self.far_from_constant(Du) / (2 if Du >= FEWEST else 1),
            gate_weight=self.normal(J, Dm, Du, std=gain / like.iterations**0.5),
            gate_bias=self.normal(Dm, mean=1, std=0.1),
            gram_weight=self.normal(J, Du, Du, std=1.5 * gain / like.iterations),
            mask=mask,
            statistics=None if like.statistics is None else capsule_statistics(U, 1e-6),
            keep=self.mostly_true(like.keep, like.iterations, B, T, J, Dm),
            iterations=like.iterations,
            softmax_over_outputs=like.softmax_over_outputs,
            alpha_power=math.log(N / J, N) if like.softmax_over_outputs else 0.0,
            beta_power=beta_power,
            keep_scale=1.1,
            eps=1e-6,
        )

    def votes(self, like: AgreementCall) -> AgreementCall:
        B, count, J, D, K = like.sizes
        count, W, each = max(count, FEWEST), like.weight, [J] * (like.inputs.dim() == 4)
        # Agreement feeds on itself, so stronger votes would magnify roundings in each iteration.
        rank, strength = min(D, K), 2 / max(like.iterations, 3)
        if like.softmax_over_outputs:
            inputs = self.normal(
                B, count, *each, K, std=strength * min(0.5, (rank / count) ** 0.25)
            )
        else:  # s is a mean, which without a common part is too short for agreement to matter.
            inputs = self.normal(B, count, *each, K, std=strength / (1 + (rank / count) ** 0.5))
            inputs += self.directions(B, 1, *each, K) * (K / rank) ** 0.5
        if (mask := self.mostly_true(like.mask, B, count)) is not None:
            inputs[~mask] = torch.nan
        if W is not None and W.dim() == 3:
            W = self.directions(len(W), D, K) * (rank / D) ** 0.5
        elif W is not None:  # Unrelated matrices would scatter that common part.
            W = (self.directions(J, D, K) + self.directions(count, J, D, K) / 2) * (rank / D) ** 0.5
        logits, scales = like.initial_logits, like.input_weights
        return like._replace(
            inputs=inputs,
            initial_logits=logits
            if logits is None
            else self.normal(*logits.shape[:-2], count, J).float(),
            input_weights=scales
            if scales is None
            else self.normal(B, count, mean=1, std=0.2).float(),
            weight=W,
            mask=mask,
            output_mask=self.mostly_true(like.output_mask, B, J),
            squash_constant=1.0,
        )

    def forward(self, plan: Plan) -> tuple[Tensor, list[Tensor]]:
        tape = plan.new_tape(self.call) if self.key.with_backward else []
        return plan.forward(self.call, tape), tape

    def backward(self, plan: Plan, tape: list[Tensor]) -> list[Tensor]:
        return plan.backward(self.call, tape, self.d_out, self.key.with_second)
