"""The operator among the rest of PyTorch: autocast, compile, export, checkpointing and DDP."""

import io
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from capsroute import RoutingAttention
from capsroute.context.op import OPERATOR
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS
from tests.programs import python
from tests.routing.cases import (
    as_call,
    assert_close,
    by_definition,
    check_ops,
    device_of,
    error,
    folded,
    in_float64,
    is_near,
    make_inputs,
    make_mask,
    make_module,
    on,
    with_gradients,
)
from tests.routing.test_module import make_data


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.kernel
def test_autocast_with_backward_outside_it(backend, dtype):
    inputs = make_inputs(backend, dtype=torch.float32)
    inputs[0] = inputs[0].to(dtype)

    def function(*tensors):
        with torch.autocast(device_of(backend), dtype):
            return on(backend)(*tensors)

    found, wanted = (
        with_gradients(function, inputs),
        with_gradients(by_definition, in_float64(inputs)),
    )
    assert [x.dtype for x in found] == [dtype, *(x.dtype for x in inputs)]
    assert max(map(error, found, wanted)) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_autocast_only_rounds_the_result_where_all_is_computed_in_float32(require, name):
    require(name)
    inputs = make_inputs("cpu")
    with torch.autocast("cpu", torch.float16):
        found = on(name)(*inputs)
    assert torch.equal(found, on(name)(*inputs).half())


@pytest.mark.parametrize("is_prepared", [False, pytest.param(True, marks=pytest.mark.folded)])
def test_a_module_under_autocast(backend, is_prepared):
    module, (context, capsules, mask) = make_module(backend, route_dim=8), make_data(backend)
    wanted = module(context, capsules, mask)
    module, context, capsules = module.float(), context.float(), capsules.float()
    with torch.autocast(device_of(backend), torch.float16):
        given = [module.prepare(capsules, mask)] if is_prepared else [capsules, mask]
        out = module(context, *given)
        out.float().sum().backward()
    assert out.dtype == torch.float32 and error(out, wanted) < 1e-2
    assert all(p.grad.dtype == torch.float32 for p in module.parameters())


@pytest.mark.parametrize("with_tape", [True, False])
@pytest.mark.folded
@pytest.mark.kernel
@pytest.mark.long_in_emulation
@pytest.mark.compiles
def test_opcheck(fused, with_tape):
    inputs = make_inputs(fused, J=2, Dm=10, Du=20)
    check_ops(OPERATOR, folded(as_call(inputs, make_mask(inputs), 2)), fused, with_tape)


@pytest.mark.folded
@pytest.mark.kernel
@pytest.mark.long_in_emulation
@pytest.mark.compiles
def test_compiled_once_for_every_size(backend):
    module = make_module(backend, num_outputs=2)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")

    def check(**sizes):
        *data, mask = make_data(backend, **sizes)
        found = with_gradients(lambda c, u: compiled(c, u, mask), data)
        assert_close(found, with_gradients(lambda c, u: module(c, u, mask), data))

    check(B=6, T=5, N=7)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(B=4, T=17, N=33)


@pytest.mark.folded
@pytest.mark.compiles
@pytest.mark.long
def test_the_function_under_inductor(fused):
    compiled = torch.compile(on(fused, scale="sqrt"), fullgraph=True, dynamic=True)
    for T in (5, 17):
        inputs = make_inputs(fused, T=T, Du=20)
        inputs[0] = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
        assert_close(
            with_gradients(compiled, inputs), with_gradients(on(fused, scale="sqrt"), inputs)
        )


@pytest.mark.folded
@pytest.mark.compiles
def test_compiled_with_dropout_autocast_and_prepared_capsules(backend):
    module, (context, capsules, mask) = make_module(backend, dropout=0.3), make_data(backend)
    results = []
    with torch.autocast(device_of(backend), torch.float16):
        prepared = module.prepare(capsules, mask)
        for function in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
            for pictures in ((prepared,), (capsules, mask)):
                torch.manual_seed(1)
                results.append(function(context, *pictures))
    assert all(error(x, results[0]) < 1e-2 for x in results)


@pytest.mark.folded
@pytest.mark.compiles
def test_compiled_attention(backend):
    attention = make_module(backend, kind=RoutingAttention, batch_first=True)
    query, key, present = make_data(backend)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    arguments = query, key, key, present.float().log()
    assert all(map(is_near, compiled(*arguments), attention(*arguments)))


def test_the_warning_of_auto_breaks_no_graph(monkeypatch):
    monkeypatch.setattr(BACKENDS["cpu"], "missing", lambda device=None: "It is away.")
    inputs = make_inputs("cpu")
    with pytest.warns(UserWarning, match="It is away"):
        out = torch.compile(on("auto"), fullgraph=True, backend="eager")(*inputs)
    assert is_near(out, on("reference")(*inputs))


