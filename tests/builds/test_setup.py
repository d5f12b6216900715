"""setup.py reads the variables of a CUDA build as PyTorch does. Nothing is compiled here."""

import runpy
import shlex

import pytest

from tests.programs import ROOT


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes programs that print a text, in the only folder on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "CXX"):
        monkeypatch.delenv(name, raising=False)

    def install(name, text=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {text}\n")
        (tmp_path / name).chmod(0o755)
        return str(tmp_path / name)

    return install


@pytest.fixture
def nvcc_command(monkeypatch):
    def command(**environment):
        monkeypatch.setattr("setuptools.setup", lambda **_: None)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        _, link = next(runpy.run_path(str(ROOT / "setup.py"))["cuda_recipes"]())
        return shlex.split(link)

    return command


def targets(command):
    return [word.split("code=")[-1] for word in command if word.startswith(("-gencode", "-arch"))]


@pytest.mark.parametrize(
    ("listed", "wanted"),
    [
        ("Hopper", ["sm_90", "compute_90"]),
        ("Ampere;Ada", ["sm_80", "sm_86", "compute_86", "sm_89", "compute_89"]),
        ("8.0 9.0a 12.0+PTX", ["sm_80", "sm_90a", "sm_120", "compute_120"]),
        ("Turing;8.6", ["sm_86", "compute_80"]),
        ("native", ["sm_89"]),
        ("", ["sm_89"]),
    ],
)
def test_the_list_of_architectures(machine, nvcc_command, listed, wanted):
    machine("nvidia-smi", "8.9")
    machine("nvcc", "compute_80 compute_89 compute_90")
    assert targets(nvcc_command(TORCH_CUDA_ARCH_LIST=listed)) == wanted


def test_a_card_newer_than_nvcc_gets_ptx(machine, nvcc_command):
    machine("nvidia-smi", "12.0")
    machine("nvcc", "compute_80 compute_90")
    assert targets(nvcc_command()) == ["sm_90", "compute_90"]


@pytest.mark.parametrize("value", ["g++ -pthread", "ccache g++", "ccache g++ -std=gnu++17"])
def test_nvcc_gets_the_compiler_alone(machine, nvcc_command, value):
    machine("nvcc")
    assert nvcc_command(CXX=value)[1:3] == ["-ccbin", "g++"]


def test_a_cuda_home_without_nvcc_is_passed_over(machine, nvcc_command, tmp_path):
    nvcc = machine("nvcc")
    assert nvcc_command(CUDA_HOME=str(tmp_path / "cuda-11.8"))[0] == nvcc
