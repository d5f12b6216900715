"""Compiles the Triton kernels for a card that is not here, exactly as the launchers call them.

A program of its own, because compilation cannot share a process with Triton's interpreter.
It prints a JSON list: what each compiled kernel needs.
"""

import argparse
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from capsroute.backends.calls import AgreementCall, Call
from capsroute.backends.gpu_tape import new_tape
from capsroute.backends.triton import TritonAgreement, launch


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_everything(dtype, width, outputs, T=16, N=196):
    """With several outputs, also every option that adds code."""
    B, extras = 2, outputs > 1
    shapes = [(B, T, width), (B, N, width), (width, width), (width,)]
    shapes += [(outputs, width, width), (width,), (outputs, width, width)]
    mask = torch.ones(B, N, dtype=torch.bool) if extras else None
    keep = torch.ones(3, B, T, outputs, width, dtype=torch.bool) if extras else None
    tensors = [torch.zeros(shape, dtype=dtype) for shape in shapes]
    call = Call(*tensors, mask, None, keep, 3, extras, 0.0, 1.0, 1.0, 1e-6)
    tape = list(new_tape(call))
    launch.backward(call, tape, launch.forward(call, tape), True)


def launch_agreement(dtype, width, outputs, T=16, N=196):
    """T stands for the batch. An odd number of outputs takes the softmax over inputs."""
    votes, mask = torch.zeros(T, N, outputs, width, dtype=dtype), torch.ones(T, N, dtype=torch.bool)
    call = AgreementCall(votes, torch.zeros(N, outputs), mask, 3, outputs % 2 == 0, False, True)
    kernels = TritonAgreement()
    tape = kernels.new_tape(call)
    kernels.backward(call, tape, kernels.forward(call, tape), True)


def registers_and_spills(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(stack)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--capability", type=int, default=86)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--outputs", type=int, default=8)
    parser.add_argument("--sweep", action="store_true", help="only list what T and N would compile")
    parser.add_argument("--agreement", action="store_true", help="of routing by agreement")
    args = parser.parse_args()
    launch_all = launch_agreement if args.agreement else launch_everything
    dtype = getattr(torch, args.dtype)

    triton.runtime.driver.set_active(AbsentCard(args.capability))
    compiled, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[id(kernel)] = kernel

    JITFunction.run = compile_only
    if args.sweep:
        variants = set()

        def note_and_skip(*, key, fn, **_):
            variants.add((fn.name, key))
            return True

        triton.knobs.runtime.jit_cache_hook = note_and_skip
        counts = []
        for T, N in [
            (16, 196),
            *((T, 49) for T in range(1, 65)),
            *((5, N) for N in range(10, 101)),
        ]:
            launch_all(dtype, args.width, args.outputs, T, N)
            counts.append(len(variants))
        print(json.dumps(counts))
        return
    launch_all(dtype, args.width, args.outputs)
    report = [
        {
            "name": kernel.name,
            "shared_bytes": kernel.metadata.shared,
            **registers_and_spills(kernel),
        }
        for kernel in compiled.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
