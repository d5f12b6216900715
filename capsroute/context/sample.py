"""Random calls, on which the tuner checks and times the plans."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsroute.context.call import Call
from capsroute.context.reference import capsule_statistics
from capsroute.runtime.oracle import FEWEST, Sample


class ContextSample(Sample[Call]):
    def far_from_constant(self, *shape: int) -> Tensor:
        """Narrow vectors are often nearly constant by chance, which magnifies their roundings."""
        x = self.normal(*shape)
        if 1 < shape[-1] < FEWEST:
            mean = x.float().mean(-1, keepdim=True)
            x.copy_(mean + 2 * normalize(x - mean, dim=-1))
        return x

    def imitate(self, like: Call) -> Call:
        B, T, N, J, Dm, Du, _ = like.sizes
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
            vote_weight=self.normal(J, Du, Du, std=1.5 * gain / like.iterations),
            mask=mask,
            statistics=None if like.statistics is None else capsule_statistics(U, 1e-6),
            keep=self.mostly_true(like.keep, like.iterations, B, T, J, Dm),
            iterations=like.iterations,
            softmax_over_outputs=like.softmax_over_outputs,
            alpha_power=math.log(N / J, N) if like.softmax_over_outputs else 0.0,
            beta_power=beta_power,
            gamma=1.0,
            keep_scale=1.1,
            eps=1e-6,
        )

    @property
    def capsules(self) -> Tensor:
        return self.call.capsules

    def sort(self, results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        each, parameters = results[:3], results[3:]
        if parameters and min(self.call.query_weight.shape) < FEWEST:
            parameters = [torch.cat([x.flatten() for x in parameters])]  # At width 2, W_m's is 0.
        return each, parameters
