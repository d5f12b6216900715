"""The launches of one_pass.py, and its tiles."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from capsroute.backends.base import ceil_div
from capsroute.backends.calls import Call
from capsroute.backends.gpu_tape import Factors
from capsroute.backends.light_tape import LightTape, new_light_tape
from capsroute.backends.triton import one_pass
from capsroute.backends.triton.launch import UNFUSED, card_of
from capsroute.backends.triton.steps import TritonSteps

SHARED_OUT_FROM = 256  # capsules
MANY_ROWS = 64  # of one picture. From there on, tiles are taller and the library takes the weights.
COMBINED_COLUMNS = 32


class Tiles(NamedTuple):
    ROWS: int
    CAPSULES: int
    num_warps: int = 4
    num_stages: int = 2


class OnePass(TritonSteps):
    Tape = LightTape

    def __init__(self, call: Call, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        (_, T, N, J, _, Du), self.card = self.sizes, card_of(call.capsules)
        self.attended = self.slots(self.tape.attended, first=1)
        self.logits = self.slots(self.tape.logits, first=1, but_last=1)
        self.picture_rows = T * (self.group or J)
        self.fuses_products = self.fuses_tail = self.picture_rows < MANY_ROWS
        self.arguments = self.strides[0] // Du, T, N, J, call.alpha_power, call.beta_power

    def forward(self) -> Tensor:
        self.set_tiles(self.choose_tiles(is_forward=True))
        return super().forward()

    def backward(self, d_out: Tensor, with_capsules: bool) -> list[Tensor]:
        self.set_tiles(self.choose_tiles(is_forward=False))
        return super().backward(d_out, with_capsules)

    def set_tiles(self, tiles: Tiles) -> None:
        B, _, N, _, _, Du = self.sizes
        self.row_tiles = ceil_div(self.picture_rows, tiles.ROWS)
        self.spans = self.count_spans(ceil_div(N, tiles.CAPSULES))
        self.grid = B * self.row_tiles, self.spans
        self.options = dict(tiles._asdict(), Du=Du, WIDTH=self.width, GROUP=self.group, **UNFUSED)

    def choose_tiles(self, is_forward: bool) -> Tiles:
        """Shared memory holds two tiles of capsules, and backward's three vectors for each row."""
        if is_forward and self.picture_rows >= MANY_ROWS and self.has_room(440):
            return Tiles(32, 64, 8)
        rows, is_roomy = 8 if self.picture_rows <= 8 else 16, self.has_room(400)
        return Tiles(rows, 64 if is_roomy and (rows > 8 or self.width <= 256) else 32)

    def has_room(self, bytes_for_each_feature: int) -> bool:
        """Blackwell's tensor cores (sm_100) take more of their operands from shared memory."""
        factor = 1.3 if self.card.major in (10, 11) else 1
        return self.card.shared_bytes >= factor * bytes_for_each_feature * self.width

    def count_spans(self, steps: int) -> int:
        """As many as give each multiprocessor two programs."""
        B, _, N, _, _, _ = self.sizes
        wanted = 2 * self.card.multiprocessors // (B * self.row_tiles)
        wanted = min(wanted, one_pass.MOST_SPANS.value)
        return ceil_div(steps, ceil_div(steps, wanted)) if wanted > 1 and N > SHARED_OUT_FROM else 1

    def lay_out(self, U: Tensor) -> Tensor:
        """The kernels are compiled for the capsules' stride, which must not vary with B."""
        Du = U.shape[2]
        return U if U.stride()[1:] == (Du, 1) and U.stride(0) % Du == 0 else U.contiguous()

    def scratch(self) -> Any:
        return new_light_tape(self.call, for_backward=False)

    def new_shares(self, *shape: int) -> Tensor:
        B, T, _, J, _, _ = self.sizes
        return self.statistics.new_empty(*shape[:-1], B * T * J, self.spans, shape[-1])

    def attend(self, r: int, raw_query: Tensor) -> None:
        call, (B, T, _, J, _, Du) = self.call, self.sizes
        shares = (self.new_shares(3), self.new_shares(2 * Du)) if self.spans > 1 else (None, None)
        results = self.row_scalars[r], self.pooled[r], self.attended[r]
        one_pass.attend[self.grid](
            *self.pictures, raw_query, self.z[r - 1], self.logits[r - 1], self.query[r],
            self.logits[r], *results, *shares, *self.arguments, call.eps, **self.options,
        )  # fmt: skip
        if self.spans > 1:
            one_pass.combine[B * T * J, ceil_div(Du, COMBINED_COLUMNS)](
                *shares, *results, self.spans, Du, call.alpha_power, call.beta_power,
                COMBINED_COLUMNS, self.group, **UNFUSED,
            )  # fmt: skip

    def new_factors(self, with_capsules: bool) -> Factors:
        tape, (B, _, N, _, _, _), count = self.tape, self.sizes, self.call.iterations
        slots = (count, count, count - 1) if with_capsules else (0, 0, 0)
        self.pulls = self.statistics.new_empty(slots[0], B, self.row_tiles, N)
        return Factors(
            *map(torch.empty_like, (tape.gate, tape.pooled, tape.query, tape.z)),
            *(tape.m.new_empty(n, *tape.logits.shape[1:]) for n in slots),
        )

    def attend_backward(self, r: int, d_next_logits: Tensor | None) -> Tensor | None:
        old_logits, d_probes = self.logits[r - 1], (self.d_query[r], self.d_z[r - 1])
        d_logits = None if old_logits is None else torch.empty_like(old_logits)
        shares = self.new_shares(2, self.sizes[5]) if self.spans > 1 else d_probes
        one_pass.attend_backward[self.grid](
            *self.pictures, self.query[r], self.z[r - 1], old_logits, self.row_scalars[r],
            self.attended[r], self.d_pooled[r], d_next_logits, d_logits,
            self.weights[r], self.d_scores[r], self.d_agreement[r],
            None if self.weights[r] is None else self.pulls[r], *shares,
            *self.arguments, **self.options,
        )  # fmt: skip
        if isinstance(shares, Tensor):
            for whole, total in zip(d_probes, shares[: 2 if r else 1].sum(2), strict=False):
                whole.view_as(total).copy_(total)
        return d_logits

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        columns = min(self.width, 128)
        self.launch_capsule_gradient(factors, d_U, None, self.pulls.sum((0, 2)), columns, 3)
