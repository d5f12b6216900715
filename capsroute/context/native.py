"""A call as csrc/problem.h describes it, for the CPU's kernels and for CUDA's."""

from collections.abc import Callable

from torch import Tensor

from capsroute.context.call import Call, Sizes
from capsroute.runtime.backends import Struct


def sizes_of(sizes: Sizes, Dm: int, Du: int, iterations: int) -> Struct:
    """`Sizes`, for these padded widths."""
    given = {"B": sizes.B, "T": sizes.T, "N": sizes.N, "J": sizes.J, "features": sizes.Du}
    return {**given, "Dm": Dm, "Du": Du, "iterations": iterations}


def structs(call: Call, dense: Callable[[Tensor], Tensor]) -> tuple[Struct, Struct]:
    """`Options` and `InputsOf`."""
    # The kernels follow the capsules' strides, so a slice or an expanded sample is not copied.
    if (strides := (U := call.capsules).stride())[2] != 1:
        strides = (U := dense(U)).stride()
    mask, statistics, keep = call.mask, call.statistics, call.keep
    return {
        "softmax_over_outputs": call.softmax_over_outputs, "alpha_power": call.alpha_power,
        "beta_power": call.beta_power, "keep_scale": call.keep_scale, "eps": call.eps,
    }, {
        "context": dense(call.context), "capsules": U, "sample_stride": strides[0],
        "capsule_stride": strides[1], "query_weight": dense(call.query_weight),
        "query_bias": dense(call.query_bias), "gate_weight": dense(call.gate_weight),
        "gate_bias": dense(call.gate_bias), "gram_weight": dense(call.vote_weight),
        "mask": mask if mask is None else mask.contiguous(),
        "statistics": statistics if statistics is None else statistics.contiguous(),
        "keep": keep if keep is None else dense(keep),
    }  # fmt: skip
