"""The launches of routing by agreement from votes, and their tiles, which B and I do not change."""

import math
from typing import Any

import torch
from torch import Tensor

from capsroute.backends.base import ceil_div
from capsroute.backends.calls import AgreementCall, power_of_two
from capsroute.backends.gpu_tape import new_agreement_tape, on_device_of
from capsroute.backends.triton import split_agreement as split
from capsroute.backends.triton.agreement import agree, agree_backward, vote_gradient
from capsroute.backends.triton.launch import FUSED, UNFUSED, as_bytes, card_of


class AgreementSteps:
    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        (_, count, J, _, K), logits, weights = call.sizes, call.initial_logits, call.input_weights
        self.call, self.tape = call, [x.contiguous() for x in tape] or new_agreement_tape(call)
        x = call.inputs if call.inputs.stride(-1) == 1 else call.inputs.contiguous()
        if call.output_mask is not None:
            logits = x.new_zeros(count, J, dtype=torch.float32) if logits is None else logits
            logits = logits.where(call.output_mask[:, None], -torch.inf)
        dense = [None if y is None else y.contiguous() for y in (logits, weights)]
        self.inputs: tuple[Any, ...] = x, *dense, as_bytes(call.mask)
        # Capsules are read as votes that all outputs share.
        self.strides = *x.stride()[:2], x.stride(2) if x.dim() == 4 else 0
        logit_stride = count * J if logits is not None and logits.dim() == 3 else 0
        self.sizes = logit_stride, *self.strides, count, J, K, call.iterations
        self.first, self.k = call.first_with_gradient, call.squash_constant
        self.width = power_of_two(K)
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
        out = call.inputs.new_empty(call.out_shape)
        # Where loads are vectors, a lane adds up several products before it shuffles.
        has_vectors = math.gcd(self.inputs[0].data_ptr(), *self.strides, out.shape[2]) % 16 == 0
        with on_device_of(out):
            agree[(len(out),)](
                *self.inputs, *self.tape, out, *self.sizes, self.k, call.squash_output,
                **self.options, **(FUSED if has_vectors else UNFUSED),
            )  # fmt: skip
        return out

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, tape, (B, count, J, D, _) = self.call, self.tape, self.call.sizes
        d_pooled, d_votes = torch.empty_like(tape[0]), call.inputs.new_empty(B, count, J, D)
        d_logits = d_pooled.new_empty(B, count, J) if with_logits else None
        d_weights = None if call.input_weights is None else d_pooled.new_empty(B, count)
        if count:
            with on_device_of(d_out):
                agree_backward[(B,)](
                    *self.inputs, *tape, d_out.contiguous(), d_pooled,
                    *self.sizes, self.first, self.k, call.squash_output, **self.options, **UNFUSED,
                )  # fmt: skip
                vote_gradient[(B * ceil_div(count, self.options["INPUTS"]),)](
                    *self.inputs, *tape, d_pooled, d_votes, d_logits, d_weights,
                    *self.sizes, self.first, **self.options, **UNFUSED,
                )  # fmt: skip
        return call.gradients(d_votes, d_logits, d_weights, None)


