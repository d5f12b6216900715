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
    GIVEN := cpu.GivenVotes("cpu"),
    ACROSS := cpu.AcrossSamples("cpu.across_samples"),
    FEW := cpu.FewInputs("cpu.few_inputs"),
    OUTPUTS := cpu.AcrossOutputs("cpu.across_outputs"),
    SHARED := cpu.SharedWeights("cpu"),
    cpu.PairedWeights("cpu"),
    cpu.OwnVotes("cpu.with_votes", GIVEN),
    cpu.OwnVotes("cpu.with_votes", SHARED),
    cpu.OwnVotes("cpu.few_votes", ACROSS),
    cpu.OwnVotes("cpu.few_inputs", FEW),
    cpu.OwnVotes("cpu.across_outputs", OUTPUTS),
    cpu.OneIteration("cpu.one_iteration"),
    cpu.SamplesLast("cpu.one_iteration"),
    *FROM_VOTES,
    *map(WithVotes, FROM_VOTES),
    TorchShared("torch"),
    triton.Shared("triton.shared"),
    triton.Paired("triton.paired"),
)
OPERATOR = Operator("dynamic_routing", Call, 5, PLANS, AgreementSample)
