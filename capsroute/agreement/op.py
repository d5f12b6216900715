"""The table of plans, and the op `capsroute::dynamic_routing` that runs them."""

from capsroute.agreement import cpu, triton
from capsroute.agreement.call import Call
from capsroute.agreement.sample import AgreementSample
from capsroute.agreement.torch import TorchShared, TorchVotes
from capsroute.agreement.with_votes import WithVotes
from capsroute.runtime.library import Operator

FROM_VOTES = (
    triton.PerSample("triton.per_sample"),
    TorchVotes("torch"),
    triton.TritonPlan("triton.split"),
)
PLANS = (
    cpu.GivenVotes("cpu"),
    cpu.AcrossSamples("cpu.across_samples"),
    cpu.SharedWeights("cpu"),
    cpu.OwnVotes(cpu.AcrossSamples("cpu.few_votes")),
    cpu.PairedWeights("cpu"),
    cpu.OwnVotes(cpu.GivenVotes("cpu.with_votes")),
    *FROM_VOTES,
    *map(WithVotes, FROM_VOTES),
    TorchShared("torch"),
    triton.Shared("triton.shared"),
    triton.Paired("triton.paired"),
)
OPERATOR = Operator("dynamic_routing", Call, 5, PLANS, AgreementSample)
