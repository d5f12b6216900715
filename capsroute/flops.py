"""What `torch.utils.flop_counter` counts for the ops: their products, as the reference has them."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from capsroute.backends.calls import AgreementCall, Call, UnfoldedCall
from capsroute.folding import has_few_capsules


def multiply_adds(call: Call | UnfoldedCall | AgreementCall) -> int:
    count = call.iterations
    if isinstance(call, AgreementCall):
        (B, N, J, D, K), W, passes = call.sizes, call.weight, 2 * count - 1
        if W is None:
            return B * J * passes * N * D
        return B * J * (N * D * (K + passes) if W.dim() == 4 else passes * K * (N + D))

    B, T, N, J, Dm, Du = call.sizes
    gate, z = Dm * Du, Du * Du
    if isinstance(call, UnfoldedCall):
        Dv = call.vote_weight.shape[1]
        gate, z = Dv * (Du + Dm), Dv * Du
    scores = T * (count * Dm + (2 * count - 1) * N) * Du
    if call.context.is_cpu and has_few_capsules(T, N, Dm, Du, count):
        return B * J * (scores + N * (gate + z) + T * N * (count * Dm + (count - 1) * Du))
    return B * J * (scores + T * (count * (N * Du + gate) + (count - 1) * z))


def _count(operator: Any, passes: int, *arguments: Any, **_: Any) -> int:
    return 2 * passes * multiply_adds(operator.call(*arguments[: operator.fields]))


def tell_counters(operators: Sequence[Any]) -> None:
    """Does nothing until the user has imported the counter, because that imports Triton."""
    counter: Any = sys.modules.get("torch.utils.flop_counter")
    if counter is None:
        return
    with suppress(ImportError, AttributeError):  # These names are private.
        from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

        # A counter that is running has its own copy of the formulas.
        running = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
        for owner in (counter, *[x for x in running if isinstance(x, counter.FlopCounterMode)]):
            for operator in operators:
                for op, passes in ((operator.forward_op, 1), (operator.backward_op, 2)):
                    formula = partial(_count, operator, passes)
                    owner.flop_registry.setdefault(op.overloadpacket, formula)
