"""The launches of two_pass.py."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from capsroute.backends import gpu_tape
from capsroute.backends.base import ceil_div
from capsroute.backends.calls import Call
from capsroute.backends.triton import tiles
from capsroute.backends.triton.launch import FUSED
from capsroute.backends.triton.steps import TritonSteps
from capsroute.backends.triton.two_pass import route, route_backward

ROWS = 16
PROGRAMS_FOR_OCCUPANCY = 256  # About two for each multiprocessor of the largest cards.
SHARED_OUT_FROM = 1_024  # Over fewer capsules, the added launches cost more than spans save.


class TwoPass(TritonSteps):
    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        (B, T, N, J, _, Du), kept = self.sizes, self.tape
        self.scores = [self.slots(part) for part in (kept.pearson, kept.agreement, kept.logits)]
        self.arguments = *self.strides, T, N, J, Du, call.alpha_power, call.beta_power
        # The best compromise over the benchmark's shapes on an H100, within 99 KB of shared memory.
        self.options = dict(
            ROWS=ROWS, SCORED=128 if self.is_half else 64, CHUNK=self.chunk, SUMMED=32,
            COLUMNS=min(self.width, 128), GROUP=self.group, UNIT=self.unit,
            PRECISION=self.precision, num_warps=4, num_stages=3 if self.is_half else 2, **FUSED,
        )  # fmt: skip

        row_tiles, self.spans = B * ceil_div(T * (self.group or J), ROWS), 1
        wanted = min(PROGRAMS_FOR_OCCUPANCY // row_tiles, tiles.MOST_SPANS.value)
        if wanted > 1 and N >= SHARED_OUT_FROM:
            steps = ceil_div(N, tiles.SPAN_STEP.value)
            self.spans = ceil_div(steps, ceil_div(steps, wanted))
        self.grid = row_tiles, self.spans
        self.halves = [(1, 0), (0, 1)] if self.spans > 1 else [(1, 1)]
        self.shared_rows = B * T * J if self.spans > 1 else 0
        self.span_scalars = self.statistics.new_empty(self.shared_rows, 3, self.spans)
        self.shares = self.new_shares()

    def scratch(self) -> Any:
        return gpu_tape.new_tape(self.call, slots=min(self.call.iterations, 2))

    def new_shares(self) -> Tensor:
        return self.statistics.new_empty(self.shared_rows, self.spans, self.sizes[5])

    def add_up(self, whole: Tensor | None, shares: Tensor) -> None:
        if self.spans > 1 and whole is not None:
            gpu_tape.rows_of(whole).copy_(shares.sum(1))

    def attend(self, r: int, raw_query: Tensor) -> None:
        pearson, agreement, logits = self.scores
        for halves in self.halves:
            route[self.grid](
                *self.pictures, raw_query, self.z[r - 1], logits[r - 1],
                self.query[r], pearson[r], agreement[r], logits[r], self.row_scalars[r],
                self.pooled[r], self.span_scalars, self.shares,
                *self.arguments, self.call.eps, *halves, WIDTH=self.width, **self.options,
            )  # fmt: skip
        self.add_up(self.pooled[r], self.shares)

    @cached_property
    def d_z_shares(self) -> Tensor:
        return self.new_shares()

    def attend_backward(self, r: int, d_next_logits: Tensor | None) -> Tensor | None:
        scores = [part[r] for part in self.scores]
        d_weights = torch.empty_like(scores[0])
        d_logits = torch.empty_like(d_weights) if r else None
        for halves in self.halves:
            route_backward[self.grid](
                *self.pictures, self.query[r], *scores, self.row_scalars[r], self.d_pooled[r],
                d_next_logits, d_weights, d_logits,
                self.weights[r], self.d_scores[r], self.d_agreement[r],
                self.d_query[r], self.d_z[r - 1], self.span_scalars, self.shares, self.d_z_shares,
                *self.arguments, *halves, **self.options,
            )  # fmt: skip
        self.add_up(self.d_query[r], self.shares)
        self.add_up(self.d_z[r - 1], self.d_z_shares)
        return d_logits