@pytest.mark.parametrize(
    ("strict", "with_grad"),
    [
        (False, False),
        (True, True),
        pytest.param(False, True, marks=pytest.mark.slow),
        pytest.param(True, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.folded
@pytest.mark.compiles
def test_export_with_dynamic_shapes(backend, strict, with_grad):
    module = make_module(backend, num_outputs=2).eval()
    B, T, N = torch.export.dims("B", "T", "N")
    shapes = {0: B, 1: T}, {0: B, 1: N}, {0: B, 1: N}
    with torch.set_grad_enabled(with_grad):
        program = torch.export.export(
            module, make_data(backend, T=4), None, dynamic_shapes=shapes, strict=strict
        )
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    exported = torch.export.load(saved).module()
    *data, mask = make_data(backend, B=2, T=17, N=40)
    assert_close(
        *(with_gradients(lambda c, u, f=f: f(c, u, mask), data) for f in (exported, module))
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(backend, reentrant):
    function, results = on(backend, dropout_p=0.3), []
    inputs = make_inputs(backend)
    for call in (function, lambda *x: checkpoint(function, *x, use_reentrant=reentrant)):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        call(*leaves).square().sum().backward()
        results.append([x.grad for x in leaves])
    assert all(map(torch.equal, *results))


@pytest.mark.kernel
def test_inference_mode_and_a_retained_graph(backend):
    inputs = [x.requires_grad_() for x in make_inputs(backend)]
    out = on(backend)(*inputs)
    with torch.inference_mode():
        assert torch.equal(on(backend)(*inputs), out)
    twice = [torch.autograd.grad(out.sum(), inputs, retain_graph=True) for _ in range(2)]
    assert all(map(torch.equal, *twice))


def test_the_result_may_be_changed_in_place(backend):
    inputs = make_inputs(backend)
    found = with_gradients(lambda *x: on(backend)(*x).mul_(2), inputs)
    assert_close(found, with_gradients(lambda *x: on(backend)(*x) * 2, inputs))


def test_a_gradient_of_zeros_that_has_no_memory(fused):
    _, *gradients = with_gradients(lambda *x: on(fused)(*x).sgn(), make_inputs(fused))
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.compiles
def test_a_graph_of_static_sizes_takes_the_order_of_an_eager_call(require):
    require("cpu")
    inputs = make_inputs("cpu", B=1, Dm=64, Du=64, Dv=64)
    compiled = torch.compile(on("auto"), fullgraph=True, dynamic=False, backend="aot_eager")
    assert all(map(torch.equal, *(with_gradients(f, inputs) for f in (compiled, on("auto")))))
    assert dispatch.calls_by_plan() == {"cpu.unfolded": 2}


def test_a_gradient_penalty_raises(fused):
    context, *others = make_inputs(fused)
    out = on(fused)(context.requires_grad_(), *others).sum()
    (gradient,) = torch.autograd.grad(out, context, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (out + gradient.square().sum()).backward()


def test_forward_mode_derivatives_are_right_or_raise(backend):
    context, *others = make_inputs(backend)
    tangent = torch.randn_like(context)
    derivative = lambda f: torch.func.jvp(lambda c: f(c, *others), (context,), (tangent,))[1]  # noqa: E731
    with dispatch.force_plan("reference"):
        assert is_near(derivative(on("auto")), derivative(by_definition))
    if backend != "reference":
        with pytest.raises(RuntimeError, match="reference"):
            derivative(on(backend))


@pytest.mark.kernel
def test_no_allocation_grows_as_b_t_n_d(backend, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # Each has a workspace.
    B, T, N, D = 1, 64, 128, 64
    inputs = make_inputs(backend, B=B, T=T, N=N, Dm=D, Du=D)
    with torch.profiler.profile(profile_memory=True) as profile:
        with_gradients(on(backend), inputs)
    sizes = [e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert 0 < max(sizes) < inputs[0].itemsize * B * T * N * D


@pytest.mark.long
def test_distributed_data_parallel(request, tmp_path):
    names = request.config.getoption("--backends").split(",")
    python("-m", "tests.routing.ddp_program", tmp_path / "rendezvous", *names)


@pytest.mark.long
def test_dtensors_take_the_reference():
    program = """
import torch, capsroute
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
mesh, context, capsules = init_device_mesh("cpu", (1,)), torch.randn(2, 5, 8), torch.randn(2, 7, 6)
mask = torch.rand(2, 7) < 0.7
for module, inputs in (
    (capsroute.ContextRouting(8, 6, bias=False), (context, capsules, mask)),
    (capsroute.DynamicRouting(6, 4, 3), (capsules, mask)),
):
    wanted = module(*inputs)
    (d_wanted,) = torch.autograd.grad(wanted.sum(), module.vote_weight)
    sharded = [distribute_tensor(x, mesh, [Shard(0)]) for x in inputs]
    found = distribute_module(module, mesh)(*sharded)
    found.sum().backward()
    torch.testing.assert_close(found.full_tensor(), wanted)
    torch.testing.assert_close(module.vote_weight.grad.full_tensor(), d_wanted)
print(capsroute.calls_by_plan()["reference"])
"""
    assert int(python("-c", program).stdout) >= 2
