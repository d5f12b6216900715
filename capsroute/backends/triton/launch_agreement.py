"""The launches of routing by agreement, and their tile, which B and I do not change."""

from typing import Any

import torch
from torch import Tensor

from capsroute.backends.calls import AgreementCall, no_logits_gradient
from capsroute.backends.gpu_tape import on_device_of
from capsroute.backends.triton.agreement import agree, undo_agreement, vote_gradient
from capsroute.backends.triton.launch import ceil_div, power_of_two

TILE_NUMBERS = 8_192  # 16 for each thread of 16 warps, which leaves registers for the sums
MOST_INPUTS = 128


class Plan:
    def __init__(self, call: AgreementCall) -> None:
        _, count, J, D = call.votes.shape
        votes = call.votes if call.votes.stride(3) == 1 else call.votes.contiguous()
        mask = None if call.mask is None else call.mask.contiguous().view(torch.uint8)
        self.inputs = (
            votes,
            None if call.initial_logits is None else call.initial_logits.contiguous(),
            mask,
        )
        self.sizes = *votes.stride()[:3], count, J, D, call.iterations
        outputs, width = power_of_two(J), power_of_two(D)
        inputs = min(MOST_INPUTS, max(1, TILE_NUMBERS // (outputs * width)))
        self.tile: dict[str, Any] = {
            "INPUTS": inputs,
            "OUTPUTS": outputs,
            "WIDTH": width,
            "OVER_OUTPUTS": call.softmax_over_outputs,
            "num_warps": 16 if inputs * outputs * width >= TILE_NUMBERS else 4,
            "num_stages": 1,
        }


def forward(call: AgreementCall, tape: list[Tensor]) -> Tensor:
    plan, out = Plan(call), call.votes.new_empty(call.out_shape)
    with on_device_of(out):
        agree[(len(out),)](*plan.inputs, *tape, out, *plan.sizes, call.squash_output, **plan.tile)
    return out


def backward(
    call: AgreementCall, tape: list[Tensor], d_out: Tensor, with_logits: bool
) -> list[Tensor]:
    plan, tape, (B, count, J, _) = Plan(call), [x.contiguous() for x in tape], call.votes.shape
    first = call.iterations - 1 if call.detach else 0
    d_pooled, d_votes = torch.empty_like(tape[0]), call.votes.new_empty(call.votes.shape)
    d_logits = d_pooled.new_empty((B, count, J) if with_logits else 0)
    if count:
        with on_device_of(d_out):
            undo_agreement[(B,)](
                *plan.inputs, *tape, d_out.contiguous(), d_pooled,
                *plan.sizes, first, call.squash_output, **plan.tile,
            )  # fmt: skip
            vote_gradient[(B * ceil_div(count, plan.tile["INPUTS"]),)](
                *plan.inputs, *tape, d_pooled, d_votes, d_logits if with_logits else None,
                *plan.sizes, first, **plan.tile,
            )  # fmt: skip
    return [d_votes, d_logits.sum(0) if with_logits else no_logits_gradient(call)]
