"""The launches of routing by agreement, and their tiles, which B and I do not change."""

import math
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import ceil_div
from capsroute.backends.calls import AgreementCall, no_logits_gradient, power_of_two
from capsroute.backends.gpu_tape import new_agreement_tape, on_device_of
from capsroute.backends.triton import split_agreement as split
from capsroute.backends.triton.agreement import agree, undo_agreement, vote_gradient
from capsroute.backends.triton.launch import FUSED, UNFUSED, as_bytes, card_of


class AgreementSteps:
    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        _, count, J, D = call.votes.shape
        self.call, self.tape = call, [x.contiguous() for x in tape] or new_agreement_tape(call)
        votes = call.votes if call.votes.stride(3) == 1 else call.votes.contiguous()
        logits = None if call.initial_logits is None else call.initial_logits.contiguous()
        self.inputs = votes, logits, as_bytes(call.mask)
        self.sizes = *votes.stride()[:3], count, J, D, call.iterations
        self.first = call.iterations - 1 if call.detach else 0  # iteration that has a gradient
        self.width = power_of_two(D)
        self.numbers = power_of_two(J) * self.width  # of one input's votes, padded

    def tile(self, inputs: int, warps: int) -> dict[str, Any]:
        return {
            "INPUTS": inputs,
            "OUTPUTS": self.numbers // self.width,
            "WIDTH": self.width,
            "OVER_OUTPUTS": self.call.softmax_over_outputs,
            "num_warps": warps,
            "num_stages": 1,
        }


class PerSample(AgreementSteps):
    TILE_NUMBERS = 8_192  # 16 for each thread of 16 warps, which leaves registers for the sums

    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        inputs = min(128, max(1, self.TILE_NUMBERS // self.numbers))
        self.options = self.tile(inputs, 16 if inputs * self.numbers >= self.TILE_NUMBERS else 4)

    def forward(self) -> Tensor:
        call = self.call
        out = call.votes.new_empty(call.out_shape)
        # Where loads are vectors, a lane adds up several products before it shuffles.
        has_vectors = math.gcd(self.inputs[0].data_ptr(), *self.sizes[:3], out.shape[2]) % 16 == 0
        with on_device_of(out):
            agree[(len(out),)](
                *self.inputs, *self.tape, out, *self.sizes, call.squash_output,
                **self.options, **(FUSED if has_vectors else UNFUSED),
            )  # fmt: skip
        return out

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, tape, (B, count, J, _) = self.call, self.tape, self.call.votes.shape
        d_pooled, d_votes = torch.empty_like(tape[0]), call.votes.new_empty(call.votes.shape)
        d_logits = d_pooled.new_empty(B, count, J) if with_logits else None
        if count:
            with on_device_of(d_out):
                undo_agreement[(B,)](
                    *self.inputs, *tape, d_out.contiguous(), d_pooled,
                    *self.sizes, self.first, call.squash_output, **self.options, **UNFUSED,
                )  # fmt: skip
                vote_gradient[(B * ceil_div(count, self.options["INPUTS"]),)](
                    *self.inputs, *tape, d_pooled, d_votes, d_logits,
                    *self.sizes, self.first, **self.options, **UNFUSED,
                )  # fmt: skip
        return [d_votes, no_logits_gradient(call) if d_logits is None else d_logits.sum(0)]


class Split(AgreementSteps):
    WARPS_EACH = 24  # for a multiprocessor, so that some compute while others wait for memory

    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        # With a warp for each 256 numbers, a thread sums over a tile's inputs on its own.
        warps = min(16, max(1, self.numbers // 256))
        inputs = min(4, max(1, 1_024 * warps // self.numbers))
        self.options = self.tile(inputs, warps) | UNFUSED
        self.combining = {"WIDTH": self.width, "num_warps": max(1, self.width // 64), **UNFUSED}
        self.spans = self.count_spans(max(1, ceil_div(call.votes.shape[1], inputs)), warps)
        B, J, D = call.out_shape
        self.shares = self.tape[0].new_empty(B, J, self.spans, D)

    def count_spans(self, steps: int, warps: int) -> int:
        votes = self.call.votes
        room = self.WARPS_EACH * card_of(votes).multiprocessors // (warps * len(votes))
        wanted = max(1, min(split.MOST_SPANS.value, steps // 4, room))
        return ceil_div(steps, ceil_div(steps, wanted))

    def forward(self) -> Tensor:
        call, tape, (B, J, D) = self.call, self.tape, self.call.out_shape
        out = call.votes.new_empty(B, J, D)
        scalars = None if call.softmax_over_outputs else tape[0].new_empty(B, J, self.spans, 2)
        with on_device_of(out):
            for r in range(call.iterations):
                split.pass_over_votes[B, self.spans](
                    *self.inputs, *tape, None, None, None, self.shares, scalars,
                    *self.sizes, r, **self.options,
                )  # fmt: skip
                split.combine_votes[(B * J,)](
                    self.shares, scalars, *tape, out, self.spans, J, D, call.iterations, r,
                    call.squash_output, **self.combining,
                )  # fmt: skip
        return out

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, (B, count, J, D), first = self.call, self.call.votes.shape, self.first
        # Without initial logits the first softmax is uniform, and needs no pass.
        is_uniform = call.initial_logits is None and call.softmax_over_outputs and not first
        passes = range(first + is_uniform, call.iterations)
        couplings, d_logits = (call.votes.new_empty(len(passes), B, J, count) for _ in range(2))
        with on_device_of(d_out):
            d_pooled = self.pass_backward(d_out, passes, couplings, d_logits)
            del self.shares
            d_votes = call.votes.new_empty(B, count, J, D)
            if count:
                inputs = min(256, 4_096 // self.width)
                split.vote_outer_product[(B * ceil_div(count, inputs) * J,)](
                    self.inputs[2], self.tape[1], d_pooled, couplings, d_logits, d_votes,
                    B, count, J, D, call.iterations, first, inputs, self.width, is_uniform, **FUSED,
                )  # fmt: skip
        if not with_logits:
            return [d_votes, no_logits_gradient(call)]
        d_initial = d_logits.sum((0, 1), dtype=torch.float32)
        return [d_votes, d_initial.T.clone(memory_format=torch.contiguous_format)]

    def pass_backward(
        self, d_out: Tensor, passes: range, couplings: Tensor, d_logits: Tensor
    ) -> Tensor:
        """Fills c and d_b for these iterations, and returns every d_s."""
        call, pooled, (B, J, D) = self.call, self.tape[0], self.call.out_shape
        d_pooled, d_v, sizes = torch.empty_like(pooled), None, (J, D, call.iterations)
        split.combine_votes_backward[(B * J,)](
            d_out.contiguous(), None, None, pooled, d_pooled, 1, *sizes, call.iterations - 1,
            call.squash_output, **self.combining,
        )  # fmt: skip
        for slot, r in reversed(list(enumerate(passes))):
            split.pass_over_votes[B, self.spans](
                *self.inputs, *self.tape, d_pooled, couplings[slot], d_logits[slot], self.shares,
                None, *self.sizes, r, **self.options,
            )  # fmt: skip
            if r > self.first:
                later_d_v, d_v = d_v, pooled.new_empty(B, J, D)
                split.combine_votes_backward[(B * J,)](
                    self.shares, later_d_v, d_v, pooled, d_pooled, self.spans, *sizes, r - 1, True,
                    **self.combining,
                )  # fmt: skip
        return d_pooled
