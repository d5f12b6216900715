"""The tuner's check of a plan: what it refuses, and what it lets pass."""

from itertools import product

import pytest
import torch

from capsroute.agreement.call import Call as AgreementCall
from capsroute.context.call import Call
from capsroute.runtime.cache import Key
from capsroute.runtime.oracle import SAMPLES, Oracle
from capsroute.runtime.plan import plans_for
from tests.routing.cases import agree_on, by_procedure, is_near

DTYPES = torch.float32, torch.float16, torch.bfloat16
KINDS = "context", "votes", "shared", "pairs"


def like(kind, dtype, over="inputs", B=2, N=50, J=3, D=16, K=16, masked=False):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    mask = empty(B, N) if masked else None
    if kind == "context":
        tensors = empty(B, 4, D), empty(B, N, K), empty(K, D), empty(K), empty(J, D, K)
        return Call(
            *tensors, None, empty(J, K, K), mask, None, None, 3, over == "outputs", 0, 1, 1, 1, 1e-6
        )
    inputs = empty(B, N, J, D) if kind == "votes" else empty(B, N, K)
    W = {"shared": empty(J, D, K), "pairs": empty(N, J, D, K)}.get(kind)
    return AgreementCall(
        inputs, None, None, W, None, mask, None, 3, over == "outputs", False, True, 1.0
    )


class Altered:
    """Plain PyTorch in the call's dtype, with something done to its call or to its results."""

    def __init__(self, call, before=lambda call: call, after=lambda x: x, gradient=lambda x: x):
        self.request = call.request().rounded()._replace(device=torch.device("cpu"))
        self.plan = next(plan for plan in plans_for(self.request) if plan.is_oracle)
        self.call, self.before, self.after, self.gradient = call, before, after, gradient
        self.new_tape = self.plan.new_tape

    def forward(self, call, tape):
        return self.after(self.plan.forward(self.before(call), tape))

    def backward(self, *arguments):
        first, *others = self.plan.backward(*arguments)
        return [self.gradient(first), *others]

    def fault(self, with_backward=False):
        key = Key("auto", self.request, with_backward, isinstance(self.call, Call), False)
        return Oracle(SAMPLES[self.request.operator](key, self.call)).fault(self)


def widths(call):
    return call.out_shape[-1], call[isinstance(call, Call)].shape[-1]


def without_one_sample(x):
    return x.index_fill(0, torch.tensor(700), 0)


@pytest.mark.parametrize(("kind", "dtype"), list(product(KINDS, DTYPES)))
def test_one_wrong_sample_of_1024_is_refused(kind, dtype):
    call = like(kind, dtype, B=1_024, N=16, J=1)
    assert Altered(call).fault(with_backward=True) is None
    assert "in its result" in Altered(call, after=without_one_sample).fault()
    assert "in a gradient" in Altered(call, gradient=without_one_sample).fault(with_backward=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "factor"), list(zip(DTYPES, [1.001, 1.02, 1.04], strict=True)))
def test_each_dtype_has_its_own_tolerance(kind, dtype, factor):
    assert "relative error" in Altered(like(kind, dtype), after=lambda x: x * factor).fault()


@pytest.mark.parametrize(("kind", "masked"), list(product(KINDS, [False, True])))
def test_dropping_the_last_of_thousands_of_capsules_is_refused(kind, masked):
    def without_the_last(call):
        U = call.capsules if kind == "context" else call.inputs
        mask = (torch.arange(U.shape[1]) < U.shape[1] - 1).expand(U.shape[:2])
        return call._replace(mask=mask if call.mask is None else mask & call.mask)

    call = like(kind, torch.bfloat16, N=6_272, masked=masked)
    assert Altered(call).fault() is None
    assert Altered(call, before=without_the_last).fault()


@pytest.mark.parametrize("N", [36, 1_152])
@pytest.mark.parametrize(("kind", "over"), list(product(KINDS, ["inputs", "outputs"])))
def test_a_plan_that_ignores_agreement_is_refused(kind, over, N):
    def without_agreement(call):
        if kind == "context":
            return call._replace(vote_weight=call.gram_weight * 0)
        return call._replace(iterations=1)

    assert Altered(like(kind, torch.bfloat16, over, N=N), before=without_agreement).fault()


@pytest.mark.parametrize(("kind", "dtype"), list(product(KINDS, DTYPES[1:])))
@pytest.mark.parametrize(("D", "K"), [(1, 1), (2, 2), (16, 1), (1, 16), (3, 2), (16, 8)])
def test_narrow_widths_are_checked_as_they_are_and_pass(kind, dtype, D, K):
    for B, over in product([1, 64], ["inputs", "outputs"]):
        call, seen = like(kind, dtype, over, B=B, N=5, D=D, K=K), []
        plan = Altered(call, before=lambda x, seen=seen: seen.append(widths(x)) or x)
        assert plan.fault(with_backward=True) is None and set(seen) == {widths(call)}


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 5_256), (torch.float16, 200_000)])
def test_plain_pytorch_does_not_round_its_couplings(dtype, count):
    votes = (torch.randn(1, count, 2, 16) / 6).to(dtype)
    options = {"softmax_over": "inputs", "squash_output": False}
    wanted = by_procedure(votes.double(), None, **options)
    assert is_near(agree_on("torch", **options)(votes), wanted, roundings=0.5)
