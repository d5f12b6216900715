"""Builds the native kernels with ninja. A failed build costs only that back end."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc").resolve()
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CXX, CXXFLAGS = os.environ.get("CXX", "c++"), os.environ.get("CXXFLAGS", "")
COMPILE = f"{CXX} -std=c++17 -O3 -fPIC -fvisibility=hidden -pthread"

# The CPU kernels are compiled once for each of these: lanes, and the flags that it needs.
AVX512 = "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx2 -mfma"
INSTRUCTION_SETS = {"portable": (4, "")}
if IS_X86:
    INSTRUCTION_SETS["avx2"] = (8, "-mavx2 -mfma -mf16c")
    INSTRUCTION_SETS["avx512"] = (16, AVX512)
AVX512_BF16 = 16, f"{AVX512} -mavx512bf16"

# The names that TORCH_CUDA_ARCH_LIST may hold. Cards before sm_80 get no kernels.
NAMED_ARCHITECTURES = {
    **dict.fromkeys(["Kepler+Tesla", "Maxwell+Tegra", "Volta+Tegra"], ""),
    **dict.fromkeys(["Kepler", "Maxwell", "Pascal", "Volta", "Turing"], "7.5+PTX"),
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Rubin": "10.7+PTX",
}

Objects = dict[str, tuple[str, str]]  # each object file's source and compiler command
Recipe = tuple[Objects, str]  # and the command that links them


def quote(*arguments: object) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument) for argument in arguments])


def compile_binding() -> str:
    import pybind11

    includes = quote(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}")
    return f"{COMPILE} -O1 {includes} {CXXFLAGS}"


def compile_kernels(name: str, lanes: int, flags: str) -> tuple[str, str]:
    # The tests run every vector width on any processor, made of whatever instructions it has.
    flags = "" if "-DCAPSROUTE_GENERIC_VECTORS" in CXXFLAGS else flags
    defines = f"-DCAPSROUTE_ISA={name} -DCAPSROUTE_LANES={lanes}"
    defines += " -DCAPSROUTE_BFLOAT16" * name.endswith("bf16")
    options = f"-ffp-contract=fast -fno-math-errno -Wno-psabi {defines} {flags}"
    return "cpu/kernels.cpp", f"{COMPILE} {options} {CXXFLAGS}"


def cpu_recipes() -> Iterator[Recipe]:
    """Failing with OpenMP, with plain threads; and then without what old compilers do not know."""
    shared = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared"
    for with_bfloat16 in (True, False) if IS_X86 else (False,):
        sets = INSTRUCTION_SETS | ({"avx512_bf16": AVX512_BF16} if with_bfloat16 else {})
        defines = " -DCAPSROUTE_X86" * IS_X86 + " -DCAPSROUTE_HAS_BFLOAT16" * with_bfloat16
        objects = {"binding.o": ("cpu/binding.cpp", compile_binding() + defines)}
        objects |= {f"{name}.o": compile_kernels(name, *needs) for name, needs in sets.items()}
        # Elsewhere than on Linux, a second OpenMP runtime beside PyTorch's ends the process.
        for threads in ("-fopenmp", "") if sys.platform == "linux" else ("",):
            system = {"system.o": ("cpu/system.cpp", f"{COMPILE} {threads} {CXXFLAGS}")}
            yield objects | system, f"{CXX} {shared} -pthread {threads} {CXXFLAGS}"


def find_nvcc() -> str | None:
    """Where PyTorch looks for it, but a home without one is passed over if the PATH has one."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home == os.devnull:
        return None
    places = [str(Path(home, "bin"))] if home else []
    places += [os.environ.get("PATH", os.defpath), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(places))


def output_of(*command: str | None) -> str:
    if not (program := command[0] and shutil.which(command[0])):
        return ""
    result = subprocess.run([program, *map(str, command[1:])], capture_output=True, text=True)
    return "" if result.returncode else result.stdout


