"""`DynamicRouting` on every plan: it equals Procedure 1 on the votes that it need not form."""

from functools import partial
from statistics import median

import pytest
import torch
import torch._functorch.config

import capsroute
from capsroute import DynamicRouting
from capsroute.agreement.call import Call
from capsroute.agreement.op import OPERATOR
from capsroute.runtime import dispatch
from tests.routing.cases import (
    HARD_GRADIENT_TOLERANCE,
    agree_on,
    assert_close,
    by_procedure,
    check_ops,
    device_of,
    error,
    in_float64,
    is_near,
    is_simulated,
    with_gradients,
)

pytestmark = pytest.mark.kernel

SETTINGS = "iterations", "softmax_over", "detach", "squash_output", "squash_constant"
SETTINGS += "accumulate", "similarity"


def make_layer_inputs(backend, weights, B=2, count=7, K=8, J=3, D=16, dtype=torch.float32):
    """Capsules, the weight, logits for each sample, and the inputs' weights."""
    matrices = {"pair": (count, J), "output": (J,), "one": (1,)}[weights]
    tensors = torch.randn(B, count, K), torch.randn(*matrices, D, K) / (K * D) ** 0.5
    tensors += torch.randn(B, count, J), torch.rand(B, count) + 0.5
    return [x.to(device_of(backend), dtype) for x in tensors]


def layer_on(backend, U, W, logits=None, input_weights=None, bias=None, **options):
    J, count = W.shape[-3] if logits is None else logits.shape[-1], len(W) if W.dim() == 4 else None
    settings = {name: options.pop(name) for name in SETTINGS if name in options}
    sizes, is_one = (W.shape[-1], W.shape[-2], J, count), W.shape[-3] < J
    layer = DynamicRouting(*sizes, one_matrix=is_one, backend=backend, device="meta", **settings)
    del layer.vote_weight, layer.bias
    layer.vote_weight, layer.bias = W, bias
    return layer(U, initial_logits=logits, input_weights=input_weights, **options)


def by_votes(U, W, logits=None, input_weights=None, bias=None, **options):
    if (mask := options.get("mask")) is not None:
        U = U.where(mask[..., None], 0)
    votes = (W @ U[:, :, None, :, None])[..., 0]
    return by_procedure(votes, logits, input_weights=input_weights, bias=bias, **options)


def check(backend, inputs, **options):
    found = with_gradients(partial(layer_on, backend, **options), inputs)
    wanted = with_gradients(partial(by_votes, **options), in_float64(inputs))
    assert_close(found, wanted, *[HARD_GRADIENT_TOLERANCE] * (options.get("iterations", 3) > 3))
    return found


def random_masks(inputs, J):
    (B, count, _), device = inputs[0].shape, inputs[0].device
    return {
        "mask": (torch.rand(B, count) < 0.7).to(device),
        "output_mask": (torch.arange(J) < torch.randint(1, J + 1, (B, 1))).to(device),
    }


CASES = [
    ({}, "", {}),
    ({"count": 21, "K": 5, "J": 5, "D": 7}, "masks logits weights", {"squash_constant": 0.5}),
    ({"count": 19, "K": 16, "D": 20}, "masks logits weights", {"softmax_over": "inputs"}),
    ({"B": 19, "count": 3, "J": 2}, "logits", {"detach": True, "iterations": 2}),
    ({"J": 2}, "masks weights", {"detach": True, "softmax_over": "inputs", "squash_output": False}),
    ({"B": 1, "count": 1, "K": 1, "J": 1, "D": 2}, "weights", {"iterations": 1}),
    ({"B": 1, "count": 5, "J": 17, "D": 3}, "masks", {"iterations": 5, "squash_output": False}),
]


def check_case(backend, weights, sizes, extras, options):
    U, W, logits, input_weights = inputs = make_layer_inputs(backend, weights, **sizes)
    masks = random_masks(inputs, logits.shape[2]) if "masks" in extras else {}
    for x in (U, logits, input_weights) if masks else ():
        x[~masks["mask"]] = torch.nan
    logits = logits if "logits" in extras or weights == "one" else None
    check(
        backend, [U, W, logits, input_weights if "weights" in extras else None], **masks, **options
    )


@pytest.mark.parametrize("weights", ["output", "one"])
@pytest.mark.parametrize(
    ("sizes", "extras", "options"), [*CASES, ({"count": 9, "K": 70, "D": 140}, "masks", {})]
)
def test_shared_weights(sharing, weights, sizes, extras, options):
    check_case(sharing, weights, sizes, extras, options)


@pytest.mark.parametrize(("sizes", "extras", "options"), CASES)
@pytest.mark.makes_votes
def test_a_matrix_for_each_pair(pairing, sizes, extras, options):
    check_case(pairing, "pair", sizes, extras, options)


def test_wide_capsules_with_a_matrix_for_each_pair(agreeing):
    plan = dispatch.forced["forward"]
    plan = {"cpu": "cpu.with_votes", "cpu.across_samples": "cpu.few_votes"}.get(plan, plan)
    with dispatch.force_plan(plan):
        check_case(agreeing, "pair", {"K": 20}, "masks logits weights", {})


