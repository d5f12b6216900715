"""The CPU kernels on every instruction set, under sanitizers, with Clang, and for Arm."""

import shutil

import pytest
import torch

from capsroute.runtime.backends import BACKENDS
from tests.programs import NO_NVCC, ROOT, copy_sources, python, run
from tests.routing.cases import is_near

KERNEL_TESTS = [
    f"tests/routing/test_{name}.py"
    for name in (
        "results", "edges", "properties", "agreement", "layer", "cpu_kernels", "variants", "conv",
        "one_iteration", "linear", "narrow", "decoding", "products", "shortcuts", "many_outputs",
        "few_inputs",
    )
]  # fmt: skip
SUITE = (
    "-m",
    "pytest",
    "-q",
    "-x",
    "-p",
    "no:cacheprovider",
    "--backends=cpu",
    "--long",
    "-m",
    "not (slow or compiles)",
    *KERNEL_TESTS,
)
INSTRUCTION_SETS = "portable", "avx2", "avx512", "avx512_bf16"
SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def sanitizer_environment():
    # The sanitizer must be loaded first, and libstdc++ with it for it to catch exceptions.
    found = [
        run("c++", f"-print-file-name={name}").stdout for name in ("libasan.so", "libstdc++.so")
    ]
    return {"LD_PRELOAD": " ".join(map(str.strip, found)), "ASAN_OPTIONS": "detect_leaks=0"}


@pytest.fixture(autouse=True)
def needs_a_compiler(require):
    require("cpu")


def build(folder, **environment):
    python("setup.py", "build_ext", "--inplace", cwd=copy_sources(folder), **environment, **NO_NVCC)
    log = folder / "capsroute/_native/cpu.log"
    assert not log.exists(), log.read_text()
    return folder


def build_generic(folder, flags):
    """Every vector width, made of whatever instructions this processor has."""
    return build(folder, CXXFLAGS=f"-DCAPSROUTE_GENERIC_VECTORS {flags}")


def assert_suite_passes(folder, instruction_set, **environment):
    environment |= {"cwd": folder, "CAPSROUTE_CPU_ISA": instruction_set}
    assert f"available  {instruction_set}" in python("-m", "capsroute", **environment).stdout
    python(*SUITE, **environment)


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_the_whole_suite_on_every_instruction_set(instruction_set, tmp_path):
    native = instruction_set in [s.name for s in BACKENDS["cpu"].library.instruction_sets()]
    folder = ROOT if native else build_generic(tmp_path / "generic", "-O1")
    assert_suite_passes(folder, instruction_set)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++ (Debian: clang)")
def test_the_whole_suite_as_macos_builds_it(tmp_path):
    """With Clang and plain threads. test_cpu_kernels.py takes each instruction set that runs."""
    folder = build(tmp_path / "clang", CXX="clang++", CXXFLAGS="-fno-openmp")
    recipe = (folder / "build/ninja/capsroute._native.cpu/build.ninja").read_text()
    assert ("avx512_bf16.o" in recipe) == ("avx512.o" in recipe), "setup.py left out bfloat16"
    python(*SUITE, cwd=folder, CAPSROUTE_CPU_ISA=None)


@pytest.mark.long
def test_an_instruction_set_that_the_processor_lacks():
    out = python("-m", "capsroute", CAPSROUTE_CPU_ISA="avx1024").stdout
    assert "missing    CAPSROUTE_CPU_ISA is 'avx1024'" in out and "portable" in out


@pytest.mark.slow
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    folder = build_generic(tmp_path / "sanitized", SANITIZERS)
    for instruction_set in INSTRUCTION_SETS:
        assert_suite_passes(folder, instruction_set, **sanitizer_environment())


def test_neither_operator_includes_the_other():
    for folder, others in {
        "context": ["agreement"],
        "agreement": ["context"],
        "simd": ["context", "agreement"],
    }.items():
        headers = (ROOT / "csrc/cpu" / folder).glob("*.h")
        included = run("c++", "-MM", "-DCAPSROUTE_LANES=4", "-xc++", *headers).stdout
        assert "vector.h" in included
        assert not [other for other in others if f"../{other}/" in included], folder


def results_of_every_kernel(program, compiler, *emulator):
    flags = "-std=c++17 -O2 -Wall -Werror -Wno-psabi -DCAPSROUTE_ISA=portable -DCAPSROUTE_LANES=4"
    sources = "tests/builds/every_kernel.cpp", "csrc/cpu/kernels.cpp", "csrc/cpu/system.cpp"
    run(compiler, *flags.split(), "-static", "-pthread", *sources, "-o", program)
    lines = run(*emulator, program).stdout.splitlines()
    return [torch.tensor(list(map(float, line.split()))) for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("tools", [["aarch64-linux-gnu-g++", "qemu-aarch64"], ["clang++"]], ids=min)
def test_the_portable_kernels_on_arm_and_with_clang(tools, tmp_path):
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {tools} (Debian: g++-aarch64-linux-gnu, qemu-user, clang)")
    found = results_of_every_kernel(tmp_path / "other", *tools)
    wanted = results_of_every_kernel(tmp_path / "native", "c++")
    assert len(found) == len(wanted) == 38 and all(x.any() for x in wanted)
    assert all(map(is_near, found, wanted))
