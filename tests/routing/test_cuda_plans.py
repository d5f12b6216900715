"""What is particular to the plans of `cuda`: resident capsules, pairs of tiles, a common tape."""

import pytest
import torch

from capsroute.context import cuda
from capsroute.context.reference import capsule_statistics
from capsroute.context.tape import SCORE_PADDING
from capsroute.runtime import dispatch
from capsroute.runtime.backends import BACKENDS, CPU_PADDING
from tests.plans import CONTEXT, plan_named, request_for
from tests.routing.cases import (
    as_call,
    assert_matches_definition,
    error,
    folded,
    make_inputs,
    make_mask,
)

PLANS = "cuda.resident", "cuda.paired"
on_the_host = pytest.mark.skipif(
    torch.cuda.is_available(), reason="only the emulator's shared memory can be resized"
)


@pytest.fixture(autouse=True)
def needs_cuda(require):
    require("cuda")


@pytest.fixture(autouse=True)
def without_the_fused_tail(monkeypatch):
    """The operator's suite tests it, and in Triton's interpreter it would take most of the time."""
    monkeypatch.setattr(cuda.Resident, "weight_gradients", cuda.Streamed.weight_gradients)


def shared_bytes(name, width, slabs):
    """For each tile two operands and two buffers of partial sums, then the slabs of capsules."""
    tiles = 2 if name == "cuda.paired" else 1
    return tiles * 2 * 16 * (width * 2 + width // 32 * 4) + slabs * 32 * width * 2


def make_call(masked=True, with_statistics=False, **sizes):
    inputs = make_inputs("cuda", **sizes)
    call = folded(as_call(inputs, make_mask(inputs) if masked else None))
    statistics = capsule_statistics(call.capsules, call.eps) if with_statistics else None
    if masked:
        call.capsules[~call.mask] = float("nan")
    return call._replace(statistics=statistics)


def run(name, call):
    """The result without a tape and with one, the tape, and the gradients."""
    plan = plan_named(name)
    tape = plan.new_tape(call)
    out = plan.forward(call, tape)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [plan.forward(call, []), out, *tape], plan.backward(call, tape, d_out, True)


def assert_as_streamed(name, call):
    """Forward keeps the order of every sum. Backward adds the norms' terms in another."""
    (found, gradients), (wanted, wanted_gradients) = run(name, call), run("cuda.streamed", call)
    assert all(x.isfinite().all() for x in (*found, *gradients))
    if not torch.cuda.is_available():  # nvcc may fuse other products and sums in each kernel.
        assert all(map(torch.equal, found, wanted))
    errors = list(map(error, [*found, *gradients], [*wanted, *wanted_gradients]))
    assert max(errors) <= 2 * torch.finfo(call.context.dtype).eps, errors


@on_the_host
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("room", [0, 1, 3, 5, 100])
def test_no_some_or_all_slabs_are_resident(name, room):
    call = make_call(B=3, N=150, Dm=64, Du=64)  # Five slabs, in three runs of 64 capsules.
    wanted = min(room, 10 if name == "cuda.paired" else 5)
    with BACKENDS["cuda"].shared_memory(shared_bytes(name, 64, room) + 1_000) as asked:
        assert_as_streamed(name, call)
        assert asked.value == shared_bytes(name, 64, wanted)


@on_the_host
@pytest.mark.parametrize(
    ("name", "kilobytes", "slabs"),
    [
        ("cuda.resident", 227, 7),
        ("cuda.resident", 99, 5),
        ("cuda.paired", 227, 12),
        ("cuda.paired", 99, 4),
    ],
)
def test_the_papers_shape_on_a_large_and_a_small_card(name, kilobytes, slabs):
    call = make_call(masked=False, T=16, N=196, Dm=256, Du=256, dtype=torch.bfloat16)
    with BACKENDS["cuda"].shared_memory(kilobytes << 10) as asked:
        assert_as_streamed(name, call)
        assert asked.value == shared_bytes(name, 256, slabs)


@on_the_host
@pytest.mark.parametrize("name", PLANS)
def test_a_card_without_room_for_the_operands_refuses(name):
    too_small = BACKENDS["cuda"].shared_memory(shared_bytes(name, 64, 0) - 1)
    with too_small, pytest.raises(RuntimeError, match="invalid argument"):
        plan_named(name).forward(make_call(), [])


@on_the_host
@pytest.mark.parametrize(("B", "T"), [(1, 40), (2, 20)])
def test_two_tiles_of_one_picture_share_its_copy(B, T):
    with BACKENDS["cuda"].shared_memory(227 << 10) as asked:
        assert_as_streamed("cuda.paired", make_call(B=B, T=T, N=70))
        assert asked.value == shared_bytes("cuda.paired", 64, 3)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    "sizes",
    [
        {"B": 1, "T": 1},  # One tile, and so none to pair it with.
        {"B": 3, "T": 16, "J": 3},
        {"B": 3, "T": 33, "J": 2},  # Nine tiles: pairs within a picture, across two, and one over.
        {"B": 2, "T": 17, "Dm": 100, "Du": 120},
    ],
)
def test_any_count_of_tiles_and_outputs(name, sizes):
    assert_as_streamed(name, make_call(N=40, **sizes))