def test_the_forced_plan_runs(request, any_layer):
    backend, weights = any_layer
    layer_on(backend, *make_layer_inputs(backend, weights))
    assert capsroute.calls_by_plan() == {request.node.callspec.params["any_layer"][0]: 1}


@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_votes_shared_by_all_outputs(sharing, over):
    if dispatch.forced["forward"] in ("cpu.with_votes", "cpu.few_votes"):
        pytest.skip("there is no weight to make the votes with")
    U, _, logits, input_weights = inputs = make_layer_inputs(sharing, "one", K=20)
    options = random_masks(inputs, 3) | {"softmax_over": over}

    def route(function, votes, logits, input_weights):
        return function(votes, logits, input_weights=input_weights, **options)

    for inputs in ([U[:, :, None], logits, input_weights], [U[:, :, None], logits[0], None]):
        found = with_gradients(partial(route, agree_on(sharing)), inputs)
        assert_close(found, with_gradients(partial(route, by_procedure), in_float64(inputs)))


@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_nothing_present_gives_zeros(any_layer, over):
    backend, weights = any_layer
    inputs = make_layer_inputs(backend, weights, B=3)
    masks = random_masks(inputs, 3)
    masks["mask"][0] = masks["output_mask"][1] = False
    out, d_U, _, d_logits, d_weights = check(backend, inputs, **masks, softmax_over=over)
    assert not any(x[:2].any() for x in (out, d_U, d_logits, d_weights))
    assert not out[~masks["output_mask"]].any() and out[2, 0].all()


def test_no_samples_or_no_inputs(any_layer):
    backend, weights = any_layer
    for sizes in [{"B": 0}] + [{"count": 0}] * (weights != "pair"):
        assert not any(
            x.any() for x in check(backend, make_layer_inputs(backend, weights, **sizes))
        )


@pytest.mark.parametrize("iterations", [1, 3])
def test_the_couplings(any_layer, iterations):
    backend, weights = any_layer
    inputs = make_layer_inputs(backend, weights, D=5)
    options = random_masks(inputs, 3) | {"iterations": iterations, "squash_constant": 0.5}
    wanted = by_votes(*in_float64(inputs), **options, return_couplings=True)
    for needs_gradient in (False, True):
        inputs[0].requires_grad_(needs_gradient)
        out, c = layer_on(backend, *inputs, **options, return_couplings=True)
        assert is_near(out, wanted[0]) and is_near(c, wanted[1]) and not c[wanted[1] == 0].any()
        assert out.requires_grad == needs_gradient and not c.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.long_in_emulation
def test_half_precision_beside_the_definition_in_that_dtype(any_layer, dtype):
    (backend, weights), ours, theirs = any_layer, [], []
    for _ in range(10):
        inputs = make_layer_inputs(backend, weights, B=1, count=12, J=2, dtype=dtype)
        exact = with_gradients(by_votes, in_float64(inputs))
        found = with_gradients(partial(layer_on, backend), inputs)
        ours.append(list(map(error, found, exact)))
        theirs.append(list(map(error, with_gradients(by_votes, inputs), exact)))
    assert all(x.dtype == dtype for x in found)
    for i, factor in enumerate((2, 3, 3, 3, 3)):
        assert median(e[i] for e in ours) <= factor * median(e[i] for e in theirs)


def test_any_strides_and_samples_that_stay_apart(any_layer):
    backend, weights = any_layer
    inputs = make_layer_inputs(backend, weights, K=16)
    wanted = check(backend, inputs)
    moved = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs]
    assert_close(check(backend, moved), wanted)
    assert all(map(torch.equal, moved, inputs))
    inputs[0][0, 3] = torch.nan
    out = layer_on(backend, *inputs)
    assert out[0].isnan().all() and is_near(out[1], wanted[0][1])


@pytest.mark.long_in_emulation
def test_the_same_bits_every_time(any_layer):
    backend, weights = any_layer
    is_slow = is_simulated(backend)
    inputs = make_layer_inputs(backend, weights, B=2 if is_slow else 150, count=20)
    run = partial(with_gradients, partial(layer_on, backend), inputs)
    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(1 if is_slow else 20))


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("weights", ["output", "one", "pair"])
@pytest.mark.parametrize("over", ["inputs", "outputs"])
def test_any_number_of_threads(require, threads, weights, over):
    require("cpu")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for sizes in ({"B": 1, "count": 70}, {"B": 140, "count": 5, "D": 150}):
            check_case("cpu", weights, sizes, "masks logits weights", {"softmax_over": over})
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("weights", ["output", "pair"])
def test_1024_outputs_and_beyond(require, weights):
    require("cpu")
    check_case("cpu", weights, {"J": 1_024, "count": 20}, "masks logits", {})
    with pytest.warns(UserWarning, match="J up to 1024"):
        check("auto", make_layer_inputs("cpu", weights, J=1_025))


