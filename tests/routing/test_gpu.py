"""What only a real card can show."""

import pytest
import torch

from tests.routing.cases import (
    assert_close,
    assert_matches_definition,
    by_definition,
    dtype_of,
    error,
    in_float64,
    make_inputs,
    make_mask,
    needs_gpu,
    on,
    with_gradients,
)

pytestmark = needs_gpu


@pytest.fixture
def on_gpu(backend):
    if backend == "cpu":
        pytest.skip("cpu does not run on a GPU")
    return backend


def test_graph_capture_at_a_length_not_seen_in_warm_up(on_gpu):
    def step(inputs, d_out):
        return with_gradients(on(on_gpu), inputs, d_out)

    inputs, d_out = (
        make_inputs(on_gpu, T=17, N=40),
        torch.randn(2, 17, 1, 16).to("cuda", dtype_of(on_gpu)),
    )
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(make_inputs(on_gpu, T=5), d_out[:, :5].contiguous())
    with torch.cuda.graph(graph, stream=stream):
        found = step(inputs, d_out)
    inputs[0].normal_()
    graph.replay()
    assert_close(found, step(inputs, d_out))


def test_a_side_stream_without_synchronisation(on_gpu):
    inputs, d_out = make_inputs(on_gpu), torch.randn(2, 3, 1, 16).to("cuda", dtype_of(on_gpu))
    function = on(on_gpu, mask=make_mask(inputs))
    wanted = with_gradients(function, inputs, d_out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(x) for x in inputs]
        torch.cuda._sleep(50_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = with_gradients(function, list(map(torch.Tensor.copy_, late, inputs)), d_out)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(found, wanted)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(on_gpu):
    assert_matches_definition(on_gpu, [x.to("cuda:1") for x in make_inputs(on_gpu)])


def test_a_mask_left_on_the_cpu(on_gpu):
    inputs = make_inputs(on_gpu)
    with pytest.raises(ValueError, match=r"^mask must be on cuda"):
        on(on_gpu, mask=make_mask(inputs).cpu())(*inputs)


def test_tf32_follows_pytorchs_switch(on_gpu, monkeypatch):
    if dtype_of(on_gpu) != torch.float32:
        pytest.skip("the plan takes no float32")
    inputs = make_inputs(on_gpu, T=16, N=64, Dm=128, Du=128)
    wanted = by_definition(*in_float64(inputs))
    exact = error(on(on_gpu)(*inputs), wanted)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert exact < 2e-5 < error(on(on_gpu)(*inputs), wanted) < 2e-2
