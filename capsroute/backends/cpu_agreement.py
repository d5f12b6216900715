"""Routing by agreement on the CPU: lays a call out as `Agreement` in csrc/cpu/kernels.h."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from capsroute.backends.base import Plan, round_up
from capsroute.backends.calls import AGREEMENT, PAIRED, SHARED, AgreementCall, Request
from capsroute.backends.native import PADDING, Struct, crop
from capsroute.backends.with_votes import WithVotes

MOST_SAMPLES_WITH_VOTES = 4
NO_BUFFERS: Struct = dict.fromkeys(
    "sums pooled probes normalizers out d_out d_inputs d_logits d_input_weights d_weight".split()  # noqa: SIM905
)


class GivenVotes(Plan):
    backend: Any
    operator, max_outputs, can_be_default = AGREEMENT, 256, True
    kernel, padding = "given_votes", PADDING

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D}

    def new_tape(self, call: AgreementCall) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        widths = self.tape_widths(round_up(D, self.padding), round_up(K, self.padding))
        return [call.inputs.new_empty(B, call.iterations, J, width) for width in widths.values()]

    def forward(self, call: AgreementCall, tape: list[Tensor]) -> Tensor:
        problem = self.lay_out(call, tape or self.scratch(call))
        out = call.inputs.new_empty(problem["B"], problem["J"], problem["D"])
        self.run(problem | {"out": out}, out, *tape)
        return crop(out, call.out_shape)

    def scratch(self, call: AgreementCall) -> list[Tensor]:
        """What forward needs of the tape for itself."""
        return self.new_tape(call)

    def backward(
        self, call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        problem, (B, count, J, _, _) = self.lay_out(call, tape), call.sizes
        d_inputs = d_out.new_empty(problem["inputs"].shape)
        d_logits = d_out.new_zeros(B, count, J) if with_logits else None
        d_input_weights = None if call.input_weights is None else d_out.new_zeros(B, count)
        shares = None if call.weight is None else self.new_weight_shares(problem)
        gradients = {"d_inputs": d_inputs, "d_logits": d_logits, "d_weight": shares}
        problem |= {"d_out": self.padded(d_out).contiguous(), "d_input_weights": d_input_weights}
        self.run(problem | gradients, d_inputs, *[] if shares is None else [shares])
        d_weight = None
        if shares is not None and call.weight is not None:
            d_weight = crop(shares.sum(0) if len(shares) > 1 else shares[0], call.weight.shape)
        d_inputs = crop(d_inputs, call.inputs.shape)
        return call.gradients(d_inputs, d_logits, d_input_weights, d_weight)

    def new_weight_shares(self, problem: Struct) -> Tensor:
        W = problem["weight"]
        return W.new_zeros(min(problem["threads"], problem["B"]), *W.shape)

    def padded(self, x: Tensor, axes: int = 1) -> Tensor:
        ends = [end for size in x.shape[-axes:][::-1] for end in (0, -size % self.padding)]
        return pad(x, ends) if any(ends) else x

    def lay_out(self, call: AgreementCall, tape: list[Tensor]) -> Struct:
        (B, count, J, D, K), logits = call.sizes, call.initial_logits
        inputs, D, K = (
            self.padded(call.inputs),
            round_up(D, self.padding),
            round_up(K, self.padding),
        )
        inputs = inputs if inputs.stride(-1) == 1 else inputs.contiguous()
        W = None if call.weight is None else self.padded(call.weight, axes=2).contiguous()
        parts = zip(self.tape_widths(D, K), map(Tensor.contiguous, tape), strict=False)
        return {
            **NO_BUFFERS,
            **dict(parts),
            **{"B": B, "I": count, "J": J, "D": D, "K": K, "iterations": call.iterations},
            "softmax_over_outputs": call.softmax_over_outputs,
            "detach": call.detach,
            "squash_output": call.squash_output,
            "squash_constant": call.squash_constant,
            "inputs": inputs,
            "sample_stride": inputs.stride(0),
            "input_stride": inputs.stride(1),
            "output_stride": inputs.stride(2),
            "weight": W,
            "weight_stride": 0 if W is None or len(W) == 1 else D * K,
            "logits": _dense(logits),
            "logit_stride": count * J if logits is not None and logits.dim() == 3 else 0,
            "input_weights": _dense(call.input_weights),
            "mask": _dense(call.mask),
            "output_mask": _dense(call.output_mask),
            "threads": torch.get_num_threads(),
            "workspace": None,
        }

    def run(self, problem: Struct, *fresh: Tensor) -> None:
        kernel = getattr(self.backend.kernels, self.kernel)
        problem["workspace"] = fresh[0].new_empty(kernel.workspace(problem), dtype=torch.uint8)
        self.backend.prefer_huge_pages(problem["workspace"], *fresh)
        kernel.run(problem)


class SharedWeights(GivenVotes):
    operator, kernel, max_width = SHARED, "shared_weights", math.inf

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D, "pooled": K, "probes": K}

    def scratch(self, call: AgreementCall) -> list[Tensor]:
        B, J, D = call.out_shape
        return [call.inputs.new_empty(B, call.iterations, J, round_up(D, self.padding))]


class PairedWeights(GivenVotes):
    operator, kernel, padding = PAIRED, "paired_weights", 1

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D, "normalizers": 2}

    def new_weight_shares(self, problem: Struct) -> Tensor:
        """Each matrix has one owner."""
        return problem["weight"].new_empty(1, *problem["weight"].shape)


class FewSamples(WithVotes):
    """`PairedWeights` has a lane for each sample, so with few samples most of its work is idle."""

    def __init__(self, routing: GivenVotes) -> None:
        super().__init__(routing)
        self.name = "cpu.with_votes"

    def priority(self, request: Request) -> int:
        return 2 if 0 < request.B <= MOST_SAMPLES_WITH_VOTES else 0

    def layout(self, request: Request) -> str:
        return "cpu.votes"


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
