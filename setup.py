"""Builds the native kernels with ninja. A failed build costs only that back end."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc/cpu").resolve()
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

# The kernels are compiled once for each of these: lanes, and the flags that it needs.
INSTRUCTION_SETS = {"portable": (4, "")}
if IS_X86:
    INSTRUCTION_SETS["avx2"] = (8, "-mavx2 -mfma")
    INSTRUCTION_SETS["avx512"] = (16, "-mavx512f -mavx512dq -mavx2 -mfma")


def escape(text: object) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def quote(*arguments: object) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument) for argument in arguments]).replace("$", "$$")


def cpu_build_file(library: str, openmp: bool) -> str:
    import pybind11

    compiler = os.environ.get("CXX", "c++")
    common = "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno -pthread"
    threads = "-fopenmp" if openmp else ""
    link = "-bundle -undefined dynamic_lookup" if sys.platform == "darwin" else "-shared"
    user_flags = os.environ.get("CXXFLAGS", "")
    # The test suite runs every vector width on any processor, from whatever instructions it has.
    generic = "-DCAPSROUTE_GENERIC_VECTORS" in user_flags

    includes = quote(f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}")
    objects = {
        "binding.o": ("binding.cpp", f"-O1 {includes} {'-DCAPSROUTE_X86' if IS_X86 else ''}"),
        "system.o": ("system.cpp", threads),
    }
    for name, (lanes, flags) in INSTRUCTION_SETS.items():
        defines = f"-DCAPSROUTE_ISA={name} -DCAPSROUTE_LANES={lanes} -Wno-psabi"
        objects[f"{name}.o"] = ("kernels.cpp", defines if generic else f"{defines} {flags}")

    lines = [
        "rule compile",
        f"  command = {compiler} {common} $flags {user_flags} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {compiler} {link} -pthread {threads} {user_flags} $in -o $out",
    ]
    for output, (source, flags) in objects.items():
        lines += [f"build {output}: compile {escape(SOURCES / source)}", f"  flags = {flags}"]
    lines.append(f"build {library}: link {' '.join(objects)}")
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        for extension in self.extensions:
            self.build_extension(extension)

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        folder = Path(self.build_temp) / ext.name
        folder.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Elsewhere than on Linux, a second OpenMP runtime beside PyTorch's ends the process.
        for openmp in (True, False) if sys.platform == "linux" else (False,):
            build_file = cpu_build_file(target.name, openmp)
            (folder / "build.ninja").write_text(build_file, encoding="utf-8")
            failure = run_ninja(folder)
            if not failure:
                break
        if failure:
            self.warn(f"{ext.name} was not built:\n{failure}")
        else:
            shutil.copy(folder / target.name, target)
        # pip hides a build's output, so the package keeps the reason for `python -m capsroute`.
        libraries = [target]
        if self.editable_mode or self.was_inplace:
            libraries.append(Path(*ext.name.split(".")).with_name(target.name))
        for library in libraries:
            log = library.with_name(f"{ext.name.rpartition('.')[2]}.log")
            (library if failure else log).unlink(missing_ok=True)
            if failure:
                log.write_text(failure, encoding="utf-8")

    def run(self) -> None:
        self.was_inplace = self.inplace  # setuptools clears the flag while it builds.
        super().run()


def run_ninja(folder: Path) -> str:
    """Returns why the build failed, or nothing."""
    beside_python = shutil.which("ninja", path=sysconfig.get_path("scripts"))
    try:
        result = subprocess.run(
            [beside_python or "ninja"], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return f"error: ninja did not start: {error}"
    return result.stdout + result.stderr if result.returncode else ""


setup(
    ext_modules=[Extension("capsroute._native.cpu", sources=[], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
