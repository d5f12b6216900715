"""Builds the native kernels with ninja. A failed build costs only that back end."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc").resolve()
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CXX, CXXFLAGS = os.environ.get("CXX", "c++"), os.environ.get("CXXFLAGS", "")
COMPILE = f"{CXX} -std=c++17 -O3 -fPIC -fvisibility=hidden -pthread"

# The CPU kernels are compiled once for each of these: lanes, and the flags that it needs.
INSTRUCTION_SETS = {"portable": (4, "")}
if IS_X86:
    INSTRUCTION_SETS["avx2"] = (8, "-mavx2 -mfma")
    INSTRUCTION_SETS["avx512"] = (16, "-mavx512f -mavx512dq -mavx2 -mfma")

Objects = dict[str, tuple[str, str]]  # each object file's source and compiler command
Recipe = tuple[Objects, str]  # and the command that links them


def quote(*arguments: object) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument) for argument in arguments])


def compile_binding() -> str:
    import pybind11

    includes = quote(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}")
    return f"{COMPILE} -O1 {includes} {CXXFLAGS}"


def cpu_recipes() -> Iterator[Recipe]:
    """With OpenMP, and failing that with plain threads."""
    objects = {"binding.o": ("cpu/binding.cpp", compile_binding() + " -DCAPSROUTE_X86" * IS_X86)}
    # The tests run every vector width on any processor, made of whatever instructions it has.
    is_generic = "-DCAPSROUTE_GENERIC_VECTORS" in CXXFLAGS
    for name, (lanes, flags) in INSTRUCTION_SETS.items():
        defines = f"-DCAPSROUTE_ISA={name} -DCAPSROUTE_LANES={lanes} {'' if is_generic else flags}"
        command = f"{COMPILE} -ffp-contract=fast -fno-math-errno -Wno-psabi {defines} {CXXFLAGS}"
        objects[f"{name}.o"] = ("cpu/kernels.cpp", command)
    shared = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared"
    # Elsewhere than on Linux, a second OpenMP runtime beside PyTorch's ends the process.
    for threads in ("-fopenmp", "") if sys.platform == "linux" else ("",):
        system = {"system.o": ("cpu/system.cpp", f"{COMPILE} {threads} {CXXFLAGS}")}
        yield objects | system, f"{CXX} {shared} -pthread {threads} {CXXFLAGS}"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=home and str(Path(home, "bin")))


def cuda_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or else the cards present, or else sm_80 with PTX."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if not listed.strip() and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        cards = subprocess.run(query, capture_output=True, text=True)
        listed = "" if cards.returncode else cards.stdout
    flags = []
    for entry in dict.fromkeys(listed.replace(";", " ").split()):
        number = entry.removesuffix("+PTX").replace(".", "")
        if not number.isdigit() or int(number) >= 80:  # nvcc reports an entry that makes no sense.
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            flags += [f"-gencode=arch=compute_{number},code=compute_{number}"] * ("+PTX" in entry)
    return flags or ["-arch=sm_80"]


def cuda_recipes() -> Iterator[Recipe]:
    nvcc = quote(find_nvcc(), "-ccbin", shlex.split(CXX)[-1], *cuda_architectures())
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
