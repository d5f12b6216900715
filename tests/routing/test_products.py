"""`linear` by our kernels equals PyTorch's, and leaves to PyTorch all that is not ordinary."""

import pytest
import torch
from torch.nn import functional

from capsroute.runtime import products
from tests.routing.cases import assert_close, in_float64, is_near, with_gradients
from tests.routing.test_cpu_kernels import instruction_set  # noqa: F401


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """As on an AMD processor, and for calls of any size."""
    launch, names = products.launch, []
    monkeypatch.setattr(products, "_outruns_mkl", lambda: True)
    monkeypatch.setattr(products, "WORTH_A_LAUNCH", 1)
    monkeypatch.setattr(products, "WORTH_AUTOGRAD", 1)
    monkeypatch.setattr(products, "launch", lambda *x: (names.append(x[0]), launch(*x)))
    return names


@pytest.mark.parametrize(
    ("rows", "K", "M"), [((), 700, 5), ((3,), 3, 70), ((7, 31), 37, 45), ((2, 3, 9), 301, 130)]
)
def test_forward_and_backward(rows, K, M, launches):
    torch.set_num_threads(2)
    inputs = [torch.randn(*rows, 2 * K)[..., ::2], torch.randn(K, M).T, torch.randn(M)]
    wanted = with_gradients(functional.linear, in_float64(inputs))
    assert_close(with_gradients(products.linear, inputs), wanted)
    assert is_near(products.linear(*inputs), wanted[0])
    assert launches == ["linear", "linear_backward", "linear"]


@pytest.mark.parametrize("learner", [0, 1, 2])
def test_one_tensor_learns(learner):
    inputs = [torch.randn(9, 20), torch.randn(7, 20), torch.randn(7)]
    leaf = inputs[learner].requires_grad_()
    found, wanted = (
        torch.autograd.grad(f(*inputs).square().sum(), leaf)
        for f in (products.linear, functional.linear)
    )
    assert is_near(*found, *wanted)


def test_second_derivatives_and_batches_of_gradients(launches):
    x, W = leaves = [torch.randn(3, 2, 20).requires_grad_(), torch.randn(7, 20).requires_grad_()]
    d_ys = torch.randn(4, 3, 2, 7)

    def derivatives(linear):
        first = torch.autograd.grad(linear(x, W).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(d.square().sum() for d in first), leaves)
        return *second, *torch.autograd.grad(linear(x, W), leaves, d_ys, is_grads_batched=True)

    assert all(map(is_near, derivatives(products.linear), derivatives(functional.linear)))
    assert launches.count("linear") == 2


def test_what_is_not_ordinary_is_left_to_pytorch(launches):
    x, W = torch.randn(9, 20), torch.randn(7, 20)
    with torch.autocast("cpu"):
        assert products.linear(x, W).dtype == torch.bfloat16
    assert is_near(torch.vmap(products.linear, (0, None))(x, W), x @ W.T)
    assert products.linear(x.double(), W.double()).dtype == torch.float64
    for arguments in (x, W.T), (x, W.double()), (x, W, torch.randn(8)):
        with pytest.raises(RuntimeError):
            products.linear(*arguments)
    assert not launches
