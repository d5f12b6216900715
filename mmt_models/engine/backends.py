"""The back ends that a model routes on: refusing one that cannot run, and naming those that ran."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from capsroute import ContextRouting, DynamicRouting, calls_by_plan
from mmt_models.common.errors import UserError

log = logging.getLogger(__name__)


def check_backends(model: nn.Module) -> None:
    for module in model.modules():
        try:
            if isinstance(module, ContextRouting):
                module.prepare(module.query_weight.new_empty(0, 0, module.capsule_dim))
            elif isinstance(module, DynamicRouting):
                module.chosen_backend()
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(str(error)) from None


@contextmanager
def logging_backends() -> Iterator[None]:
    """On a GPU the choice is made by timing, so it is known only after the calls."""
    before = calls_by_plan()
    yield
    if ran := calls_by_plan() - before:
        calls = ", ".join(f"{plan} ({count:,} calls)" for plan, count in ran.most_common())
        log.info(f"Routing back end: {calls}.")
