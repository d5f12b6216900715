"""`python -m capsroute` lists the back ends, and `python -m capsroute tune` times the plans."""

import argparse

import torch

from capsroute import tune
from capsroute.runtime.backends import BACKENDS


def list_backends() -> None:
    print(f"{'reference':10} available  PyTorch {torch.__version__}, any device")
    for name, backend in BACKENDS.items():
        missing = backend.missing()
        state = f"missing    {missing}" if missing else f"available  {backend.describe()}"
        print(f"{name:10} {state}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m capsroute", description="Lists each back end, or says why it is missing."
    )
    tuning = parser.add_subparsers(dest="command").add_parser(
        "tune", help="time every plan on this GPU ahead of time", description=tune.__doc__
    )
    tune.add_arguments(tuning)
    options = parser.parse_args(arguments)
    if options.command is None:
        list_backends()
        return
    try:
        tune.run(options)
    except (ValueError, TypeError, RuntimeError, ChildProcessError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
