"""The table of plans, and the op `capsroute::context_routing` that runs them."""

from capsroute.context import cpu, cuda, triton
from capsroute.context.call import Call
from capsroute.context.sample import ContextSample
from capsroute.context.torch import TorchPlan
from capsroute.runtime.library import Operator

PLANS = (
    cpu.Folded("cpu"),
    cpu.Unfolded("cpu.unfolded"),
    triton.TwoPass("triton.two_pass"),
    cuda.Streamed("cuda.streamed"),
    TorchPlan("torch"),
    triton.Bmm("triton.bmm"),
    triton.OnePass("triton.one_pass"),
    cuda.Resident("cuda.resident"),
    cuda.Resident("cuda.paired"),
)
OPERATOR = Operator("context_routing", Call, 7, PLANS, ContextSample)