@pytest.mark.parametrize(
    ("name", "weights"), [("cpu", "output"), ("cpu", "pair"), ("reference", "output")]
)
def test_the_votes_are_never_stored(require, name, weights):
    require(name)
    B, count, J, D = 64, 200, 16, 32
    inputs = make_layer_inputs("cpu", weights, B, count, 8, J, D)[:2]
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(partial(layer_on, name), inputs)
    sizes = [e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert 0 < max(sizes) < 4 * B * count * J * D / 2


@pytest.mark.long_in_emulation
@pytest.mark.compiles
def test_opcheck(any_layer):
    backend, weights = any_layer
    if backend == "reference":
        pytest.skip("the reference is no op")
    U, W, logits, input_weights = inputs = make_layer_inputs(backend, weights, count=3, J=2, D=5)
    tensors = U, logits, input_weights, W, None
    call = *random_masks(inputs, 2).values(), 2, True, False, True, 1.0
    check_ops(OPERATOR, Call(*tensors, *call), backend)


# By default, torch.compile supposes that backward too will run under autocast.
@torch._functorch.config.patch(backward_pass_autocast="off")
@pytest.mark.long_in_emulation
@pytest.mark.compiles
@pytest.mark.first_case
def test_compiled_with_couplings_under_autocast(any_layer):
    backend, weights = any_layer
    torch.compiler.reset()
    U, _, logits, input_weights = inputs = make_layer_inputs(backend, weights, B=4)
    count = 7 if weights == "pair" else None
    layer = DynamicRouting(8, 16, 3, count, backend=backend, device=U.device)
    options = random_masks(inputs, 3) | {"initial_logits": logits, "input_weights": input_weights}
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast(U.device.type, torch.bfloat16):
        found, wanted = (f(U, **options, return_couplings=True) for f in (compiled, layer))
    assert [x.dtype for x in found] == [torch.bfloat16] * 2 and all(map(is_near, found, wanted))
    gradients = [torch.autograd.grad(x[0].sum(), layer.vote_weight)[0] for x in (found, wanted)]
    assert gradients[0].dtype == torch.float32 and is_near(*gradients)


def test_the_calls_logits_are_added_to_the_learnt_ones():
    layer, (U, _, logits, _) = (
        DynamicRouting(8, 16, 3, 7, learn_logits=True),
        make_layer_inputs("cpu", "pair"),
    )
    torch.nn.init.normal_(layer.initial_logits)
    wanted = by_votes(U, layer.vote_weight, logits + layer.initial_logits)
    assert is_near(layer(U, initial_logits=logits), wanted)


def test_what_one_matrix_refuses():
    with pytest.raises(ValueError, match="num_inputs must be None with one_matrix"):
        DynamicRouting(8, 16, 3, 7, one_matrix=True)
    with pytest.raises(ValueError, match="all outputs would be equal"):
        DynamicRouting(8, 16, 3, one_matrix=True)(torch.ones(2, 7, 8))
    assert DynamicRouting(8, 16, 1, one_matrix=True)(torch.ones(2, 7, 8)).shape == (2, 1, 16)


def test_squash():
    s = torch.tensor([[3.0, 0.0], [4.0, 0.0]], requires_grad=True)
    v = capsroute.squash(s, dim=0, constant=0.5)
    assert torch.allclose(v, torch.tensor([[15 / 25.5, 0], [20 / 25.5, 0]]))
    assert torch.autograd.grad(v.sum(), s)[0].isfinite().all()
    assert capsroute.squash(torch.tensor([600.0, 800.0]).half()).tolist() == pytest.approx(
        [0.6, 0.8], abs=1e-3
    )
    with pytest.raises(ValueError, match="constant must be positive"):
        capsroute.squash(s, constant=0)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -torch.inf])
def test_padding_that_is_given_as_logits(any_layer, fill):
    backend, weights = any_layer
    U, W, logits, _ = make_layer_inputs(backend, weights)
    logits[:, 4:] = fill
    check(backend, [U, W, logits])


@pytest.mark.parametrize("scale", [1e4, 1e6])
def test_large_capsules_under_a_softmax_over_inputs(any_layer, scale):
    backend, weights = any_layer
    U, W, *_ = make_layer_inputs(backend, weights, B=5, count=12)
    check(backend, [U * scale, W], softmax_over="inputs")


def test_the_couplings_of_a_matrix_for_each_pair_need_no_votes(require):
    require("cpu")
    layer, U = DynamicRouting(8, 16, 10, 200), torch.randn(32, 200, 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        _, c = layer(U, return_couplings=True)
    sizes = [e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert max(sizes) < 4 * c.nbytes  # The votes are 16 times as large as c.
    layer.backend = "reference"
    assert is_near(c, layer(U, return_couplings=True)[1])


def test_a_refusal_names_the_limit_that_was_passed(require):
    require("cpu")
    with pytest.raises(ValueError, match=r"takes J up to 1024, got 1025\.$"):
        DynamicRouting(8, 8, 1_025, backend="cpu")(torch.randn(2, 5, 8))
