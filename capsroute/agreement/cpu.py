"""The plans of csrc/cpu/agreement. They lay a call out as `Agreement` in csrc/cpu/kernels.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request, Sizes
from capsroute.agreement.with_votes import WithVotes
from capsroute.runtime.backends import CPU, CPU_PADDING, Struct
from capsroute.runtime.tensors import crop, padded, round_up

OPTIONAL = "weight", "logits", "input_weights", "mask", "output_mask"
NULL_POINTERS: Struct = dict.fromkeys(
    ("sums", "pooled", "probes", "normalizers", "workspace", "out", "d_out", "d_inputs", "d_logits",
     "d_input_weights", "d_weight")
)  # fmt: skip


class GivenVotes(AgreementPlan):
    kernel, padding, max_outputs = "given_votes", CPU_PADDING, 1_024
    can_be_default = True

    def layout(self, request: Request) -> str:
        return "cpu"

    def tape_widths(self, D: int, K: int) -> dict[str, int]:
        return {"sums": D}

    def new_tape(self, call: Call) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        widths = self.tape_widths(round_up(D, self.padding), round_up(K, self.padding))
        return [call.inputs.new_empty(B, call.iterations, J, width) for width in widths.values()]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        B, _, J, D, _ = sizes = call.sizes
        out = call.inputs.new_empty(B, J, wide := round_up(D, self.padding))
        self.run(call, sizes, tape or self.scratch(call, out), {"out": out})
        return out if wide == D else crop(out, (B, J, D))

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        """What forward needs of the tape for itself."""
        B, J, D = out.shape
        return [out.new_empty(B, call.iterations, J, D)]

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        (B, N, J, D, K) = sizes = call.sizes
        W, D, K = call.weight, round_up(D, self.padding), round_up(K, self.padding)
        d_inputs, d_weight = d_out.new_empty(*call.inputs.shape[:-1], K), None
        d_logits = d_out.new_zeros(B, N, J) if with_logits else None
        d_input_weights = None if call.input_weights is None else d_out.new_zeros(B, N)
        if W is not None and self.form == "pairs":  # Each matrix has one owner.
            d_weight = W.new_empty(W.shape)
        elif W is not None:  # Each thread has a partial sum.
            d_weight = W.new_zeros(min(torch.get_num_threads(), B), len(W), D, K)
        self.run(call, sizes, tape, {
            "d_out": (d_out if D == sizes.D else padded(d_out, (D,))).contiguous(),
            "d_inputs": d_inputs, "d_logits": d_logits, "d_input_weights": d_input_weights,
            "d_weight": d_weight,
        })  # fmt: skip
        if W is not None and d_weight is not None and self.form == "shared":
            d_weight = crop(d_weight.sum(0) if len(d_weight) > 1 else d_weight[0], W.shape)
        return call.gradients(
            crop(d_inputs, call.inputs.shape), d_logits, d_input_weights, d_weight
        )

    def run(
        self, call: Call, sizes: Sizes, tape: Sequence[Tensor], buffers: dict[str, Tensor | None]
    ) -> None:
        (B, N, J, D, K), x, W, logits = sizes, call.inputs, call.weight, call.initial_logits
        if (D | K) % self.padding:
            D, K = round_up(D, self.padding), round_up(K, self.padding)
            x, W = padded(x, (K,)), None if W is None else padded(W, (D, K))
        if (strides := x.stride())[-1] != 1 and self.kernel != "across_samples":
            strides = (x := x.contiguous()).stride()
        problem: Struct = {
            "B": B, "I": N, "J": J, "D": D, "K": K, "iterations": call.iterations,
            "softmax_over_outputs": call.softmax_over_outputs, "detach": call.detach,
            "squash_output": call.squash_output, "squash_constant": call.squash_constant,
            "inputs": x, "sample_stride": strides[0], "input_stride": strides[1],
            "output_stride": strides[2], "feature_stride": strides[-1],
            "weight_stride": 0 if W is None or W.shape[0] == 1 else D * K,
            "logit_stride": N * J if logits is not None and logits.dim() == 3 else 0,
            "threads": torch.get_num_threads(), **NULL_POINTERS, **buffers,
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

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        return self.new_tape(call)


class AcrossSamples(GivenVotes):
    """It has a lane for each sample, where `GivenVotes` has one for each feature or input."""

    kernel, padding = "across_samples", 1

    def priority(self, request: Request) -> int:
        """A tile of votes must stay in the cache, unless padding them would cost even more."""
        B, N, D = request.B or math.inf, request.N or math.inf, request.D
        numbers = N * request.J * D
        if D % CPU_PADDING == 0:
            return 2 if B >= 4 and N < 16 and numbers <= 32_768 else 0
        most = 8_192 if min(4, D / 2) > B else 32_768 if D > 8 else 131_072
        return 2 if numbers <= most else 0

    def layout(self, request: Request) -> str:
        return "cpu.across_samples"

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        return ()


class FewSamples(WithVotes):
    """The layer's kernels share each weight among samples, and are mostly idle with few."""

    def takes(self, request: Request) -> bool:
        return request.matrices > 0 or super().takes(request)

    def priority(self, request: Request) -> int:
        return 2 if 0 < request.B <= 4 and self.is_cheaper(request) else 0

    def is_cheaper(self, request: Request) -> bool:
        return not request.shares_votes and request.cheapest_order().makes_votes

    def layout(self, request: Request) -> str:
        return f"votes for {self.routing.layout(request)}"


class FewVotes(FewSamples):
    """With few inputs or narrow outputs, the votes cost less than applying W in each iteration."""

    def priority(self, request: Request) -> int:
        is_few = request.form == "shared" or 0 < request.B <= 4 or 0 < request.N <= 8
        return 3 if is_few and self.is_cheaper(request) and self.routing.priority(request) else 0