def cuda_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or else the cards present, or else sm_80 with PTX."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed in ("", "native"):
        cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
        known = re.findall(r"compute_(\d+)\b", output_of(find_nvcc(), "--list-gpu-arch"))
        listed = " ".join(runnable_on(card, list(map(int, known))) for card in cards)
    for name, numbers in NAMED_ARCHITECTURES.items():
        listed = listed.replace(name, numbers)
    flags, has_older_ptx = [], re.search(r"\b[3-7]\.\d\+PTX", listed)
    for entry in dict.fromkeys(listed.replace(";", " ").split()):
        number = entry.removesuffix("+PTX").replace(".", "")
        if not number.isdigit() or int(number) >= 80:  # nvcc reports an entry that makes no sense.
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            flags += [f"-gencode=arch=compute_{number},code=compute_{number}"] * ("+PTX" in entry)
    # An older card's PTX would have served newer ones, and this takes its place.
    flags += ["-gencode=arch=compute_80,code=compute_80"] * bool(flags and has_older_ptx)
    return list(dict.fromkeys(flags)) or ["-arch=sm_80"]


def runnable_on(card: str, known: list[int]) -> str:
    """A card that nvcc does not know gets the newest older PTX, which its driver compiles."""
    number = int(card.replace(".", ""))
    older = [each for each in known if each < number]
    return f"{max(older)}+PTX" if older and number not in known else card


def cuda_recipes() -> Iterator[Recipe]:
    # CXX may have a launcher such as ccache before the compiler, and flags after it.
    words = list(takewhile(lambda word: not word.startswith("-"), shlex.split(CXX)))
    nvcc = quote(find_nvcc(), "-ccbin", words[-1], *cuda_architectures())
    host_flags = "-Xcompiler -fPIC,-fvisibility=hidden"
    objects = {
        "binding.o": ("cuda/binding.cpp", compile_binding()),
        "kernels.o": (
            "cuda/kernels.cu",
            f"{nvcc} -std=c++17 -O3 -ftz=true --threads 0 {host_flags}",
        ),
    }
    yield objects, f"{nvcc} -shared -cudart static"


RECIPES = {"capsroute._native.cpu": cpu_recipes}
if find_nvcc():
    RECIPES["capsroute._native.cuda"] = cuda_recipes


def run_ninja(folder: Path, library: str, recipe: Recipe) -> str:
    """Returns why the build failed, or nothing."""
    objects, link = recipe
    lines = [
        "rule compile\n  command = $tool -MMD -MF $out.d -c $in -o $out\n  depfile = $out.d",
        "rule link\n  command = $tool $in -o $out",
        f"build {library}: link {' '.join(objects)}\n  tool = {link.replace('$', '$$')}",
    ]
    for output, (source, command) in objects.items():
        path = str(SOURCES / source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines.append(f"build {output}: compile {path}\n  tool = {command.replace('$', '$$')}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    try:
        result = subprocess.run(
            [ninja], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return f"ninja did not start: {error}"
    return result.stdout + result.stderr if result.returncode else ""


class NinjaBuild(build_ext):
    def run(self) -> None:
        self.was_inplace = self.inplace  # setuptools clears the flag while it builds.
        super().run()

    def build_extension(self, ext: Extension) -> None:
        # Not in build_temp, which pip makes anew each time, so that rebuilds are incremental.
        folder, target = Path("build", "ninja", ext.name), Path(self.get_ext_fullpath(ext.name))
        for recipe in RECIPES[ext.name]():
            if not (failure := run_ninja(folder, target.name, recipe)):
                break
        target.parent.mkdir(parents=True, exist_ok=True)
        if failure:
            self.warn(f"{ext.name} was not built:\n{failure}")
        else:
            shutil.copy(folder / target.name, target)

        # pip hides a build's output, so the package keeps the reason for `python -m capsroute`.
        *package, name = ext.name.split(".")
        for library in [target, *[Path(*package, target.name)] * bool(self.was_inplace)]:
            log = library.with_name(f"{name}.log")
            (library if failure else log).unlink(missing_ok=True)
            if failure:
                log.write_text(failure, encoding="utf-8")


setup(
    ext_modules=[Extension(name, sources=[], optional=True) for name in RECIPES],
    cmdclass={"build_ext": NinjaBuild},
)
