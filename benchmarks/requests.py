"""What capsroute's dispatch is asked for a shape."""

import torch

from benchmarks.shapes import AnyShape, Conv, Shape, Votes
from capsroute.agreement import call as agreement
from capsroute.context import call as context
from capsroute.runtime.plan import Request


def request_at(shape: AnyShape, device: torch.device, dtype: torch.dtype) -> Request:
    shape = shape.votes if isinstance(shape, Conv) else shape
    B, *_, J, D = shape.out_shape
    if isinstance(shape, Shape):
        return context.Request(device, dtype, B, shape.T, shape.N, J, D, D, D)
    if isinstance(shape, Votes):
        return agreement.Request(device, dtype, "votes", B, shape.inputs_each, J, D, D)
    matrices = {"pair": 0, "output": J, "one": 1}[shape.weights]
    form = "pairs" if shape.weights == "pair" else "shared"
    return agreement.Request(
        device, dtype, form, B, shape.inputs_each, J, D, shape.K, matrices=matrices
    )
