"""The calls on a CPU that plain PyTorch runs as fast as a kernel of ours could be reached."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from capsroute.agreement import forms
from capsroute.agreement.call import Call, Request
from capsroute.agreement.costs import LANES, NARROW
from capsroute.runtime.dispatch import Choice, forced
from capsroute.runtime.tensors import needs_gradient

FUSED_WORK = 32_000  # the multiply-adds that a compiler's own loops make in the time of one launch
OP_NUMBERS = 20_000  # what PyTorch adds up, or copies, in the time that a call of our op takes
MANY_VOTES = 800_000  # numbers, which no longer stay in the cache

Form = Callable[[Call, Any], Tensor]


def plain_form(call: Call, choice: Choice) -> Form | None:
    request: Any = choice.request
    if choice.mode == "eager" or choice.backend != "cpu" or choice.named != "auto" or forced:
        return None
    if choice.mode == "compiled":
        return _compiled_form(request, needs_gradient(*call.leaves))
    return forms.one_iteration if request.is_one_sum and _is_quick(request) else None


def _is_quick(request: Request) -> bool:
    """For a trace that may be compiled later. Where its sizes are free, our op checks each call."""
    B, N, J, D, K, *_ = request.costs
    if request.B and request.N:  # Each row of a sum or a norm costs PyTorch as much as a vector.
        return request.form == "votes" and B * (N + 4) * J * max(D, LANES) <= OP_NUMBERS
    return request.form != "pairs" or N * J * D * K <= OP_NUMBERS


def _compiled_form(request: Request, learns: bool) -> Form | None:
    """A compiler's own loops do as well as a kernel for a single sum, and for a tiny call."""
    if request.has_extras or request.cosine or request.N == 0:
        return None
    if request.iterations == 1 and request.form != "votes":
        return _one_iteration_of_layer(request, learns)
    if request.is_one_sum:
        return (_one_sum_samples_last if request.has_samples_last else _one_sum)(request, learns)
    if request.N == 1 and request.softmax_over_outputs and _suits_one_input(request, learns):
        return forms.one_input
    is_tiny = _work(request) * request.iterations**2 <= _most_work(request, learns)
    # For one sample's few wide votes, both only read the weights.
    reads_weights = request.form == "pairs" and request.B == 1 and request.N <= 3
    return forms.by_sums if is_tiny or (reads_weights and request.D > NARROW) else None


def _one_sum(request: Request, learns: bool) -> Form | None:
    """A compiler goes down each column of the votes, which is slow if they are many or narrow."""
    B, N, J, D, *_ = request.costs
    if J * D == 1:  # Its lanes then go along the inputs.
        return forms.sum_in_float32
    has_many_votes = B * N * J * D > MANY_VOTES and (N > 100 or J * D > 64)
    has_narrow_columns = J * D < 2 * LANES and N >= LANES and B * N > 2_000
    has_large_result = learns and N > 2 and B * J * D > 8_000
    is_slow = has_many_votes or has_narrow_columns or has_large_result
    return None if is_slow else forms.sum_in_float32


def _one_sum_samples_last(request: Request, learns: bool) -> Form | None:
    """A transposition of s pays where samples are few, or where it is small and in float32."""
    (B, N, J, D, *_), is_float32 = request.costs, request.dtype == torch.float32
    if B * N * J * D > MANY_VOTES and N > 100:
        return None
    if not learns:
        return forms.sum_and_transpose if B < LANES and D > 1 else forms.sum_samples_last
    if B * N * J * D <= 20_000:
        return forms.sum_in_float32
    is_large = B * J >= 2_000 if 1 < D < LANES else B * J * D > 200_000
    transposes = B < LANES or (is_float32 and not is_large)
    return forms.sum_and_transpose if transposes else forms.sum_samples_last


def _one_iteration_of_layer(request: Request, learns: bool) -> Form | None:
    """As a rule, a launch needs fewer buffers than a compiler's loops would."""
    if request.has_logits:
        has_one_output = request.J == request.matrices == 1 and request.softmax_over_outputs
        return forms.one_output if has_one_output else None
    if request.J * request.D == 1:
        if request.N <= 3 or _work(request) <= 3 * FUSED_WORK:
            return forms.one_number
        if request.form == "pairs" and request.dtype != torch.float16:  # s may not fit that.
            return forms.one_long_product
    # For one sample, both only read the weights, and a compiler is slow only over long rows.
    reads_weights = request.B == 1 and request.matrices * request.D * request.K > FUSED_WORK
    is_as_fast = reads_weights and request.K <= 256 and request.dtype == torch.float32
    return forms.one_sample if is_as_fast and not learns else None


def _suits_one_input(request: Request, learns: bool) -> bool:
    """A kernel is faster over narrow votes, at long products, and for a transposed gradient."""
    is_cheap = request.form == "votes" or request.K <= 32
    transposes = learns and request.has_samples_last
    return request.D > NARROW and is_cheap and not transposes and not request.has_bias


def _most_work(request: Request, learns: bool) -> int:
    """Given votes need no product, so a compiler keeps up for longer."""
    if request.form != "votes":
        return FUSED_WORK
    is_suited = forms.fills_lanes(request) if request.has_samples_last else learns
    return FUSED_WORK * (30 if is_suited else 6)


def _work(request: Request) -> int:
    """The multiply-adds of `by_sums`. A number of a squash or a softmax counts as ten."""
    B, N, J, D, K, R, *_ = request.costs
    passes, slow = 2 * R - 1, 10 * R * J * (D + N)
    if request.matrices:
        return B * (passes * K * J * (N + D) + slow)
    return B * (N * J * D * (passes + K * (request.form == "pairs")) + slow)
