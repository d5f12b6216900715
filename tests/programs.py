"""Running things in a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
NO_NVCC = {"CUDA_HOME": os.devnull}


def run(*command, cwd=ROOT, check=True, stdin=None, **environment):
    """A value of None removes that variable from the environment."""
    env = {name: value for name, value in (os.environ | environment).items() if value is not None}
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=env,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def copy_sources(folder):
    """The project as a clone has it: nothing built."""
    built = ("*.so", "*.pyd", "*.log", "__pycache__", ".*", "build", "dist", "*.egg-info")
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*built))
