"""The plans of both operators, by the form of call that they take."""

import torch

from capsroute.agreement import call as agreement
from capsroute.context import call as context
from capsroute.runtime.plan import plans_for

CONTEXT, VOTES, SHARED, PAIRS = FORMS = "context", "votes", "shared", "pairs"


def request_for(form, **changes):
    """The paper's batch on a GPU, or else CapsNet's."""
    like = torch.device("cuda:0"), torch.bfloat16
    if form == CONTEXT:
        return context.Request(*like, 232, 16, 196, 1, 256, 256)._replace(**changes)
    sizes = 128, 1_152, 10, 16, 8 if form == PAIRS else 16
    return agreement.Request(*like, form, *sizes, matrices=10 * (form == SHARED))._replace(
        **changes
    )


def plans_of(form, **changes):
    return plans_for(request_for(form, **changes))


def plan_named(name, form=CONTEXT):
    return next(plan for plan in plans_of(form) if plan.name == name)
