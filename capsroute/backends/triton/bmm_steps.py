"""The launches of rows.py, between the library's products with the capsules."""

from typing import Any

import torch
from torch import Tensor

from capsroute.backends import gpu_tape
from capsroute.backends.base import ceil_div, round_up
from capsroute.backends.calls import Call
from capsroute.backends.plain.context import LibraryProducts
from capsroute.backends.triton import rows
from capsroute.backends.triton.launch import UNFUSED
from capsroute.backends.triton.steps import TritonSteps

ROWS, CAPSULES = 4, 128  # a warp for each row


class Bmm(TritonSteps, LibraryProducts):
    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        (B, T, N, J, _, _), kept = self.sizes, self.tape
        self.pearson, self.agreement = self.slots(kept.pearson), self.slots(kept.agreement)
        # Without a tape, only the logits that a later iteration adds to are kept.
        self.logits = self.slots(kept.logits) if tape else self.slots(kept.logits, 1, but_last=1)
        tile_rows = max(ROWS, self.group)
        self.grid = (B * ceil_div(T * (self.group or J), tile_rows),)
        self.arguments = T, N, J, call.alpha_power, call.beta_power
        self.options = dict(ROWS=tile_rows, CAPSULES=CAPSULES, GROUP=self.group, **UNFUSED)

    def scratch(self) -> Any:
        (B, T, N, J, _, _), tape = self.sizes, super().scratch()
        slots = min(max(self.call.iterations - 2, 0), 2)
        logits = tape.logits.new_empty(slots, B * T, J, round_up(N, gpu_tape.SCORE_PADDING))
        return tape._replace(logits=logits)

    def standardize(self, r: int, raw_query: Tensor) -> Tensor:
        B, T, _, J, _, Du = self.sizes
        probes = raw_query.new_empty(B, 2 * T * J, Du) if r else self.by_picture(self.query[r])
        self.query_sums = self.statistics.new_empty(B * T * J)
        rows.standardize[(ceil_div(B * T * J, ROWS),)](
            raw_query, self.z[r - 1], self.query[r], self.row_scalars[r], self.query_sums, probes,
            B * T * J, T * J, Du, self.call.eps, ROWS, self.width, **UNFUSED,
        )  # fmt: skip
        return probes

    def couple(self, r: int, dots: Tensor) -> Tensor:
        B, T, N, J, _, _ = self.sizes
        weights = self.U.new_empty(B, T * J, round_up(N, gpu_tape.SCORE_PADDING))
        rows.couple[self.grid](
            dots, self.logits[r - 1] if r > 1 else None, *self.pictures[1:], self.query_sums,
            self.pearson[r], self.agreement[r], self.logits[r], self.row_scalars[r], weights,
            *self.arguments, HAS_Z=r > 0, **self.options,
        )  # fmt: skip
        return weights[..., :N]

    def couple_backward(self, r: int, d_w: Tensor, d_next_logits: Tensor | None) -> Tensor | None:
        d_logits = torch.empty_like(self.logits[r]) if r > 1 else None
        rows.couple_backward[self.grid](
            d_w, d_next_logits, *self.pictures[1:], self.pearson[r], self.agreement[r],
            self.logits[r], self.row_scalars[r], d_logits,
            self.weights[r], self.d_scores[r], self.d_agreement[r], *self.arguments, **self.options,
        )  # fmt: skip
        return d_logits

    def standardize_backward(self, r: int, d_q: Tensor) -> None:
        B, T, _, J, _, Du = self.sizes
        rows.standardize_backward[(ceil_div(B * T * J, ROWS),)](
            d_q, self.query[r], self.row_scalars[r], self.d_query[r], B * T * J, Du,
            ROWS, self.width, **UNFUSED,
        )  # fmt: skip
