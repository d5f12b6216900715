"""The plans of csrc/cpu/agreement. They lay a call out as `Agreement` in csrc/cpu/kernels.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from capsroute.agreement.call import AgreementPlan, Call, Request
from capsroute.agreement.with_votes import WithVotes
from capsroute.runtime.backends import CPU, CPU_PADDING, Struct, new_bytes
from capsroute.runtime.tensors import ceil_div, crop, padded, round_up

OPTIONAL = "weight", "logits", "input_weights", "bias", "mask", "output_mask"
NULL_POINTERS: Struct = dict.fromkeys(
    (*OPTIONAL, "sums", "pooled", "probes", "normalizers", "out", "d_out", "d_inputs", "d_logits",
     "d_input_weights", "d_weight", "d_bias")
)  # fmt: skip


class GivenVotes(AgreementPlan):
    kernel, padding, max_outputs = "given_votes", CPU_PADDING, 1_024
    can_be_default = True
    tape_names: tuple[str, ...] = ("sums",)
    samples_a_bias_row = 1

    def takes(self, request: Request) -> bool:
        return super().takes(request) and not request.has_places

    def layout(self, request: Request) -> str:
        return "cpu"

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        return (D,)

    def new_tape(self, call: Call) -> list[Tensor]:
        B, _, J, D, K = call.sizes
        widths = self.tape_widths(round_up(D, self.padding), round_up(K, self.padding))
        return [call.inputs.new_empty(B, call.iterations, J, width) for width in widths]

    def forward(self, call: Call, tape: Sequence[Tensor]) -> Tensor:
        *rows, D = shape = call.out_shape
        out = call.inputs.new_empty(*rows, wide := round_up(D, self.padding))
        self.run(call, tape or self.scratch(call, out), {"out": out})
        return out if wide == D else crop(out, shape)

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        """What forward needs of the tape for itself."""
        B, J, D = out.shape
        return [out.new_empty(B, call.iterations, J, D)]

    def backward(
        self, call: Call, tape: Sequence[Tensor], d_out: Tensor, with_logits: bool
    ) -> list[Tensor]:
        (B, N, J, D, K), W, (*rows, width) = call.sizes, call.weight, call.inputs.shape
        if (D | K) % self.padding:
            D, K = round_up(D, self.padding), round_up(K, self.padding)
            d_out, width = padded(d_out, (D,)), K
        d = {"d_out": d_out.contiguous(), "d_inputs": d_out.new_empty(*rows, width)}
        if with_logits:
            d["d_logits"] = d_out.new_zeros(B, N, J)
        if call.input_weights is not None:
            d["d_input_weights"] = d_out.new_zeros(B, N)
        if call.bias is not None:
            d["d_bias"] = d_out.new_zeros(ceil_div(B, self.samples_a_bias_row), J, D)
        if W is not None and self.form == "pairs":  # Each matrix has one owner.
            d["d_weight"] = W.new_empty(W.shape)
        elif W is not None:  # Each thread has a partial sum.
            d["d_weight"] = W.new_zeros(min(torch.get_num_threads(), B), W.shape[0], D, K)
        self.run(call, tape, d)
        d_weight = d.get("d_weight")
        if W is not None and d_weight is not None and self.form == "shared":
            d_weight = crop(d_weight.sum(0) if d_weight.shape[0] > 1 else d_weight[0], W.shape)
        return call.gradients(
            crop(d["d_inputs"], call.inputs.shape), d.get("d_logits"), d.get("d_input_weights"),
            d_weight, None if call.bias is None else crop(d["d_bias"].sum(0), call.bias.shape),
        )  # fmt: skip

    def run(self, call: Call, tape: Sequence[Tensor], buffers: dict[str, Tensor]) -> None:
        (B, N, J, D, K), (x, logits, _, W, bias) = call.sizes, call.leaves
        if (D | K) % self.padding:
            D, K = round_up(D, self.padding), round_up(K, self.padding)
            x, W = padded(x, (K,)), None if W is None else padded(W, (D, K))
            bias = None if bias is None else padded(bias, (D,))
        if (strides := x.stride())[-1] != 1 and self.kernel != "across_samples":
            strides = (x := x.contiguous()).stride()
        places, place_stride = 1, 0
        if len(strides) == 5:
            axis = 2 if call.channels_last else 4
            places, place_stride = x.shape[axis], strides[axis]
            strides = strides[:axis] + strides[axis + 1 :]
        problem: Struct = {
            "B": B, "I": N, "J": J, "D": D, "K": K, "iterations": call.iterations,
            "softmax_over_outputs": call.softmax_over_outputs, "detach": call.detach,
            "squash_output": call.squash_output, "squash_constant": call.squash_constant,
            "accumulate": call.accumulate, "cosine": call.cosine,
            "inputs": x, "sample_stride": strides[0], "input_stride": strides[1],
            "output_stride": strides[2], "feature_stride": strides[-1],
            "places": places, "place_stride": place_stride, "channels_last": call.channels_last,
            "weight_stride": 0 if W is None or W.shape[0] == 1 else D * K,
            "logit_stride": N * J if logits is not None and logits.dim() == 3 else 0,
            "threads": torch.get_num_threads(), **NULL_POINTERS, **buffers,
        }  # fmt: skip
        optional = W, logits, call.input_weights, bias, call.mask, call.output_mask, *tape
        for name, tensor in zip(OPTIONAL + self.tape_names, optional, strict=False):
            if tensor is not None:
                problem[name] = tensor.contiguous()
        CPU.prefer_huge_pages(*tape, *buffers.values())
        getattr(CPU.kernels, self.kernel).run(problem, new_bytes)


class SharedWeights(GivenVotes):
    form, kernel, max_width = "shared", "shared_weights", math.inf
    tape_names = "sums", "pooled", "probes"

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        return D, K, K


class PairedWeights(GivenVotes):
    form, kernel, padding = "pairs", "paired_weights", 1
    tape_names = "sums", "normalizers"

    def tape_widths(self, D: int, K: int) -> tuple[int, ...]:
        return D, 2

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        return self.new_tape(call)


class AcrossSamples(GivenVotes):
    """It has a lane for each sample, where `GivenVotes` has one for each feature or input."""

    kernel, padding, samples_a_bias_row = "across_samples", 1, CPU_PADDING

    def takes(self, request: Request) -> bool:
        return request.has_places or super().takes(request)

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

    def new_tape(self, call: Call) -> list[Tensor]:
        """Backward routes again, which costs less than storing each s."""
        return [call.inputs.new_empty(0, 0)]

    def scratch(self, call: Call, out: Tensor) -> Sequence[Tensor]:
        return ()


class FewSamples(WithVotes):
    """The layer's kernels share each weight among samples, and are mostly idle with few."""

    def takes(self, request: Request) -> bool:
        return (request.matrices > 0 and not request.needs_votes) or super().takes(request)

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