@pytest.mark.parametrize("name", PLANS)
def test_a_call_that_brings_its_statistics(name):
    assert_as_streamed(name, make_call(with_statistics=True, N=40))


@pytest.mark.parametrize("name", PLANS)
def test_a_picture_of_nan_spoils_no_gradient_of_its_neighbour(name):
    call = make_call(masked=False, N=40)
    wanted = run(name, call)[1]
    call.capsules[0] = float("nan")
    d_context, d_capsules, *_ = run(name, call)[1]
    assert torch.equal(d_context[1], wanted[0][1]) and torch.equal(d_capsules[1], wanted[1][1])


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("other", ["cuda.streamed", "triton.two_pass"])
@pytest.mark.parametrize("is_forward", [True, False])
def test_any_forward_goes_with_any_backward(require, name, other, is_forward):
    require(other.partition(".")[0])
    first, second = map(plan_named, (name, other) if is_forward else (other, name))
    call = make_call(B=3, N=40, J=2, Dm=64, Du=64)
    tape = first.new_tape(call)
    d_out = torch.randn_like(first.forward(call, tape))
    found = second.backward(call, tape, d_out, True)

    streamed = plan_named("cuda.streamed")
    streamed.forward(call, tape := streamed.new_tape(call))
    errors = list(map(error, found, streamed.backward(call, tape, d_out, True)))
    assert all(e <= 12 * torch.finfo(torch.float16).eps for e in errors), errors


@pytest.mark.parametrize("names", [PLANS, PLANS[::-1]])
def test_two_plans_together_match_the_definition(names):
    inputs = make_inputs("cuda", B=3, T=20, N=70, J=2, Dm=40, Du=50)
    with dispatch.force_plan(*names):
        assert_matches_definition("cuda", inputs, mask=make_mask(inputs), dropout_p=0.2)


@pytest.mark.parametrize("name", PLANS)
def test_wider_calls_are_declined(name):
    request = request_for(CONTEXT, Dm=64)
    assert plan_named(name).unsupported(request) is None
    assert plan_named(name).unsupported(request._replace(Du=257)).limit == "width"


def test_pythons_constants_are_the_librarys(require):
    library = BACKENDS["cuda"].library
    assert SCORE_PADDING == library.SCORE_PADDING
    assert (cuda.TILE_ROWS, cuda.WIDEST_RESIDENT) == (library.TILE_ROWS, library.WIDEST_RESIDENT)
    require("cpu")
    assert CPU_PADDING == BACKENDS["cpu"].library.PADDING


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("mask", None, r"missing members \['mask'\], unknown members \[\]"),
        (None, "bias", r"missing members \[\], unknown members \['bias'\]"),
        ("keep", "kept", r"missing members \['keep'\], unknown members \['kept'\]"),
    ],
)
def test_a_missing_or_unknown_member_raises(require, monkeypatch, dropped, added, message):
    require("cuda")
    make_structs = cuda._structs

    def spoilt(*arguments):
        *_, inputs = structs = make_structs(*arguments)
        inputs.pop(dropped, None)
        inputs.update({added: None} if added else {})
        return structs

    monkeypatch.setattr(cuda, "_structs", spoilt)
    with pytest.raises(TypeError, match=f"Inputs.*{message}"):
        plan_named("cuda.streamed").forward(make_call(), [])
