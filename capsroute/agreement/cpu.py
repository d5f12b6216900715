"""The plans of csrc/cpu/agreement. They lay a call out as `Agreement` in csrc/cpu/kernels.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.with_votes import WithVotes
from capsroute.runtime.backends import CPU, CPU_PADDING, Struct
from capsroute.runtime.tensors import crop, padded, round_up

MOST_SAMPLES_WITH_VOTES = 4
OPTIONAL = "weight", "logits", "input_weights", "mask", "output_mask"
NULL_POINTERS: Struct = dict.fromkeys(
    ("sums", "pooled", "probes", "normalizers", "workspace", "out", "d_out", "d_inputs", "d_logits",
     "d_input_weights", "d_weight")
)  # fmt: skip


class GivenVotes(AgreementPlan):
    kernel, padding = "given_votes", CPU_PADDING

    def layout(self, request: Request) -> str:
        return "cpu"

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D}

    def new_tape(self, call: Call) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        widths = self.tape_widths(round_up(D, self.padding), round_up(K, self.padding))
        return [call.inputs.new_empty(B, call.iterations, J, width) for width in widths.values()]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        (B, _, J, D, _), x = call.sizes, call.inputs
        out = x.new_empty(B, J, wide := round_up(D, self.padding))
        if not tape:  # Forward needs a part of it for itself.
            is_paired = self.form == "pairs"
            tape = self.new_tape(call) if is_paired else [x.new_empty(B, call.iterations, J, wide)]
        self.run(call, tape, out=out)
        return out if wide == D else crop(out, (B, J, D))

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        (B, N, J, D, K), W, d_weight = call.sizes, call.weight, None
        D, K = round_up(D, self.padding), round_up(K, self.padding)
        d_inputs = d_out.new_empty(*call.inputs.shape[:-1], K)
        d_logits = d_out.new_zeros(B, N, J) if with_logits else None
        d_input_weights = None if call.input_weights is None else d_out.new_zeros(B, N)
        if W is not None and self.form == "pairs":  # Each matrix has one owner.
            d_weight = W.new_empty(W.shape)
        elif W is not None:  # Each thread has a partial sum.
            d_weight = W.new_zeros(min(torch.get_num_threads(), B), len(W), D, K)
        self.run(
            call, tape, d_out=padded(d_out, (D,)).contiguous(), d_inputs=d_inputs,
            d_logits=d_logits, d_input_weights=d_input_weights, d_weight=d_weight,
        )  # fmt: skip
        if W is not None and d_weight is not None and self.form == "shared":
            d_weight = crop(d_weight.sum(0) if len(d_weight) > 1 else d_weight[0], W.shape)
        return call.gradients(
            crop(d_inputs, call.inputs.shape), d_logits, d_input_weights, d_weight
        )

    def run(self, call: Call, tape: Sequence[Tensor], **buffers: Tensor | None) -> None:
        (B, N, J, D, K), x, W, logits = call.sizes, call.inputs, call.weight, call.initial_logits
        if (D | K) % self.padding:
            D, K = round_up(D, self.padding), round_up(K, self.padding)
            x, W = padded(x, (K,)), None if W is None else padded(W, (D, K))
        strides = (x := x if x.stride(-1) == 1 else x.contiguous()).stride()
        problem: Struct = {
            "B": B, "I": N, "J": J, "D": D, "K": K, "iterations": call.iterations,
            "softmax_over_outputs": call.softmax_over_outputs, "detach": call.detach,
            "squash_output": call.squash_output, "squash_constant": call.squash_constant,
            "inputs": x, "sample_stride": strides[0], "input_stride": strides[1],
            "output_stride": strides[2], "threads": torch.get_num_threads(),
            "weight_stride": 0 if W is None or W.shape[0] == 1 else D * K,
            "logit_stride": N * J if logits is not None and logits.dim() == 3 else 0,
            **NULL_POINTERS, **buffers,
        }  # fmt: skip
        optional = W, logits, call.input_weights, call.mask, call.output_mask, *tape
        for name, tensor in zip((*OPTIONAL, *self.tape_widths(D, K)), optional, strict=False):
            problem[name] = tensor if tensor is None else tensor.contiguous()
        kernel = getattr(CPU.kernels, self.kernel)
        workspace = problem["workspace"] = x.new_empty(kernel.workspace(problem), dtype=torch.uint8)
        CPU.prefer_huge_pages(workspace, *tape, *[y for y in buffers.values() if y is not None])
        kernel.run(problem)


class SharedWeights(GivenVotes):
    form, kernel, max_width = "shared", "shared_weights", math.inf

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D, "pooled": K, "probes": K}


class PairedWeights(GivenVotes):
    form, kernel, padding = "pairs", "paired_weights", 1

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D, "normalizers": 2}


class FewSamples(WithVotes):
    """`PairedWeights` has a lane for each sample, so with few samples most of its work is idle."""

    def priority(self, request: Request) -> int:
        return 2 if 0 < request.B <= MOST_SAMPLES_WITH_VOTES else 0

    def layout(self, request: Request) -> str:
        return "cpu.votes"
