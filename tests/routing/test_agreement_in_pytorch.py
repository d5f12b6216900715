"""Routing by agreement among the rest of PyTorch: its module, its errors and its huge sizes."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from capsroute import DynamicRouting, dynamic_routing
from capsroute.agreement.call import Call
from capsroute.agreement.op import OPERATOR
from capsroute.runtime import dispatch
from tests.routing.cases import (
    agree_on,
    assert_close,
    assert_matches_procedure,
    by_procedure,
    check_ops,
    device_of,
    error,
    in_float64,
    is_near,
    is_simulated,
    make_votes,
    needs_gpu,
    placed_for,
    with_gradients,
)


@pytest.fixture
def kernel(agreeing):
    if agreeing == "reference":
        pytest.skip("the reference is no kernel")
    return agreeing


@pytest.fixture
def on_gpu(agreeing):
    if agreeing == "cpu":
        pytest.skip("cpu does not run on a GPU")
    return agreeing


def make_capsules(backend, B=2, count=7):
    capsules = torch.randn(B, count, 6, device=device_of(backend))
    return capsules, capsules[..., 0] < 1


def test_the_module_routes_its_votes(any_layer):
    agreeing, weights = any_layer
    num_inputs = 7 if weights == "pair" else None
    options = {"iterations": 2, "softmax_over": "inputs", "squash_output": False}
    module = DynamicRouting(
        6, 5, 3, num_inputs, learn_logits=bool(num_inputs), **options, **placed_for(agreeing)
    )
    capsules, mask = make_capsules(agreeing)
    votes = (module.vote_weight @ capsules[:, :, None, :, None])[..., 0]
    out = module(capsules.masked_fill(~mask[..., None], float("nan")), mask)
    assert is_near(out, by_procedure(votes, module.initial_logits, mask=mask, **options))
    out.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in module.parameters())
    assert module.chosen_backend() == agreeing


def test_autocast_with_backward_outside_it(agreeing):
    inputs = make_votes(agreeing)

    def function(*tensors):
        with torch.autocast(device_of(agreeing), torch.bfloat16):
            return agree_on(agreeing)(*tensors)

    found = with_gradients(function, inputs)
    assert [x.dtype for x in found] == [torch.bfloat16, torch.float32, torch.float32]
    wanted = with_gradients(by_procedure, in_float64(inputs))
    assert max(map(error, found, wanted)) < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("with_tape", [True, False])
@pytest.mark.kernel
@pytest.mark.long_in_emulation
@pytest.mark.compiles
def test_opcheck(kernel, with_tape):
    tensors = make_votes(kernel, D=10)
    call = None, None, None, tensors[0][:, :, 0, 0] < 0.2, None, 2, True, False, True, 1.0
    check_ops(OPERATOR, Call(*tensors, *call), kernel, with_tape)


@pytest.mark.compiles
def test_compiled_once_and_exported_for_every_size(sharing):
    torch.compiler.reset()
    module = DynamicRouting(6, 5, 3, **placed_for(sharing))
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    shapes = dict(enumerate(torch.export.dims("B", "I")))
    example = make_capsules(sharing, 4, 7)
    exported = torch.export.export(module, example, dynamic_shapes=(shapes, shapes)).module()

    def check(capsules, mask):
        wanted = with_gradients(lambda u: module(u, mask), [capsules])
        for function in (compiled, exported):
            assert_close(with_gradients(lambda u, f=function: f(u, mask), [capsules]), wanted)

    check(*example)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*make_capsules(sharing, 2, 17))


def test_activation_checkpointing(agreeing):
    function, inputs = agree_on(agreeing), make_votes(agreeing)
    found = with_gradients(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs)
    assert all(map(torch.equal, found, with_gradients(function, inputs)))


def test_higher_and_forward_derivatives_are_right_or_raise(kernel):
    votes = make_votes(kernel)[0].requires_grad_()
    (gradient,) = torch.autograd.grad(agree_on(kernel)(votes).sum(), votes, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()
    point = (votes.detach(),), (torch.randn_like(votes),)
    wanted = torch.func.jvp(lambda x: by_procedure(x, None), *point)[1]
    with dispatch.force_plan("reference"):
        assert is_near(torch.func.jvp(agree_on("auto"), *point)[1], wanted)
    with pytest.raises(RuntimeError, match="reference"):
        torch.func.jvp(agree_on(kernel), *point)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"votes": torch.ones(2, 3, 4)}, ValueError, r"votes must have shape \[B, I, J, D\]"),
        ({"votes": torch.ones(2, 7, 0, 4)}, ValueError, "only B and I may be 0"),
        ({"votes": torch.ones(2, 7, 3, 4).long()}, TypeError, "votes must be float32"),
        ({"initial_logits": torch.ones(3, 7)}, ValueError, r"\[I=7, J=3\], got \[3, 7\]"),
        ({"initial_logits": torch.ones(7, 3).double()}, TypeError, "initial_logits must be"),
        ({"mask": torch.ones(2, 7)}, TypeError, "mask must be torch.bool"),
        ({"mask": torch.ones(2, 3).bool()}, ValueError, r"mask must have shape \[B=2, I=7\]"),
        ({"mask": torch.ones(2, 7, device="meta").bool()}, ValueError, "mask must be on cpu"),
        (
            {"initial_logits": torch.ones(3, 7, 3)},
            ValueError,
            r"\[B=2, I=7, J=3\], got \[3, 7, 3\]",
        ),
        ({"output_mask": torch.ones(2, 7).bool()}, ValueError, r"output_mask .* \[B=2, J=3\]"),
        ({"output_mask": torch.ones(2, 3)}, TypeError, "output_mask must be torch.bool"),
        ({"input_weights": torch.ones(2, 3)}, ValueError, r"input_weights .* \[B=2, I=7\]"),
        ({"input_weights": torch.ones(2, 7).bool()}, TypeError, "input_weights must be float32"),
        ({"squash_constant": 0}, ValueError, "squash_constant must be positive"),
        ({"return_couplings": 1}, TypeError, "return_couplings must be True or False"),
        ({"iterations": 0}, ValueError, "iterations must be at least 1"),
        ({"softmax_over": "votes"}, ValueError, "softmax_over"),
        ({"detach": "no"}, TypeError, "detach must be True or False"),
        ({"backend": "cuda"}, ValueError, '"cuda" has no kernel for dynamic_routing'),
    ],
)
def test_a_bad_call(change, kind, message):
    with pytest.raises(kind, match=message):
        dynamic_routing(**{"votes": torch.ones(2, 7, 3, 4)} | change)


def test_a_bad_module_call():
    with pytest.raises(ValueError, match="learn_logits needs num_inputs"):
        DynamicRouting(6, 5, 3, learn_logits=True)
    with pytest.raises(ValueError, match=r"\[B, I=8, input_dim=6\], got \[2, 7, 6\]"):
        DynamicRouting(6, 5, 3, 8)(torch.ones(2, 7, 6))


def test_beyond_the_fused_sizes_auto_warns_once_and_a_named_back_end_raises(kernel):
    if kernel == "torch":
        pytest.skip("torch takes any size")
    votes, _ = make_votes(kernel, J=1_025)
    with pytest.raises(ValueError, match=r"J up to (256|1024), got 1025"):
        agree_on(kernel)(votes)
    with warnings.catch_warnings(record=True) as caught, dispatch.force_plan("reference"):
        warnings.simplefilter("always")
        assert all(torch.equal(dynamic_routing(votes), agree_on("reference")(votes)) for _ in "ab")
    assert len(caught) == 1 and "got 1025" in str(caught[0].message)


@needs_gpu
def test_a_graph_captured_on_a_side_stream_at_a_new_size(on_gpu):
    inputs, d_out = make_votes(on_gpu, count=40), torch.randn(2, 3, 16, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(agree_on(on_gpu), make_votes(on_gpu), d_out)
    with torch.cuda.graph(graph, stream=stream):
        found = with_gradients(agree_on(on_gpu), inputs, d_out)
    inputs[0].normal_(0, 0.25)
    graph.replay()
    assert_close(found, with_gradients(agree_on(on_gpu), inputs, d_out))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(on_gpu):
    assert_matches_procedure(on_gpu, [x.to("cuda:1") for x in make_votes(on_gpu)])


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(65_537, 3, 2, 16), (2**13 + 1, 128, 4, 512)])
def test_many_samples_and_votes_past_two_to_the_31_elements(kernel, sizes):
    if is_simulated(kernel):
        pytest.skip(f"{kernel} would take hours without a GPU")
    if kernel == "torch" and sizes[3] == 512:
        pytest.skip("its temporaries would need over 30 GB")
    torch.use_deterministic_algorithms(False)  # Spares filling 9 GB with NaN.
    last, _ = make_votes(kernel, 1, *sizes[1:])
    votes = last.new_zeros(sizes)
    votes[-1] = last[0]
    function = lambda x: agree_on(kernel, iterations=2)(x)[-1:]  # noqa: E731
    out, d_votes = with_gradients(function, [votes])
    assert_close([out, d_votes[-1:]], with_gradients(function, [last]))