class Split(AgreementSteps):
    """A pass over spans of the inputs, and a kernel that combines them, for each iteration."""

    WARPS_EACH = 12  # as many as a multiprocessor holds, at up to 168 registers for a thread
    may_skip_first_pass = True

    def __init__(self, call: AgreementCall, tape: list[Tensor]) -> None:
        super().__init__(call, tape)
        B, _, J, _, _ = call.sizes
        self.passed = self.tape  # the sums, probes and normalisers of the passes
        self.spans, width = self.set_tiles()
        self.shares = self.tape[0].new_empty(B, J, self.spans, width)
        self.combining = {"WIDTH": power_of_two(width), **UNFUSED}
        self.combining["num_warps"] = max(1, power_of_two(width) // 64)

    def set_tiles(self) -> tuple[int, int]:
        """Returns the number of spans, and the width of their sums."""
        B, count, _, _, K = self.call.sizes
        # With a warp for each 256 numbers, a thread sums over a tile's inputs on its own.
        warps = min(16, max(1, self.numbers // 256))
        inputs = min(4, max(1, 1_024 * warps // self.numbers))
        self.options = self.tile(inputs, warps) | UNFUSED
        return self.count_spans(max(1, ceil_div(count, inputs)), B * warps), K

    def count_spans(self, steps: int, warps: int) -> int:
        room = self.WARPS_EACH * card_of(self.call.inputs).multiprocessors // warps
        wanted = max(1, min(split.MOST_SPANS.value, steps // 4, room))
        return ceil_div(steps, ceil_div(steps, wanted))

    def launch_pass(self, r: int, scalars: Tensor | None, *gradients: Tensor | None) -> None:
        """Backward gives d_pooled, and room for c, d_b and the gradient of the inputs' weights."""
        split.pass_over_votes[len(self.shares), self.spans](
            *self.inputs, *self.passed, *(gradients or [None] * 4), self.shares, scalars,
            *self.sizes, r, **self.options,
        )  # fmt: skip

    def forward(self) -> Tensor:
        call, (B, J, D) = self.call, self.call.out_shape
        out = call.inputs.new_empty(B, J, D)
        scalars = None if call.softmax_over_outputs else self.shares.new_empty(B, J, self.spans, 2)
        with on_device_of(out):
            for r in range(call.iterations):
                self.launch_pass(r, scalars)
                self.combine(r, scalars, out)
        return out

    def combine(self, r: int, scalars: Tensor | None, out: Tensor | None) -> None:
        call, (B, J, spans, width) = self.call, self.shares.shape
        split.combine_votes[(B * J,)](
            self.shares, scalars, *self.passed, out, spans, J, width, call.iterations, r, self.k,
            call.squash_output, **self.combining,
        )  # fmt: skip

    def backward(self, d_out: Tensor, with_logits: bool) -> list[Tensor]:
        call, (B, count, J, _, _), first = self.call, self.call.sizes, self.first
        # Without logits or weights the first couplings are uniform, and need no pass.
        is_plain = all(x is None for x in self.inputs[1:3]) and call.softmax_over_outputs
        self.is_uniform = self.may_skip_first_pass and is_plain and not first
        passes = range(first + self.is_uniform, call.iterations)
        couplings, d_logits = (call.inputs.new_empty(len(passes), B, J, count) for _ in range(2))
        d_weights = (
            None if call.input_weights is None else self.shares.new_empty(len(passes), B, count)
        )
        d_pooled = torch.empty_like(self.passed[0])
        with on_device_of(d_out):
            d_v = self.combine_backward(call.iterations - 1, d_out.contiguous(), None, d_pooled)
            for slot, r in reversed(list(enumerate(passes))):
                d_weight = None if d_weights is None else d_weights[slot]
                self.launch_pass(r, None, d_pooled, couplings[slot], d_logits[slot], d_weight)
                if r > first:
                    d_v = self.combine_backward(r - 1, None, d_v, d_pooled)
            del self.shares
            d_inputs, d_W = self.input_gradients(d_pooled, couplings, d_logits)
        d_initial = self.by_pair(d_logits.sum(0, dtype=torch.float32)) if with_logits else None
        return call.gradients(
            d_inputs, d_initial, d_weights if d_weights is None else d_weights.sum(0), d_W
        )

    def by_pair(self, x: Tensor) -> Tensor:
        """What a pass has stored, as [B, I, J]."""
        return x.mT

    def combine_backward(
        self, r: int, d_out: Tensor | None, later_d_v: Tensor | None, d_pooled: Tensor
    ) -> Tensor | None:
        """Fills iteration r's d_pooled, from d_out or else from the last pass. Returns its d_v."""
        call, (B, J, D) = self.call, self.call.out_shape
        d_v = d_pooled.new_empty(B, J, D) if d_out is None else None
        shares, spans = (self.shares, self.spans) if d_out is None else (d_out, 1)
        split.combine_votes_backward[(B * J,)](
            shares, later_d_v, d_v, self.tape[0], d_pooled, spans, J, D, call.iterations, r, self.k,
            d_out is None or call.squash_output, **self.combining,
        )  # fmt: skip
        return d_v

    def input_gradients(
        self, d_pooled: Tensor, couplings: Tensor, d_logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Of the inputs, and of any weight."""
        call, (B, count, J, D, _) = self.call, self.call.sizes
        d_votes, inputs = call.inputs.new_empty(B, count, J, D), min(256, 4_096 // self.width)
        if count:
            split.vote_outer_product[(B * ceil_div(count, inputs) * J,)](
                self.inputs[3], self.tape[1], d_pooled, couplings, d_logits, d_votes,
                B, count, J, D, call.iterations, self.first, inputs, self.width, self.is_uniform,
                **FUSED,
            )  # fmt: skip
        return d_votes, None
