"""A bad call names the argument, what came and what is wanted; "auto" explains a slow choice."""

import warnings

import pytest
import torch

import capsroute
from capsroute.runtime import backends
from tests.routing.cases import (
    NAMES,
    by_definition,
    device_of,
    is_near,
    make_inputs,
    on,
)


@pytest.mark.parametrize(
    ("name", "value", "kind", "words"),
    [
        ("context", torch.zeros(2, 16), ValueError, ["[B, T, Dm]", "[2, 16]"]),
        ("context", [[1.0]], TypeError, ["tensor", "list"]),
        ("context", torch.zeros(2, 3, 16).long(), TypeError, ["float32", "int64"]),
        ("context", torch.zeros(2, 3, 16).to_sparse(), TypeError, ["dense"]),
        ("capsules", torch.zeros(3, 7, 16), ValueError, ["B=2", "[3, 7, 16]"]),
        ("capsules", torch.zeros(2, 7, 16).half(), TypeError, ["float32", "float16"]),
        ("capsules", torch.zeros(2, 7, 16, device="meta"), ValueError, ["meta"]),
        ("vote_weight", torch.zeros(12, 16), ValueError, ["[J, Dv, Du=16]", "[12, 16]"]),
        ("vote_weight", torch.zeros(6, 1, 12, 16), ValueError, ["N=7"]),
        ("vote_weight", torch.zeros(0, 12, 16), ValueError, ["[0, 12, 16]"]),
        ("vote_weight", None, TypeError, ["NoneType"]),
        ("query_weight", torch.zeros(16, 15), ValueError, ["Dm=16", "[16, 15]"]),
        ("gate_weight", torch.zeros(12, 16), ValueError, ["[Dm=16, Dv=12]"]),
        ("gate_weight", torch.zeros(16, 12).double(), TypeError, ["float64"]),
        ("query_bias", torch.zeros(1), ValueError, ["Du=16"]),
        ("gate_bias", 1.0, TypeError, ["float"]),
        ("mask", torch.ones(2, 7), TypeError, ["torch.bool", "float32"]),
        ("mask", torch.ones(7).bool(), ValueError, ["[B=2, N=7]"]),
        ("mask", torch.ones(2, 7, device="meta").bool(), ValueError, ["meta"]),
        ("iterations", 0, ValueError, ["at least 1", "0"]),
        ("iterations", 2.0, TypeError, ["integer", "2.0"]),
        ("iterations", True, TypeError, ["integer"]),
        ("softmax_over", "input", ValueError, ["'inputs'", "'input'"]),
        ("scale", 0.5, ValueError, ["'sqrt'", "0.5"]),
        ("dropout_p", 1.5, ValueError, ["between 0 and 1", "1.5"]),
        ("dropout_p", "0.1", TypeError, ["number"]),
        ("eps", -1, ValueError, ["-1"]),
        ("eps", float("nan"), ValueError, ["nan"]),
        ("backend", "gpu", ValueError, ["'triton'", "'gpu'"]),
    ],
)
def test_bad_argument(backend, name, value, kind, words):
    if isinstance(value, torch.Tensor) and not value.is_meta:
        value = value.to(device_of(backend))
    arguments = dict(
        zip(NAMES, make_inputs(backend, dtype=torch.float32), strict=True), backend=backend
    )
    with pytest.raises(kind) as raised:
        capsroute.context_routing(**arguments | {name: value})
    assert str(raised.value).startswith(name)
    assert all(word in str(raised.value) for word in words), raised.value


BEYOND_THE_KERNELS = [
    ({"Du": 1_025}, {}, "route_dim"),
    ({"Dm": 1_025}, {}, "1025"),
    ({"J": 9}, {}, "up to 8 output capsules"),
    ({}, {"iterations": 9}, "up to 8 iterations"),
]


@pytest.mark.parametrize(("sizes", "options", "words"), BEYOND_THE_KERNELS)
@pytest.mark.kernel
def test_a_named_back_end_never_hands_the_work_on(fused, sizes, options, words):
    inputs = make_inputs(fused, **sizes)
    if fused == "torch":  # It has no limits.
        wanted = by_definition(*(x.double() for x in inputs), **options)
        assert is_near(on(fused, **options)(*inputs), wanted)
        assert capsroute.calls_by_plan() == {"torch": 1}
        return
    with pytest.raises(ValueError, match=words):
        on(fused, **options)(*inputs)


@pytest.mark.kernel
def test_what_only_the_reference_takes(fused):
    with pytest.raises(TypeError, match="float64"):
        on(fused)(*make_inputs(fused, dtype=torch.float64))
    with pytest.raises(ValueError, match="meta"):
        on(fused)(*(x.to("meta") for x in make_inputs(fused)))
    inputs = make_inputs(fused)
    inputs[2] = inputs[2].expand(7, -1, -1, -1)
    with pytest.raises(ValueError, match="vote_weight"):
        on(fused)(*inputs)


def warnings_of_two_calls(inputs, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            out = on("auto", **options)(*inputs)
    assert is_near(out, by_definition(*(x.double() for x in inputs), **options))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("sizes", "options", "words"), BEYOND_THE_KERNELS)
def test_auto_warns_once_of_a_size(require, sizes, options, words):
    require("cpu")
    (message,) = warnings_of_two_calls(make_inputs("cpu", **sizes), **options)
    assert words in message


def test_a_missing_back_end(monkeypatch):
    monkeypatch.setattr(backends.BACKENDS["cpu"], "missing", lambda device=None: "It is away.")
    (message,) = warnings_of_two_calls(make_inputs("cpu"))
    assert "It is away." in message
    assert "cpu" not in capsroute.available_backends()
    with pytest.raises(RuntimeError, match="It is away"):
        on("cpu")(*make_inputs("cpu"))


def test_auto_takes_the_kernel_without_a_word(require):
    require("cpu")
    inputs = make_inputs("cpu")
    assert not warnings_of_two_calls(inputs)
    assert torch.equal(on("auto")(*inputs), on("cpu")(*inputs))


def test_auto_takes_any_device():
    out = on("auto")(*(x.to("meta") for x in make_inputs("cpu", J=2)))
    assert out.is_meta and out.shape == (2, 3, 2, 16)


def test_what_cuda_leaves_to_triton(require):
    require("cuda")
    with pytest.raises(TypeError, match=r"bfloat16, got torch\.float32"):
        on("cuda")(*make_inputs("cuda", dtype=torch.float32))
    with pytest.raises(ValueError, match="softmax_over"):
        on("cuda", softmax_over="outputs")(*make_inputs("cuda", J=2))


@pytest.mark.kernel
def test_this_machine_has_the_back_end(backend):
    assert backend in capsroute.available_backends()
