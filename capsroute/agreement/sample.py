"""Random calls, on which the tuner checks and times the plans."""

import torch
from torch import Tensor

from capsroute.agreement.call import Call
from capsroute.runtime.oracle import FEWEST, Sample


class AgreementSample(Sample[Call]):
    def imitate(self, like: Call) -> Call:
        B, N, J, D, K = like.sizes
        N, W, each = max(N, FEWEST), like.weight, [J] * (like.inputs.dim() == 4)
        # Agreement feeds on itself, so stronger votes would magnify roundings in each iteration.
        rank, strength = min(D, K), 2 / max(like.iterations, 3)
        if like.softmax_over_outputs:
            inputs = self.normal(B, N, *each, K, std=strength * min(0.5, (rank / N) ** 0.25))
        else:  # s is a mean, which without a common part is too short for agreement to matter.
            inputs = self.normal(B, N, *each, K, std=strength / (1 + (rank / N) ** 0.5))
            inputs += self.directions(B, 1, *each, K) * (K / rank) ** 0.5
        if (mask := self.mostly_true(like.mask, B, N)) is not None:
            inputs[~mask] = torch.nan
        if W is not None and W.dim() == 3:
            W = self.directions(len(W), D, K) * (rank / D) ** 0.5
        elif W is not None:  # Unrelated matrices would scatter that common part.
            W = (self.directions(J, D, K) + self.directions(N, J, D, K) / 2) * (rank / D) ** 0.5
        logits, scales = like.initial_logits, like.input_weights
        logits = None if logits is None else self.normal(*logits.shape[:-2], N, J).float()
        scales = None if scales is None else self.normal(B, N, mean=1, std=0.2).float()
        # Each vote gets about 1 / I of the result's gradient, which must not underflow in float16.
        self.gradient_std = min(N / FEWEST, 1_000)
        return like._replace(
            inputs=inputs, initial_logits=logits, input_weights=scales, weight=W, mask=mask,
            bias=None if like.bias is None else self.normal(J, D, std=0.3 * D**-0.5).float(),
            output_mask=self.mostly_true(like.output_mask, B, J), squash_constant=1.0,
        )  # fmt: skip

    @property
    def capsules(self) -> Tensor:
        return self.call.inputs

    def sort(self, results: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        each, parameters = results[:4], results[4:]
        if len(each) > 2 and each[2].dim() == 2:  # logits that the samples share
            parameters.append(each.pop(2))
        return each, parameters
