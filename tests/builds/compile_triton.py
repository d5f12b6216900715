"""Compiles the Triton plans for a card that is not here, exactly as they launch their kernels.

A program of its own, because compilation cannot share a process with Triton's interpreter.
It prints a JSON list: what each compiled kernel needs.
"""

import argparse
import json
import re
import subprocess
import tempfile
from contextlib import nullcontext
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from capsroute.agreement.call import Call as AgreementCall
from capsroute.context.call import Call
from capsroute.runtime import dispatch, launch
from capsroute.runtime.backends import BACKENDS
from capsroute.runtime.cache import Key
from capsroute.runtime.clock import Clock, Timing
from capsroute.runtime.trial import Trial
from capsroute.runtime.tuner import Tuner
from tests.builds.test_triton import SHARED_MEMORY_KB
from tests.plans import FORMS, PAIRS, VOTES, plans_of


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def context_call(dtype, width, outputs, B, T, N):
    """With several outputs, also every option that adds code."""
    extras = outputs > 1
    shapes = [(B, T, width), (B, N, width), (width, width), (width,)]
    shapes += [(outputs, width, width), (width,), (outputs, width, width)]
    mask = torch.ones(B, N, dtype=torch.bool) if extras else None
    keep = torch.ones(3, B, T, outputs, width, dtype=torch.bool) if extras else None
    tensors = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    return Call(*tensors, mask, None, keep, 3, extras, 0.0, 1.0, 1.0, 1.0, 1e-6)


def agreement_call(form, dtype, width, outputs, B, T, N):
    """An odd number of outputs takes the softmax over inputs, and every option that adds code."""
    B, is_odd, K = B * T, outputs % 2 == 1, {PAIRS: 8}.get(form, width)
    inputs = torch.zeros(B, N, *[outputs] * (form == VOTES), K, dtype=dtype)
    W = torch.zeros(*[N] * (form == PAIRS), outputs, width, K, dtype=dtype)
    extras = (torch.zeros(B, N, outputs), torch.zeros(B, N)) if is_odd else (None, None)
    tensors = (
        inputs,
        *extras,
        None if form == VOTES else W,
        None,
        torch.ones(B, N, dtype=torch.bool),
    )
    return AgreementCall(*tensors, None, 3, not is_odd, False, True, 1.0)


def launch_all(plan, args, T, N):
    make = partial(agreement_call, plan.form) if hasattr(plan, "form") else context_call
    dtype = getattr(torch, args.dtype)
    call = make(dtype if dtype in plan.dtypes else torch.float16, args.width, args.outputs, 2, T, N)
    tape = plan.new_tape(call)
    plan.backward(call, tape, plan.forward(call, tape), call[1] is not None)
    if args.inference:
        plan.forward(call, [])


def fused_shuffle_sums(ptx):
    """Multiply-adds whose addend came from another lane, which then rounds the sum otherwise."""
    received = set(re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+),", ptx))
    addends = re.findall(r"fma\.rn\.f32\s+%\w+, \S+, \S+, (%\w+);", ptx)
    return sum(addend in received for addend in addends)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "fused_shuffle_sums": fused_shuffle_sums(ptx),
        "two_byte_loads": len(re.findall(r"ld\.global\.b16", ptx)),
        "copies_ahead": "cp.async" in ptx,
        "uses_wgmma": "wgmma.mma_async" in ptx,
    }


def count_variants(plan, args):
    """How many kernels would have been compiled after each of many sizes."""
    variants, counts = set(), []

    def note_and_skip(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    triton.knobs.runtime.jit_cache_hook = note_and_skip
    first = [(T, N) for T in (1, 8, 16, 64) for N in (196, 300)]
    for T, N in [*first, *((T, 49) for T in range(1, 65)), *((5, N) for N in range(1, 600, 7))]:
        launch_all(plan, args, T, N)
        counts.append(len(variants))
    return counts[len(first) - 1], counts[-1]


def count_first_call(args):
    """How many kernels "auto" compiles in a first training step, were every plan right."""
    variants = set()

    def note_and_skip(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    def run_and_pass(trial, plan):
        if plan.backend.name == "triton":
            trial.sample.backward(plan, trial.sample.forward(plan)[1])
        return True

    triton.knobs.runtime.jit_cache_hook = note_and_skip
    times = dict.fromkeys(["forward", "backward"], Timing(1, 1))
    Trial.passes, Trial.time = run_and_pass, lambda _, plans: {p.name: times for p in plans}
    for backend in BACKENDS.values():
        backend.device_type, backend.missing = "cpu", lambda *_: None
    BACKENDS["cpu"].device_type = "none"
    clock = Clock()
    clock.on, clock.is_capturing, clock.identify = nullcontext, bool, str
    call = context_call(
        getattr(torch, args.dtype), args.width, 1, args.first_call, *args.tokens, args.capsules
    )
    key, tuner = Key("auto", call.request().rounded(), True, True, False), Tuner(clock)
    tuner.choose(key, dispatch.covering("auto", key.request), "forward", None, call)
    return {"plans": list(tuner.records[key, False].passed), "kernels": len(variants)}


def main():
    plans = {
        plan.name.removeprefix("triton."): plan
        for form in FORMS[::-1]
        for plan in plans_of(form)
        if plan.backend.name == "triton"
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("plans", nargs="*", help=f"some of {', '.join(plans)}")
    parser.add_argument("--capability", type=int, default=86, choices=SHARED_MEMORY_KB)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--outputs", type=int, default=1)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16])
    parser.add_argument("--capsules", type=int, default=196)
    parser.add_argument("--inference", action="store_true", help="also forward without a tape")
    parser.add_argument(
        "--sweep", action="store_true", help="only count what T and N would compile"
    )
    parser.add_argument(
        "--first-call", type=int, metavar="B", help='only count what "auto" would compile'
    )
    args = parser.parse_args()

    triton.runtime.driver.set_active(AbsentCard(args.capability))
    launch.STAND_IN = launch.Card(
        132, SHARED_MEMORY_KB[args.capability] << 10, args.capability // 10
    )
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        assert "enable_fp_fusion" in options, self
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[id(kernel)] = kernel

    JITFunction.run = compile_only
    if args.first_call:
        print(json.dumps(count_first_call(args)))
        return
    if args.sweep:
        print(json.dumps({name: count_variants(plans[name], args) for name in args.plans}))
        return
    for name in args.plans:
        for T in args.tokens:
            launch_all(plans[name], args, T, args.capsules)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main()
